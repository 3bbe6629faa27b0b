"""Recovering the integrator around a marked right-hand side, as a Butcher tableau and a repeat count."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_rom.program.jaxpr.degrees import expand
from ppl_rom.program.jaxpr.unrolled import Level, Node, Unrolled, Unsupported, ancestors, evaluate, rounding

MOST_STAGES = 32


@dataclass(frozen=True)
class RungeKutta:
    """An explicit method, `repeats` times over.

    Row i weighs the first i + 1 slopes to give the next stage, and the last row gives the result: they are
    the tableau's A, less its first row, and b, both times the step size. Euler's method is ((dt,),).
    """

    rows: tuple[tuple[float, ...], ...]
    repeats: int

    @property
    def calls(self) -> int:
        return len(self.rows) * self.repeats

    def advance(self, rate: Callable[[Any], Any], state: Any) -> Any:
        if isinstance(state, jax.Array):
            return jax.lax.fori_loop(0, self.repeats, lambda _, now: self.sub_step(rate, now)[0], state)
        for _ in range(self.repeats):
            state = self.sub_step(rate, state)[0]
        return state

    @property
    def duration(self) -> float:
        return self.repeats * sum(self.rows[-1])

    def merged(self, repeats: int) -> "RungeKutta":
        """`repeats` 3-stage steps that agree with this method up to third order, its own error included."""
        a = np.array([(*row, *[0] * (len(self.rows) - len(row))) for row in ((), *self.rows)])
        b, c, n = a[-1], a[:-1].sum(axis=1), self.repeats / repeats
        h, pairs = b.sum(), n * (n - 1) / 2
        # Σ b c, Σ b c² and Σ b A c of n steps in a row
        second = n * b @ c + pairs * h**2
        bushy = n * b @ c**2 + pairs * (2 * h * b @ c + (2 * n - 1) * h**3 / 3)
        tall = n * b @ a[:-1] @ c + pairs * (2 * h * b @ c + (n - 2) * h**3 / 3)
        third = n * h / 3  # the stages are at 0, 1/3 and 2/3 of the step
        b3 = (bushy - third * second) / (2 * third**2)
        b2, a32 = second / third - 2 * b3, tall / (b3 * third)
        rows = (third,), (2 * third - a32, a32), (3 * third - b2 - b3, b2, b3)
        return RungeKutta(tuple(tuple(map(float, row)) for row in rows), repeats)

    def sub_step(self, rate: Callable[[Any], Any], state: Any) -> tuple[Any, list[Any]]:
        """One of the repeats: its result, and its slopes."""
        slopes, stage = [], state
        for row in self.rows:
            slopes.append(rate(stage))
            changes = [weight * slope for weight, slope in zip(row, slopes, strict=True) if weight]
            stage = state + sum(changes[1:], changes[0]) if changes else state
        return stage, slopes

    def __str__(self) -> str:
        steps = f"step{'s' * (self.repeats > 1)}"
        if len(self.rows) == 1:
            return f"{self.repeats} Euler {steps}"
        return f"{self.repeats} Runge-Kutta {steps} of {len(self.rows)} stages"


class Embedding(NamedTuple):
    """How the flat state sits in the marked function's argument, which may hold masked cells too."""

    cells: np.ndarray  # (n,): where each of the state's cells goes
    background: np.ndarray  # (N,): the argument for a state of zeros

    def spread(self, vectors: np.ndarray) -> np.ndarray:
        """(..., n) to (..., N), with zeros in the other cells."""
        spread = np.zeros((*vectors.shape[:-1], len(self.background)))
        spread[..., self.cells] = vectors
        return spread


