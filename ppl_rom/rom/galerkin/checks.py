"""The checks that a cheap, grid-free reduced step must pass to stand in for the exact Galerkin projection."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import ceil

import numpy as np

from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.forcing import Forcing, known_values
from ppl_rom.rom.galerkin.analysis.unrolled import Unsupported
from ppl_rom.rom.galerkin.dynamics import GalerkinDynamics
from ppl_rom.rom.galerkin.fast_step import FastStep
from ppl_rom.rom.galerkin.full_step import NO_FORCING
from ppl_rom.rom.galerkin.merged_steps import MergedSteps
from ppl_rom.rom.galerkin.operators import Candidate, Projected, TrainingPoints, candidates
from ppl_rom.types import Array, Scalar

MOST_ERROR = 1.2  # a fast model's roll-out error, over the exact projection's
INTERPOLATION_ERROR = 0.02  # the most that is allowed on fresh points, relative
NEGLIGIBLE_ERROR = 1e-5  # as float32's rounding allows, so that both precisions make the same choice
_FRESH_POINTS = 16
_JITTER = 0.1  # of each coordinate of a made-up point, relative
_MARGIN = 2  # merged sub-steps must be stable at states and parameters that are so many times the draws'
_STIFFNESS_MARGIN = 4  # and are taken up to so many times the draws' stiffness
_STABLE_REACH = 1.5  # of |λ| dt. A 3-stage method is stable up to 1.73 in the left half plane.


@dataclass
class StepChecks:
    """Checks that a cheap reduced step (`FastStep`) agrees with the `exact` Galerkin projection.

    A check returns what failed, in words, or "" for a pass.
    """

    exact: GalerkinDynamics
    assessment: Assessment
    chosen: np.ndarray  # (B,): the trajectories to check on
    forcing: Forcing  # their parameters and inputs
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def first_to_pass(self, function: Projected, readings: np.ndarray) -> tuple[GalerkinDynamics, str, str]:
        """Find the cheapest reduced form of `function` that passes the checks, or raise `Unsupported`.

        Returns the dynamics that use it, its kind ("polynomial" or "deim") and a note for the summary.
        `readings` marks the parameters and inputs that come from observed data, which no interpolated term
        may take.
        """
        if not self.assessment.counted[self.chosen, 1:].any():
            raise Unsupported("the draws hold no step to check it on")
        fresh, failure = self._made_up(_FRESH_POINTS), ""
        for candidate in candidates(function, self.exact.basis, self._training):
            taken = candidate.interpolated_in
            if taken is not None and (taken & readings).any():
                raise Unsupported("a nonlinear term takes readings, which its interpolation would give away")
            with np.errstate(all="ignore"):
                failure = self._on_fresh_points(function, candidate, fresh)
                if not failure and (function.integrator or candidate.cells):  # otherwise it is exact already
                    failure = self._on_roll_outs(function, candidate.step)
                if not failure:
                    step = self._with_merged_steps(function, candidate.step, fresh)
                    dynamics = self.exact.with_fast_step(step, None if taken is None else self._box(taken))
                    return dynamics, "deim" if candidate.cells else "polynomial", _describe(candidate, step)
        raise Unsupported(failure)

    def _snapshots(self, count: int) -> TrainingPoints:
        """Draw reduced snapshots by weight, each with the parameters and inputs of a step next to it."""
        assessment, chosen = self.assessment, self.chosen
        # A heavy draw is chosen once, and a light one stands for the many that weren't.
        weights = assessment.draws.weights[chosen].clip(1 / len(chosen))
        chances = assessment.counted[chosen, 1:] * weights[:, None]
        picks = self.rng.choice(chances.size, count, p=chances.ravel() / chances.sum())
        row, time = np.divmod(picks, chances.shape[1])
        params = {name: values[row] for name, values in self.forcing.params.items()}
        forcing = Forcing(params, self.forcing.at_step((row, time)).inputs)
        known = known_values(self.exact.transition, forcing, NO_FORCING, count, None, np)
        time += self.rng.integers(2, size=count)
        return TrainingPoints(assessment.reduced[chosen[row], time], np.asarray(known))

    def _made_up(self, count: int) -> TrainingPoints:
        """Draw perturbed points between two random snapshots, with the parameters and inputs of a third."""
        one, other, third = (self._snapshots(count) for _ in range(3))
        between = one.reduced + self.rng.uniform(size=(count, 1)) * (other.reduced - one.reduced)
        between *= 1 + _JITTER * self.rng.standard_normal(between.shape)
        return TrainingPoints(between, third.known)

    def _training(self, count: int) -> TrainingPoints:
        """Draw points to fit on: half are snapshots, and half are perturbed blends of two snapshots."""
        halves = zip(self._snapshots(count // 2), self._made_up(count // 2), strict=True)
        return TrainingPoints(*map(np.concatenate, halves))

    def _box(self, taken: np.ndarray) -> np.ndarray:
        """Give lower and upper bounds (2, k + K) around the draws, on k modes and K parameters and inputs.

        Of the latter, only those that interpolated terms depend on (`taken`) are bounded. Interpolation cells
        can't show a term that has moved away from them all, so it is trusted only within these bounds.
        """
        states, known = self.assessment.reduced[self.assessment.counted], self._snapshots(4096).known
        # Every mode gets the widest one's room, since a few draws understate the later modes many times over.
        widest = np.ptp(states, axis=0).max()
        margins = np.where(taken, np.ptp(known, axis=0) / 2, np.inf)
        return np.hstack([_bounds(states, widest), _bounds(known, margins)])

    def _on_fresh_points(self, function: Projected, candidate: Candidate, fresh: TrainingPoints) -> str:
        """Check `function` against the program's own step, and `candidate`'s operators against `function`.

        The points `fresh` weren't used in fitting. Returns what failed, in words, or "" for a pass.
        """
        (reduced, known), basis, integrator = fresh, self.exact.basis, function.integrator
        states, rounding = basis.decode(reduced), 3 * np.sqrt(function.rounding)
        values = function(states, known)
        found = candidate.step.evaluate(reduced.T, known.T).T
        if integrator:
            stepped = integrator.advance(lambda stage: function(np.asarray(stage), known), states)
            gap = _gap(found, values @ basis.encoder.T)
        else:
            stepped = values
            gap = _gap(found, basis.encode(values), reduced if candidate.cells else 0)
        actual = np.array(list(map(self.exact.full_step.successor, states, known)))
        same_change = _gap(stepped, actual, states) <= rounding
        if not (same_change or _gap(stepped, actual) <= 100 * function.rounding):
            return "what was read of it doesn't repeat the program's step on fresh points"
        allowed = max(rounding, INTERPOLATION_ERROR if candidate.cells else 0)
        return "" if gap <= allowed else f"its reduced operators are off by {gap:.2g} on fresh points"

    def _on_roll_outs(self, function: Projected, step: FastStep) -> str:
        """Check that `step` forecasts the draws nearly as well as the exact projection; "" means it does."""
        error = self._error(self.exact.with_fast_step(step))
        rounding = max(function.rounding, self.assessment.subspace.snapshots.precision)
        floor = max(100 * rounding, NEGLIGIBLE_ERROR)
        if error <= MOST_ERROR * self._least_error + floor or error <= MOST_ERROR * self._exact_error + floor:
            return ""
        return (
            f"its roll-out error, {error:.3g}, is over {MOST_ERROR} times the exact projection's, "
            f"{self._exact_error:.3g}"
        )

    def _with_merged_steps(self, function: Projected, step: FastStep, fresh: TrainingPoints) -> FastStep:
        """Replace the program's many Runge-Kutta sub-steps in `step` by a few large ones, if that is as good.

        A fine grid needs many, but its reduced model is less stiff.
        """
        if step.integrator is None or step.calls < 6 or not step.integrator.duration:
            return step
        radius = _spectral_radius(step, _MARGIN * fresh.reduced, _MARGIN * fresh.known)
        repeats = max(radius * abs(step.integrator.duration) / _STABLE_REACH, 1)
        drift = min(self._least_error, 0.02)  # the most added error; 5% of it over the draws' length
        points = fresh.reduced.T, fresh.known.T
        expected, usual = step(*points), self._training(256)
        while 6 * np.ceil(repeats) <= step.calls:  # at least twice as quick
            unguarded = MergedSteps(ceil(repeats), np.inf, np.inf)
            gap = _gap(replace(step, merged=unguarded)(*points).T, expected.T)
            horizon = drift / max(gap, np.finfo(float).eps)
            if horizon >= 20 * (self.assessment.draws.n_times - 1):
                rate = partial(step.evaluate, known=usual.known.T)
                _, stiffness = unguarded.attempt(step.integrator, rate, usual.reduced.T)
                limit = _STIFFNESS_MARGIN * float(np.nanmax(stiffness))
                quicker = replace(step, merged=MergedSteps(ceil(repeats), limit, horizon))
                if limit < 1 and not self._on_roll_outs(function, quicker):
                    return quicker
            repeats = 1.4 * ceil(repeats)
        return step

    @cached_property
    def _least_error(self) -> float:
        """The error of projecting the draws on the basis, which no roll-out's error is below."""
        return _figure(self.assessment.error("least", self.assessment.missed.sum(axis=1)), "least")

    @cached_property
    def _exact_error(self) -> float:
        return self._error(self.exact)

    def _error(self, dynamics: GalerkinDynamics) -> float:
        forcing: tuple[dict, dict] = self.forcing
        return _figure(self.assessment.rollout_figures(dynamics, lambda _: forcing), "rollout_error")


