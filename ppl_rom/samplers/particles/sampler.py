"""`sample(method="smc")` for noisy dynamics: which filters to run, how large, and whether to trust them."""

import logging
from functools import partial

import jax
import numpy as np

from ppl_rom.memory import require_memory
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.results import layout
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.particles.parameters import ParameterProposal, temper
from ppl_rom.samplers.particles.pool import FilterPool
from ppl_rom.samplers.particles.runs import HISTORY_BYTES, Filters, unpack
from ppl_rom.samplers.particles.twisting import fit_twists, likely_modes
from ppl_rom.transport.sequential.whole_path import Moves

logger = logging.getLogger("ppl_rom")

MAX_PARAMETERS = 16
MAX_STATE = 1000  # backward sampling factorises a matrix of this size

_FILTERS = 32  # run in each round, for a model without static parameters
_MAX_ROUNDS = 8
_GROWTH = 4  # few sizes, so few compilations
_BUDGET = 1e9  # of `Filters.work`, for the rounds of one size; with parameters, four times that
_WORTH_TWISTING = 2e7  # a round with less work than this is cheaper than fitting twisted filters
_GOOD_ERROR = 0.1  # of the log evidence
_GOOD_ESS = 0.25  # of the draws
_USABLE_VARIANCE = 1.5  # of a filter's log evidence: beyond it, larger filters pay better than more of them
_LEAST_FILTERS = 8  # the weights' ESS, below which the errors themselves can't be trusted
_MISSED_MASS = 0.02
_RESTARTS = 8


def sample_particles(job: Job) -> Draws | None:
    """Draw an experiment's posterior trajectories by particle filters and smoothers.

    Returns None unless its program is a state-space model with noisy steps, within the limits on its size.
    """
    try:
        space = job.experiment.noisy_space()
        if space.parameter_dim > MAX_PARAMETERS:
            raise NotMarkovError(f"its steps share {space.parameter_dim} parameters, over {MAX_PARAMETERS}")
        if (size := max(space.state_dim, space.noise_dim)) > MAX_STATE:
            raise NotMarkovError(f"its state or noise has {size} components, over {MAX_STATE}")
    except NotMarkovError as reason:
        logger.info("No particle filter runs on this program, since %s.", reason)
        return None
    refuse_discrete(site for site in space.sites if site.name in space.parameters)
    particles, count = job.settings.particles, job.settings.total
    args = jax.device_put(space.args(job.experiment.data))
    filters = Filters(space, args, job.rng, partial(job.advance, 0))
    require_memory(
        2 * filters.history_bytes(particles),
        f"The history of {particles:,} particles over {space.length:,} steps",
        "Ask for fewer particles or draws, or use method='transport'.",
    )
    run = _with_parameters if space.parameter_dim else _without_parameters
    pool = run(filters, particles, count, _BUDGET if job.thorough else _BUDGET / 16)
    if pool is None or not pool.alive:
        raise ValueError(
            f"Every particle of every filter met a zero or NaN density{job.experiment.where}. Check that the "
            "data lies in its distribution's support, that scales are positive, and that the inputs and the "
            "simulator are finite."
        )
    job.advance(1)
    stats = {layout.LOG_EVIDENCE: pool.log_evidence, layout.LOG_EVIDENCE_ERROR: pool.error}
    ess, trusted = pool.ess, pool.weight_ess >= _LEAST_FILTERS
    if not trusted:
        stats, ess = dict.fromkeys(stats, np.nan), min(ess, pool.weight_ess)
    draws = Draws(pool.draws, stats | {layout.ESS: ess}, sites=filters.sites)
    if not trusted or ess < min(0.1 * count, 100):
        advice = "raise particles=, or try method='transport'"
        draws.fail(f"the particle filters collapsed, to an ESS of {ess:.0f}; {advice}")
    return draws


