"""The reduced model that users hold: labels and input checks around a basis and its dynamics."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import xarray as xr

from ppl_rom.files import load_tree, save_tree
from ppl_rom.memory import require_memory
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.linear import LinearDynamics
from ppl_rom.rom.states import NO_BATCH, Batch, State, StateLayout
from ppl_rom.rom.summary import Summary

KIND, FORMAT = "ROM", 1


class Dynamics(Protocol):
    """What each method adds to a basis."""

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        """One step of reduced states (..., k), traceable by JAX."""

    def roll_out(self, states: np.ndarray, batch: Batch, steps: int, params: Any, inputs: Any) -> np.ndarray:
        """Full states (B, n) to the reduced states that follow them, (B, steps, k)."""

    def with_basis(self, basis: Basis) -> "Dynamics":
        """The same dynamics on the leading modes."""

    def to_dataset(self) -> xr.Dataset:
        """What a file must hold of it."""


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

    @property
    def method(self) -> str:
        return self._summary.data.attrs["method"]

    @property
    def rank(self) -> int:
        return len(self._basis.modes)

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
        return xr.DataArray(self._linear().spectrum()[0], modes.coords, modes.dims, "eigenvalues")

    @property
    def modes(self) -> State:
        """DMD's modes: the eigenvectors that go with `eigenvalues`, complex and of unit norm."""
        vectors, modes = self._linear().spectrum()[1], self._with_modes(NO_BATCH)
        return self._layout.unflatten(vectors, modes)

    def encode(self, x: Any) -> xr.DataArray | np.ndarray:
        """Reduced coordinates, (*batch, mode): labelled if `x` is."""
        states, batch = self._layout.flatten(x)
        batch = self._with_modes(batch)
        reduced = self._basis.encode(states).reshape(batch.shape)
        if isinstance(x, xr.DataArray | xr.Dataset):
            return xr.DataArray(reduced, batch.coords, batch.dims)
        return reduced

    def decode(self, z: Any) -> State:
        """The states, (*batch, *state), that reduced coordinates (*batch, mode) stand for."""
        z = z if isinstance(z, xr.DataArray) else xr.DataArray(np.asarray(z))
        z = z.transpose(..., self._layout.mode_dim, missing_dims="ignore")
        self._check_reduced(z.shape)
        return self._expand(z.values, Batch.of(z, z.dims[-1:]))

    def project(self, x: Any) -> State:
        """The nearest states that the basis can express."""
        states, batch = self._layout.flatten(x)
        return self._expand(self._basis.encode(states), batch)

    def predict(self, x0: Any, steps: int, *, params: Mapping | None = None, inputs: Any = None) -> State:
        """The states 1 to `steps` steps after `x0`, with dims (*batch, time, *state).

        `params` holds, by name, the sites and arguments that a Galerkin model's step depends on: one value,
        or one for each start. `inputs` holds the scan's known inputs, one for each step.
        """
        if not isinstance(steps, Integral) or steps < 1:
            raise ValueError(f"steps must be a positive integer, not {steps!r}.")
        dynamics = self._require_dynamics()
        states, batch = self._layout.flatten(x0)
        self._require_memory(len(states) * steps)
        reduced = dynamics.roll_out(states, batch, steps, params, inputs)
        return self._expand(reduced, self._clock.ahead(batch, steps))

    def step(self, z: Any, params: Mapping | None = None, inputs: Any = None) -> Any:
        """One step of reduced states (..., k): a pure JAX function, for `jit`, `vmap` and `grad`."""
        import jax.numpy as jnp  # POD and DMD need JAX nowhere else

        z = jnp.asarray(z.values if isinstance(z, xr.DataArray) else z)
        self._check_reduced(z.shape)
        return self._require_dynamics().step(z, params, inputs)

    def truncate(self, rank: int) -> "ROM":
        """The ROM on the first `rank` modes, with no new pass over the draws. DMD keeps its cut-off."""
        if not isinstance(rank, Integral) or not 1 <= rank <= self.rank:
            raise ValueError(f"rank must be an integer from 1 to {self.rank}, not {rank!r}.")
        if rank == self.rank:
            return self
        basis = self._basis.truncate(rank)
        dynamics = self._dynamics and self._dynamics.with_basis(basis)
        return replace(self, _basis=basis, _dynamics=dynamics, _summary=self._summary.truncate(rank))

    def summary(self) -> Summary:
        """The diagnostics that were computed when the ROM was built."""
        return Summary(self._summary.data.copy(deep=True))

    def save(self, path: str | os.PathLike) -> None:
        """Write the ROM to a netCDF file, which holds no draws, no observations and no code."""
        basis = self._basis
        arrays = {
            "center": ("cell", basis.center),
            "modes": (("mode", "cell"), basis.modes),
            "encoder": (("mode", "cell"), basis.encoder),
        }
        groups = {"basis": xr.Dataset(arrays), "summary": self._summary.data}
        groups["time"] = xr.Dataset({"labels": ("step", self._clock.times)}, attrs={"dim": self._clock.dim})
        groups |= {f"state/{number}": each for number, each in enumerate(self._layout.to_datasets())}
        if self._dynamics:
            groups["dynamics"] = self._dynamics.to_dataset()
        save_tree(xr.DataTree.from_dict(groups), path, KIND, FORMAT)

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{name}{dict(field.template.sizes)}" for name, field in self._layout.fields.items()
        )
        return f"<ROM: {self.method}, rank {self.rank}, of {fields}>"

    def _with_modes(self, batch: Batch) -> Batch:
        return batch.then(self._layout.mode_dim, self.rank, np.arange(self.rank))

    def _expand(self, reduced: np.ndarray, batch: Batch) -> State:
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

    def _linear(self) -> LinearDynamics:
        if not isinstance(self._dynamics, LinearDynamics):
            raise ValueError(f"Only method='dmd' has eigenvalues and modes; this ROM is {self.method!r}.")
        return self._dynamics


def load_rom(path: str | os.PathLike, model: Callable | None = None) -> ROM:
    """Read what `ROM.save` wrote. A Galerkin ROM calls the program's own step, so it needs `model` again."""
    tree = load_tree(path, KIND, FORMAT)
    groups = {name.strip("/"): dataset for name, dataset in tree.to_dict().items()}
    layout = StateLayout.from_datasets([groups[f"state/{number}"] for number in range(len(tree["state"]))])
    arrays = groups["basis"]
    basis = Basis(arrays["center"].values, arrays["modes"].values, arrays["encoder"].values)
    clock = Clock(groups["time"].attrs["dim"], groups["time"]["labels"].values)
    summary = Summary(groups["summary"])
    dynamics: Dynamics | None = None
    if summary.data.attrs["method"] == "dmd":
        dynamics = LinearDynamics(basis, groups["dynamics"]["reader"].values)
    elif summary.data.attrs["method"] == "galerkin":
        from ppl_rom.rom.galerkin import GalerkinDynamics  # POD and DMD don't wait for NumPyro to load

        dynamics = GalerkinDynamics.from_dataset(groups["dynamics"], layout, basis, model)
    return ROM(layout, basis, dynamics, clock, summary)
