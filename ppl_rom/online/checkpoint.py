"""The data and settings that an `Assimilator` remembers, and the file that holds them with its filter."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import xarray as xr

from ppl_rom.data import dates, tables
from ppl_rom.data.timeline import Timeline
from ppl_rom.formats import ASSIMILATOR_FORMAT, load_tree, save_tree, whole
from ppl_rom.online.engine import Engine
from ppl_rom.online.series import Rows, TracedStep, split_steps
from ppl_rom.program.digest import digests
from ppl_rom.results.labels import storable
from ppl_rom.results.layout import TIME
from ppl_rom.types import FilePath, PyTree

_RECENT = 16  # the number of latest time labels from which the step length is inferred


@dataclass
class Memory:
    """An Assimilator's settings, and all the data that it has been given, with its labels."""

    settings: dict[str, Any]  # as JSON holds them
    constants: dict[str, object]  # arrays with labels are xarray Variables
    labels: xr.Dataset  # the coordinates, and one step of any variables that label sites
    row_dims: dict[str, tuple] = field(default_factory=dict)  # of each series, with time first
    row_attrs: dict[str, dict] = field(default_factory=dict)
    rows: list[Rows] = field(default_factory=list)  # for each step
    times: list = field(default_factory=list)  # plain labels
    time_attrs: dict = field(default_factory=dict)

    def series(self, steps: slice = slice(None)) -> Rows:
        """Join the data of `steps` along time."""
        rows = self.rows[steps]
        return {name: np.concatenate([row[name] for row in rows]) for name in self.row_dims}

    def labelled(self, rows: Rows) -> dict[str, xr.Variable]:
        """Give each series of `rows` the dimensions and attributes that it first came with."""
        return {name: xr.Variable(self.row_dims[name], rows[name], self.row_attrs[name]) for name in rows}

    def recent_times(self) -> np.ndarray:
        """The time labels of the last few steps."""
        return np.array(self.times[-_RECENT:])

    def continued(self, count: int) -> np.ndarray:
        """Extrapolate the time labels to the next `count` steps. Without usable labels, number the steps."""
        recent, ahead, stated = self.recent_times(), np.arange(1, count + 1), self.settings.get("time_step")
        if not len(recent) or dates.kind(recent) == "text":
            return len(self.times) - 1 + ahead
        if step := Timeline([recent], self.time_attrs, stated).step:
            return step.after(recent[-1:], ahead)
        if dates.kind(recent) == "numbers":
            return recent[-1] + ahead * (recent[-1] - recent[-2] if len(recent) > 1 else 1)
        raise ValueError("One date doesn't tell when the next step is. Give the Assimilator time_step=.")


class SavedEngine(NamedTuple):
    """A filter's state and per-step records as read from a file, each pytree as a list of its arrays.

    `agreement.resume` turns it back into a running filter.
    """

    name: str
    state: list[np.ndarray]
    records: list[list[np.ndarray]]
    log_evidence: list[float]
    identity: dict[str, dict]  # of its program; empty before format 3


def frozen(value: object) -> object:
    """Copy a constant that is an array, so that the user's later changes to it have no effect."""
    if isinstance(value, xr.DataArray | xr.Variable):
        return xr.Variable(value.dims, np.array(value.values), value.attrs)
    return np.array(tables.numbers(value, "A constant")) if hasattr(value, "__array__") else value


def plain(value: Any) -> Any:
    """A constant as the model gets it: without labels, and as a Python number if it has no axes."""
    value = value.values if isinstance(value, xr.Variable) else value
    return value.item() if getattr(value, "shape", None) == () else value


def identity(stepper: TracedStep) -> dict[str, dict]:
    """Return hashes that identify the program, and the versions of the libraries that traced it.

    Two programs' hashes can be compared only if those versions are equal.
    """
    versions = {"jax": jax.__version__, "numpyro": numpyro.__version__, "ppl_rom": version("ppl-rom")}
    return {"versions": versions, "digests": digests([(stepper.program, stepper.example)])[0]}


