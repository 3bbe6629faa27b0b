"""Regressed dynamics: operator inference, or DMD with parameters, inputs or a constraint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.opinf.constraints import damped, without_work
from ppl_rom.rom.opinf.covariates import Covariates
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.polynomial import truncate_table
from ppl_rom.rom.states import BatchLabels
from ppl_rom.types import Array, Namespace

if TYPE_CHECKING:
    from ppl_rom.program.dynamics import ProgramStep

_SETTINGS = ("scale", "quadratic", "continuous", "conserving", "trap")  # the fields that a file holds as JSON


@dataclass(frozen=True)
class LearntDynamics:
    """Reduced dynamics fitted by regression: a polynomial in the state, the parameters and the inputs.

    It acts on the scaled state y, where the reduced state is origin + scale y. `ModelTerms` lists its terms,
    and their weights (modes, features) are `operators["weights"]`.
    """

    operators: dict[str, Array]
    origin: np.ndarray  # (k,)
    scale: float
    params: Covariates
    inputs: Covariates
    quadratic: bool
    continuous: bool = False  # whether the polynomial is a rate of change, and not the next state
    conserving: bool = False  # whether its quadratic part preserves energy
    trap: float | None = None  # the radius of a ball, in y, that no roll-out leaves
    stable_at: np.ndarray | None = None  # columns (1, parameters) at which a linear map is kept stable
    points_withheld: bool = False  # whether it had `stable_at`, which a file omits since they are draws

    @cached_property
    def terms(self) -> ModelTerms:
        return ModelTerms(len(self.origin), self.params.size, self.inputs.size, self.quadratic)

    @property
    def matrix(self) -> Array | None:
        """A linear model's map of the state (k, k), at the mean parameters. A quadratic model has none."""
        return None if self.quadratic else self.operators["weights"][:, self.terms.linear]

    @cached_property
    def transition(self) -> "ProgramStep":
        """The names and shapes of `params` and `inputs`, with no program behind them."""
        from ppl_rom.program.dynamics import Input, ProgramStep, Spec

        specs = {name: Spec(shape, "f") for name, shape in self.params.shapes.items()}
        inputs = {name: Input(0, Spec(shape, "f"), None) for name, shape in self.inputs.shapes.items()}
        return ProgramStep(None, {}, [], [], specs, {}, required=list(specs), inputs=inputs)

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        """Advance reduced states (..., k) by one step, in JAX."""
        import jax  # building and predicting need only NumPy

        shape = reduced.shape[:-1]
        batch = BatchLabels(tuple(range(len(shape))), shape, {})
        p, u = self._standardised(batch, None, params, inputs, jax.numpy)
        y = (reduced.reshape(prod(shape), len(self.origin)) - self.origin).T / self.scale
        with jax.default_matmul_precision("highest"):
            return (self.origin + self.scale * self._advance(y, p, u).T).reshape(reduced.shape)

    @np.errstate(over="ignore", invalid="ignore")
    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Mapping | None, inputs: object
    ) -> np.ndarray:
        """Advance reduced states (B, k) for `steps` steps in NumPy, to give (B, steps, k).

        If the weights are a stack of S models, those run side by side and give (S, B, steps, k).
        """
        p, u = self._standardised(batch, steps, params, inputs, np)
        y, states = (reduced - self.origin).T / self.scale, []
        y = np.broadcast_to(y, (*self.operators["weights"].shape[:-2], *y.shape))
        for step in range(steps):
            y = self._advance(y, p, u[:, step])
            states.append(y)
        path = np.moveaxis(np.array(states), (-1, 0), (-3, -2))
        return self.origin + self.scale * path

    def constrained(self, operators: Mapping[str, Array]) -> dict[str, Array]:
        """Give operators near these that preserve energy or are stable, if the model must, in NumPy or JAX.

        The bound `trap` on the state's norm needs nothing here, since each step enforces it.
        """
        weights = operators["weights"]
        if self.conserving:
            weights = without_work(self.terms, weights)
        if self.stable_at is not None:
            weights = damped(self.terms, weights, self.stable_at)
        return {"weights": weights}

    def with_basis(self, basis: Basis) -> "LearntDynamics":
        """Keep the leading modes, and hold the others at their mean."""
        if self.points_withheld:
            raise ValueError(
                "Truncation would lose stable=True, which holds at draws of the params, and a file has no "
                "draws. Truncate before saving, or build again at that rank."
            )
        rank = len(basis.modes)
        _, kept = truncate_table(self.terms.table, self.terms.rank, rank)
        weights = self.operators["weights"][:rank, np.tile(kept, 1 + self.params.size)]
        smaller = replace(self, origin=self.origin[:rank])
        return replace(smaller, operators=smaller.constrained({"weights": weights}))

    def to_dataset(self) -> xr.Dataset:
        """Give the arrays and settings to save. Draws of the parameters in `stable_at` are left out."""
        saved = xr.Dataset({"weights": (("mode", "feature"), self.operators["weights"])})
        saved["origin"] = "mode", self.origin
        settings = {name: getattr(self, name) for name in _SETTINGS}
        for name, each in (("params", self.params), ("inputs", self.inputs)):
            saved[f"{name}_mean"] = name, each.mean
            saved[f"{name}_gain"] = name, each.gain
            settings[name] = each.shapes
        if self.points_withheld or (self.stable_at is not None and self.params.size):
            settings["points_withheld"] = True
        elif self.stable_at is not None:  # without params, it is p = (1)
            saved["stable_at"] = ("one_and_params", "point"), self.stable_at
        return saved.assign_attrs(learnt=json.dumps(settings))

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "LearntDynamics":
        """Rebuild the dynamics from what `to_dataset` gave."""
        settings = json.loads(saved.attrs["learnt"])
        for name in ("params", "inputs"):
            shapes = {key: tuple(shape) for key, shape in settings[name].items()}
            settings[name] = Covariates(shapes, saved[f"{name}_mean"].values, saved[f"{name}_gain"].values)
        settings["stable_at"] = saved["stable_at"].values if "stable_at" in saved else None
        return cls({"weights": saved["weights"].values}, saved["origin"].values, **settings)

    def _advance(self, y: Array, p: Array, u: Array) -> Array:
        """Step the scaled states `y` under parameters `p` and inputs `u`, enforcing any bound on the norm."""
        weights = self.operators["weights"]
        if self.trap is None:
            return self.terms.advance(weights, self.continuous, y, p, u)
        # ‖y'‖ ≤ max(‖y‖, trap). A state outside moves as its image on the ball does, so nothing overflows.
        excess = _excess(y / self.trap)
        after = self.terms.advance(weights, self.continuous, y / excess, p, u)
        return after * (excess / _excess(after / self.trap))

    def _standardised(
        self, batch: BatchLabels, steps: int | None, params: Mapping | None, inputs: object, xp: Namespace
    ) -> tuple[Array, Array]:
        """Standardise the user's q parameters and m inputs, for a batch of B states.

        Returns the parameters below a row of ones, (1 + q, B), and the inputs (m, steps, B), or (m, B) if
        `steps` is None.
        """
        count, time = prod(batch.shape), () if steps is None else (steps,)
        given_params, given_inputs = {}, {}
        if self.params.size or self.inputs.size or params is not None or inputs is not None:
            from ppl_rom.rom.forcing import arrange  # which waits for NumPyro to load

            own, shared = arrange(self.transition, batch, steps, params, inputs, xp)
            given_params, given_inputs = shared.params | own.params, shared.inputs | own.inputs
        p = self.params.standardise(given_params, (count,), xp).T
        u = self.inputs.standardise(given_inputs, (count, *time), xp).T
        return xp.concatenate([xp.ones((1, count)), p]), u


def _excess(y: Array) -> Array:
    """Give the length of each column of y (k, B), or one if it is shorter."""
    xp = y.__array_namespace__()
    return xp.sqrt(xp.maximum(xp.square(y).sum(axis=0), 1))