def recover_integrator(step: Unrolled) -> tuple[RungeKutta, Embedding]:
    """Of a step whose right-hand sides were cut out.

    The operations prove that each stage is linear in the state and the slopes. Unit slopes then give the
    tableau, and random ones test it at every cell of every stage.
    """
    if not step.rates:
        raise Unsupported("it is called inside a while loop or a branch")
    rate, outer = step.rates[0], [*step.stages, step.output]
    if len(step.stages) != len(step.rates) or any(other is not rate for other in step.rates):
        raise Unsupported("the marked function differs from call to call, as it does if it takes the time")
    if _state_leaves([rate]) - {step.marked} or step.marked in _state_leaves(outer):
        raise Unsupported("the marked function reads the state otherwise than as its first argument")
    monomials = expand(outer, step.state, degree=1)
    if any(not monomials[each] <= {(), (step.state,)} for each in outer):
        raise Unsupported("around the marked function it is nonlinear, or depends on parameters or inputs")
    probe = _Probe(step)
    for stages in range(1, min(len(step.stages), MOST_STAGES) + 1):
        if len(step.stages) % stages == 0 and probe.follows(method := probe.tableau(stages)):
            return method, probe.embedding
    raise Unsupported(f"around the marked function it is no Runge-Kutta method of up to {MOST_STAGES} stages")


def _state_leaves(targets: list[Node]) -> set[Node]:
    return {node for node in ancestors(targets) if node.level == Level.STATE and not node.primitive}


class _Mismatch(Exception):
    pass


class _Probe:
    """Runs the integrator on made-up slopes."""

    def __init__(self, step: Unrolled) -> None:
        self.step, self.size = step, step.state.aval.size
        self.later = [*step.stages[1:], step.output]
        self.allowed = 32 * rounding(ancestors(self.later)) * np.sqrt(len(self.later))
        labels = np.arange(1, self.size + 1)
        background, labelled = (
            np.asarray(next(evaluate(step.stages[:1], {step.state: state.copy}))).ravel()
            for state in (0 * labels, labels)
        )
        moved = np.nan_to_num(labelled - background)
        self.embedding = Embedding(np.argsort(moved)[-self.size :], background)
        cells = self.embedding.cells
        if np.count_nonzero(moved) != self.size or not np.array_equal(labelled[cells], labels):
            raise Unsupported("the marked function's first argument is not the whole state")

    def tableau(self, stages: int) -> RungeKutta:
        columns = [
            [each[0] for each in self._run(np.zeros(self.size), partial(self._unit, unit), stages)]
            for unit in range(stages)
        ]
        rows = tuple(tuple(float(column[row]) for column in columns[: row + 1]) for row in range(stages))
        return RungeKutta(rows, len(self.later) // stages)

    def follows(self, method: RungeKutta) -> bool:
        longest = max(abs(weight) for row in method.rows for weight in row) or 1.0

        def slope(call: int) -> np.ndarray:
            return np.random.default_rng(call + 1).standard_normal(self.size) / longest

        start = np.random.default_rng(0).standard_normal(self.size)
        actual, calls = self._run(start, slope, len(self.later)), iter(range(method.calls))

        def compare(stage: np.ndarray) -> None:
            if not np.abs(stage - next(actual)).max() <= self.allowed * max(np.abs(stage).max(), 1):
                raise _Mismatch

        def rate(stage: np.ndarray) -> np.ndarray:
            if call := next(calls):
                compare(stage)
            return slope(call)

        try:
            compare(method.advance(rate, start))
        except _Mismatch:
            return False
        return True

    def _unit(self, unit: int, call: int) -> np.ndarray:
        return np.full(self.size, float(call == unit))

    def _run(self, state: np.ndarray, slope: Callable[[int], np.ndarray], count: int) -> Iterator[np.ndarray]:
        """The first `count` of the later stages and the result, as flat states."""
        given: dict[Node, Any] = {
            leaf: lambda call=call: self.embedding.spread(slope(call))
            for call, leaf in enumerate(self.step.slopes[:count])
        }
        for at, value in enumerate(evaluate(self.later[:count], {self.step.state: state.copy, **given})):
            flat = np.asarray(value, np.float64).ravel()
            yield flat if at == len(self.later) - 1 else flat[self.embedding.cells]
