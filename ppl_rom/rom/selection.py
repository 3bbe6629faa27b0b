"""Choosing a Galerkin model's step: a fast one that passes every check, or else the exact projection."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np

from ppl_rom.program.graph import Graph
from ppl_rom.program.rates import marking
from ppl_rom.program.unrolled import Unrolled, Unsupported
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.fast import FastDynamics
from ppl_rom.rom.forcing import Forcing, known_specs, known_values
from ppl_rom.rom.galerkin import FullStep, GalerkinDynamics
from ppl_rom.rom.operators import Candidate, Function, Points, candidates

MOST_ERROR = 1.2  # a fast model's roll-out error, over the exact projection's
INTERPOLATION_ERROR = 0.02  # the most that is allowed on fresh points, relative
_FRESH_POINTS = 16
_JITTER = 0.1  # of each coordinate of a made-up point, relative
_NOTHING = Forcing({}, {})


class Selection:
    """What is learnt of a program here holds for every basis."""

    def __init__(self, full_step: FullStep) -> None:
        self.full_step = full_step
        self._functions: dict[bool, Function] = {}

    def choose(
        self, exact: GalerkinDynamics, assessment: Assessment, chosen: np.ndarray, forcing: Forcing
    ) -> tuple[Any, str, str]:
        """The dynamics, their kind and a note. `forcing` goes with the trajectories that are `chosen`."""
        trial, reasons = _Trial(exact, assessment, chosen, forcing), []
        try:
            for marked in self._ways():
                try:
                    return trial.first_to_pass(self._function(marked))
                except Unsupported as reason:
                    whole = "the right-hand side" if marked else "the step"
                    reasons.append(f"for {whole}, {reason}")
        except Unsupported as reason:
            reasons.append(f"for the step, {reason}")
        advice = " If it takes sub-steps or Runge-Kutta stages, mark its dx/dt with ppl_rom.right_hand_side."
        note = f"Each step calls the program. There is no fast form: {'; '.join(reasons)}."
        return exact, "exact", note + advice * (len(reasons) == 1)

    def _ways(self) -> Iterator[bool]:
        if self._cut.rates:
            yield True
        yield False

    def _function(self, marked: bool) -> Function:
        if marked not in self._functions:
            uncut = bool(self._cut.rates) and not marked
            self._functions[marked] = Function.of(Unrolled(self._graph, cut=False) if uncut else self._cut)
        return self._functions[marked]

    @cached_property
    def _cut(self) -> Unrolled:
        return Unrolled(self._graph, cut=True)

    @cached_property
    def _graph(self) -> Graph:
        """Of the flat state, and then of each parameter and input as floats."""
        specs = known_specs(self.full_step.transition)
        if any(spec.kind == "c" for _, _, spec in specs):
            raise Unsupported("it takes complex parameters or inputs")

        def step(state: Any, *values: Any) -> Any:
            given = Forcing({}, {})
            for (part, name, spec), value in zip(specs, values, strict=True):
                given[part][name] = value != 0 if spec.kind == "b" else value
            return self.full_step.single(state, given, _NOTHING)

        shapes = [(self.full_step.layout.size,), *(spec.shape for _, _, spec in specs)]
        dtype = jax.dtypes.canonicalize_dtype(float)
        try:
            with marking(True):
                graph = Graph.trace(step, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
        except (TypeError, IndexError) as error:
            if all(spec.kind in "fb" for part, _, spec in specs if part == 0):
                raise
            raise Unsupported("it counts or indexes with an integer parameter") from error
        return graph.select(lambda state: state)  # without the observations


class _Trial:
    """The checks of fast steps on one basis."""

    def __init__(
        self, exact: GalerkinDynamics, assessment: Assessment, chosen: np.ndarray, forcing: Forcing
    ) -> None:
        self.exact, self.basis, self.assessment = exact, exact.basis, assessment
        self.chosen, self.forcing = chosen, forcing
        self.rng = np.random.default_rng(0)
        self._exact_error = cache(lambda: self._error(exact))

    def first_to_pass(self, function: Function) -> tuple[FastDynamics, str, str]:
        if not self.assessment.counted[self.chosen, 1:].any():
            raise Unsupported("the draws hold no step to check it on")
        failure = ""
        for candidate in candidates(function, self.basis, self._training):
            fast = FastDynamics.of(candidate.step, self.exact)
            failure = self._on_fresh_points(function, candidate) or self._on_roll_outs(
                function, candidate, fast
            )
            if not failure:
                return fast, "deim" if candidate.cells else "polynomial", _describe(candidate)
        raise Unsupported(failure)

    def _draws(self, count: int) -> tuple[np.ndarray, Forcing]:
        """Snapshots by their weights, each with the forcing of a step that it starts or ends."""
        counted, weights = (
            self.assessment.counted[self.chosen, 1:],
            self.assessment.draws.weights[self.chosen],
        )
        # A heavy draw is chosen once, and a light one stands for the many that weren't.
        chances = (counted * np.maximum(weights, 1 / len(weights))[:, None]).ravel()
        row, time = np.divmod(
            self.rng.choice(counted.size, count, p=chances / chances.sum()), counted.shape[1]
        )
        reduced = self.assessment.reduced[self.chosen[row], time + self.rng.integers(2, size=count)]
        params = {name: values[row] for name, values in self.forcing.params.items()}
        return reduced, Forcing(params, self.forcing.at_step((row, time)).inputs)

    def _made_up(self, count: int) -> tuple[np.ndarray, Forcing]:
        """Jostled points between two snapshots, with the forcing of a third."""
        (one, _), (other, _), (_, forcing) = (self._draws(count) for _ in range(3))
        between = one + self.rng.uniform(size=(count, 1)) * (other - one)
        return between * (1 + _JITTER * self.rng.standard_normal(between.shape)), forcing

    def _points(self, reduced: np.ndarray, forcing: Forcing) -> Points:
        return Points(reduced, known_values(self.exact.transition, forcing, _NOTHING, len(reduced), None, np))

    def _training(self, count: int) -> Points:
        halves = self._points(*self._draws(count // 2)), self._points(*self._made_up(count // 2))
        return Points(*map(np.concatenate, zip(*halves, strict=True)))

    def _on_fresh_points(self, function: Function, candidate: Candidate) -> str:
        """What fails, if anything, where no operator was fitted."""
        reduced, forcing = self._made_up(_FRESH_POINTS)
        known, states = self._points(reduced, forcing).known, self.basis.decode(reduced)
        rounding = 3 * np.sqrt(function.rounding)
        with np.errstate(all="ignore"):
            values, found = function(states, known), candidate.step.evaluate(reduced.T, known.T).T
            if function.integrator:
                gap = _gap(found, values @ self.basis.encoder.T)
            else:
                gap = _gap(found, self.basis.encode(values), reduced if candidate.cells else 0)
            if not gap <= max(rounding, INTERPOLATION_ERROR * bool(candidate.cells)):
                return f"its reduced operators are off by {gap:.2g} on fresh points"
            if function.integrator and len(function.embedding.background) > states.shape[1]:
                stepped = function.integrator.advance(lambda stage: function(stage, known), states)
                if not _gap(stepped, np.asarray(self.exact.full_step(states, forcing, _NOTHING))) <= rounding:
                    return "its masked cells change between the integrator's stages"
        return ""

    def _on_roll_outs(self, function: Function, candidate: Candidate, fast: FastDynamics) -> str:
        if not function.integrator and not candidate.cells:  # then it is the exact projection
            return ""
        error = self._error(fast)
        floor = 100 * max(function.rounding, self.assessment.subspace.snapshots.precision)
        least = self._value(self.assessment.error("", self.assessment.missed.sum(axis=1)), "")
        if error <= MOST_ERROR * least + floor or error <= MOST_ERROR * self._exact_error() + floor:
            return ""
        return (
            f"its roll-out error, {error:.3g}, is over {MOST_ERROR} times the exact projection's, "
            f"{self._exact_error():.3g}"
        )

    def _error(self, dynamics: Any) -> float:
        return self._value(self.assessment.rollout_figures(dynamics, lambda _: self.forcing), "rollout_error")

    @staticmethod
    def _value(figures: dict, name: str) -> float:
        return float(np.nan_to_num(figures[name][1], nan=np.inf, posinf=np.inf))


def _gap(found: np.ndarray, expected: np.ndarray, origin: Any = 0) -> float:
    """The error relative to ‖expected - origin‖, over the rows where the program gives finite values."""
    finite = np.isfinite(expected).all(axis=1)
    if 2 * finite.sum() < len(finite):
        return np.inf
    error = np.linalg.norm((found - expected)[finite])
    return float(error and error / np.linalg.norm((expected - origin)[finite]))


def _describe(candidate: Candidate) -> str:
    integrator = candidate.step.integrator
    what = f"The right-hand side, in {integrator}," if integrator else "The step"
    rest = f", plus nonlinear terms that are read at {candidate.cells} cells" * bool(candidate.cells)
    return f"{what} is a polynomial of degree {candidate.degree} in the state{rest}."
