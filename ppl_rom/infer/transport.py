"""MCMC on the pull-back through a fitted map. A pilot run picks the move, so a poor map costs only time."""

import logging
from collections.abc import Callable

import numpy as np

from ppl_rom.device import block_size
from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.infer.chains import run_chains
from ppl_rom.infer.evidence import bridge_evidence, importance_evidence
from ppl_rom.infer.experiments import zero_density_error
from ppl_rom.infer.job import Draws, Job
from ppl_rom.infer.proposal import Weighed
from ppl_rom.infer.pulled_back import PulledBack, fit_flat
from ppl_rom.infer.transitions import transition
from ppl_rom.results import layout
from ppl_rom.threads import thread_map
from ppl_rom.transport.padding import pad_maps

logger = logging.getLogger("ppl_rom")

_BATCH_ELEMENTS = 2**18  # proposals are drawn and weighed in batches of about this many numbers
_FIRST_PROPOSALS = 128
_PCN_THINNING = 10


def weigh_proposals(job: Job, pulled: PulledBack, count: int) -> Weighed:
    dim = pulled.host.dim
    x, size = (
        np.empty((count, dim), job.experiment.program.dtype),
        block_size(max(_BATCH_ELEMENTS // dim, 32), 32 * dim),
    )

    def weigh(task: tuple[int, np.random.Generator]) -> list[np.ndarray]:
        rows = x[task[0] : task[0] + size]
        rows[:], *figures = pulled.proposal.weigh(pulled.host, task[1], len(rows))
        job.advance(0)
        return figures

    starts = range(0, count, size)
    batches = thread_map(weigh, zip(starts, job.rng.spawn(len(starts)), strict=True))
    weighed = Weighed(x, *map(np.concatenate, zip(*batches, strict=True)))
    if not np.isfinite(weighed.log_target).any():
        raise zero_density_error(job.experiment, job.rng.standard_normal((16, job.experiment.program.dim)))
    return weighed


def pilot_size(dim: int) -> int:
    return int(np.clip(2**22 // dim, 256, 4096))


def choose_move(pulled: PulledBack, pilot: Weighed) -> str:
    """Independent proposals if their weights have a good ESS and a light tail; otherwise local moves too.

    The variance diagnostic isn't enough: it is measured under the map, so it misses tails that the map lacks.
    """
    move = (
        "independent"
        if pulled.covers and weights.well_covered(pilot.log_weights, 0.7)
        else "nuts"
        if pulled.differentiable
        else "pcn"
    )
    logger.info("Moves on the pull-back are %r, after a pilot with %s.", move, pilot.summary())
    return move


def sample_transport(job: Job, fit: Callable[[Job], PulledBack] = fit_flat) -> Draws:
    pulled, chains, total = fit(job), job.settings.chains, job.settings.chains * job.settings.draws
    weighed = first = weigh_proposals(job, pulled, max(_FIRST_PROPOSALS, chains))
    if pulled.covers and weights.weight_ess(first.log_weights) > 0.15 * len(first.z):
        # The chains' own proposals are the pilot, if they are enough to show a tail.
        weighed = weigh_proposals(job, pulled, max(total, pilot_size(pulled.host.dim) // 2))
    move = choose_move(pulled, weighed)
    if move == "independent":
        # A start drawn by weight is nearly a posterior draw, so the chains need no warm-up.
        picks = job.rng.permutation(weights.resample(job.rng, first.log_weights, chains))
        draws = _independence_chains(job, weighed, first.z[picks], first.log_weights[picks])
        job.advance(1)
    else:
        thin = _PCN_THINNING if move == "pcn" else 1
        local = transition(pulled.outputs, move, job.settings.warmup * thin, record=False, whitened=True)
        args = pad_maps(pulled.args)  # or each experiment's terms would compile the chains again
        draws = run_chains(job, local, weighed.starts(job.rng, chains), args, pulled.proposal, thin)
        draws.stats |= bridge_evidence(job, pulled.host, draws.z, pulled.proposal)
    draws.stats |= weighed.summary()
    draws.sites = pulled.sites
    draws.doubts += pulled.doubts
    return draws


def _independence_chains(job: Job, weighed: Weighed, starts: np.ndarray, start_weights: np.ndarray) -> Draws:
    """Metropolis's rule, applied to proposals that were evaluated in batches. Overwrites the refused ones."""
    length, refused = job.settings.draws, 0
    x = weighed.z[: length * len(starts)]
    # Proposal i is accepted if the current log weight is below its bar.
    bars = (weighed.log_weights + job.rng.standard_exponential(len(weighed.z))).tolist()
    log_weights, source = weighed.log_weights.tolist(), list(range(len(x)))
    for chain, current in enumerate(start_weights.tolist()):
        last = chain * length
        for index in range(last, last + length):
            if current < bars[index]:
                current, last = log_weights[index], index
            else:
                source[index], refused = last, refused + 1
                if index == last:
                    x[index] = starts[chain]
    repeats = np.flatnonzero(np.asarray(source) != np.arange(len(x)))
    x[repeats] = x[np.asarray(source)[repeats]]
    stats = importance_evidence(weighed.log_weights) | {
        layout.ESS: worst_ess(x, job.settings.chains),
        layout.ACCEPTANCE: 1 - refused / len(x),
    }
    return Draws(x, stats)
