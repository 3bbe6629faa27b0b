"""Building operator inference, and DMD with parameters, inputs or a stability constraint."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from ppl_rom.results.read import Groups, Trajectories, reading_names
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.opinf.covariates import Covariates, experiment_means, read_inputs, read_params
from ppl_rom.rom.opinf.dynamics import LearntDynamics
from ppl_rom.rom.opinf.search import Search
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.opinf.training import Scaled, Setting, Training
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import held_out_axes
from ppl_rom.rom.validation.longrun import REACH, LongRuns
from ppl_rom.rom.validation.windows import counted_steps

MOST_FEATURES = 1500
HORIZON, QUICK_HORIZON = 50, 8  # steps of a held-out roll-out
ALIGNING_RANK = 12  # of the models that tell which step an input drives
STABLE_POINTS = 16  # draws of the parameters at which DMD is kept stable, besides the extreme ones


class Learning:
    """The options of `build_rom`, with the parameters and inputs that they name.

    With `of_means`, the trajectories to be fitted are the mean of `draws` in each experiment.
    """

    def __init__(
        self,
        groups: Groups,
        draws: Trajectories,
        *,
        quadratic: bool,
        params: Sequence[str],
        inputs: Sequence[str],
        stable: bool | None,
        cutoff: float | None,
        of_means: bool,
    ) -> None:
        if stable not in (True, False, None):
            raise ValueError(f"stable must be True, False or None, not {stable!r}.")
        self._quadratic, self._stable, self._cutoff = quadratic, stable, cutoff
        self._values = read_params(groups, draws, params)
        self._alignments = read_inputs(groups, draws, inputs)
        weights = draws.snapshot_weights
        if of_means:
            self._values = experiment_means(self._values, draws)
            self._alignments = {lead: experiment_means(u, draws) for lead, u in self._alignments.items()}
            weights = np.zeros((draws.n_experiments, draws.n_times))
            np.add.at(weights, draws.experiment, draws.snapshot_weights)
        self._weights = weights[:, 0]
        readings = reading_names(groups)
        self._params = Covariates.of(self._values, self._weights, readings)
        self._alignment = min(self._alignments)
        self._inputs = Covariates.of(self._alignments[self._alignment], weights[:, 1:], readings)
        self._chosen: dict[int, tuple[Setting, Search]] = {}  # by rank
        self._prepared: tuple[np.ndarray, Scaled, list[np.ndarray]] | None = None
        self.most_rank = bisect_right(
            range(1, MOST_FEATURES + 1), MOST_FEATURES, key=lambda k: self._terms(k).size
        )
        self._require_size(1)

    def forcing(self, chosen: np.ndarray) -> tuple[dict, dict]:
        """The chosen trajectories' params (B, ...) and inputs (B, T - 1, ...)."""
        params, inputs = (
            {name: values[chosen] for name, values in part.items()}
            for part in (self._values, self._alignments[self._alignment])
        )
        return params, inputs

    def finish(self, basis: Basis, assessment: Assessment) -> tuple[LearntDynamics, dict]:
        """The dynamics on the leading POD modes, fitted to all the draws, and figures that describe them."""
        subspace, rank = assessment.subspace, len(basis.modes)
        search = self._search(subspace, rank, HORIZON)
        if self._cutoff is None:
            search.descend(search.ranked()[0])
            search.confirm()
        if self._quadratic and self._stable is not False:
            search.try_conserving()
        axes, steps = np.eye(rank, subspace.size), counted_steps(assessment.draws)
        training = replace(search.trainings[0], axes=axes, wanted=steps, thorough=True)
        setting = search.ranked()[0]
        figures: dict = {}
        if self._quadratic:
            runs = LongRuns(assessment, self.forcing)
            setting, bounded, mismatch = search.best_in_long_runs(
                training, replace(self._model(training, setting), trap=None), runs, self._stable is not False
            )
            figures = runs.figures(bounded, mismatch)
        self._chosen[rank], dynamics = (setting, search), self._model(training, setting)
        return dynamics, self._figures(setting) | figures

    def held_out_models(
        self, subspace: Subspace, rank: int, quick: bool = False
    ) -> list[tuple[np.ndarray, LearntDynamics]]:
        """For each fold, a basis (k, l) and dynamics that haven't seen it.

        They have the settings that `finish` chose at this rank, or if `quick`, those of a short search.
        """
        if quick:
            search = self._search(subspace, rank, QUICK_HORIZON)
            setting = search.ranked()[0]
        else:
            setting, search = self._chosen[rank]
        return [(training.axes, self._model(training, setting)) for training in search.trainings]

    def operators_without(self, rank: int, fold: int) -> dict:
        """The operators of `finish` at this rank, on the same basis, but fitted without one fold."""
        setting, search = self._chosen[rank]
        training = replace(search.trainings[fold], thorough=True)
        return self._model(replace(training, axes=np.eye(*training.axes.shape)), setting).operators

    def _alignment_in(self, subspace: Subspace) -> int:
        """1 if an input clearly drives the step to its time, and otherwise 0, for the step from it."""
        rank, axes = min(ALIGNING_RANK, subspace.numerical_rank, self.most_rank), held_out_axes(subspace)
        options = [self._scaled(subspace, each) for each in self._alignments.values()]
        options.append(replace(options[0], u=0 * options[0].u))
        from_it, to_it, without = (min(self._scan(each, axes, rank, 1).errors.values()) for each in options)
        # Either most of the error goes, or most of the input's effect shows only this way.
        return int(to_it < 0.25 * from_it or (to_it < 0.95 * from_it and 2 * from_it > to_it + without))

    def _search(self, subspace: Subspace, rank: int, horizon: int) -> Search:
        self._require_size(rank)
        if self._prepared is None and len(self._alignments) > 1:
            self._alignment = self._alignment_in(subspace)
        if self._prepared is None or self._prepared[0] is not subspace.coordinates:  # it may have grown
            scaled = self._scaled(subspace, self._alignments[self._alignment])
            self._prepared = subspace.coordinates, scaled, held_out_axes(subspace)
        return self._scan(*self._prepared[1:], rank, horizon)

    def _scan(self, scaled: Scaled, fold_axes: list[np.ndarray], rank: int, horizon: int) -> Search:
        search = Search(scaled, self._terms(rank), fold_axes, horizon, self._cutoff)
        if self._cutoff is None:
            search.scan()
        else:
            search.judge([Setting(0, 0)])
        return search

    def _scaled(self, subspace: Subspace, inputs: dict[str, np.ndarray]) -> Scaled:
        count, times = len(self._weights), subspace.snapshots.draws.n_times
        u = self._inputs.standardise(inputs, (count, times - 1))
        return Scaled.of(subspace, self._terms(1).constant, self._p, u)

    @property
    def _p(self) -> np.ndarray:
        """(P, 1 + q)."""
        return np.insert(self._params.standardise(self._values, self._weights.shape), 0, 1, axis=1)

    def _model(self, training: Training, setting: Setting) -> LearntDynamics:
        scaled, trap, stable_at = training.scaled, None, None
        if self._stable and self._quadratic:
            trap = REACH * scaled.farthest
        elif self._stable:
            counted = np.flatnonzero(self._weights)
            extremes = [counted[pick(scaled.p[counted], axis=0)] for pick in (np.argmin, np.argmax)]
            typical = subsample(counted, self._weights[counted], STABLE_POINTS)[0]
            stable_at = np.unique(scaled.p[np.concatenate([*extremes, typical])], axis=0).T
        return LearntDynamics(
            {"weights": training.weights(setting, stable_at)},
            training.axes @ scaled.origin,
            scaled.scale,
            self._params,
            self._inputs,
            self._quadratic,
            setting.continuous,
            setting.conserving,
            trap,
            stable_at,
        )

    def _figures(self, setting: Setting) -> dict:
        figures: dict = {"ridge": setting.linear} if self._cutoff is None else {"cutoff": float(self._cutoff)}
        if self._inputs.size:
            figures["input_lead"] = self._alignment
        if not self._quadratic:
            return figures
        return figures | {
            "quadratic_ridge": setting.quadratic,
            "continuous": int(setting.continuous),
            "energy_preserving": int(setting.conserving),
        }

    def _terms(self, rank: int) -> ModelTerms:
        return ModelTerms(rank, self._params.size, self._inputs.size, self._quadratic)

    def _require_size(self, rank: int) -> None:
        if rank > self.most_rank:
            lower = f"a rank of at most {self.most_rank}, or " * bool(self.most_rank)
            raise ValueError(
                f"Rank {rank} with {self._params.size} params and {self._inputs.size} inputs makes "
                f"{self._terms(rank).size:,} terms for each mode, and the limit is {MOST_FEATURES:,}. "
                f"Use {lower}fewer params and inputs, or a Galerkin model."
            )


def load_dynamics(saved: xr.Dataset, basis: Basis) -> LearntDynamics:
    return LearntDynamics.from_dataset(saved)
