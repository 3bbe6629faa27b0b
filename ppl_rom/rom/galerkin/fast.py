"""A Galerkin model whose step needs neither the program nor any array of the state's size."""

import json
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.device import namespace
from ppl_rom.program.dynamics import ProgramStep
from ppl_rom.program.jaxpr.unrolled import MOST_OPERATIONS
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.forcing import arrange, known_specs, known_values, overridden
from ppl_rom.rom.galerkin import polynomial
from ppl_rom.rom.galerkin.analysis.integrator import RungeKutta
from ppl_rom.rom.galerkin.analysis.pointwise import Operations, checked_steps, run_steps
from ppl_rom.rom.galerkin.shortcut import Shortcut
from ppl_rom.rom.states import BatchLabels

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
    steps: Operations = field(metadata=_STATIC)
    outputs: tuple[tuple[int, int], ...] = field(metadata=_STATIC)  # the parts of e: a step, and its size
    integrator: RungeKutta | None = field(metadata=_STATIC)
    shortcut: Shortcut | None = field(default=None, metadata=_STATIC)

    @property
    def calls(self) -> int:
        if self.shortcut:
            return 3 * self.shortcut.repeats
        return self.integrator.calls if self.integrator else 1

    @property
    def width(self) -> int:
        return max(self.table.size, len(self.reads))

    def __call__(self, reduced: Any, known: Any) -> Any:
        if self.integrator is None:
            return self.evaluate(reduced, known)
        rate = partial(self.evaluate, known=known)
        if self.shortcut:
            return self.shortcut.advance(self.integrator, rate, reduced)
        return self.integrator.advance(rate, reduced)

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
        plain = {
            "steps": self.steps,
            "outputs": self.outputs,
            "integrator": integrator,
            "shortcut": self.shortcut,
        }
        return xr.Dataset(arrays, attrs={"fast_step": json.dumps(plain)})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset, rank: int, transition: ProgramStep) -> "FastStep":
        plain = json.loads(saved.attrs["fast_step"])
        weights, table, reads, constants = (
            saved[name].values for name in ("weights", "monomials", "reads", "constants")
        )
        try:
            outputs = tuple((int(at), int(size)) for at, size in plain["outputs"])
            integrator = shortcut = None
            if plain["integrator"]:
                rows, repeats = plain["integrator"]
                integrator = RungeKutta(tuple(tuple(map(float, row)) for row in rows), int(repeats))
            if plain.get("shortcut"):
                repeats, limit, horizon = plain["shortcut"]
                shortcut = Shortcut(int(repeats), float(limit), float(horizon))
            steps = checked_steps(plain["steps"], len(reads), len(constants))
            step = cls(weights, table, reads, constants, steps, outputs, integrator, shortcut)
            step._check(rank, sum(prod(spec.shape) for _, _, spec in known_specs(transition)))
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise ValueError(
                f"The file's fast step is damaged: {error}. Restore it from a copy, or save it again."
            ) from error
        return step

    def _check(self, rank: int, n_known: int) -> None:
        """That the parts fit together: compiled code would read past an array's end without a word."""
        table, integrator = self.table, self.integrator
        n_variables = 1 + rank + n_known + sum(size for _, size in self.outputs)
        if len(self.weights) != rank or self.reads.shape[1] != 1 + rank + n_known:
            raise ValueError("its operators don't fit its modes, parameters and inputs")
        if table.dtype.kind != "i" or table.min() < 0 or table.max() >= n_variables:
            raise ValueError("its monomials name variables that it lacks")
        if not all(0 <= at < len(self.steps) for at, _ in self.outputs):
            raise ValueError("its nonlinear terms name operations that it lacks")
        if not all(np.isfinite(each).all() for each in (self.weights, self.reads)):
            raise ValueError("its operators are not finite")
        if integrator and not (
            0 < self.calls <= integrator.calls <= MOST_OPERATIONS
            and np.isfinite(np.concatenate(integrator.rows)).all()
        ):
            raise ValueError("its integrator is no Runge-Kutta method")
        jax.eval_shape(FastStep.__call__, self, np.zeros(rank), np.zeros(n_known))


