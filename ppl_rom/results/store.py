"""Opening a Zarr store of draws. `ppl_rom.results.draft` writes one.

A store is InferenceData in Zarr's format 2, beside a folder `NOTES` that says which experiments are finished,
and for which call. Its root group is written last, so no reader takes an unfinished store for data.
"""

import os
import warnings
from collections.abc import Hashable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xarray as xr

from ppl_rom.files import require_format

STORE_FORMAT = 1
NOTES = "_ppl_rom"

# Attributes of the root.
FORMAT = "ppl_rom_store_format"
ORDER = "variables"  # of each group's, which Zarr doesn't keep
UNRELIABLE = "unreliable"  # what `sample` said, if some draws failed their checks

# A variable's attributes by which a reader would decode it. The values are stored as they are, so these are
# stored under a prefix.
_DECODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype", "coordinates")
_INERT = "ppl_rom_inert_"


def inert(attrs: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    """A variable's attributes, such that they change none of its values on the way to disk and back."""
    decoding = (*_DECODING, "units", "calendar") if "since" in str(attrs.get("units")) else _DECODING
    return {f"{_INERT}{name}" if name in decoding else name: value for name, value in attrs.items()}


def agree(first: Any, second: Mapping[str, str]) -> bool:
    """Whether two sets of fingerprints are of the same thing. Any one of them is enough to show it."""
    return isinstance(first, Mapping) and any(first.get(kind) == value for kind, value in second.items())


def require_extra(purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"{purpose} needs {' and '.join(missing)}: pip install '.[scale]' in ppl_rom's clone."
        )


def is_finished(path: Path) -> bool:
    return (path / ".zmetadata").exists()


def open_store(path: str | os.PathLike, *, warn: bool = True) -> xr.DataTree:
    """The groups of a finished store, or of another tool's Zarr. Values stay on disk until they are read."""
    require_extra("Reading Zarr", "zarr")
    path = Path(path).expanduser().resolve()
    if (path / NOTES).is_dir() and not is_finished(path):
        count = len(list((path / NOTES).glob("*.json")))
        raise ValueError(
            f"{path} is unfinished, with {count} experiment(s) done. The same call to `sample` resumes it."
        )
    if not any((path / name).exists() for name in (".zgroup", "zarr.json")):
        raise ValueError(f"{path} is not a Zarr store: it has no root group.")
    tree = xr.open_datatree(path, engine="zarr", chunks=None, cache=False)
    if FORMAT not in tree.attrs:
        return tree
    require_format(path, tree.attrs[FORMAT], STORE_FORMAT)
    if warn and UNRELIABLE in tree.attrs:
        warnings.warn(f"{path}: {tree.attrs[UNRELIABLE]}", stacklevel=2)
    groups = {name: node.to_dataset() for name, node in tree.children.items()}
    for name, order in tree.attrs[ORDER].items():
        group = groups.pop(name)
        for variable in group.variables.values():
            variable.attrs = {key.removeprefix(_INERT): value for key, value in variable.attrs.items()}
        variables = {key: group.variables[key] for key in [*order, *group.data_vars]}
        groups[name] = xr.Dataset(variables, group.coords, group.attrs)
    return xr.DataTree.from_dict(groups)
