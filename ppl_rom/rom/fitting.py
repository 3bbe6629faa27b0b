"""The steps that every ROM method goes through: choosing the rank, fitting, and calibrating the bands."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.methods import Pod
from ppl_rom.rom.pod import choose_rank
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.bands import ErrorModel
from ppl_rom.rom.validation.folds import step_folds
from ppl_rom.rom.validation.rank import default_rank, highest_candidate
from ppl_rom.rom.validation.trials import Trials
from ppl_rom.threads import one_blas_thread

SMALL_DRAWS = 2**21  # values, below which BLAS's threads gain nothing, and crawl on a busy machine
LONGEST_TRIAL = 200  # steps of the held-out roll-outs behind the bands


class FittedRom(NamedTuple):
    basis: Basis
    dynamics: Dynamics | None
    figures: dict
    errors: ErrorModel | None


def fit_rom(
    method: Callable[[Subspace], Pod],
    subspace: Subspace,
    rank: int | None,
    energy: float | None,
    refine: bool,
) -> FittedRom:
    """Fit `method` at the given or the default rank, and calibrate its bands on held-out roll-outs."""
    builder, draws = method(subspace), subspace.snapshots.draws
    can_hold_out = draws.lengths.max() > 1 and step_folds(draws).max() > 0
    with one_blas_thread() if prod(subspace.snapshots.shape) < SMALL_DRAWS else nullcontext():
        if rank is None and energy is None and can_hold_out:
            highest = choose_rank(subspace, builder.most_rank(highest_candidate(subspace)), None)
            share = partial(builder.held_out_share, highest=highest)
            rank = default_rank(subspace, builder.basis_share, share, highest)
        fit = builder.fit(choose_rank(subspace, rank, energy), refine)
        if not fit.held_out or not can_hold_out:
            return FittedRom(fit.basis, fit.dynamics, fit.figures, None)
        trials = Trials(subspace, builder.forcing, LONGEST_TRIAL)
        outcome = trials.run(fit.held_out)
        figures = {"held_out_error": np.sqrt(trials.error_share(outcome)), "held_out_steps": trials.steps}
        return FittedRom(
            fit.basis, fit.dynamics, fit.figures | figures, ErrorModel.calibrate(trials, outcome)
        )
