"""All that an `Assimilator` remembers, and its file."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import xarray as xr

from ppl_rom.data import tables
from ppl_rom.data import times as clock
from ppl_rom.files import load_tree, save_tree, whole
from ppl_rom.online.engine import Track
from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.program.digest import digests
from ppl_rom.results.labels import storable
from ppl_rom.results.layout import TIME

_KIND, _VERSION = "Assimilator", 3
_RECENT = 16  # so many steps show the pace of the times


@dataclass(frozen=True)
class Memory:
    settings: dict[str, Any]  # as JSON holds them
    constants: dict[str, Any]  # arrays are xarray Variables
    labels: xr.Dataset  # see `Batch`
    row_dims: dict[str, Any] = field(default_factory=dict)
    row_attrs: dict[str, Any] = field(default_factory=dict)
    rows: list[Rows] = field(default_factory=list)  # for each step
    times: list[Any] = field(default_factory=list)  # plain labels
    time_attrs: dict[str, Any] = field(default_factory=dict)
    track: Track | None = None  # from the first step on

    def series(self, steps: slice = slice(None)) -> Rows:
        rows = self.rows[steps]
        return {name: np.concatenate([row[name] for row in rows]) for name in self.row_dims}

    def recent_times(self) -> np.ndarray:
        return np.array(self.times[-_RECENT:])

    def continued(self, count: int) -> np.ndarray:
        """The next `count` labels, at the usual pace; or else the steps' numbers."""
        recent, ahead, stated = self.recent_times(), np.arange(1, count + 1), self.settings.get("time_step")
        if not len(recent) or clock.kind(recent) == "text":
            return len(self.times) - 1 + ahead
        if step := clock.step_of([recent], self.time_attrs, None if stated == clock.ROW else stated):
            return step.after(recent[-1:], ahead)
        if clock.kind(recent) == "numbers":
            return recent[-1] + ahead * (recent[-1] - recent[-2] if len(recent) > 1 else 1)
        raise ValueError("One date doesn't tell when the next step is. Give the Assimilator time_step=.")


def frozen(value: Any) -> Any:
    """A constant as it is kept: a copy of an array, which later changes by the user don't reach."""
    if isinstance(value, xr.DataArray | xr.Variable):
        return xr.Variable(value.dims, np.array(value.values), value.attrs)
    return np.array(tables.numbers(value, "A constant")) if hasattr(value, "__array__") else value


def plain(value: Any) -> Any:
    """A constant as the model gets it."""
    value = value.values if isinstance(value, xr.Variable) else value
    return value.item() if getattr(value, "shape", None) == () else value


def same(kept: Any, value: xr.Variable) -> bool:
    return np.array_equal(plain(kept), value.values, equal_nan=value.dtype.kind == "f")


def identity(stepper: TracedStep) -> dict[str, Any]:
    """The program's digests, which can be compared only between the same versions of what traces it."""
    versions = {"jax": jax.__version__, "numpyro": numpyro.__version__, "ppl_rom": version("ppl-rom")}
    return {"versions": versions, "digests": digests([(stepper.program, stepper.example)])[0]}


def save(memory: Memory, stepper: TracedStep | None, path: str | os.PathLike) -> None:
    arrays = {
        name: value for name, value in memory.constants.items() if isinstance(value, np.ndarray | xr.Variable)
    }
    others = {name: value for name, value in memory.constants.items() if name not in arrays}
    try:
        described = json.dumps(memory.settings | {"constants": others})
    except TypeError:
        raise TypeError(
            f"Among the constants {list(others)} is an object that a file can't hold. Bind it to the model "
            "instead, with functools.partial."
        ) from None
    groups = {
        "/": xr.Dataset(attrs={"settings": described, "precision": jnp.result_type(float).name}),
        "constants": _dataset(arrays),
        "labels": _dataset(memory.labels.variables).set_coords(memory.labels.coords).drop_encoding(),
    }
    if stepper and (track := memory.track):
        groups["/"].attrs |= {"engine": track.engine, "program": json.dumps(identity(stepper))}
        series = {
            name: xr.Variable(memory.row_dims[name], values, memory.row_attrs[name])
            for name, values in memory.series().items()
        }
        groups |= {
            "series": _dataset(series),
            "clock": _dataset(
                {
                    "times": clock.packed("step", np.array(memory.times), memory.time_attrs),
                    "log_evidence": np.array(track.log_evidence),
                }
            ),
            "state": _leaves(track.state),
            "first_record": _leaves(track.records[0]),
            "records": _leaves(jax.tree.map(lambda *leaves: np.stack(leaves), *track.records[1:])),
        }
    save_tree(xr.DataTree.from_dict(groups), path, _KIND, _VERSION)


