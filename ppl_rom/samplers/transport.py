"""MCMC on the pull-back through a fitted map. A pilot run picks the move, so a poor map costs only time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ppl_rom.device import block_size
from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.results import layout
from ppl_rom.samplers.evidence import bridge_evidence, importance_evidence
from ppl_rom.samplers.experiment import zero_density_error
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.chains import run_chains
from ppl_rom.samplers.mcmc.mixing import Mixer
from ppl_rom.samplers.mcmc.transitions import transition
from ppl_rom.samplers.proposal import Weighed
from ppl_rom.samplers.pullback import PulledBack, fit_flat
from ppl_rom.samplers.smc import temper
from ppl_rom.threads import thread_map
from ppl_rom.transport.padding import pad_maps

logger = logging.getLogger("ppl_rom")

_BATCH_ELEMENTS = 2**18  # proposals are drawn and weighed in batches of about this many numbers
_FIRST_PROPOSALS = 128
_PROMISING, _LEAST_SHARE = 0.05, 0.015  # least ESS per proposal: of the first few, and of the later ones
_MOST_THINNING, _MOST_PILOTS = 32, 8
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


def choose_move(job: Job, pulled: PulledBack, pilot: Weighed) -> str:
    """Independent proposals if their weights have a good ESS and a light tail; otherwise local moves too.

    The variance diagnostic isn't enough: it is measured under the map, so it misses tails that the map lacks.
    A doubtful tail gets a longer pilot, which costs far less than the local moves would.
    """
    batches, covered = [pilot.log_weights], False
    if pulled.covers and weights.weight_ess(pilot.log_weights) > weights.GOOD_SHARE * len(pilot.z):
        while not (covered := weights.well_covered(np.concatenate(batches), 0.7, len(batches))):
            if len(batches) == _MOST_PILOTS:
                break
            batches += [weigh_proposals(job, pulled, len(pilot.z)).log_weights for _ in batches]
    move = "independent" if covered else _local_move(pulled)
    logger.info("Moves on the pull-back are %r, after a pilot with %s.", move, pilot.summary())
    return move


def _local_move(pulled: PulledBack) -> str:
    return "nuts" if pulled.differentiable else "pcn"


def sample_transport(job: Job, fit: Callable[[Job], PulledBack] = fit_flat) -> Draws:
    pulled, chains = fit(job), job.settings.chains
    pilot, draws = weigh_proposals(job, pulled, max(_FIRST_PROPOSALS, chains)), None
    if pulled.covers and weights.weight_ess(pilot.log_weights) > _PROMISING * len(pilot.z):
        draws, pilot = _independence_draws(job, pulled, pilot)
    if draws is None and pulled.dense:  # a population shares each product with the map's matrix
        mover = Mixer(pulled.host, pulled.proposal, job.rng, lambda: pulled.differentiable)
        draws = temper(job, mover, weigh_proposals(job, pulled, job.settings.particles), pulled.sites)
    if draws is None:
        move = _local_move(pulled)
        logger.info("Moves on the pull-back are %r, after a pilot with %s.", move, pilot.summary())
        thin = _PCN_THINNING if move == "pcn" else 1
        local = transition(
            job.experiment.program,
            pulled.outputs,
            move,
            job.settings.warmup * thin,
            record=False,
            whitened=True,
        )
        args = pad_maps(pulled.args)  # or each experiment's terms would compile the chains again
        draws = run_chains(job, local, pilot.starts(job.rng, chains), args, pulled.proposal, thin)
        draws.stats |= bridge_evidence(job, pulled.host, draws.z, pulled.proposal) | pilot.summary()
    draws.sites, draws.multimodal = (
        pulled.sites,
        pulled.proposal.has_several_modes or bool(pulled.failed_checks),
    )
    draws.least_log_evidence = float(weights.log_mean_weight(pilot.log_weights))
    draws.failed_checks += pulled.failed_checks
    return draws


def _independence_draws(job: Job, pulled: PulledBack, first: Weighed) -> tuple[Draws | None, Weighed]:
    """Independence Metropolis, and all its proposals' weights; or None and `first`, if those fail.

    The chains' own proposals are the pilot. While their weights have a low ESS or a doubtful tail, the chains
    double in length and are thinned. So the cost rises by steps, until local moves would be as cheap.
    """
    chains, length = job.settings.chains, job.settings.draws
    size = max(chains * length, pilot_size(pulled.host.dim) // 2)  # enough to show a tail
    # A start drawn by weight is nearly a posterior draw, so the chains need no warm-up.
    picks = job.rng.permutation(weights.resample(job.rng, first.log_weights, chains))
    state = _Chains(first.z[picks], first.log_weights[picks])
    seen: list[Weighed] = []
    kept: list[np.ndarray] = []  # (chains, draws, dim), from each batch
    thin, accepted = 1, 0
    while True:
        while len(seen) < thin:
            batch = weigh_proposals(job, pulled, size)
            visited, moves = state.walk(job.rng, batch, length)
            kept.append(visited[:, -len(seen) * length % thin :: thin])
            kept[-1] = kept[-1].copy() if thin > 1 else kept[-1]
            seen.append(batch._replace(z=np.empty((size, 0))))
            accepted += moves
        x = np.concatenate(kept, axis=1) if thin > 1 else kept[0]
        everything = Weighed(*map(np.concatenate, zip(*seen, strict=True)))
        if weights.well_covered(everything.log_weights, 0.7, thin):
            break
        hopeless = weights.weight_ess(everything.log_weights) < _LEAST_SHARE * len(everything.z)
        if hopeless or thin == _MOST_THINNING:
            return None, first
        kept, thin = [x[:, ::2]], 2 * thin
    logger.info("Independence chains, thinned by %d, after %s.", thin, everything.summary())
    job.advance(1)
    x = x.reshape(chains * length, -1)
    stats = importance_evidence(everything.log_weights) | everything.summary()
    stats |= {layout.ESS: worst_ess(x, chains), layout.ACCEPTANCE: accepted / (thin * len(x))}
    return Draws(x, stats), everything


@dataclass
class _Chains:
    """Where independence chains stand."""

    x: np.ndarray  # (chains, dim)
    log_weights: np.ndarray

    def walk(self, rng: np.random.Generator, batch: Weighed, length: int) -> tuple[np.ndarray, int]:
        """Metropolis's rule on a batch of proposals, of which it overwrites the refused ones.

        Returns the points visited ``(chains, length, dim)``, and the number of moves accepted.
        """
        x, refused = batch.z[: length * len(self.x)], 0
        # Proposal i is accepted if the current log weight is below its bar.
        bars = (batch.log_weights + rng.standard_exponential(len(batch.z))).tolist()
        log_weights, source = batch.log_weights.tolist(), list(range(len(x)))
        for chain, current in enumerate(self.log_weights.tolist()):
            last = chain * length
            for index in range(last, last + length):
                if current < bars[index]:
                    current, last = log_weights[index], index
                else:
                    source[index], refused = last, refused + 1
                    if index == last:
                        x[index] = self.x[chain]
            self.log_weights[chain] = current
        repeats = np.flatnonzero(np.asarray(source) != np.arange(len(x)))
        x[repeats] = x[np.asarray(source)[repeats]]
        visited = x.reshape(len(self.x), length, -1)
        self.x = visited[:, -1].copy()
        return visited, len(x) - refused
