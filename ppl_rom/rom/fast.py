"""A Galerkin model whose step needs neither the program nor any array of the state's size."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.device import namespace
from ppl_rom.program.dynamics import Transition
from ppl_rom.program.integrator import RungeKutta
from ppl_rom.program.pointwise import Steps, checked_steps, run_steps
from ppl_rom.rom import polynomial
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.forcing import arrange, known_values, overridden
from ppl_rom.rom.states import Batch

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FastStep:
    """f(z) = weights @ monomials(1, z, known, e), where e = steps(reads @ (1, z, known), constants).

    `known` is the parameters and inputs. e holds what is no polynomial: coefficients such as 1 / Re, and
    nonlinear terms at their interpolation cells. f is the rate that `integrator` takes, or without one the
    next state. Variables run along the first axis.
    """

    weights: Any  # (k, F)
    table: Any  # (D, F)
    reads: Any  # (R, 1 + k + K)
    constants: Any  # (C,)
    steps: Steps = field(metadata=_STATIC)
    outputs: tuple[tuple[int, int], ...] = field(metadata=_STATIC)  # the parts of e: a step, and its size
    integrator: RungeKutta | None = field(metadata=_STATIC)

    @property
    def calls(self) -> int:
        return self.integrator.calls if self.integrator else 1

    @property
    def width(self) -> int:
        return max(self.table.size, len(self.reads))

    def __call__(self, reduced: Any, known: Any) -> Any:
        if self.integrator is None:
            return self.evaluate(reduced, known)
        return self.integrator.advance(lambda stage: self.evaluate(stage, known), reduced)

    def evaluate(self, reduced: Any, known: Any) -> Any:
        xp, batch = namespace(reduced), reduced.shape[1:]
        variables = xp.concatenate([xp.ones((1, *batch)), reduced, known])
        if self.outputs:
            constants = self.constants.reshape(len(self.constants), *(1 for _ in batch))
            values = run_steps(self.steps, product(self.reads, variables), constants, xp)
            sampled = [xp.broadcast_to(values[at], (size, *batch)) for at, size in self.outputs]
            variables = xp.concatenate([variables, *sampled])
        return product(self.weights, polynomial.features(variables, self.table))

    def truncate(self, rank: int) -> "FastStep":
        """With the later modes at zero."""
        dropped = np.arange(1 + rank, 1 + len(self.weights))
        kept = ~np.isin(self.table, dropped).any(axis=0)
        table = np.where(self.table > rank, self.table - len(dropped), self.table)[:, kept]
        reads = np.delete(self.reads, dropped, axis=1)
        return replace(self, weights=self.weights[:rank, kept], table=table, reads=reads)

    def on_device(self) -> "FastStep":
        """With monomials of weight zero added, so that each row of weights fills whole vector registers."""
        padding = (0, 0), (0, -self.table.shape[1] % 8)
        padded = replace(self, weights=np.pad(self.weights, padding), table=np.pad(self.table, padding))
        return jax.device_put(jax.tree.map(np.array, padded))  # copies: JAX remembers an array's precision

    def to_dataset(self) -> xr.Dataset:
        integrator = self.integrator and [self.integrator.rows, self.integrator.repeats]
        arrays = {
            "weights": (("mode_after", "monomial"), self.weights),
            "monomials": (("factor", "monomial"), self.table),
            "reads": (("read", "variable"), self.reads),
            "constants": ("constant", self.constants),
        }
        plain = {"steps": self.steps, "outputs": self.outputs, "integrator": integrator}
        return xr.Dataset(arrays, attrs={"fast_step": json.dumps(plain)})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "FastStep":
        plain = json.loads(saved.attrs["fast_step"])
        weights, table, reads, constants = (
            saved[name].values for name in ("weights", "monomials", "reads", "constants")
        )
        outputs, integrator = tuple((int(at), int(size)) for at, size in plain["outputs"]), None
        if table.min() < 0 or table.max() >= reads.shape[1] + sum(size for _, size in outputs):
            raise ValueError("The file's monomials name variables that it lacks: it is damaged.")
        if plain["integrator"]:
            rows, repeats = plain["integrator"]
            integrator = RungeKutta(tuple(tuple(map(float, row)) for row in rows), int(repeats))
        return cls(weights, table, reads, constants, checked_steps(plain["steps"]), outputs, integrator)


@dataclass(frozen=True)
class FastDynamics:
    """`operators["weights"]` stands in for the weights of `form`.

    The program's stored arguments are part of those weights, so where `params` changes one, `exact` is used.
    """

    basis: Basis
    operators: dict[str, Any]
    form: FastStep
    exact: Any  # the GalerkinDynamics on the same basis

    @property
    def transition(self) -> Transition:
        return self.exact.transition

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        if self._needs_program(params):
            return self.exact.step(reduced, params, inputs)
        shape = reduced.shape[:-1]
        given = arrange(
            self.transition, Batch(tuple(range(len(shape))), shape, {}), None, params, inputs, jnp
        )
        known = known_values(self.transition, *given, prod(shape), None, jnp)
        columns = reduced.reshape(prod(shape), reduced.shape[-1]).T.astype(float), known.T
        after = _compiled_step(self._step, *(each if shape else each[:, 0] for each in columns))
        return after.T.reshape(reduced.shape)

    def roll_out(self, reduced: np.ndarray, batch: Batch, steps: int, params: Any, inputs: Any) -> np.ndarray:
        if self._needs_program(params):
            return self.exact.roll_out(reduced, batch, steps, params, inputs)
        transition = self.transition
        given = arrange(transition, batch, steps, params, inputs, np)
        known = known_values(transition, *given, len(reduced), steps if transition.inputs else 1, np)
        return polynomial.roll_out(self._step, self._on_device, np.asarray(reduced, np.float64), known, steps)

    def with_basis(self, basis: Basis) -> "FastDynamics":
        return self.of(self._step.truncate(len(basis.modes)), self.exact.with_basis(basis))

    def to_dataset(self) -> xr.Dataset:
        return self.exact.to_dataset().merge(self._step.to_dataset(), combine_attrs="no_conflicts")

    @classmethod
    def of(cls, form: FastStep, exact: Any) -> "FastDynamics":
        return cls(exact.basis, {"weights": form.weights}, form, exact)

    @cached_property
    def _step(self) -> FastStep:
        return replace(self.form, weights=self.operators["weights"])

    @cached_property
    def _by_precision(self) -> dict[bool, FastStep]:
        return {}

    def _on_device(self) -> FastStep:
        if (x64 := jax.config.read("jax_enable_x64")) not in self._by_precision:
            self._by_precision[x64] = self._step.on_device()
        return self._by_precision[x64]

    def _needs_program(self, params: Any) -> bool:
        names = overridden(self.transition, params)
        if names and self.transition.model is None:
            raise ValueError(
                f"The values of {names} are part of this ROM's operators. Others take the program's own "
                "step: use load_rom(path, model=...)."
            )
        return bool(names)


_compiled_step = jax.jit(FastStep.__call__)
