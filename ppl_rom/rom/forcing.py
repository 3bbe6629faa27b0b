"""Check a user's `params` and `inputs`, and line them up with a batch of states."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr

from ppl_rom import cf
from ppl_rom.data.tables import at_labels
from ppl_rom.internals import of_jax
from ppl_rom.program.dynamics import Input, ProgramStep, Spec
from ppl_rom.results.labels import variable_name
from ppl_rom.rom.states import BatchLabels
from ppl_rom.types import Array, Namespace, PyTree


class Forcing(NamedTuple):
    """What a step depends on besides the state: parameters that stay fixed, and inputs that vary in time."""

    params: dict[str, Array]
    inputs: dict[str, Array]

    def at_step(self, index: int | slice | tuple) -> "Forcing":
        """Select the time step or steps `index` from every input, and keep the parameters as they are."""
        return Forcing(self.params, {name: series[index] for name, series in self.inputs.items()})


def arrange(
    transition: ProgramStep,
    batch: BatchLabels,
    steps: int | None,
    params: object,
    inputs: object,
    xp: Namespace,
) -> tuple[Forcing, Forcing]:
    """Check a user's `params` and `inputs`, and split them by whether they differ between the batch's states.

    Returns those that do, with the flattened batch as their first axis, and then the shared ones. Inputs have
    an axis of `steps` in front of their own shape, unless that is None. `xp` is NumPy, or `jax.numpy` for
    values that may be tracers.
    """
    own, shared = Forcing({}, {}), Forcing({}, {})
    time = () if steps is None else (steps,)
    given = _params(transition, params)
    wanted = [(0, name, given[name], transition.specs[name]) for name in given]
    for name, value in inputs_by_name(transition.inputs, inputs).items():
        spec = transition.inputs[name].spec
        wanted.append((1, name, value, Spec((*time, *spec.shape), spec.kind)))
    for part, name, value, spec in wanted:
        value = xp.asarray(_batch_first(value, batch) if isinstance(value, xr.DataArray) else value)
        value = value.astype(spec.dtype) if spec.kind == "f" else value
        outer = value.shape[: max(value.ndim - len(spec.shape), 0)]
        if value.shape[len(outer) :] != spec.shape or (outer and not _broadcasts(outer, batch.shape)):
            each = " (one for each step)" if part == 1 and time else ""
            raise ValueError(
                f"{name!r} has shape {value.shape}, but needs {spec.shape}{each}, with the batch shape "
                f"{batch.shape} in front if it differs between states."
            )
        if outer:
            spread = xp.broadcast_to(value, (*batch.shape, *spec.shape))
            own[part][name] = spread.reshape(prod(batch.shape), *spec.shape)
        else:
            shared[part][name] = value
    return own, shared


def known_specs(transition: ProgramStep) -> list[tuple[int, str, Spec]]:
    """List the step's required parameters and then its inputs, each as (0 or 1, name, shape and type).

    The number is 0 for a parameter and 1 for an input, which is its position in a `Forcing`.
    """
    params = [(0, name, transition.specs[name]) for name in transition.required]
    return params + [(1, name, each.spec) for name, each in transition.inputs.items()]


def known_values(
    transition: ProgramStep, own: Forcing, shared: Forcing, count: int, steps: int | None, xp: Namespace
) -> Array:
    """Concatenate the required parameters and the inputs into one vector for each state and step.

    `own` and `shared` are as `arrange` returns them for `count` states. With K values in all, the result is
    (count, steps, K), or (count, K) if `steps` is None.
    """
    outer = (count,) if steps is None else (count, steps)
    zeros, columns = xp.zeros((*outer, 1)), []
    for part, name, spec in known_specs(transition):
        values = own[part][name] if name in own[part] else shared[part][name][None]
        length = steps if part else 1  # a parameter is the same at every step
        time = () if steps is None else (length,)
        columns.append(values.reshape(len(values), *time, prod(spec.shape)) + zeros)
    if len(columns) == 1:
        return columns[0]
    return xp.concatenate([zeros[..., :0], *columns], axis=-1)


def overridden(transition: ProgramStep, params: object) -> list[str]:
    """Name the program's arguments, stored in the ROM, to which `params` gives another or a traced value."""
    if not transition.stored:
        return []

    def differs(value: PyTree, stored: np.ndarray) -> bool:
        if any(isinstance(leaf, of_jax.Tracer) for leaf in jax.tree.leaves(value)):
            return True
        values = np.asarray(value, stored.dtype if stored.dtype.kind == "f" else None)
        return not np.array_equal(values, stored, equal_nan=True)

    given = _params(transition, params)
    names = [name for name in transition.traced if name in given and name in transition.stored]
    return [name for name in names if differs(given[name], transition.stored[name])]


