"""Saving and loading fitted objects: netCDF that says what it holds, and in which format version."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import xarray as xr

_KIND, _FORMAT, _CONTENTS = "ppl_rom_kind", "ppl_rom_format", "ppl_rom_contents"


def save_tree(tree: xr.DataTree, path: str | os.PathLike, kind: str, version: int) -> None:
    """Write `tree` to `path`. A failed save leaves whatever was there whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    tree = tree.copy()
    tree.attrs = {**tree.attrs, _KIND: kind, _FORMAT: version, _CONTENTS: json.dumps(_contents(tree))}
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        tree.to_netcdf(draft, engine="h5netcdf")
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load_tree(path: str | os.PathLike, kind: str, version: int) -> xr.DataTree:
    """Read into memory what `save_tree` wrote, if it is a whole `kind` of format `version` or older."""
    # Given a path, xarray may reuse a handle of the file that was there before the last save.
    with Path(path).open("rb") as file:
        with readable(path, f"saved {kind}"):
            tree = xr.open_datatree(file, engine="h5netcdf", decode_timedelta=True)
        if (found := str(tree.attrs.get(_KIND, ""))) != kind:
            holds = f"it holds a {found}" if found else "it was not written by `save`"
            raise ValueError(f"{path} is not a saved {kind}: {holds}.")
        require_format(path, tree.attrs.get(_FORMAT), version)
        with readable(path, f"saved {kind}"):
            listed = json.loads(tree.attrs.get(_CONTENTS, "[]"))
            tree.load().close()
    if lacking := sorted(set(listed) - set(_contents(tree))):
        raise _damaged(path, f"it lacks {lacking[0]}")
    return tree


def require_format(source: Any, found: Any, version: int) -> None:
    """Refuse `source`, a path or other words for it, unless its format `found` is `version` or older."""
    if not isinstance(found, Integral):
        raise _damaged(source, f"its format's number is {found!r}")
    if int(found) > version:
        raise ValueError(
            f"{source} has format {found}, and this ppl_rom reads up to format {version}. Upgrade ppl_rom."
        )


@contextmanager
def readable(path: str | os.PathLike, wanted: str) -> Iterator[None]:
    """Around xarray's opening of a file, whose own errors name neither the file nor the cause."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is not a {wanted}: it is truncated, or not netCDF ({cause}).") from error


@contextmanager
def whole(path: str | os.PathLike) -> Iterator[None]:
    """Around the reading of a loaded tree's parts, which a file with the right marks may still lack."""
    try:
        yield
    except (LookupError, json.JSONDecodeError) as error:
        raise _damaged(path, f"a part is missing or unreadable ({error})") from error


def _damaged(source: Any, cause: str) -> ValueError:
    return ValueError(f"{source} is damaged: {cause}. Restore it from a copy, or save it again.")


def _contents(tree: xr.DataTree) -> list[str]:
    """The paths of its groups and variables."""
    return [
        f"{node.path.rstrip('/')}/{name}"
        for node in tree.subtree
        for name in (*node.children, *node.data_vars)
    ]
