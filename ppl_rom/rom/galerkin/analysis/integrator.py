"""Recovering the integrator around a marked right-hand side, as a Butcher tableau and a repeat count."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import jax
import numpy as np

from ppl_rom.program.jaxpr.degrees import is_affine
from ppl_rom.program.jaxpr.nodes import Level, Node, ancestors, evaluate
from ppl_rom.rom.galerkin.analysis.unrolled import HIDDEN_MARKS, Unrolled, Unsupported, rounding
from ppl_rom.types import Array

MOST_STAGES = 32


@dataclass(frozen=True)
class RungeKutta:
    """An explicit Runge-Kutta method, applied `repeats` times in a row.

    Row i weighs the first i + 1 slopes to give the next stage, and the last row gives the result: they are
    the tableau's A, less its first row, and b, both times the step size. Euler's method is ((dt,),).
    """

    rows: tuple[tuple[float, ...], ...]
    repeats: int

    @property
    def calls(self) -> int:
        """The number of times that `advance` evaluates the right-hand side."""
        return len(self.rows) * self.repeats

    def advance(self, rate: Callable[[Array], Array], state: Array) -> Array:
        """Integrate dx/dt = rate(x) from `state`, over all the repeats."""
        if isinstance(state, jax.Array):
            return jax.lax.fori_loop(0, self.repeats, lambda _, now: self.sub_step(rate, now)[0], state)
        for _ in range(self.repeats):
            state = self.sub_step(rate, state)[0]
        return state

    @property
    def duration(self) -> float:
        """The time that all the repeats cover together."""
        return self.repeats * sum(self.rows[-1])

    def merged(self, repeats: int) -> "RungeKutta":
        """Return a 3-stage method that covers the same time in `repeats` steps, and agrees to third order.

        It reproduces this method's own truncation error to that order. There a method is fixed by Σ b, Σ b c,
        Σ b c² and Σ b A c, where A and b are its Butcher tableau and c holds the stages' times.
        """
        tableau = np.array([np.pad(row, (0, len(self.rows) - len(row))) for row in ((), *self.rows)])
        a, b = tableau[:-1], tableau[-1]
        c, n = a.sum(axis=1), self.repeats / repeats
        h, pairs = b.sum(), n * (n - 1) / 2
        # Σ b c, Σ b c² and Σ b A c of n steps in a row
        second = n * b @ c + pairs * h**2
        bushy = n * b @ c**2 + pairs * (2 * h * b @ c + (2 * n - 1) * h**3 / 3)
        tall = n * b @ a @ c + pairs * (2 * h * b @ c + (n - 2) * h**3 / 3)
        third = n * h / 3  # the stages are at 0, 1/3 and 2/3 of the step
        b3 = (bushy - third * second) / (2 * third**2)
        b2, a32 = second / third - 2 * b3, tall / (b3 * third)
        rows = (third,), (2 * third - a32, a32), (3 * third - b2 - b3, b2, b3)
        return RungeKutta(tuple(tuple(map(float, row)) for row in rows), repeats)

    def sub_step(self, rate: Callable[[Array], Array], state: Array) -> tuple[Array, list[Array]]:
        """Take one Runge-Kutta step of dx/dt = rate(x), and give the new state and each stage's slope."""
        slopes, stage = [], state
        for row in self.rows:
            slopes.append(rate(stage))
            changes = [weight * slope for weight, slope in zip(row, slopes, strict=True) if weight]
            stage = add(state, reduce(add, changes)) if changes else state
        return stage, slopes

    def __str__(self) -> str:
        steps = "steps" if self.repeats > 1 else "step"
        if len(self.rows) == 1:
            return f"{self.repeats} Euler {steps}"
        return f"{self.repeats} Runge-Kutta {steps} of {len(self.rows)} stages"


class Embedding(NamedTuple):
    """Where the flat state (n,) lies in the right-hand side's argument (N,), which may add masked cells."""

    cells: np.ndarray  # (n,): where each of the state's cells goes
    background: np.ndarray  # (N,): the argument for a state of zeros

    def spread(self, vectors: np.ndarray) -> np.ndarray:
        """Put flat states (..., n) in their cells of the argument (..., N), with zeros in the others."""
        spread = np.zeros((*vectors.shape[:-1], len(self.background)))
        spread[..., self.cells] = vectors
        return spread


