"""Opening a Zarr store of draws. `ppl_rom.results.store_writer` writes one.

A store is InferenceData in Zarr's format 2, beside a folder `NOTES` that says which experiments are finished,
and for which call. Its root group is written last, so no reader takes an unfinished store for data.
"""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import xarray as xr

from ppl_rom import cf
from ppl_rom.formats import STORE_FORMAT, require_format
from ppl_rom.results import layout
from ppl_rom.results.decoding import decoded
from ppl_rom.types import FilePath

NOTES = "_ppl_rom"

# Attributes of the root.
FORMAT = "ppl_rom_store_format"
ORDER = "variables"  # the order of each group's variables, which Zarr doesn't keep


def agree(first: object, second: Mapping[str, str]) -> bool:
    """Tell whether two sets of hashes, each by its kind, identify the same program. One match suffices."""
    return isinstance(first, Mapping) and any(first.get(kind) == value for kind, value in second.items())


def require_extra(purpose: str, *modules: str) -> None:
    """Raise ImportError, with advice, unless these optional packages are installed."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"{purpose} needs {' and '.join(missing)}: pip install '.[scale]' in ppl_rom's clone."
        )


def is_finished(path: Path) -> bool:
    """Tell whether a store holds all its experiments, and has been made InferenceData."""
    return (path / ".zmetadata").exists()


def open_store(path: FilePath) -> xr.DataTree:
    """Open a finished store, or another tool's Zarr. Values stay on disk until they are read."""
    require_extra("Reading Zarr", "zarr")
    path = Path(path).expanduser().resolve()
    if (path / NOTES).is_dir() and not is_finished(path):
        count = len(list((path / NOTES).glob("*.json")))
        raise ValueError(
            f"{path} is unfinished, with {count} experiment(s) done. The same call to `sample` resumes it."
        )
    if not any((path / name).exists() for name in (".zgroup", "zarr.json")):
        raise ValueError(f"{path} is not a Zarr store: it has no root group.")
    tree = xr.open_datatree(path, engine="zarr", chunks=None, cache=False, **cf.UNDECODED)
    if FORMAT not in tree.attrs:
        return decoded(tree)
    require_format(path, tree.attrs[FORMAT], STORE_FORMAT)
    groups = {name: node.to_dataset() for name, node in decoded(tree).children.items()}
    for name, order in tree.attrs[ORDER].items():
        group = groups.pop(name)
        variables = {key: group.variables[key] for key in [*order, *group.data_vars]}
        groups[name] = xr.Dataset(variables, group.coords, group.attrs)
    if "sample_stats" in groups and layout.RELIABLE not in groups["sample_stats"]:
        groups["sample_stats"] = _with_verdicts(groups["sample_stats"], path)
    return xr.DataTree.from_dict(groups)


def read_notes(path: Path) -> dict[int, dict]:
    """Read the JSON file that a store keeps on each finished experiment, by experiment number, in order."""
    files = sorted((path / NOTES).glob("*.json"), key=lambda file: int(file.stem))
    return {int(file.stem): json.loads(file.read_text()) for file in files}


def _with_verdicts(stats: xr.Dataset, path: Path) -> xr.Dataset:
    """Add to `stats` whether each experiment's draws are reliable, for an older store that lacks this.

    It is read from the failed checks in the JSON file that the store keeps on each experiment.
    """
    passed = xr.Variable(layout.EXPERIMENT, [not note["doubts"] for note in read_notes(path).values()])
    if len(passed) != stats.sizes.get(layout.EXPERIMENT, 1):
        return stats
    return stats.assign({layout.RELIABLE: passed if layout.EXPERIMENT in stats.dims else passed[0]})