@dataclass(frozen=True)
class FastDynamics:
    """`operators["weights"]` stands in for the weights of `form`.

    The program's stored arguments are part of those weights, so where `params` changes one, `exact` is used.
    So it is for roll-outs that leave the box in which interpolated terms are `trusted`.
    """

    basis: Basis
    operators: dict[str, Any]
    form: FastStep
    exact: Any  # the GalerkinDynamics on the same basis
    trusted: np.ndarray | None = None  # (2, k + K): the least and the most of each of (z, known)

    @property
    def transition(self) -> ProgramStep:
        return self.exact.transition

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        if self._needs_program(params):
            return self.exact.step(reduced, params, inputs)
        shape = reduced.shape[:-1]
        given = arrange(
            self.transition, BatchLabels(tuple(range(len(shape))), shape, {}), None, params, inputs, jnp
        )
        known = known_values(self.transition, *given, prod(shape), None, jnp)
        columns = reduced.reshape(prod(shape), reduced.shape[-1]).T.astype(float), known.T
        after = _compiled_step(self._step, *(each if shape else each[:, 0] for each in columns))
        return after.T.reshape(reduced.shape)

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        if self._needs_program(params):
            return self.exact.roll_out(reduced, batch, steps, params, inputs)
        if self.form.shortcut and steps > self.form.shortcut.horizon:
            return self._unmerged.roll_out(reduced, batch, steps, params, inputs)
        transition = self.transition
        given = arrange(transition, batch, steps, params, inputs, np)
        known = known_values(transition, *given, len(reduced), steps if transition.inputs else 1, np)
        path = polynomial.roll_out(self._step, self._on_device, np.asarray(reduced, np.float64), known, steps)
        if self.trusted is None or (inside := _within(self.trusted, reduced, path, known)).all():
            return path
        if transition.model is None:
            warnings.warn(
                f"{np.sum(~inside)} of {len(inside)} roll-outs reach states or parameters far from the "
                "draws', where the ROM's interpolated terms may be wrong. After load_rom(path, model=...), "
                "such roll-outs take the program's own step.",
                stacklevel=3,
            )
            return path
        return np.where(
            inside[:, None, None], path, self.exact.roll_out(reduced, batch, steps, params, inputs)
        )

    def with_basis(self, basis: Basis) -> "FastDynamics":
        dropped = np.s_[len(basis.modes) : len(self.basis.modes)]
        trusted = None if self.trusted is None else np.delete(self.trusted, dropped, axis=1)
        return self.of(self._step.truncate(len(basis.modes)), self.exact.with_basis(basis), trusted)

    def to_dataset(self) -> xr.Dataset:
        saved = self.exact.to_dataset().merge(self._step.to_dataset(), combine_attrs="no_conflicts")
        return saved if self.trusted is None else saved.assign(trusted=(("bound", "bounded"), self.trusted))

    @classmethod
    def from_dataset(cls, saved: xr.Dataset, exact: Any) -> "FastDynamics":
        form = FastStep.from_dataset(saved, len(exact.basis.modes), exact.transition)
        return cls.of(form, exact, saved["trusted"].values if "trusted" in saved else None)

    @classmethod
    def of(cls, form: FastStep, exact: Any, trusted: np.ndarray | None = None) -> "FastDynamics":
        return cls(exact.basis, {"weights": form.weights}, form, exact, trusted)

    @cached_property
    def _step(self) -> FastStep:
        return replace(self.form, weights=self.operators["weights"])

    @cached_property
    def _unmerged(self) -> "FastDynamics":
        return replace(self, form=replace(self.form, shortcut=None))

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


def _within(box: np.ndarray, starts: np.ndarray, path: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(B,): whether each roll-out stays in the box."""
    of_states, of_known = box[:, : starts.shape[1]], box[:, starts.shape[1] :]

    def inside(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return ((bounds[0] <= values) & (values <= bounds[1])).all(axis=(1, 2))

    return inside(starts[:, None], of_states) & inside(path, of_states) & inside(known, of_known)


_compiled_step = jax.jit(FastStep.__call__)