def _bounds(values: np.ndarray, margin: Scalar) -> np.ndarray:
    """Give the least and the most of `values` (N, m), moved apart by `margin` and a little for rounding."""
    room = margin + 1e-6 * np.abs(values).max(axis=0)
    return np.stack([values.min(axis=0) - room, values.max(axis=0) + room])


def _figure(figures: dict, name: str) -> float:
    return float(np.nan_to_num(figures[name][1], nan=np.inf, posinf=np.inf))


def _spectral_radius(step: FastStep, states: np.ndarray, knowns: np.ndarray) -> float:
    """Find the largest |eigenvalue| of the Jacobian of dz/dt over some points, by finite differences."""
    rank, nudge = states.shape[1], 1e-6 * np.abs(states).max()
    shifts, radius = nudge * np.eye(rank, rank + 1), 0.0
    for reduced, known in zip(states, knowns, strict=True):
        repeated = np.outer(known, np.ones(rank + 1))
        rates = step.evaluate(reduced[:, None] + shifts, repeated)
        jacobian = (rates[:, :-1] - rates[:, -1:]) / nudge
        if not np.isfinite(jacobian).all():
            return np.inf
        radius = max(radius, np.abs(np.linalg.eigvals(jacobian)).max())
    return radius


def _gap(found: Array, expected: Array, origin: Scalar = 0) -> float:
    """Give ‖found - expected‖ / ‖expected - origin‖ over the rows where the program's values are finite."""
    finite = np.isfinite(np.asarray(expected)).all(axis=1)
    if finite.mean() < 0.5:
        return np.inf
    error = np.linalg.norm((found - expected)[finite])
    return float(error and error / np.linalg.norm((expected - origin)[finite]))


def _describe(candidate: Candidate, step: FastStep) -> str:
    """Say, for the ROM's summary, what the reduced step is made of: its degree, DEIM cells and integrator."""
    what = f"The right-hand side, in {step.integrator}," if step.integrator else "The step"
    note = f"{what} is a polynomial of degree {candidate.degree} in the state"
    if candidate.cells:
        note += f", plus nonlinear terms that are read at {candidate.cells} cells"
    if step.integrator and step.merged:
        fewer = step.integrator.merged(step.merged.repeats)
        note += f". The ROM matches those steps by {fewer}, where that is as good"
    return f"{note}."
