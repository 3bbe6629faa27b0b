"""``method="transport"``: MCMC on the posterior, pulled back through a fitted transport map.

A pilot run of importance sampling picks the kind of move, so a poor map costs time and never correctness.
"""

import logging
from dataclasses import replace

import numpy as np

from ppl_rom.device import block_size
from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.results import layout
from ppl_rom.samplers.checks.cross_check import filters_find_more
from ppl_rom.samplers.evidence import bridge_evidence, importance_evidence
from ppl_rom.samplers.experiment import zero_density_error
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.chains import run_chains
from ppl_rom.samplers.mcmc.metropolis import accepts
from ppl_rom.samplers.mcmc.transitions import MarkovKernel
from ppl_rom.samplers.path import fit_posterior
from ppl_rom.samplers.proposal import Weighed
from ppl_rom.samplers.pullback import PulledBack
from ppl_rom.samplers.smc import temper_draws
from ppl_rom.threads import thread_map
from ppl_rom.transport.padding import pad_maps

logger = logging.getLogger("ppl_rom")

_BATCH_ELEMENTS = 2**18  # Proposals are drawn and weighed in batches of about this many numbers.
_FIRST_PROPOSALS = 128
_PROMISING, _HOPELESS = 0.05, 0.015  # the least ESS per proposal, among the first few and among later ones
_MOST_THINNING, _MOST_PILOTS = 32, 8
_PCN_THINNING = 10


def sample_transport(job: Job) -> Draws:
    """Sample the posterior by MCMC in the coordinates of a transport map that makes it nearly N(0, I).

    Independence Metropolis runs if the map is good enough. Otherwise NUTS or Crank-Nicolson moves are added;
    or, if the map is a large dense matrix, a population of particles is tempered.
    """
    pulled, chains = fit_posterior(job), job.settings.chains
    pilot, draws = weigh_proposals(job, pulled, max(_FIRST_PROPOSALS, chains)), None
    if pulled.covers and pilot.efficiency > _PROMISING:
        draws, pilot = _independence_chains(job, pulled, pilot, _MOST_THINNING)
    if draws is None and pulled.dense:  # A population shares each product with the map's matrix.
        draws = temper_draws(job, pulled.mixer(job.rng), weigh_proposals(job, pulled, job.settings.particles))
    if draws is None:
        move = _local_move(pulled, pilot)
        thin = _PCN_THINNING if move == "pcn" else 1
        kernel = MarkovKernel(pulled.outputs, move, job.settings.warmup * thin, whitened=True)
        args = pad_maps(pulled.args)  # Otherwise each experiment's map would compile the chains again.
        draws = run_chains(job, kernel, pilot.starts(job.rng, chains), args, pulled.proposal, thin)
        draws.stats |= bridge_evidence(job, pulled.density, draws.z, pulled.proposal) | pilot.summary()
    draws.least_log_evidence = float(weights.log_mean_weight(pilot.log_weights))
    return through_map(pulled, draws)


def through_map(pulled: PulledBack, draws: Draws) -> Draws:
    """Attach a transport map to draws made in its reference coordinates, so that they yield site values.

    The draws are also marked if the posterior has several modes, and fail their checks if the map lacks some.
    """
    if not pulled.complete:
        draws.fail("the posterior has more modes than were found, or than a map can hold; try method='smc'")
    means = [gaussian.mean for gaussian in pulled.proposal.gaussians]
    multimodal = not pulled.complete or any((mean != means[0]).any() for mean in means)
    return replace(draws, sites=pulled.sites, multimodal=multimodal, cross_check=filters_find_more)


