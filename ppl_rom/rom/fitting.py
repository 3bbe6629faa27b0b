"""What a ROM method must provide, and the shared steps: choose the rank, fit, and calibrate error bands."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dynamics import Dynamics, ForcingOf, unforced
from ppl_rom.rom.pod import DEFAULT_MOST, default_rank, resolve_rank
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.bands import ErrorModel
from ppl_rom.rom.validation.folds import step_folds
from ppl_rom.rom.validation.trials import HeldOutModels, Trials
from ppl_rom.threads import one_blas_thread
from ppl_rom.types import Arrays, Model

SMALL_DRAWS = 2**21  # values, below which BLAS's threads gain nothing, and crawl on a busy machine
LONGEST_TRIAL = 200  # the most steps in the held-out forecasts that calibrate the error bands


class MethodOptions(NamedTuple):
    """The arguments of `build_rom` that choose and configure the method."""

    name: str
    model: Model | None
    cutoff: float | None
    params: Sequence[str]
    inputs: Sequence[str]
    stable: bool | None
    refine: bool
    of_means: bool  # whether each experiment's mean is fitted, in place of its draws


class Fit(NamedTuple):
    """What a ROM method returns: its basis and dynamics, fitted to all the draws at one rank."""

    assessment: Assessment  # of its basis, in the subspace that the method ended with
    dynamics: Dynamics | None
    figures: dict  # for the summary, besides those of the basis
    held_out: HeldOutModels = ()  # a model for each cross-validation fold, to calibrate the error bands
    forcing: ForcingOf = unforced  # the parameters and inputs that the models take


class RomMethod(Protocol):
    """A way to fit a reduced model, such as DMD, to the snapshots' coordinates in a POD subspace.

    `methods.ROM_METHODS` lists them. A method is made from the arguments of `make_method`. Each call of
    `build_rom` makes its own, calls `scan` at most once, and then `fit` with the same subspace.
    """

    most_rank: int = DEFAULT_MOST  # the highest rank that is tried when the user gives none

    def scan(self, subspace: Subspace, highest: int) -> Callable[[int], float] | None:
        """Return a function that gives the held-out error at any rank up to `highest`.

        That is a squared error as a share of the snapshots' squared norm, as `Trials.error_share` gives it.
        A method with no dynamics returns None, and its rank then goes by the basis alone.
        """
        return None

    def fit(self, subspace: Subspace, rank: int) -> Fit:
        """Fit a model of `rank` modes to all the draws. `subspace` holds that many POD modes, or more."""


class FittedRom(NamedTuple):
    """A ROM without its labels: the basis, the dynamics, the diagnostics and the model of forecast error."""

    basis: Basis
    dynamics: Dynamics | None
    figures: dict
    errors: ErrorModel | None


def fit_rom(method: RomMethod, subspace: Subspace, rank: int | None, energy: float | None) -> FittedRom:
    """Fit `method` at the given or the default rank, and calibrate its error bands on held-out forecasts."""
    draws = subspace.snapshots.draws
    can_hold_out = draws.lengths.max() > 1 and step_folds(draws).max() > 0
    by_held_out = can_hold_out and rank is None and energy is None
    with one_blas_thread() if prod(subspace.snapshots.shape) < SMALL_DRAWS else nullcontext():
        subspace, rank = resolve_rank(subspace, rank, energy, stacklevel=4)
        if by_held_out:
            # Held-out draws need more modes than those that the modes came from.
            highest = max(3 * rank // 2, rank + 8)
            highest = min(highest, subspace.numerical_rank, DEFAULT_MOST, method.most_rank)
            subspace, highest = resolve_rank(subspace, highest)
            rank = default_rank(subspace, method.scan(subspace, highest), highest)
        assessment, dynamics, figures, held_out, forcing = method.fit(subspace, rank)
        figures, errors = assessment.basis_figures() | figures, None
        if held_out and can_hold_out:
            trials = Trials(assessment.subspace, forcing, LONGEST_TRIAL)
            forecasts = trials.run(held_out)
            figures["held_out_error"] = np.sqrt(trials.error_share(forecasts))
            figures["held_out_steps"] = trials.steps
            errors = ErrorModel.calibrate(trials, forecasts)
        return FittedRom(assessment.basis, dynamics, figures, errors)


def polish(fit: Fit, refine: bool, without: Callable[[int], Arrays] | None = None) -> Fit:
    """Add the forecast error and any spectral radius to a fit's diagnostics, after refining it if asked.

    Refining tunes the operators by gradients of the multi-step forecast error. If they were fitted to the
    draws, `without(fold)` must give the operators of a fit without that cross-validation fold.
    """
    assert fit.dynamics is not None
    dynamics, figures = fit.dynamics, dict(fit.figures)
    if refine:
        from ppl_rom.rom.validation.refine import refined  # POD and DMD load JAX for nothing else

        dynamics, outcome = refined(dynamics, fit.forcing, fit.assessment, without)
        figures |= outcome
    if (matrix := getattr(dynamics, "matrix", None)) is not None:
        figures["spectral_radius"] = np.abs(np.linalg.eigvals(matrix)).max()
    figures |= fit.assessment.rollout_figures(dynamics, fit.forcing)
    return fit._replace(dynamics=dynamics, figures=figures)
