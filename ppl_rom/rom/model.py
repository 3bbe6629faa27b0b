"""The reduced model that users hold: labels and input checks around a basis and its dynamics."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.memory import require_memory
from ppl_rom.rom import traced
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.dmd.dynamics import follow, spectrum
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.states import NO_BATCH, BatchLabels, State, StateLayout
from ppl_rom.rom.storage import Parts, load_parts, save_parts
from ppl_rom.rom.summary import Summary
from ppl_rom.rom.validation.bands import ErrorModel
from ppl_rom.rom.validation.ensembles import pool, refuse_weighted

BANDS = ("lower", "center", "upper")


@dataclass(frozen=True, repr=False, eq=False)
class ROM:
    """A reduced model, made by `build_rom` or `load_rom`.

    A state is a DataArray or a plain array for one variable, and a Dataset or a dict for several. Batch axes
    may come in front of it. States come back labelled, in the dtype of the draws.
    """

    _layout: StateLayout
    _basis: Basis
    _dynamics: Dynamics | None
    _clock: Clock
    _summary: Summary
    _errors: ErrorModel | None

    @property
    def method(self) -> str:
        """The `method` that `build_rom` used."""
        return self._summary.data.attrs["method"]

    @property
    def rank(self) -> int:
        """The number of modes."""
        return len(self._basis.modes)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names that `predict` needs in `params`."""
        return tuple(self._transition.required) if self._transition else ()

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names that `predict` needs in `inputs`."""
        return tuple(self._transition.inputs) if self._transition else ()

    @property
    def basis(self) -> State:
        """The modes, with dims (mode, *state); orthonormal in the ROM's inner product."""
        return self._layout.unflatten(self._basis.modes, self._with_modes(NO_BATCH))

    @property
    def center(self) -> State:
        """The state whose reduced coordinates are zero."""
        return self._layout.unflatten(self._basis.center)

    @property
    def eigenvalues(self) -> xr.DataArray:
        """DMD's eigenvalues, complex and per time step, by falling modulus."""
        modes = self._with_modes(NO_BATCH)
        return xr.DataArray(self._spectrum()[0], modes.coords, modes.dims, "eigenvalues")

    @property
    def modes(self) -> State:
        """DMD's modes: the eigenvectors that go with `eigenvalues`, complex and of unit norm."""
        return self._layout.unflatten(self._spectrum()[1] @ self._basis.modes, self._with_modes(NO_BATCH))

    def encode(self, x: Any) -> Any:
        """Reduced coordinates, (*batch, mode): labelled if `x` is. JAX may trace `x`."""
        if traced.is_traced(x):
            return self._basis.encode(traced.flatten(self._layout, x))
        states, batch = self._layout.flatten(x)
        batch = self._with_modes(batch)
        reduced = self._basis.encode(states).reshape(batch.shape)
        if isinstance(x, xr.DataArray | xr.Dataset):
            return xr.DataArray(reduced, batch.coords, batch.dims)
        return reduced

    def decode(self, z: Any) -> State:
        """The states, (*batch, *state), that reduced coordinates (*batch, mode) stand for."""
        if traced.is_traced(z):
            raise TypeError("decode labels its result, which JAX can't trace. Use rom.lift(z).")
        return self._expand(*self._reduced(z))

    def lift(self, z: Any) -> Any:
        """`decode` as a pure JAX function: a plain array, or a dict of them for several variables."""
        self._check_reduced(np.shape(z))
        return traced.unflatten(self._layout, self._basis.decode(traced.as_jax(z)))

    def project(self, x: Any) -> State:
        """The nearest states that the basis can express."""
        states, batch = self._layout.flatten(x)
        return self._expand(self._basis.encode(states), batch)

    def predict(self, x0: Any, steps: int, *, params: Mapping | None = None, inputs: Any = None) -> State:
        """The states 1 to `steps` steps after `x0`, with dims (*batch, time, *state).

        `params` holds, by name, the sites and arguments that the step depends on: one value, or one for each
        start. `inputs` holds the known inputs, one for each step. If they and `x0` are labelled in time, the
        rows are picked by label, from a series of any length.
        """
        _check_steps(steps)
        dynamics = self._require_dynamics()
        states, batch = self._layout.flatten(x0)
        self._require_memory(len(states) * steps)
        inputs = self._rows_of(inputs, batch, steps)
        reduced = follow(dynamics, self._basis, states, batch, steps, params, inputs)
        self._refuse_missing(reduced, params, inputs)
        return self._expand(reduced, self._clock.ahead(batch, steps))

    def bands(
        self, x0: Any, steps: int, *, prob: float = 0.9, params: Mapping | None = None, inputs: Any = None
    ) -> State:
        """Where the true states lie with probability `prob`, cell by cell: (band, *batch, time, *state).

        `band` is "lower", "center" and "upper". The bands carry the error of the operator and of the
        truncation, as seen on held-out draws. Draws of the start or of `params`, along the dims "chain",
        "draw" or "sample", are pooled, which adds their uncertainty. The coordinate `calibrated` is False
        past the longest held-out roll-out, where the error is extrapolated.
        """
        _check_steps(steps)
        if not (isinstance(prob, Real) and 0 < prob < 1):
            raise ValueError(f"prob is a probability, so in (0, 1); not {prob!r}.")
        dynamics, errors = self._require_dynamics(), self._errors
        if errors is None:
            raise ValueError(
                "This ROM has no held-out errors to make bands of: it was truncated, saved in format 1, or "
                "built from too few snapshots. Build it again at this rank, from two or more trajectories."
            )
        refuse_weighted(x0, params)
        starts, batch = self._layout.flatten(x0)
        inputs = self._rows_of(inputs, batch, steps)
        given = [each.values() if isinstance(each, Mapping) else [each] for each in (params, inputs)]
        starts, batch, groups = pool(starts, batch, [*given[0], *given[1]])
        self._require_memory(6 * len(starts) * steps)
        paths = follow(
            dynamics, self._basis, starts.reshape(-1, starts.shape[-1]), batch, steps, params, inputs
        )
        self._refuse_missing(paths, params, inputs)
        paths = paths.reshape(*starts.shape[:2], steps, self.rank)
        with np.errstate(over="ignore", invalid="ignore"):
            bands = [errors.band(self._basis, *each, prob) for each in zip(starts, paths, strict=True)]
        ahead = self._clock.ahead(groups, steps)
        calibrated = (ahead.dims[-1], np.arange(steps) < errors.leads[-1])
        labels = {**ahead.coords, "band": list(BANDS), "calibrated": calibrated}
        ahead = BatchLabels(
            ("band", *ahead.dims), (len(BANDS), *ahead.shape), xr.Dataset(coords=labels).coords
        )
        return self._layout.unflatten(np.stack(bands, axis=1).reshape(-1, starts.shape[-1]), ahead)

    def roll_out(self, z0: Any, steps: int, *, params: Mapping | None = None, inputs: Any = None) -> Any:
        """`predict` in reduced coordinates, (*batch, time, mode): labelled if `z0` is."""
        _check_steps(steps)
        dynamics = self._require_dynamics()
        if labelled := isinstance(z0, xr.DataArray):
            starts, batch = self._reduced(z0)
        else:
            starts = np.asarray(z0)
            self._check_reduced(starts.shape)
            batch = BatchLabels(tuple(range(starts.ndim - 1)), starts.shape[:-1], {})
        require_memory(
            16 * starts.size * steps, f"{steps:,} steps", "Ask for fewer starts or steps at a time."
        )
        inputs = self._rows_of(inputs, batch, steps)
        path = dynamics.roll_out(starts.reshape(-1, self.rank), batch, steps, params, inputs)
        self._refuse_missing(path, params, inputs)
        path = path.reshape(*batch.shape, steps, self.rank)
        if not labelled:
            return path
        batch = self._with_modes(self._clock.ahead(batch, steps))
        return xr.DataArray(path, batch.coords, batch.dims)

    def step(self, z: Any, params: Mapping | None = None, inputs: Any = None) -> Any:
        """One step of reduced states (..., k): a pure JAX function, for `jit`, `vmap` and `grad`."""
        z = traced.as_jax(z)
        self._check_reduced(z.shape)
        return self._require_dynamics().step(z, params, inputs)

    def truncate(self, rank: int) -> "ROM":
        """The ROM on the first `rank` modes, with no new pass over the draws. It has no `bands`."""
        if not isinstance(rank, Integral) or not 1 <= rank <= self.rank:
            raise ValueError(f"rank must be an integer from 1 to {self.rank}, not {rank!r}.")
        if rank == self.rank:
            return self
        basis = self._basis.truncate(rank)
        dynamics = self._dynamics and self._dynamics.with_basis(basis)
        summary = self._summary.truncate(rank)
        return replace(self, _basis=basis, _dynamics=dynamics, _summary=summary, _errors=None)

    def summary(self) -> Summary:
        """The diagnostics that were computed when the ROM was built."""
        return Summary(self._summary.data.copy(deep=True))

    def save(self, path: str | os.PathLike) -> None:
        """Write the ROM to a netCDF file, which holds no draws, no observations and no code."""
        save_parts(Parts(*vars(self).values()), path)

    def __repr__(self) -> str:
        return f"<ROM: {self._describe()}>"

    def _repr_html_(self) -> str:
        return self._summary.to_html(f"ROM: {self._describe()}", brief=True)

    @property
    def _transition(self) -> Any:
        """What the step takes, if it takes params or inputs."""
        return getattr(self._dynamics, "transition", None)

    def _describe(self) -> str:
        fields = (f"{name}{dict(field.template.sizes)}" for name, field in self._layout.fields.items())
        needs = ", ".join((*self.parameters, *self.inputs))
        return f"{self.method}, rank {self.rank}, of {', '.join(fields)}" + f", given {needs}" * bool(needs)

    def _reduced(self, z: Any) -> tuple[np.ndarray, BatchLabels]:
        """A user's reduced coordinates as (B, k), with the labels of their batch axes."""
        z = z if isinstance(z, xr.DataArray) else xr.DataArray(np.asarray(z))
        z = z.transpose(..., self._layout.mode_dim, missing_dims="ignore")
        self._check_reduced(z.shape)
        return z.values.reshape(-1, self.rank), BatchLabels.of(z, z.dims[-1:])

    def _rows_of(self, inputs: Any, batch: BatchLabels, steps: int) -> Any:
        transition = None if inputs is None else self._transition
        if not (transition and transition.inputs):
            return inputs
        from ppl_rom.rom.inputs import Timetable  # POD and DMD don't wait for JAX to load

        lead = self._summary.data.variables.get("input_lead")
        timetable = Timetable(self._clock, batch, steps, None if lead is None else int(lead.values))
        return timetable.pick(transition.inputs, inputs)

    def _refuse_missing(self, paths: np.ndarray, params: Any, inputs: Any) -> None:
        transition = self._transition
        if transition and (params is not None or inputs is not None) and not np.isfinite(paths[:, -1]).all():
            from ppl_rom.rom.forcing import refuse_missing

            refuse_missing(transition, params, inputs)

    def _with_modes(self, batch: BatchLabels) -> BatchLabels:
        return batch.then(self._layout.mode_dim, self.rank, np.arange(self.rank))

    def _expand(self, reduced: np.ndarray, batch: BatchLabels) -> State:
        """Decode straight into each field's output, which is the only large array."""
        self._require_memory(prod(batch.shape))
        reduced, arrays = reduced.reshape(-1, self.rank), []
        for field in self._layout.fields.values():
            dtype = field.template.dtype
            rows = reduced.astype(dtype) @ field.scatter(self._basis.modes).astype(dtype)
            if self._basis.center.any():
                rows += field.scatter(self._basis.center[None]).astype(dtype)
            arrays.append(field.label(rows, batch))
        return self._layout.collect(arrays)

    def _require_memory(self, count: int) -> None:
        each = sum(field.template.nbytes for field in self._layout.fields.values()) + 16 * self.rank
        require_memory(count * each, f"{count:,} states", "Ask for fewer starts or steps at a time.")

    def _check_reduced(self, shape: tuple[int, ...]) -> None:
        if shape[-1:] != (self.rank,):
            raise ValueError(f"z has shape {shape}, which must end in the ROM's rank, {self.rank}.")

    def _require_dynamics(self) -> Dynamics:
        if self._dynamics is None:
            raise ValueError("method='pod' gives a basis alone. To predict, use method='dmd' or pass model=.")
        return self._dynamics

    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        matrix = getattr(self._dynamics, "matrix", None) if self.method == "dmd" else None
        if matrix is None:
            raise ValueError(f"Only method='dmd' has eigenvalues and modes; this ROM is {self.method!r}.")
        return spectrum(matrix)


def load_rom(path: str | os.PathLike, model: Callable | None = None) -> ROM:
    """Read what `ROM.save` wrote. `model` is for an exact Galerkin projection, which calls the program."""
    return ROM(*load_parts(path, model))


def _check_steps(steps: int) -> None:
    if not isinstance(steps, Integral) or steps < 1:
        raise ValueError(f"steps must be a positive integer, not {steps!r}.")
