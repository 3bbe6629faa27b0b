"""DMD as a method of `build_rom`: the fit at the best cut-off, its gradient refinement, and its errors."""

from collections.abc import Callable

import numpy as np

from ppl_rom.diagnostics.errors import lemma_1_constant
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dmd.cutoff import held_out_maps, settle_cutoff
from ppl_rom.rom.dmd.dmd import LowRankMap, Pairs, fit_dmd
from ppl_rom.rom.dmd.dynamics import FactoredMap, LinearDynamics, powers
from ppl_rom.rom.dynamics import unforced
from ppl_rom.rom.fitting import Fit, MethodOptions, RomMethod
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.trials import Trials
from ppl_rom.rom.validation.windows import squared_errors


class Dmd(RomMethod):
    """Dynamic mode decomposition: the low-rank linear map that best predicts each snapshot from the last.

    The map reads the whole of the previous snapshot, and not only its projection on the basis.
    """

    def __init__(self, options: MethodOptions, *_: object) -> None:
        self._options = options
        self._scanned: Pairs | None = None  # in the subspace that `scan` widened, for `fit` to reuse

    def scan(self, subspace: Subspace, highest: int) -> Callable[[int], float]:
        """Return a function from a rank to its held-out error. The cut-off is chosen once, at `highest`."""
        pairs, cutoff = settle_cutoff(Pairs(subspace), highest, self._options.cutoff)
        self._scanned, trials = pairs, Trials(pairs.subspace, unforced)
        return lambda rank: trials.error_share(trials.run(held_out_maps(pairs, pairs.subspace, rank, cutoff)))

    def fit(self, subspace: Subspace, rank: int) -> Fit:
        """Choose the cut-off, fit the map of this rank, refine it if asked to, and measure its errors."""
        pairs, cutoff = settle_cutoff(self._scanned or Pairs(subspace), rank, self._options.cutoff)
        subspace, found, directions = fit_dmd(pairs, rank, cutoff)
        held_out = held_out_maps(pairs, subspace, rank, cutoff)
        figures: dict = {"cutoff": float(cutoff), "directions_kept": directions}
        if self._options.refine:
            found, outcome = _refined(subspace, found, held_out)
            figures |= outcome
        assessment = Assessment(subspace, found.basis)
        reader = subspace.snapshots.geometry.functionals(subspace.lift(found.reader))
        dynamics = LinearDynamics(assessment.basis, reader)
        return Fit(assessment, dynamics, _error_figures(assessment, found) | figures, held_out)


def _refined(subspace: Subspace, found: LowRankMap, held_out: list[LowRankMap]) -> tuple[LowRankMap, dict]:
    """Lower a DMD map's roll-out error by gradients in both of its factors, so that the basis moves too.

    Returns the map, which is `found` if refinement didn't help, and the entries for the ROM's summary.
    """
    from ppl_rom.rom.validation.refine import refined  # DMD loads JAX for nothing else

    *without, whole = ({"reader": reader, "writer": basis} for basis, reader in (*held_out, found))
    assessment = Assessment(subspace, np.eye(subspace.size))
    better, figures = refined(FactoredMap(whole), unforced, assessment, without.__getitem__)
    if not figures["refined"]:
        return found, figures
    # The same map, with the basis in order of how much of the snapshots it predicts.
    columns, mixing = np.linalg.qr(np.asarray(better.operators["writer"], np.float64).T)
    reader = mixing @ better.operators["reader"]
    turn = np.linalg.svd(reader * subspace.singular_values).U.T
    return LowRankMap(turn @ columns.T, turn @ reader), figures


@np.errstate(over="ignore", invalid="ignore")
def _error_figures(assessment: Assessment, fit: LowRankMap) -> dict:
    """Give DMD's summary entries: the errors of a roll-out, of one step and of POD alone, and related norms.

    Héas and Herzet call these three models ROM-2, ROM-2* and ROM-1*. "rollout_bound" is their Lemma 1, which
    bounds the roll-out error by a multiple of the one-step error. The first state counts as exact.
    """
    subspace, reduced = assessment.subspace, assessment.reduced
    later, counted = reduced[:, 1:], assessment.counted[:, 1:]
    stepped = (subspace.coordinates @ fit.reader.T).reshape(reduced.shape)[:, :-1]
    by_mode = np.square((later - stepped) * counted[..., None]).sum(axis=1)
    missed = assessment.missed_by_rank(slice(1, None))
    drift = squared_errors(powers(fit.matrix, stepped[:, 0], later.shape[1]), later, counted)
    figures = assessment.error("one_step_error", missed + by_mode.cumsum(axis=1))
    figures |= assessment.error("rollout_error", missed[:, -1] + drift.sum(axis=1))
    norm = float(np.linalg.norm(fit.reader, 2))
    factor = lemma_1_constant(norm, int(assessment.draws.lengths.max())) ** 0.5
    return figures | {
        "pod_error": ("rank", np.sqrt(subspace.discarded()[1 : len(fit.basis) + 1] / subspace.total_energy)),
        "rollout_bound": factor * float(figures["one_step_error"][1][-1]),
        "spectral_radius": np.abs(np.linalg.eigvals(fit.matrix)).max(),
        "operator_norm": norm,
    }