def save(path: FilePath, memory: Memory, running: tuple[TracedStep, Engine] | None) -> None:
    """Write an Assimilator's data and settings to a netCDF file.

    `running` holds the traced program and the filter, once any data has come. The program's hashes and the
    filter's state are then written too.
    """
    constants = memory.constants
    arrays = {name: value for name, value in constants.items() if isinstance(value, np.ndarray | xr.Variable)}
    others = {name: value for name, value in constants.items() if name not in arrays}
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
    if running:
        stepper, engine = running
        groups["/"].attrs |= {"engine": engine.name, "program": json.dumps(identity(stepper))}
        times = dates.packed("step", np.array(memory.times), memory.time_attrs)
        groups |= {
            "series": _dataset(memory.labelled(memory.series())),
            "clock": _dataset({"times": times, "log_evidence": np.array(engine.log_evidence)}),
            "state": _leaves(engine.state),
            "first_record": _leaves(engine.records[0]),
            "records": _leaves(jax.tree.map(lambda *leaves: np.stack(leaves), *engine.records[1:])),
        }
    save_tree(xr.DataTree.from_dict(groups), path, ASSIMILATOR_FORMAT)


def load(path: FilePath) -> tuple[Memory, SavedEngine | None]:
    """Read an Assimilator's data, settings and filter from a file in the present or any earlier format.

    The filter is None if the file was saved before any data had come.
    """
    tree = load_tree(path, ASSIMILATOR_FORMAT)

    def leaves(group: str) -> list[np.ndarray]:
        return [np.asarray(tree[group][f"leaf_{index}"]) for index in range(len(tree[group].data_vars))]

    with whole(path):
        if (precision := tree.attrs["precision"]) != jnp.result_type(float).name:
            raise ValueError(
                f"{path} was saved in {precision}. Call numpyro.enable_x64({precision == 'float64'}) first."
            )
        settings = json.loads(tree.attrs["settings"])
        stored = settings.pop("constants") | dict(tree["constants"].to_dataset().variables)
        constants = {name: frozen(value) for name, value in stored.items()}
        memory = Memory(settings, constants, tree["labels"].to_dataset())
        if not {"series", "clock", "state"} & set(tree.children):
            return memory, None
        series = {str(name): value for name, value in tree["series"].to_dataset().variables.items()}
        for name, value in series.items():
            memory.row_dims[name], memory.row_attrs[name] = value.dims, value.attrs
        times, memory.time_attrs = dates.unpacked(tree["clock"]["times"].variable)
        steps, stacked = range(tree["series"].sizes[TIME]), leaves("records")
        memory.rows = split_steps({name: value.values for name, value in series.items()})
        memory.times = list(times)
        return memory, SavedEngine(
            tree.attrs.get("engine", settings["method"]),
            leaves("state"),
            [leaves("first_record"), *([leaf[t] for leaf in stacked] for t in steps)],
            np.asarray(tree["clock"]["log_evidence"]).tolist(),
            json.loads(tree.attrs.get("program", "{}")),
        )


def _leaves(tree: PyTree) -> xr.Dataset:
    """Store a pytree's arrays by their position in it."""
    return _dataset({f"leaf_{index}": np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(tree))})


def _dataset(arrays: Mapping) -> xr.Dataset:
    return xr.Dataset({name: as_variable(name, array) for name, array in arrays.items()})


def as_variable(name: str, array: np.ndarray | xr.Variable) -> xr.Variable:
    """Make `array` fit for a netCDF file: name any unnamed axes, and drop attributes that it can't hold."""
    if isinstance(array, xr.Variable):
        return xr.Variable(array.dims, array.values, storable(array.attrs))
    return xr.Variable([f"{name}_dim_{axis}" for axis in range(np.ndim(array))], array)
