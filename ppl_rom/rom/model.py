"""The reduced model that users hold: labels and input checks around a basis and its dynamics."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ppl_rom.formats import ROM_FORMAT, load_tree, save_tree, whole
from ppl_rom.memory import require_memory
from ppl_rom.rom import traced
from ppl_rom.rom.dmd.dynamics import follow, spectrum
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.states import NO_BATCH, BatchLabels, State
from ppl_rom.rom.storage import RomParts
from ppl_rom.rom.summary import Summary
from ppl_rom.rom.validation.ensembles import pool, refuse_weighted
from ppl_rom.types import Array, FilePath, Model

if TYPE_CHECKING:
    from ppl_rom.program.dynamics import ProgramStep

BANDS = ("lower", "center", "upper")
_ASK_FOR_LESS = "Ask for fewer starts or steps at a time."


class ROM(RomParts):
    """A reduced model, made by `build_rom` or `load_rom`.

    A state is a DataArray or a plain array for one variable, and a Dataset or a dict for several. Batch axes
    may come in front of it. States come back labelled, in the dtype of the draws.
    """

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
        return self._label_reduced(self._spectrum()[0], NO_BATCH).rename("eigenvalues")

    @property
    def modes(self) -> State:
        """DMD's modes: the eigenvectors that go with `eigenvalues`, complex and of unit norm."""
        return self._layout.unflatten(self._spectrum()[1] @ self._basis.modes, self._with_modes(NO_BATCH))

    def encode(self, x: ArrayLike | Mapping) -> Array | xr.DataArray:
        """Give the reduced coordinates (*batch, mode) of states, labelled if `x` is. JAX may trace `x`."""
        if traced.is_traced(x):
            return self._basis.encode(traced.flatten(self._layout, x))
        states, batch = self._layout.flatten(x)
        reduced = self._basis.encode(states).reshape(*batch.shape, self.rank)
        return self._label_reduced(reduced, batch) if isinstance(x, State) else reduced

    def decode(self, z: ArrayLike) -> State:
        """Give the states (*batch, *state) that reduced coordinates (*batch, mode) stand for."""
        if traced.is_traced(z):
            raise TypeError("decode labels its result, which JAX can't trace. Use rom.lift(z).")
        return self._expand(*self._reduced(z))

    def lift(self, z: ArrayLike) -> Array | Mapping[str, Array]:
        """Reconstruct full states from reduced coordinates (*batch, mode), as a pure JAX function.

        Unlike `decode`, it returns a plain array, or a dict of them for several variables.
        """
        self._check_reduced(np.shape(z))
        return traced.unflatten(self._layout, self._basis.decode(traced.as_jax(z)))

    def project(self, x: object) -> State:
        """Give the nearest states that the basis can express."""
        states, batch = self._layout.flatten(x)
        return self._expand(self._basis.encode(states), batch)

    def predict(
        self, x0: object, steps: int, *, params: Mapping | None = None, inputs: object = None
    ) -> State:
        """Predict the states 1 to `steps` steps after `x0`, with dims (*batch, time, *state).

        `params` holds, by name, the sites and arguments that the step depends on: one value, or one for each
        start. `inputs` holds the known inputs, one for each step. If they and `x0` are labelled in time, the
        rows are picked by label, from a series of any length.
        """
        dynamics = self._require_dynamics(steps)
        states, batch = self._layout.flatten(x0)
        self._require_memory(len(states) * steps)
        inputs = self._rows_of(inputs, batch, steps)
        reduced = follow(dynamics, self._basis, states, batch, steps, params, inputs)
        self._refuse_missing(reduced, params, inputs)
        return self._expand(reduced, self._clock.ahead(batch, steps))

    def bands(
        self,
        x0: object,
        steps: int,
        *,
        prob: float = 0.9,
        params: Mapping | None = None,
        inputs: object = None,
    ) -> State:
        """Forecast intervals that hold the true state with probability `prob`: (band, *batch, time, *state).

        The probability holds cell by cell. `band` is "lower", "center" and "upper". The bands carry the error
        of the operator and of the truncation, as seen on held-out draws. Draws of the start or of `params`,
        along the dims "chain", "draw" or "sample", are pooled, which adds their uncertainty. The coordinate
        `calibrated` is False past the longest held-out roll-out, where the error is extrapolated.
        """
        if not (isinstance(prob, Real) and 0 < prob < 1):
            raise ValueError(f"prob is a probability, so in (0, 1); not {prob!r}.")
        dynamics = self._require_dynamics(steps)
        if (errors := self._errors) is None:
            raise ValueError(
                "This ROM has no held-out errors to make bands of: it was truncated, saved in format 1, or "
                "built from too few snapshots. Build it again at this rank, from two or more trajectories."
            )
        refuse_weighted(x0, params)
        starts, batch = self._layout.flatten(x0)
        inputs = self._rows_of(inputs, batch, steps)
        given = [part for each in (params, inputs) if isinstance(each, Mapping) for part in each.values()]
        starts, batch, groups = pool(starts, batch, [*given, inputs])
        self._require_memory(6 * len(starts) * steps)
        size = self._layout.size
        paths = follow(dynamics, self._basis, starts.reshape(-1, size), batch, steps, params, inputs)
        self._refuse_missing(paths, params, inputs)
        paths = paths.reshape(*starts.shape[:2], steps, self.rank)
        with np.errstate(over="ignore", invalid="ignore"):
            bands = [errors.band(self._basis, *each, prob) for each in zip(starts, paths, strict=True)]
        ahead = self._clock.ahead(groups, steps)
        calibrated = (ahead.dims[-1], np.arange(steps) < errors.leads[-1])
        coords = xr.Dataset(coords={**ahead.coords, "band": list(BANDS), "calibrated": calibrated}).coords
        labels = BatchLabels(("band", *ahead.dims), (len(BANDS), *ahead.shape), coords)
        return self._layout.unflatten(np.stack(bands, axis=1), labels)

    def roll_out(
        self, z0: ArrayLike, steps: int, *, params: Mapping | None = None, inputs: object = None
    ) -> Array | xr.DataArray:
        """Predict in reduced coordinates, (*batch, time, mode), labelled if `z0` is."""
        dynamics = self._require_dynamics(steps)
        if isinstance(z0, xr.DataArray):
            starts, batch = self._reduced(z0)
        else:  # labelling would take longer than a short roll-out
            starts = np.asarray(z0)
            self._check_reduced(starts.shape)
            batch = BatchLabels.unlabelled(starts.shape[:-1])
        require_memory(16 * starts.size * steps, f"{steps:,} steps", _ASK_FOR_LESS)
        inputs = self._rows_of(inputs, batch, steps)
        path = dynamics.roll_out(starts.reshape(-1, self.rank), batch, steps, params, inputs)
        self._refuse_missing(path, params, inputs)
        if isinstance(z0, xr.DataArray):
            return self._label_reduced(path, self._clock.ahead(batch, steps))
        return path.reshape(*batch.shape, steps, self.rank)

    def step(self, z: ArrayLike, params: Mapping | None = None, inputs: object = None) -> Array:
        """Step reduced states (..., k) once. This is a pure JAX function, for `jit`, `vmap` and `grad`."""
        z = traced.as_jax(z)
        self._check_reduced(z.shape)
        return self._require_dynamics().step(z, params, inputs)

    def truncate(self, rank: int) -> "ROM":
        """Give the ROM on the first `rank` modes, with no new pass over the draws. It has no `bands`."""
        if not isinstance(rank, Integral) or not 1 <= rank <= self.rank:
            raise ValueError(f"rank must be an integer from 1 to {self.rank}, not {rank!r}.")
        if rank == self.rank:
            return self
        basis = self._basis.truncate(rank)
        dynamics = self._dynamics and self._dynamics.with_basis(basis)
        summary = self._summary.truncate(rank)
        return replace(self, _basis=basis, _dynamics=dynamics, _summary=summary, _errors=None)

    def summary(self) -> Summary:
        """Give the diagnostics that were computed when the ROM was built."""
        return Summary(self._summary.data.copy(deep=True))

    def save(self, path: FilePath) -> None:
        """Write the ROM to a netCDF file, which holds no draws, no observations and no code."""
        save_tree(self._to_tree(), path, ROM_FORMAT)

    def __repr__(self) -> str:
        return f"<ROM: {self._describe()}>"

    def _repr_html_(self) -> str:
        return self._summary.to_html(f"ROM: {self._describe()}", brief=True)

    @property
    def _transition(self) -> "ProgramStep | None":
        """The description of the params and inputs that the step takes, if it takes any."""
        return getattr(self._dynamics, "transition", None)

    def _describe(self) -> str:
        fields = (f"{name}{dict(field.template.sizes)}" for name, field in self._layout.fields.items())
        text = f"{self.method}, rank {self.rank}, of {', '.join(fields)}"
        needs = ", ".join((*self.parameters, *self.inputs))
        return f"{text}, given {needs}" if needs else text

    def _reduced(self, z: ArrayLike) -> tuple[np.ndarray, BatchLabels]:
        """Flatten a user's reduced coordinates to (B, k), and give the labels of their batch axes."""
        array = z if isinstance(z, xr.DataArray) else xr.DataArray(np.asarray(z))
        array = array.transpose(..., self._layout.mode_dim, missing_dims="ignore")
        self._check_reduced(array.shape)
        return array.values.reshape(-1, self.rank), BatchLabels.of(array, array.dims[-1:])

    def _label_reduced(self, reduced: Array, batch: BatchLabels) -> xr.DataArray:
        batch = self._with_modes(batch)
        return xr.DataArray(reduced.reshape(batch.shape), batch.coords, batch.dims)

    def _rows_of(self, inputs: object, batch: BatchLabels, steps: int) -> object:
        """Pick the rows of the inputs that drive the `steps` after each start, by their time labels."""
        transition = None if inputs is None else self._transition
        if not (transition and transition.inputs):
            return inputs
        from ppl_rom.rom.inputs import Timetable  # POD and DMD don't wait for JAX to load

        lead = self._summary.data.variables.get("input_lead")
        timetable = Timetable(self._clock, batch, steps, None if lead is None else int(lead.values))
        return timetable.pick(transition.inputs, inputs)

    def _refuse_missing(self, paths: np.ndarray, params: Mapping | None, inputs: object) -> None:
        """Raise if the `paths` aren't finite because a parameter or an input isn't."""
        given = params is not None or inputs is not None
        if given and self._transition and not np.isfinite(paths[:, -1]).all():
            from ppl_rom.rom.forcing import refuse_missing

            refuse_missing(self._transition, params, inputs)

    def _with_modes(self, batch: BatchLabels) -> BatchLabels:
        return batch.then(self._layout.mode_dim, self.rank, np.arange(self.rank))

    def _expand(self, reduced: np.ndarray, batch: BatchLabels) -> State:
        """Reconstruct labelled states from reduced ones, making no large array but each variable's output."""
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
        require_memory(count * each, f"{count:,} states", _ASK_FOR_LESS)

    def _check_reduced(self, shape: tuple[int, ...]) -> None:
        if shape[-1:] != (self.rank,):
            raise ValueError(f"z has shape {shape}, which must end in the ROM's rank, {self.rank}.")

    def _require_dynamics(self, steps: int = 1) -> Dynamics:
        """Give the dynamics, after checking that they exist and can take so many steps."""
        if not isinstance(steps, Integral) or steps < 1:
            raise ValueError(f"steps must be a positive integer, not {steps!r}.")
        if self._dynamics is None:
            raise ValueError("method='pod' gives a basis alone. To predict, use method='dmd' or pass model=.")
        return self._dynamics

    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        matrix = getattr(self._dynamics, "matrix", None) if self.method == "dmd" else None
        if matrix is None:
            raise ValueError(f"Only method='dmd' has eigenvalues and modes; this ROM is {self.method!r}.")
        return spectrum(matrix)


def load_rom(path: FilePath, model: Model | None = None) -> ROM:
    """Read a ROM that `ROM.save` wrote.

    Pass the NumPyro program as `model` if the ROM is an exact Galerkin projection, which calls it at each
    step.
    """
    tree = load_tree(path, ROM_FORMAT)
    with whole(path):
        return ROM._from_tree(tree, model)