def load(path: str | os.PathLike) -> tuple[Memory, dict[str, Any]]:
    """The saved memory, and its program's `identity`, which is empty before format 3.

    Its track's state and records are lists of leaves until they are `restore`d.
    """
    tree = load_tree(path, _KIND, _VERSION)
    with whole(path):
        return _from_tree(tree, path), json.loads(tree.attrs.get("program", "{}"))


def _from_tree(tree: Any, path: str | os.PathLike) -> Memory:
    if (precision := tree.attrs["precision"]) != jnp.result_type(float).name:
        raise ValueError(
            f"{path} was saved in {precision}. Call numpyro.enable_x64({precision == 'float64'}) first."
        )
    settings = json.loads(tree.attrs["settings"])
    constants = settings.pop("constants") | dict(tree["constants"].to_dataset().variables)
    memory = Memory(
        settings, {name: frozen(value) for name, value in constants.items()}, tree["labels"].to_dataset()
    )
    if not {"series", "clock", "state"} & set(tree.children):
        return memory
    series = {str(name): value for name, value in tree["series"].to_dataset().variables.items()}
    state, first, records = (
        [tree[group][f"leaf_{index}"].values for index in range(len(tree[group].data_vars))]
        for group in ("state", "first_record", "records")
    )
    steps = range(tree["series"].sizes[TIME])
    times, time_attrs = clock.unpacked(tree["clock"]["times"].variable)
    return replace(
        memory,
        row_dims={name: value.dims for name, value in series.items()},
        row_attrs={name: value.attrs for name, value in series.items()},
        rows=[{name: value.values[t : t + 1] for name, value in series.items()} for t in steps],
        times=list(times),
        time_attrs=time_attrs,
        track=Track(
            tree.attrs.get("engine", settings["method"]),
            state,
            [first, *([leaf[t] for leaf in records] for t in steps)],
            tree["clock"]["log_evidence"].values.tolist(),
        ),
    )


def restore(saved: Track, replayed: Track) -> Track | None:
    """`saved` with the pytrees of `replayed`, which has redone its first steps. None if they don't fit."""
    pairs = list(zip(saved.records[:2], replayed.records[:2], strict=True))
    if len(saved.state) != len(jax.tree.leaves(replayed.state)) or any(
        [leaf.shape for leaf in old] != [leaf.shape for leaf in jax.tree.leaves(new)] for old, new in pairs
    ):
        return None
    trees = replayed.state, *replayed.records[:2]
    state, first, step = (partial(jax.tree.unflatten, jax.tree.structure(tree)) for tree in trees)
    records = [first(saved.records[0]), *map(step, saved.records[1:])]
    return saved._replace(state=state(saved.state), records=records)


def _leaves(tree: Any) -> xr.Dataset:
    return _dataset({f"leaf_{index}": np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(tree))})


def _dataset(arrays: Any) -> xr.Dataset:
    return xr.Dataset({name: as_variable(name, array) for name, array in arrays.items()})


def as_variable(name: str, array: Any) -> xr.Variable:
    if isinstance(array, xr.Variable):
        return xr.Variable(array.dims, array.values, storable(array.attrs))
    return xr.Variable([f"{name}_dim_{axis}" for axis in range(np.ndim(array))], array)
