"""Find out whether a posterior presses against a region where the simulator fails.

Samplers give a failed solve zero density, so their draws stop at the edge of that region, and none of their
statistics shows it. This check steps out from the finished draws, along differences of other draws. Such
steps have the posterior's own shape in any coordinates, and the share of short ones that fail measures the
posterior's density at the edge.

A failure is NaN in the density, or a simulator's output that is NaN or infinite. A reading outside its
support and a factor of -inf are intended zeros, and they excuse any failure at the same point.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from ppl_rom.results import layout
from ppl_rom.samplers.experiment import Experiment, draws_per_slice
from ppl_rom.samplers.job import Draws

_CUT_OFF = "the posterior presses against a region where the simulator fails"
_FIRST_PROBES, _PROBES = 128, 4096
_SHORT = 0.1  # the length of a short step, in standard deviations
_PRESSING = 0.0012  # This share of short steps fails where 1% of a Gaussian is cut off.
_BISECTIONS = 7
_PLUNGE = 20  # A fall in log likelihood of this much more than usual counts as an edge.


class _Outcome(NamedTuple):
    """The log likelihood at each of N trial points, and whether the simulator failed there."""

    log_likelihood: np.ndarray  # (N,), and -inf wherever the density is zero
    failed: np.ndarray  # (N,)


def check_failures(experiment: Experiment, draws: Draws) -> None:
    """Record how often the simulator fails near the draws, and flag them if that truncates the posterior.

    It costs 128 evaluations, and some thousands more only if one of those fails.
    """
    probed, share = draws, _share_failing(experiment, draws)
    if share and draws.z.shape[1] != experiment.program.dim:
        # Particle filters keep states beside the noise, and a step in those can reach what no path does.
        probed = _in_program_coordinates(experiment, draws)
        share = _share_failing(experiment, probed)
    draws.stats[layout.FAILED_SOLVES] = share
    if share and _presses(experiment, probed):
        advice = "rule the region out, by the prior's support or a numpyro.factor of -inf"
        if experiment.program.dtype == np.float32:
            advice += "; or if rounding is the cause, call numpyro.enable_x64()"
        draws.fail(
            f"{_CUT_OFF}, with NaN or an infinite output, and is cut off there ({share:.0%} of solves fail a "
            "standard deviation from the draws). Make the simulator work there, as with smaller steps; or "
            f"{advice}"
        )


def only_cut_off(draws: Draws) -> bool:
    """True if the only check that the draws failed is that simulator failures truncate the posterior.

    No other sampler would mend that.
    """
    return len(draws.failed_checks) == 1 and draws.failed_checks[0].startswith(_CUT_OFF)


def _random_steps(z: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Pick `count` rows of the draws z, and for each a step with the draws' covariance.

    Discrete coordinates don't move. The seed is fixed, so that the check changes no later draw of the job.
    """
    rng = np.random.default_rng(0)
    first, second = rng.integers(len(z), size=(2, count))
    continuous = (z[:64] != np.round(z[:64])).any(axis=0)
    rows = np.resize(rng.permutation(len(z)), count)
    differences = z[first] - z[second]
    return rows, differences * continuous / np.sqrt(2)


def _share_failing(experiment: Experiment, draws: Draws) -> float:
    """Return the share of simulator runs that fail at points about one standard deviation from the draws."""
    rows, steps = _random_steps(draws.z, _FIRST_PROBES)
    return _probe(experiment, draws, draws.z[rows] + steps).failed.mean()


