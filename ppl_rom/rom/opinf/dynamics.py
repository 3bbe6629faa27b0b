"""Dynamics learnt from draws: operator inference, and DMD with parameters, inputs or a constraint."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.opinf.constraints import damped, without_work
from ppl_rom.rom.opinf.covariates import Covariates
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.states import BatchLabels

if TYPE_CHECKING:
    from ppl_rom.program.dynamics import ProgramStep


@dataclass(frozen=True)
class LearntDynamics:
    """z = origin + scale y, and y steps as `ModelTerms` describes, by `operators["weights"]` (k, F)."""

    operators: dict[str, Any]
    origin: np.ndarray  # (k,)
    scale: float
    params: Covariates
    inputs: Covariates
    quadratic: bool
    continuous: bool = False  # whether f is a rate, and not the next state
    conserving: bool = False  # whether its quadratic part preserves energy
    trap: float | None = None  # the radius of a ball, in y, that no roll-out leaves
    stable_at: np.ndarray | None = None  # (1 + q, B): the p at which a linear map is kept stable
    points_withheld: bool = False  # whether it had such p, which a file omits since they are draws

    @cached_property
    def terms(self) -> ModelTerms:
        return ModelTerms(len(self.origin), self.params.size, self.inputs.size, self.quadratic)

    @property
    def matrix(self) -> np.ndarray | None:
        """(k, k): a linear model's map of the state, at the mean parameters."""
        if self.quadratic:
            return None
        return self.terms.matrices(self.operators["weights"], np.eye(1 + self.params.size, 1))[0]

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        import jax  # building and predicting need only NumPy

        shape, jnp = reduced.shape[:-1], jax.numpy
        p, u = self._columns(BatchLabels(tuple(range(len(shape))), shape, {}), None, params, inputs, jnp)
        y = (reduced.reshape(prod(shape), len(self.origin)) - self.origin).T / self.scale
        with jax.default_matmul_precision("highest"):
            return (self.origin + self.scale * self._advance(y, p, u, jnp).T).reshape(reduced.shape)

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        """Weights of several models, (S, k, F), run side by side and give (S, B, steps, k)."""
        p, u = self._columns(batch, steps, params, inputs, np)
        y, states = (reduced - self.origin).T / self.scale, []
        y = np.broadcast_to(y, (*self.operators["weights"].shape[:-2], *y.shape))
        with np.errstate(over="ignore", invalid="ignore"):
            for step in range(steps):
                states.append(y := self._advance(y, p, u[:, step], np))
            return self.origin + self.scale * np.moveaxis(np.array(states), (-1, 0), (-3, -2))

    def constrained(self, operators: dict[str, Any], xp: Any) -> dict[str, Any]:
        """Operators near the given ones that keep this model's constraints. The trap holds for any."""
        weights = operators["weights"]
        if self.conserving:
            weights = without_work(self.terms, weights, xp)
        if self.stable_at is not None:
            weights = damped(self.terms, weights, self.stable_at, xp)
        return {"weights": weights}

    def with_basis(self, basis: Basis) -> "LearntDynamics":
        """With the other modes held at their mean."""
        if self.points_withheld:
            raise ValueError(
                "Truncation would lose stable=True, which holds at draws of the params, and a file has no "
                "draws. Truncate before saving, or build again at that rank."
            )
        rank = len(basis.modes)
        weights = self.operators["weights"][:rank, (self.terms.modes < rank).all(axis=0)]
        smaller = replace(self, origin=self.origin[:rank])
        return replace(smaller, operators=smaller.constrained({"weights": weights}, np))

    def to_dataset(self) -> xr.Dataset:
        arrays = {
            "weights": (("mode", "feature"), self.operators["weights"]),
            "origin": ("mode", self.origin),
        }
        plain = {
            name: getattr(self, name) for name in ("scale", "quadratic", "continuous", "conserving", "trap")
        }
        for name, each in (("params", self.params), ("inputs", self.inputs)):
            arrays[f"{name}_mean"], arrays[f"{name}_gain"] = (name, each.mean), (name, each.gain)
            plain[name] = each.shapes
        if self.points_withheld or (self.stable_at is not None and self.params.size):
            plain["points_withheld"] = True
        elif self.stable_at is not None:  # without params, it is p = (1)
            arrays["stable_at"] = (("one_and_params", "point"), self.stable_at)
        return xr.Dataset(arrays, attrs={"learnt": json.dumps(plain)})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "LearntDynamics":
        plain = json.loads(saved.attrs["learnt"])
        for name in ("params", "inputs"):
            shapes = {key: tuple(shape) for key, shape in plain[name].items()}
            plain[name] = Covariates(shapes, saved[f"{name}_mean"].values, saved[f"{name}_gain"].values)
        stable_at = saved["stable_at"].values if "stable_at" in saved else None
        return cls({"weights": saved["weights"].values}, saved["origin"].values, stable_at=stable_at, **plain)

    def _advance(self, y: Any, p: Any, u: Any, xp: Any) -> Any:
        weights = self.operators["weights"]
        if self.trap is None:
            return self.terms.advance(weights, self.continuous, y, p, u, xp)
        # ‖y'‖ ≤ max(‖y‖, trap). A state outside moves as its image on the ball does, so nothing overflows.
        excess = self._excess(y, xp)
        after = self.terms.advance(weights, self.continuous, y / excess, p, u, xp)
        return after * (excess / self._excess(after, xp))

    def _excess(self, y: Any, xp: Any) -> Any:
        return xp.sqrt(xp.maximum(xp.square(y / self.trap).sum(axis=0), 1))

    def _columns(
        self, batch: BatchLabels, steps: int | None, params: Any, inputs: Any, xp: Any
    ) -> tuple[Any, Any]:
        """The user's values as p (1 + q, B) and u (m, [steps], B)."""
        count, time = prod(batch.shape), () if steps is None else (steps,)
        given_params, given_inputs = {}, {}
        if self.params.size or self.inputs.size or params is not None or inputs is not None:
            from ppl_rom.rom.forcing import arrange  # which waits for NumPyro to load

            own, shared = arrange(self.transition, batch, steps, params, inputs, xp)
            given_params, given_inputs = shared.params | own.params, shared.inputs | own.inputs
        p = self.params.standardise(given_params, (count,), xp).T
        u = self.inputs.standardise(given_inputs, (count, *time), xp).T
        return xp.concatenate([xp.ones((1, count)), p]), u

    @cached_property
    def transition(self) -> "ProgramStep":
        """The names and shapes of `params` and `inputs`, with no program behind them."""
        from ppl_rom.program.dynamics import Input, ProgramStep, Spec

        specs = {name: Spec(shape, "f") for name, shape in self.params.shapes.items()}
        inputs = {name: Input(0, Spec(shape, "f"), None) for name, shape in self.inputs.shapes.items()}
        return ProgramStep(None, {}, [], [], specs, {}, required=list(specs), inputs=inputs)