def recover_integrator(step: Unrolled) -> tuple[RungeKutta, Embedding]:
    """Find the explicit Runge-Kutta method that a program's step applies, or raise `Unsupported`.

    In `step`, each call of the marked right-hand side has been replaced by an input that stands for its
    result, a slope. The operations prove that each stage is linear in the state and the slopes. Unit slopes
    then give the Butcher tableau, and random ones test it at every cell of every stage.
    """
    if not step.rates:
        raise Unsupported(HIDDEN_MARKS)
    rate, outer = step.rates[0], [*step.stages, step.output]
    if len(step.stages) != len(step.rates) or any(other is not rate for other in step.rates):
        raise Unsupported("the marked function differs from call to call, as it does if it takes the time")
    if _state_leaves([rate]) - {step.marked} or step.marked in _state_leaves(outer):
        raise Unsupported("the marked function reads the state otherwise than as its first argument")
    if not is_affine(outer):
        raise Unsupported("around the marked function it is nonlinear, or depends on parameters or inputs")
    probe = _Probe(step)
    for stages in range(1, min(len(step.stages), MOST_STAGES) + 1):
        if len(step.stages) % stages == 0 and probe.follows(method := probe.tableau(stages)):
            return method, probe.embedding
    raise Unsupported(f"around the marked function it is no Runge-Kutta method of up to {MOST_STAGES} stages")


def _state_leaves(targets: list[Node]) -> set[Node]:
    """Find the graph's inputs that stand for a state or a slope, and that the `targets` depend on."""
    return {node for node in ancestors(targets) if node.level == Level.STATE and not node.primitive}


class _Probe:
    """Runs the program's integrator with made-up slopes in place of the right-hand side's results."""

    def __init__(self, step: Unrolled) -> None:
        self.step, self.size = step, step.state.aval.size
        self.later = [*step.stages[1:], step.output]
        self.allowed = 32 * rounding(ancestors(self.later)) * np.sqrt(len(self.later))
        # Numbering the state's cells shows where each one goes in the marked function's first argument.
        labels = np.arange(1, self.size + 1)
        background, labelled = self._first_stage(0 * labels), self._first_stage(labels)
        moved = np.nan_to_num(labelled - background)
        self.embedding = Embedding(np.argsort(moved)[-self.size :], background)
        if np.count_nonzero(moved) != self.size or not np.array_equal(labelled[self.embedding.cells], labels):
            raise Unsupported("the marked function's first argument is not the whole state")

    def tableau(self, stages: int) -> RungeKutta:
        """Read off the Butcher tableau, supposing that the program's method has this many `stages`.

        Column j is the stages' response when call j of the right-hand side returns one and the others zero.
        """
        runs = [self._run(np.zeros(self.size), unit.item, stages) for unit in np.eye(stages)]
        columns = [[stage[0] for stage in run] for run in runs]
        weights = np.transpose(columns).tolist()
        rows = tuple(tuple(row[: at + 1]) for at, row in enumerate(weights))
        return RungeKutta(rows, len(self.later) // stages)

    def follows(self, method: RungeKutta) -> bool:
        """Tell whether the program matches `method` at every cell of every stage, on random slopes."""
        longest = max(abs(weight) for row in method.rows for weight in row) or 1.0

        def slope(call: int) -> np.ndarray:
            return np.random.default_rng(call + 1).standard_normal(self.size) / longest

        state, stages = np.random.default_rng(0).standard_normal(self.size), len(method.rows)
        actual = self._run(state, slope, len(self.later))
        for first in range(0, method.calls, stages):
            start, slopes = state, np.stack([slope(first + at) for at in range(stages)])
            for row in method.rows:
                state = start + row @ slopes[: len(row)]
                gap = np.abs(state - next(actual)).max()
                if not gap <= self.allowed * max(np.abs(state).max(), 1):
                    return False
        return True

    def _first_stage(self, state: np.ndarray) -> np.ndarray:
        (stage,) = evaluate(self.step.stages[:1], {self.step.state: state})
        return np.asarray(stage).ravel()

    def _run(self, state: np.ndarray, slope: Callable, count: int) -> Iterator[np.ndarray]:
        """Run the integrator from `state`, and yield the flat state after each of its first `count` stages.

        ``slope(j)`` stands in for the result of call j of the right-hand side.
        """
        given = {
            leaf: lambda call=call: self.embedding.spread(np.broadcast_to(slope(call), self.size))
            for call, leaf in enumerate(self.step.slopes[:count])
        }
        for at, value in enumerate(evaluate(self.later[:count], {self.step.state: state, **given})):
            flat = np.asarray(value, np.float64).ravel()
            yield flat if at == len(self.later) - 1 else flat[self.embedding.cells]
