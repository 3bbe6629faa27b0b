"""Operator inference as a ROM method. Without quadratic terms, it is DMD with parameters or inputs."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ppl_rom.results.read import Groups, Trajectories, reading_names
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.fitting import Fit, MethodOptions, RomMethod, polish
from ppl_rom.rom.opinf.covariates import Covariates, experiment_means, read_inputs, read_params
from ppl_rom.rom.opinf.dynamics import LearntDynamics
from ppl_rom.rom.opinf.search import Search
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.opinf.training import ScaledDraws, Setting, Training
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation import trials
from ppl_rom.rom.validation.folds import counted_steps, held_out_axes
from ppl_rom.rom.validation.longrun import REACH, LongRuns
from ppl_rom.rom.validation.windows import Windows, select
from ppl_rom.types import Arrays

MOST_FEATURES = 1500
HORIZON = 50  # steps of the held-out roll-outs that choose the final model's form and penalties
ALIGNING_RANK = 12  # of the models that tell which step an input drives
STABLE_POINTS = 16  # draws of the parameters at which DMD is kept stable, besides the extreme ones


class OperatorInference(RomMethod):
    """A polynomial in the leading POD coordinates, the parameters and the inputs, fitted by regression."""

    def __init__(self, options: MethodOptions, groups: Groups, draws: Trajectories, *_: object) -> None:
        self._options, weights = options, draws.snapshot_weights
        self._values = read_params(groups, draws, options.params)
        self._series = read_inputs(groups, draws, options.inputs)  # by alignment in time, 0 or 1
        if options.of_means:
            self._values = experiment_means(self._values, draws)
            self._series = {lead: experiment_means(each, draws) for lead, each in self._series.items()}
            weights = experiment_means({"counted": weights > 0}, draws)["counted"]
        readings, first = reading_names(groups), self._series[min(self._series)]
        self._params = Covariates.of(self._values, weights[:, 0], readings)
        self._inputs = Covariates.of(first, weights[:, 1:], readings)
        ranks = range(1, MOST_FEATURES + 1)
        self.most_rank = bisect_right(ranks, MOST_FEATURES, key=lambda rank: self._terms(rank).size)
        self._require_size(1)
        self._scanned: tuple[ScaledDraws, int] | None = None  # what a scan prepared, which the fit reuses

    def scan(self, subspace: Subspace, highest: int) -> Callable[[int], float]:
        """Return a function from a rank to its held-out error, after a short search for ridge penalties."""
        scaled, lead = self._scanned = self._prepare(subspace)
        held_out = trials.Trials(subspace, partial(self._forcing, lead))

        def error(rank: int) -> float:
            search = Search(scaled, self._terms(rank), trials.HORIZON)
            return held_out.error_share(held_out.run(self._held_out(search, search.ranked()[0])))

        return error

    def fit(self, subspace: Subspace, rank: int) -> Fit:
        """Choose the model's form and ridge penalties by held-out roll-outs, and then fit it to all steps.

        For a quadratic model, the choice also weighs how it behaves in long roll-outs.
        """
        self._require_size(rank)
        scaled, lead = self._scanned or self._prepare(subspace)
        terms = self._terms(rank)
        search, prefer_bounded = Search(scaled, terms, HORIZON), self._options.stable is not False
        if scaled.cutoff is None:
            search.descend(search.ranked()[0])
            search.confirm()
        if terms.quadratic and prefer_bounded:
            search.try_conserving()
        assessment, forcing = Assessment(subspace, np.eye(rank, subspace.size)), partial(self._forcing, lead)
        training = Training(scaled, terms, assessment.axes, counted_steps(assessment.draws), thorough=True)
        setting = search.ranked()[0]
        figures: dict[str, float] = {}
        if terms.quadratic:
            template, runs = replace(self._model(training, setting), trap=None), LongRuns(assessment, forcing)
            setting, figures = search.best_in_long_runs(training, template, runs, prefer_bounded)
            figures["quadratic_ridge"] = setting.quadratic
            figures["continuous"] = int(setting.continuous)
            figures["energy_preserving"] = int(setting.conserving)
        figures |= {"ridge": setting.linear} if scaled.cutoff is None else {"cutoff": float(scaled.cutoff)}
        if terms.n_inputs:
            figures["input_lead"] = lead

        def without(fold: int) -> Arrays:
            model = self._model(replace(training, steps=search.trainings[fold].steps), setting)
            return {name: np.asarray(operator) for name, operator in model.operators.items()}

        dynamics, held_out = self._model(training, setting), self._held_out(search, setting)
        return polish(Fit(assessment, dynamics, figures, held_out, forcing), self._options.refine, without)

    def _terms(self, rank: int) -> ModelTerms:
        return ModelTerms(rank, self._params.size, self._inputs.size, self._options.name == "opinf")

    def _forcing(self, lead: int, chosen: np.ndarray) -> tuple[Arrays, Arrays]:
        return select(self._values, chosen), select(self._series[lead], chosen)

    def _prepare(self, subspace: Subspace) -> tuple[ScaledDraws, int]:
        """Scale the snapshots, parameters and inputs for regression, and find how the inputs line up in time.

        The second result is 1 if the input at time t clearly drives the step to t, and otherwise 0, for the
        step from t.
        """
        count, times = subspace.snapshots.draws.snapshot_weights.shape
        p = np.insert(self._params.standardise(self._values, (count,)), 0, 1, axis=1)
        steps = count, times - 1
        u = {lead: np.asarray(self._inputs.standardise(each, steps)) for lead, each in self._series.items()}
        spread, lead = subspace.spread(centred=self._terms(1).constant), min(u)
        scaled = ScaledDraws(subspace, spread, held_out_axes(subspace), p, u[lead], self._options.cutoff)
        if len(u) > 1:
            terms = self._terms(min(ALIGNING_RANK, subspace.numerical_rank, self.most_rank))
            rivals = [scaled._replace(u=each) for each in (u[0], u[1], 0 * u[0])]
            from_it, to_it, without = (min(Search(each, terms, 1).errors.values()) for each in rivals)
            # Either most of the error goes, or most of the input's effect shows only this way.
            shows_only_so = to_it < 0.95 * from_it and 2 * from_it > to_it + without
            lead = int(to_it < 0.25 * from_it or shows_only_so)
        return scaled._replace(u=u[lead]), lead

    def _held_out(self, search: Search, setting: Setting) -> dict[int, "_FoldModel"]:
        """Fit, for each cross-validation fold, a model with this `setting` to the other folds."""
        return {at: _FoldModel(fit.axes, self._model(fit, setting)) for at, fit in search.trainings.items()}

    def _model(self, training: Training, setting: Setting) -> LearntDynamics:
        """Fit the dynamics to `training`, with the form and penalties of `setting`.

        With stable=True, a quadratic model's state is kept in a ball, and a linear one's eigenvalues are kept
        within the unit circle, at extreme and typical draws of the parameters.
        """
        scaled, quadratic, trap, stable_at = training.scaled, training.terms.quadratic, None, None
        origin, scale, largest = scaled.spread
        if self._options.stable and quadratic:
            trap = REACH * largest / scale
        elif self._options.stable:
            weights = scaled.subspace.snapshots.draws.weights
            counted = scaled.p[weights > 0]
            typical, _ = subsample(scaled.p, weights, STABLE_POINTS)
            points = [counted[counted.argmin(axis=0)], counted[counted.argmax(axis=0)], typical]
            stable_at = np.unique(np.vstack(points), axis=0).T
        operators, origin = {"weights": training.weights(setting, stable_at)}, training.axes @ origin
        form = quadratic, setting.continuous, setting.conserving
        return LearntDynamics(operators, origin, scale, self._params, self._inputs, *form, trap, stable_at)

    def _require_size(self, rank: int) -> None:
        """Raise ValueError if a model of this rank would have too many terms to fit."""
        if rank > self.most_rank:
            lower = f"a rank of at most {self.most_rank}, or " if self.most_rank else ""
            raise ValueError(
                f"Rank {rank} with {self._params.size} params and {self._inputs.size} inputs makes "
                f"{self._terms(rank).size:,} terms for each mode, and the limit is {MOST_FEATURES:,}. "
                f"Use {lower}fewer params and inputs, or a Galerkin model."
            )


class _FoldModel(NamedTuple):
    """A basis (modes, subspace coordinates) and its dynamics, fitted without one cross-validation fold."""

    basis: np.ndarray
    dynamics: LearntDynamics

    def forecast(self, starts: np.ndarray, windows: Windows) -> np.ndarray:
        return windows.forecast(self.dynamics, starts @ self.basis.T)
