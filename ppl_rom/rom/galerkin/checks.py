"""Choosing a Galerkin model's step: a fast one that passes every check, or else the exact projection."""

from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import Any

import jax
import numpy as np

from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.unrolled import Unsupported
from ppl_rom.program.rates import has_marks, marking
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.forcing import Forcing, known_specs, known_values
from ppl_rom.rom.galerkin.exact import GalerkinDynamics
from ppl_rom.rom.galerkin.fast import FastDynamics, FastStep
from ppl_rom.rom.galerkin.frozen import FullStep
from ppl_rom.rom.galerkin.operators import Candidate, Projected, TrainingPoints, candidates
from ppl_rom.rom.galerkin.shortcut import Shortcut

MOST_ERROR = 1.2  # a fast model's roll-out error, over the exact projection's
INTERPOLATION_ERROR = 0.02  # the most that is allowed on fresh points, relative
NEGLIGIBLE_ERROR = 1e-5  # as float32's rounding allows, so that both precisions make the same choice
_FRESH_POINTS = 16
_JITTER = 0.1  # of each coordinate of a made-up point, relative
_MARGIN = 2  # merged sub-steps must be stable at states and parameters that are so many times the draws'
_ROUGHNESS_MARGIN = 4  # and are taken up to so many times the draws' roughness
_STABLE_REACH = 1.5  # of |λ| dt. A 3-stage method is stable up to 1.73 in the left half plane.
_NOTHING = Forcing({}, {})