def weigh_proposals(job: Job, pulled: PulledBack, count: int) -> Weighed:
    """Draw `count` points from the proposal in a map's reference coordinates, with importance weights.

    It runs on all cores, and raises if all of the points have zero density.
    """
    program, dim = job.experiment.program, pulled.density.dim
    x = np.empty((count, dim), program.dtype)
    size = block_size(max(_BATCH_ELEMENTS // dim, 32), 32 * dim)

    def weigh(task: tuple[int, np.random.Generator]) -> list[np.ndarray]:
        rows = x[task[0] : task[0] + size]
        rows[:], *figures = pulled.proposal.weigh(pulled.density, task[1], len(rows))
        job.advance(0)
        return figures

    starts = range(0, count, size)
    batches = thread_map(weigh, zip(starts, job.rng.spawn(len(starts)), strict=True))
    weighed = Weighed(x, *map(np.concatenate, zip(*batches, strict=True)))
    if not np.isfinite(weighed.log_target).any():
        raise zero_density_error(job.experiment, job.rng.standard_normal((16, program.dim)))
    return weighed


def pilot_size(dim: int) -> int:
    """Return the number of draws in a trial run of importance sampling, which is fewer in many dimensions."""
    return int(np.clip(2**22 // dim, 256, 4096))


def choose_move(job: Job, pulled: PulledBack, pilot: Weighed) -> str:
    """Choose the MCMC move to use through a transport map, from a `pilot` run of importance sampling.

    It is "independent" if the weights have a good effective sample size and a light tail, and else "nuts", or
    "pcn" without gradients. The variance of the log weights isn't enough: it is measured under the map, so it
    misses tails that the map lacks. A doubtful tail gets a longer trial run, which costs far less than NUTS
    or pCN would.
    """
    promising = pulled.covers and pilot.efficiency > weights.GOOD_SHARE
    light_tail = weights.well_covered(pilot.log_weights, 0.7)
    if promising and (light_tail or _independence_chains(job, pulled, pilot, _MOST_PILOTS)[0]):
        return "independent"
    return _local_move(pulled, pilot)


def _local_move(pulled: PulledBack, pilot: Weighed) -> str:
    move = "nuts" if pulled.differentiable() else "pcn"
    logger.info("Moves on the pull-back are %r, after a pilot with %s.", move, pilot.summary())
    return move


def _independence_chains(
    job: Job, pulled: PulledBack, first: Weighed, most: int
) -> tuple[Draws | None, Weighed]:
    """Run independence Metropolis chains through a transport map, starting from the weighted draws `first`.

    The importance weights of the chains' own proposals show whether the map is good enough. While they have a
    low effective sample size or a doubtful tail, the chains double in length and are thinned, by a factor of
    up to `most`. So the cost rises by steps, until local moves would be as cheap.

    Returns the draws and all the proposals' weights, or None and `first` if the map isn't good enough.
    """
    chains, length = job.settings.chains, job.settings.draws
    size = max(job.settings.total, pilot_size(pulled.density.dim) // 2)  # enough to reveal a tail
    # A start drawn by weight is nearly a posterior draw, so the chains need no warm-up.
    picks = job.rng.permutation(weights.resample(job.rng, first.log_weights, chains))
    ends, end_log_weights = first.z[picks], first.log_weights[picks]
    seen: list[Weighed] = []
    kept: list[np.ndarray] = []  # each (chains, draws, dim)
    thin, accepted = 1, 0
    while True:
        while len(seen) < thin:
            batch = weigh_proposals(job, pulled, size)
            accepted += _scan_proposals(job, batch, ends, end_log_weights)
            visited = batch.z[: job.settings.total].reshape(chains, length, -1)
            kept.append(np.ascontiguousarray(visited[:, -len(seen) * length % thin :: thin]))
            seen.append(batch._replace(z=np.empty((size, 0))))
        x = np.concatenate(kept, axis=1) if thin > 1 else kept[0]
        everything = Weighed(*map(np.concatenate, zip(*seen, strict=True)))
        if weights.well_covered(everything.log_weights, 0.7, thin):
            break
        if everything.efficiency < _HOPELESS or thin == most:
            return None, first
        kept, thin = [x[:, ::2]], 2 * thin
    x = x.reshape(job.settings.total, -1)
    summary = everything.summary()
    logger.info("Independence chains, thinned by %d, after %s.", thin, summary)
    job.advance(1)
    stats = importance_evidence(everything.log_weights) | summary
    stats |= {layout.ESS: worst_ess(x, chains), layout.ACCEPTANCE: accepted / (thin * len(x))}
    return Draws(x, stats), everything


def _scan_proposals(job: Job, batch: Weighed, ends: np.ndarray, end_log_weights: np.ndarray) -> int:
    """Turn a batch of importance draws into independence Metropolis chains in place; count the acceptances.

    Each chain takes `draws` consecutive rows of `batch.z`, and a rejected row is overwritten by the chain's
    current point. The chains start from `ends` (chains, dim) and `end_log_weights`, which are updated too.
    """
    x, length = batch.z, job.settings.draws
    log_weights = batch.log_weights.tolist()  # Lists are faster to index.
    exponentials = job.rng.standard_exponential(len(x)).tolist()
    accepted = job.settings.total
    for chain, current in enumerate(end_log_weights.tolist()):
        first = chain * length
        for row in range(first, first + length):
            if accepts(log_weights[row] - current, exponentials[row]):
                current = log_weights[row]
            else:
                x[row] = x[row - 1] if row > first else ends[chain]
                accepted -= 1
        ends[chain], end_log_weights[chain] = x[row], current
    return accepted
