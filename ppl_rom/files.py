"""Saving and loading fitted objects: netCDF that says what it holds, and in which format version."""

import os
import uuid
from pathlib import Path

import xarray as xr

_KIND, _FORMAT = "ppl_rom_kind", "ppl_rom_format"


def save_tree(tree: xr.DataTree, path: str | os.PathLike, kind: str, version: int) -> None:
    """Write `tree` to `path`. A failed save leaves whatever was there whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    tree = tree.copy()
    tree.attrs = {**tree.attrs, _KIND: kind, _FORMAT: version}
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        tree.to_netcdf(draft, engine="h5netcdf")
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load_tree(path: str | os.PathLike, kind: str, version: int) -> xr.DataTree:
    """Read into memory what `save_tree` wrote, if it is a `kind` of format `version` or older."""
    try:
        with xr.open_datatree(path, engine="h5netcdf", decode_timedelta=True) as opened:
            tree = opened.load()
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{path} is not a saved {kind}: it is truncated, or not netCDF ({error})."
        ) from error
    found = tree.attrs.get(_KIND)
    if found != kind:
        holds = f"it holds a {found}" if found else "it was not written by `save`"
        raise ValueError(f"{path} is not a saved {kind}: {holds}.")
    if tree.attrs[_FORMAT] > version:
        raise ValueError(
            f"{path} has format {tree.attrs[_FORMAT]}, and this ppl_rom reads up to format {version}. "
            "Upgrade ppl_rom."
        )
    return tree
