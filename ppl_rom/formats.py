"""Every file format that the package writes, and the netCDF container that says which one a file holds.

For a new format, add a `Format` below, and have its owner turn the object into an `xarray.DataTree` and back.
For a new version of one, raise its number, and keep the owner reading the earlier ones. In both cases,
describe it in docs/formats.md and keep a small file of it in tests/files.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import xarray as xr

from ppl_rom import cf, disk
from ppl_rom.types import FilePath

_KIND, _FORMAT, _CONTENTS = "ppl_rom_kind", "ppl_rom_format", "ppl_rom_contents"
_XARRAYS_DATE_UNITS = re.compile(r"\w+ since -?\d+-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")


class Format(NamedTuple):
    """A kind of stored object, and the version of its layout that is written today."""

    kind: str
    version: int


ROM_FORMAT = Format("ROM", 3)  # its owner is rom/storage.py
MAP_FORMAT = Format("transport map", 1)  # transport/storage.py and transport/loading.py
ASSIMILATOR_FORMAT = Format("Assimilator", 3)  # online/checkpoint.py
RESULTS_FORMAT = Format("result", 2)  # results/write.py and results/read.py; ArviZ writes the file
STORE_FORMAT = Format("Zarr store", 2)  # results/store_writer.py and results/store.py


def save_tree(tree: xr.DataTree, path: FilePath, form: Format) -> None:
    """Write `tree` to `path`, marked as a file of `form`. A failed save leaves whatever was there whole."""
    kind, version = form
    target = Path(path).expanduser().resolve()  # a symbolic link stays, and leads to the new file
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        refusal = IsADirectoryError if target.is_dir() else FileExistsError
        raise refusal(f"Cannot save to {path}: it is a folder, a pipe or a device. Name a file.")
    groups = {name: cf.inert(group.drop_encoding()) for name, group in tree.to_dict().items()}
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {**tree.attrs, _KIND: kind, _FORMAT: version, _CONTENTS: json.dumps(_contents(tree))}
    with disk.naming(path, f"the {kind} was not saved"), disk.replacing(target) as file:
        tree.to_netcdf(file, engine="h5netcdf")


def load_tree(path: FilePath, form: Format) -> xr.DataTree:
    """Read into memory what `save_tree` wrote, if it is a whole file of `form` or of an earlier version."""
    kind = form.kind
    # Given a path, xarray may reuse a handle of the file that was there before the last save.
    with Path(path).expanduser().open("rb") as file:
        with readable(path, f"saved {kind}"):
            tree = xr.open_datatree(file, engine="h5netcdf", **cf.UNDECODED)
        if (found := str(tree.attrs.get(_KIND, ""))) != kind:
            holds = f"it holds a {found}" if found else "it was not written by `save`"
            raise ValueError(f"{path} is not a saved {kind}: {holds}.")
        require_format(path, tree.attrs.get(_FORMAT), form)
        with readable(path, f"saved {kind}"):
            listed = json.loads(tree.attrs.get(_CONTENTS, "[]"))
            tree.load().close()
            tree = xr.DataTree.from_dict({name: _decoded(group) for name, group in tree.to_dict().items()})
    if lacking := sorted(set(listed) - set(_contents(tree))):
        raise _damaged(path, f"it lacks {lacking[0]}")
    return tree


def _decoded(group: xr.Dataset) -> xr.Dataset:
    """Decode the dates of a stored group, and restore its attributes. Our files hold nothing packed.

    Older formats have no inert attributes, so dates are recognised by the way that xarray writes their units.
    """
    dates = [
        name
        for name, variable in group.variables.items()
        if variable.dtype == "int64"
        and "calendar" in variable.attrs
        and _XARRAYS_DATE_UNITS.fullmatch(str(variable.attrs.get("units")))
    ]
    return cf.restored(cf.decoded(group, dates, packed=())).load()


def require_format(source: FilePath, found: object, form: Format) -> None:
    """Refuse `source`, a path or other words for it, if the version `found` in it is later than `form`'s."""
    if not isinstance(found, Integral):
        raise _damaged(source, f"its format's number is {found!r}")
    if int(found) > form.version:
        raise ValueError(
            f"{source} has format {found}, and this ppl_rom reads up to format {form.version}. "
            "Upgrade ppl_rom."
        )


@contextmanager
def readable(path: FilePath, wanted: str) -> Iterator[None]:
    """Reword xarray's errors on opening a file, which name neither the file nor the cause."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is not a {wanted}: it is truncated, or not netCDF ({cause}).") from error


@contextmanager
def whole(path: FilePath) -> Iterator[None]:
    """Report a part that is missing from a loaded tree as damage to the file at `path`."""
    try:
        yield
    except (LookupError, json.JSONDecodeError) as error:
        raise _damaged(path, f"a part is missing or unreadable ({error})") from error


def _damaged(source: FilePath, cause: str) -> ValueError:
    return ValueError(f"{source} is damaged: {cause}. Restore it from a copy, or save it again.")


def _contents(tree: xr.DataTree) -> list[str]:
    """List the paths of a tree's groups and variables."""
    return [
        f"{node.path.rstrip('/')}/{name}"
        for node in tree.subtree
        for name in (*node.children, *node.data_vars)
    ]