class Selection:
    """What is learnt of a program here holds for every basis.

    Args:
        readings: (K,): which of the parameters and inputs, flat, are computed from observations.
    """

    def __init__(self, full_step: FullStep, readings: np.ndarray) -> None:
        self.full_step, self.readings = full_step, readings
        self._functions: dict[bool, Projected] = {}

    def choose(
        self, exact: GalerkinDynamics, assessment: Assessment, chosen: np.ndarray, forcing: Forcing
    ) -> tuple[Dynamics, str, str]:
        """The dynamics, their kind and a note. `forcing` goes with the trajectories that are `chosen`."""
        trial = _Trial(exact, assessment, chosen, forcing)
        reasons: list[str] = []
        for marked, what in ((True, "the right-hand side"), (False, "the step")):
            try:
                if not marked or has_marks(self._graph.jaxpr):
                    dynamics, kind, note = trial.first_to_pass(self._function(marked), self.readings)
                    unused = "".join(f" The mark of right_hand_side isn't used: {each}." for each in reasons)
                    return dynamics, kind, note + unused
            except Unsupported as reason:
                reasons.append(f"for {what}, {reason}")
            except (TypeError, ValueError, IndexError, NotImplementedError) as error:
                # As when it indexes with a parameter, which is a float here. The exact step still runs.
                reasons.append(f"for {what}, reading it raised {error!r:.300}")
        advice = " If it takes sub-steps or Runge-Kutta stages, mark its dx/dt with ppl_rom.right_hand_side."
        note = f"Each step calls the program. There is no fast form: {'; '.join(reasons)}."
        return exact, "exact", note + advice * (len(reasons) == 1)

    def _function(self, marked: bool) -> Projected:
        if marked not in self._functions:
            self._functions[marked] = Projected.of(self._graph, marked)
        return self._functions[marked]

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
            return self.full_step.afresh(state, given)

        shapes = [(self.full_step.layout.size,), *(spec.shape for _, _, spec in specs)]
        dtype = jax.dtypes.canonicalize_dtype(float)
        with marking(True):
            graph = Graph.trace(step, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
        return graph.select(lambda state: state)  # without the observations


class _Trial:
    """The checks of fast steps on one basis."""

    def __init__(
        self, exact: GalerkinDynamics, assessment: Assessment, chosen: np.ndarray, forcing: Forcing
    ) -> None:
        self.exact, self.basis, self.assessment = exact, exact.basis, assessment
        self.chosen, self.forcing = chosen, forcing
        self.rng = np.random.default_rng(0)

    def first_to_pass(self, function: Projected, readings: np.ndarray) -> tuple[FastDynamics, str, str]:
        if not self.assessment.counted[self.chosen, 1:].any():
            raise Unsupported("the draws hold no step to check it on")
        fresh, failure = self._made_up(_FRESH_POINTS), ""
        for candidate in candidates(function, self.basis, self._training):
            if candidate.shaping is not None and (candidate.shaping & readings).any():
                raise Unsupported("a nonlinear term takes readings, which its interpolation would give away")
            with np.errstate(all="ignore"):
                failure = self._on_fresh_points(function, candidate, fresh)
                if not failure and (function.integrator or candidate.cells):  # or it is the exact projection
                    failure = self._on_roll_outs(function, candidate.step)
                if not failure:
                    step = self._with_fewer_stages(function, candidate.step, fresh)
                    kind = "deim" if candidate.cells else "polynomial"
                    trusted = None if candidate.shaping is None else self._trusted(candidate.shaping)
                    return FastDynamics.of(step, self.exact, trusted), kind, _describe(candidate, step)
        raise Unsupported(failure)

    def _draws(self, count: int) -> TrainingPoints:
        """Snapshots by their weights, each with the forcing of a step that it starts or ends."""
        assessment, chosen = self.assessment, self.chosen
        # A heavy draw is chosen once, and a light one stands for the many that weren't.
        weights = np.maximum(assessment.draws.weights[chosen], 1 / len(chosen))
        chances = assessment.counted[chosen, 1:] * weights[:, None]
        picks = self.rng.choice(chances.size, count, p=chances.ravel() / chances.sum())
        row, time = np.divmod(picks, chances.shape[1])
        params = {name: values[row] for name, values in self.forcing.params.items()}
        forcing = Forcing(params, self.forcing.at_step((row, time)).inputs)
        known = known_values(self.exact.transition, forcing, _NOTHING, count, None, np)
        return TrainingPoints(assessment.reduced[chosen[row], time + self.rng.integers(2, size=count)], known)

    def _made_up(self, count: int) -> TrainingPoints:
        """Jostled points between two snapshots, with the forcing of a third."""
        (one, _), (other, _), (_, known) = (self._draws(count) for _ in range(3))
        between = one + self.rng.uniform(size=(count, 1)) * (other - one)
        return TrainingPoints(between * (1 + _JITTER * self.rng.standard_normal(between.shape)), known)

    def _training(self, count: int) -> TrainingPoints:
        return TrainingPoints(
            *map(np.concatenate, zip(self._draws(count // 2), self._made_up(count // 2), strict=True))
        )

    def _trusted(self, shaping: np.ndarray) -> np.ndarray:
        """(2, k + K): a box around the draws. No cells can show a term that has moved away from them all."""
        states, known = self.assessment.reduced[self.assessment.counted], self._draws(4096).known
        # Every mode gets the widest one's room, since a few draws understate the later modes many times over.
        widths = np.ptp(states, axis=0).max(), np.where(shaping, np.ptp(known, axis=0) / 2, np.inf)
        sides = []
        for values, width in zip((states, known), widths, strict=True):
            room = width + 1e-6 * np.abs(values).max(axis=0)
            sides.append(np.stack([values.min(axis=0) - room, values.max(axis=0) + room]))
        return np.hstack(sides)

    def _on_fresh_points(self, function: Projected, candidate: Candidate, fresh: TrainingPoints) -> str:
        """What fails, if anything: the step as it was read against the program, or the operators."""
        (reduced, known), basis, integrator = fresh, self.basis, function.integrator
        states, rounding = basis.decode(reduced), 3 * np.sqrt(function.rounding)
        values = function(states, known)
        stepped = integrator.advance(lambda stage: function(stage, known), states) if integrator else values
        actual = np.array([self.exact.full_step.successor(*each) for each in zip(states, known, strict=True)])
        if not (
            _gap(stepped, actual, states) <= rounding or _gap(stepped, actual) <= 100 * function.rounding
        ):
            return "what was read of it doesn't repeat the program's step on fresh points"
        found = candidate.step.evaluate(reduced.T, known.T).T
        if integrator:
            gap = _gap(found, values @ basis.encoder.T)
        else:
            gap = _gap(found, basis.encode(values), reduced if candidate.cells else 0)
        if gap <= max(rounding, INTERPOLATION_ERROR * bool(candidate.cells)):
            return ""
        return f"its reduced operators are off by {gap:.2g} on fresh points"

    def _on_roll_outs(self, function: Projected, step: FastStep) -> str:
        error = self._error(FastDynamics.of(step, self.exact))
        rounding = max(function.rounding, self.assessment.subspace.snapshots.precision)
        floor = max(100 * rounding, NEGLIGIBLE_ERROR)
        if error <= MOST_ERROR * self._least_error + floor or error <= MOST_ERROR * self._exact_error + floor:
            return ""
        return (
            f"its roll-out error, {error:.3g}, is over {MOST_ERROR} times the exact projection's, "
            f"{self._exact_error:.3g}"
        )

    def _with_fewer_stages(self, function: Projected, step: FastStep, fresh: TrainingPoints) -> FastStep:
        """A fine grid needs many sub-steps to stay stable. Its reduced model is less stiff, and may not."""
        if step.integrator is None or step.calls < 6 or not step.integrator.duration:
            return step
        stiffness = _spectral_radius(step, TrainingPoints(_MARGIN * fresh.reduced, _MARGIN * fresh.known))
        repeats = max(stiffness * abs(step.integrator.duration) / _STABLE_REACH, 1)
        drift = min(self._least_error, 0.02)  # the most in any roll-out, and 5% of it in one like the draws
        expected, usual = step(fresh.reduced.T, fresh.known.T).T, self._training(256)
        while 6 * np.ceil(repeats) <= step.calls:  # at least twice as quick
            unguarded = Shortcut(ceil(repeats), np.inf, np.inf)
            gap = _gap(replace(step, shortcut=unguarded)(fresh.reduced.T, fresh.known.T).T, expected)
            horizon = drift / max(gap, np.finfo(float).eps)
            if horizon >= 20 * (self.assessment.draws.n_times - 1):
                rate = partial(step.evaluate, known=usual.known.T)
                roughness = unguarded.attempt(step.integrator, rate, usual.reduced.T)[1]
                limit = _ROUGHNESS_MARGIN * float(np.nanmax(roughness))
                merged = replace(step, shortcut=Shortcut(ceil(repeats), limit, horizon))
                if limit < 1 and not self._on_roll_outs(function, merged):
                    return merged
            repeats = 1.4 * ceil(repeats)
        return step

    @cached_property
    def _least_error(self) -> float:
        """The projection error, which no roll-out is below."""
        return _figure(self.assessment.error("least", self.assessment.missed.sum(axis=1)), "least")

    @cached_property
    def _exact_error(self) -> float:
        return self._error(self.exact)

    def _error(self, dynamics: Dynamics) -> float:
        return _figure(self.assessment.rollout_figures(dynamics, lambda _: self.forcing), "rollout_error")


def _figure(figures: dict, name: str) -> float:
    return float(np.nan_to_num(figures[name][1], nan=np.inf, posinf=np.inf))


def _spectral_radius(step: FastStep, points: TrainingPoints) -> float:
    """The largest over the points, of the right-hand side's Jacobian by finite differences."""
    rank, nudge = points.reduced.shape[1], 1e-6 * np.abs(points.reduced).max()
    shifts, radii = nudge * np.eye(rank, rank + 1), []
    for reduced, known in zip(*points, strict=True):
        rates = step.evaluate(reduced[:, None] + shifts, np.repeat(known[:, None], rank + 1, axis=1))
        jacobian = (rates[:, :-1] - rates[:, -1:]) / nudge
        radii.append(np.abs(np.linalg.eigvals(jacobian)).max() if np.isfinite(jacobian).all() else np.inf)
    return max(radii)


def _gap(found: np.ndarray, expected: np.ndarray, origin: Any = 0) -> float:
    """The error relative to ‖expected - origin‖, over the rows where the program gives finite values."""
    finite = np.isfinite(expected).all(axis=1)
    if 2 * finite.sum() < len(finite):
        return np.inf
    error = np.linalg.norm((found - expected)[finite])
    return float(error and error / np.linalg.norm((expected - origin)[finite]))


def _describe(candidate: Candidate, final: FastStep) -> str:
    integrator = candidate.step.integrator
    what = f"The right-hand side, in {integrator}," if integrator else "The step"
    rest = f", plus nonlinear terms that are read at {candidate.cells} cells" * bool(candidate.cells)
    merged = integrator and final.shortcut and integrator.merged(final.shortcut.repeats)
    fewer = f" The ROM matches those steps by {merged}, where that is as good." * bool(merged)
    return f"{what} is a polynomial of degree {candidate.degree} in the state{rest}.{fewer}"