def _probe(experiment: Experiment, draws: Draws, points: np.ndarray) -> _Outcome:
    """Run the program at `points` (N, dim), and return the log likelihoods and where the simulator failed.

    The points are in the same coordinates as `draws.z`. A zero density counts as a failure unless the model
    intends it, by a factor of -inf or a reading outside its support.
    """
    program, size = experiment.program, draws_per_slice(experiment) - 1
    total = np.zeros(len(points))
    excused = np.zeros(len(points), bool)
    for start in range(0, len(points), size):
        rows = slice(start, start + size)
        count = len(points[rows])
        with np.errstate(all="ignore"):  # Row 0 is a draw, which shows the NaN that belong to gaps.
            found = draws.evaluate(experiment, np.vstack([draws.z[:1], points[rows]]))
        values, terms = (experiment.crop(found[part], 1) for part in ("values", "log_likelihood"))
        broken = {"latent": np.zeros(count, bool), "deterministic": np.zeros(count, bool)}
        for site in program.sites_of(*broken):
            finite = np.isfinite(values[site.name]).reshape(count + 1, -1)
            broken[site.kind] |= (finite[0] & ~finite[1:]).any(axis=1)
        total[rows][broken["latent"]] = -np.inf
        for site in program.sites_of("observed", "factor"):
            own = terms[site.name].reshape(count + 1, -1)[1:]
            with np.errstate(invalid="ignore"):
                total[rows] += own.sum(axis=1, dtype=np.float64)
            vanishes = np.isneginf(own).any(axis=1)
            if site.kind == "factor":
                excused[rows] |= vanishes
            elif site.may_vanish:  # An infinite output would make its density vanish too.
                excused[rows] |= vanishes & ~broken["deterministic"]
    zero = ~np.isfinite(total)
    return _Outcome(np.where(zero, -np.inf, total), zero & ~excused)


def _in_program_coordinates(experiment: Experiment, draws: Draws) -> Draws:
    """Convert a thinned set of the draws from a sampler's own coordinates to the program's."""
    program = experiment.program
    stride = ceil(len(draws.z) / draws_per_slice(experiment))
    z = draws.z[::stride]
    values = draws.evaluate(experiment, z)["values"]
    origin = np.zeros((1, program.dim))
    each = [{site.name: values[site.name][row] for site in program.latents} for row in range(len(z))]
    return Draws(np.vstack([program.locate(origin, draw, experiment.data) for draw in each]), {})


def _presses(experiment: Experiment, draws: Draws) -> bool:
    """True if the posterior still has appreciable density at the edge of a region where the simulator fails.

    That is so if enough short random steps from the draws cross the edge.

    An unstable solver's output is huge before it is infinite, so a plunge in the likelihood counts as the
    edge too. A likelihood that has died away before the edge, as between two modes, hides no mass.
    """

    def at(share: float | np.ndarray) -> _Outcome:
        return _probe(experiment, draws, draws.z[rows] + share * steps)

    rows, steps = _random_steps(draws.z, _PROBES)
    level = _probe(experiment, draws, draws.z).log_likelihood[rows]
    feasible = np.isfinite(level)
    rows, steps, level = rows[feasible], steps[feasible], level[feasible]
    near = at(_SHORT)
    drops = level - near.log_likelihood
    # This is about two standard deviations of the change. Larger changes may be steps between modes.
    usual = 6 * np.quantile(np.append(abs(drops[np.isfinite(drops)]), 0), 0.25)
    plunge = _PLUNGE + 5 * usual
    over = drops > plunge
    rows, steps, level = rows[over], steps[over], level[over]
    fails = near.failed[over] | (at(1).failed & np.isfinite(drops[over]))
    inside = np.zeros((len(rows), 1))  # Bisection finds how much of each step lies before the edge.
    for halvings in range(1, _BISECTIONS + 1):
        middle = inside + _SHORT / 2**halvings
        holds = level - at(middle).log_likelihood < plunge
        inside[holds] = middle[holds]
    early, late = (at(part * inside).log_likelihood for part in (1 / 3, 2 / 3))
    fall_before_edge = np.maximum(level, early) - late
    cliffs = fails & (fall_before_edge < 1 + usual)
    return bool(cliffs.sum() > _PRESSING * feasible.sum() and len(set(rows[cliffs])) > 1)