def _without_parameters(filters: Filters, particles: int, count: int, budget: float) -> FilterPool:
    """Draw `count` paths of a model that has no static parameters, from a pool of particle filters.

    Bootstrap filters grow in number and size, until the pool passes its checks or the `budget` of work is
    spent. Before they grow costly, twisted filters are tried, which a Gaussian fit steers towards the later
    data. A twisted filter follows one mode only, so it is used only if the bootstrap filters show no
    posterior mass that it lacks.
    """
    paths = -(-2 * count // _FILTERS)  # spares, for the filters of more than average weight

    def run(size: int, twists: Moves | None = None, earlier: FilterPool | None = None) -> FilterPool:
        runs = filters.run(np.zeros((_FILTERS, 0)), size, paths, twists)
        runs = earlier.runs.join(runs) if earlier else runs
        return FilterPool(filters, runs, runs.log_evidence, count)

    def refine(pool: FilterPool, size: int, twists: Moves | None = None) -> FilterPool:
        """Add rounds of filters of the same size, for as long as that helps."""
        for _ in range(1, min(_MAX_ROUNDS, int(budget / (_FILTERS * filters.work(size))))):
            if _good(pool) or not _usable(pool):
                break
            pool = run(size, twists, pool)
        return pool

    size, plain, twisted, tried = particles, run(particles), None, False
    while not _good(plain):
        if not tried and _FILTERS * filters.work(_GROWTH * size) > _WORTH_TWISTING:
            twists, tried = fit_twists(filters.space, filters.args), True
            twisted = twists and refine(run(particles, twists), particles, twists)
            if twisted and _good(twisted) and not _misses_mass(twisted, plain):
                return twisted
        plain, size = refine(plain, size), _GROWTH * size
        hopeless = not plain.alive and size > _GROWTH * particles
        if _good(plain) or hopeless or not _affordable(filters, size, budget / _FILTERS):
            break
        plain = run(size)
    if twisted and twisted.alive and twisted.error < plain.error and not _misses_mass(twisted, plain):
        return twisted
    return plain


def _with_parameters(filters: Filters, particles: int, count: int, budget: float) -> FilterPool | None:
    """Find the static parameters' posterior by SMC², and run fresh filters at draws from a fit to it.

    Those draws are independent, and importance weights correct for the fit. Returns None if no filter
    survives.
    """
    dim, size, rng = filters.space.parameter_dim, max(particles // 8, 64), filters.rng
    proposal, batch = ParameterProposal(np.zeros(dim), 1.5 * np.eye(dim)), max(count, 256)
    while True:
        thetas, tempered = temper(filters, proposal, size), size
        if not len(thetas):
            return None
        proposal = ParameterProposal.fit(thetas)
        while _affordable(filters, _GROWTH * size, budget / batch) and _noisy(filters, thetas, size):
            size *= _GROWTH
        if size == tempered:
            break
        proposal = proposal._replace(factor=1.5 * proposal.factor)  # noisy filters may have misled it
    pool = None
    for _ in range(np.clip(int(4 * budget / (batch * filters.work(size))), 1, _MAX_ROUNDS)):
        thetas = np.asarray(proposal.draw(rng, batch))
        runs = filters.run(thetas, size, paths=1)
        log_weights = np.asarray(proposal.weigh(thetas, runs.log_evidence).log_weights)
        if pool:
            runs, log_weights = pool.runs.join(runs), np.append(pool.log_weights, log_weights)
        pool = FilterPool(filters, runs, log_weights, count)
        if pool.weight_ess > batch:
            break
    return pool


def _noisy(filters: Filters, thetas: np.ndarray, size: int) -> bool:
    """True if the log evidence of filters of `size` particles is too noisy at typical parameters `thetas`.

    It is judged from pairs of filters that run at the same parameters.
    """
    pairs = filters.rng.choice(thetas, _FILTERS).repeat(2, axis=0)
    with np.errstate(invalid="ignore"):
        gaps = np.diff(filters.run(pairs, size).log_evidence.reshape(-1, 2))
    return not np.median(gaps**2) < 0.91 * _USABLE_VARIANCE  # the median of a squared normal gap


def _affordable(filters: Filters, size: int, budget: float) -> bool:
    """True if one filter of `size` particles fits the `budget` of work, and in memory."""
    return filters.work(size) <= budget and filters.history_bytes(size) <= HISTORY_BYTES


def _good(pool: FilterPool) -> bool:
    """True if the evidence and the draws are precise enough to stop."""
    return pool.error < _GOOD_ERROR and pool.ess > _GOOD_ESS * pool.count


def _usable(pool: FilterPool) -> bool:
    """True if the filters agree well enough that more of them pay better than larger ones."""
    return pool.weight_ess > len(pool.log_weights) / (1 + _USABLE_VARIANCE)


def _misses_mass(twisted: FilterPool, plain: FilterPool) -> bool:
    """True if the `plain` bootstrap filters show posterior mass that the `twisted` (guided) filters lack.

    They may find more evidence, or mass far from the twisted draws. Even where they collapse, fits that start
    from their paths may end in another mode.
    """
    if not plain.alive:
        return False
    space, surplus = plain.filters.space, plain.log_evidence - twisted.log_evidence
    own = unpack(space, twisted.draws).states
    middle, width = (own.max(axis=0) + own.min(axis=0)) / 2, np.ptp(own, axis=0)
    width = width + 1e-4 * abs(middle)  # a component without noise still has rounding

    def far(states: np.ndarray) -> np.ndarray:
        length = states.shape[1]
        return (abs(states - middle[:length]) > width[:length]).any(axis=(1, 2))

    starts = unpack(space, plain.runs.paths[np.isfinite(plain.log_weights), 0][:_RESTARTS])
    return bool(
        surplus > 3 * np.hypot(plain.error, twisted.error)
        or far(unpack(space, plain.draws).states).mean() * np.exp(min(surplus, 0)) > _MISSED_MASS
        or far(likely_modes(space, plain.filters.args, starts)).any()
    )