def refuse_missing(transition: ProgramStep, params: object, inputs: object) -> None:
    """Raise ValueError if a parameter or an input isn't finite.

    Call this only once a forecast has come out NaN, since a program may mask the NaN in what it is given.
    """
    given = {"parameter": _params(transition, params), "input": inputs_by_name(transition.inputs, inputs)}
    for what, values in given.items():
        for name, value in values.items():
            if not np.isfinite(np.asarray(value, complex)).all():
                raise ValueError(
                    f"The {what} {name!r} holds NaN or inf, so the forecast would be NaN. Fill it in."
                )


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def _batch_first(value: xr.DataArray, batch: BatchLabels) -> np.ndarray:
    """Match a labelled value's batch dims to the states' by name and by label, and move them to the front."""
    if not cf.PACKING.isdisjoint(value.attrs):
        value = value.copy(False, cf.unpacked(value.variable).values)
    if not set(value.dims) & set(batch.dims):
        return value.values
    value = at_labels(value, batch.dims, batch.coords)
    absent = [dim for dim in batch.dims if dim not in value.dims]
    return value.expand_dims(absent).transpose(*batch.dims, ...).values


def _params(transition: ProgramStep, params: object) -> dict[str, object]:
    """Pick the parameters that the step uses. A Dataset may hold others too, as a posterior group does."""
    params = {} if params is None else params
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict or a Dataset, by site name: {transition.required}.")
    if type(params) is dict and list(params) == transition.required:  # the usual case, without the search
        return params
    scoped = {variable_name(name): name for name in transition.specs}
    given = {scoped.get(key, key): params[key] for key in params}
    if missing := [name for name in transition.required if name not in given]:
        raise ValueError(f"The program's step depends on {missing}: pass params={{{missing[0]!r}: ...}}.")
    known = [*transition.required, *transition.stored]
    settable = [name for name in known if name not in transition.concrete]
    harmless = {*settable, *transition.traced, *transition.sites}
    if not isinstance(params, xr.Dataset) and (unknown := [name for name in given if name not in harmless]):
        raise ValueError(f"params can't set {unknown}. This ROM's step takes {settable}.")
    return {name: given[name] for name in settable if name in given}


def inputs_by_name(wanted: Mapping[str, Input], given: object) -> dict[str, object]:
    """Return the user's value for each of the `wanted` inputs, by name, or raise ValueError.

    They may be `given` by name, in the structure of the scan's xs, or as a bare array if there is only one.
    """
    if not wanted:
        if given is None or (isinstance(given, Mapping) and not given):
            return {}
        raise ValueError("The program's step takes no inputs: it doesn't depend on the scan's xs.")
    found = {name: _find(name, each, given, alone=len(wanted) == 1) for name, each in wanted.items()}
    if missing := {name: wanted[name].spec.shape for name, value in found.items() if value is None}:
        raise ValueError(
            f"The program's step depends on the inputs {missing} (name: shape at one step). "
            f"Pass inputs={{{next(iter(missing))!r}: ...}}, with a value for each step."
        )
    return found


def _find(name: str, wanted: Input, given: object, alone: bool) -> object:
    """Find one input among those `given`, or return None."""
    if isinstance(given, Mapping) and name in given:
        return given[name]
    if wanted.parameters:
        raise ValueError(
            f"The program computes the scan's input {name} from {list(wanted.parameters)} before the scan, "
            f"and a ROM repeats only the step. Pass the computed values as inputs={{{name!r}: ...}}, or move "
            "that computation into the step."
        )
    if not isinstance(given, Mapping | tuple):
        return given if alone else None
    part: PyTree = given
    try:
        for key in wanted.path or [name]:
            part = part[key] if isinstance(part, Mapping) or isinstance(key, int) else getattr(part, key)
    except (KeyError, IndexError, AttributeError, TypeError):
        return None
    return part
