"""Find out whether a posterior presses against a region where the simulator fails.

Samplers give a failed solve zero density, so their draws stop at the edge of that region, and no figure of
theirs shows it. This check steps out from the finished draws, along differences of other draws. Such steps
have the posterior's own shape in any coordinates, and the share of short ones that fail measures the
posterior's density at the edge.

A failure is NaN in the density, or a simulator's output that is NaN or infinite. A reading outside its
support and a factor of -inf are honest zeros, and they excuse any failure at the same point.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_rom.results import layout
from ppl_rom.samplers.experiment import Experiment, draws_per_slice
from ppl_rom.samplers.job import Draws

_CUT_OFF = "the posterior presses against a region where the simulator fails"
_FIRST_PROBES, _PROBES = 128, 4096
_SHORT = 0.1  # a short step, in standard deviations
_PRESSING = 0.0012  # of short steps. As many fail where 1% of a Gaussian is cut off.
_BISECTIONS = 7
_PLUNGE = 20  # in log likelihood


class _Outcome(NamedTuple):
    log_likelihood: np.ndarray  # (N,); -inf wherever the density is zero
    failed: np.ndarray  # (N,)


@dataclass(frozen=True)
class _Prober:
    """Draws ``(N, dim)``, with the function from their coordinates to what `Program.evaluate` gives."""

    experiment: Experiment
    z: np.ndarray
    evaluate: Callable[[np.ndarray], dict[str, Any]]

    def steps(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows of `z`, and a step from each that has the draws' covariance. Discrete coordinates stay."""
        rng = np.random.default_rng(0)  # not the job's, so that the check changes no later draw
        first, second = rng.integers(len(self.z), size=(2, count))
        continuous = (self.z[:64] != np.round(self.z[:64])).any(axis=0)
        rows = np.resize(rng.permutation(len(self.z)), count)
        return rows, (self.z[first] - self.z[second]) * continuous / np.sqrt(2)

    def __call__(self, points: np.ndarray) -> _Outcome:
        size = draws_per_slice(self.experiment) - 1
        parts = [self._judge(points[start : start + size]) for start in range(0, len(points), size)]
        return _Outcome(*map(np.concatenate, zip(*parts, strict=True)))

    def _judge(self, points: np.ndarray) -> _Outcome:
        program, count = self.experiment.program, len(points)
        with np.errstate(all="ignore"):
            found = self.evaluate(np.vstack([self.z[:1], points]))
        values, terms = (self.experiment.crop(found[part], 1) for part in ("values", "log_likelihood"))
        broken = {"latent": np.zeros(count, bool), "deterministic": np.zeros(count, bool)}
        for site in program.sites_of(*broken):
            finite = np.isfinite(values[site.name]).reshape(count + 1, -1)
            broken[site.kind] |= (finite[0] & ~finite[1:]).any(axis=1)  # a gap's NaN is there at a draw too
        total, excused = np.zeros(count), np.zeros(count, bool)
        for site in program.sites_of("observed", "factor"):
            own = terms[site.name].reshape(count + 1, -1)[1:]
            with np.errstate(invalid="ignore"):
                total += own.sum(axis=1, dtype=np.float64)
            vanishes = np.isneginf(own).any(axis=1)
            if site.kind == "factor":
                excused |= vanishes
            elif site.may_vanish:  # an infinite output would make it vanish too
                excused |= vanishes & ~broken["deterministic"]
        zero = broken["latent"] | ~np.isfinite(total)
        return _Outcome(np.where(zero, -np.inf, total), zero & ~excused)


def check_failures(experiment: Experiment, draws: Draws) -> None:
    """Add the share of failures to the draws' stats, and a doubt if they cut the posterior off.

    It costs 128 evaluations, and some thousands more only if one of those fails.
    """
    program = experiment.program
    prober = _Prober(experiment, draws.z, partial(draws.evaluate, experiment))
    rows, steps = prober.steps(_FIRST_PROBES)
    share = prober(draws.z[rows] + steps).failed.mean()
    if share and draws.z.shape[1] != program.dim:
        # Particle filters keep states beside the noise, and a step in those can reach what no path does.
        prober = _in_own_coordinates(prober)
        rows, steps = prober.steps(_FIRST_PROBES)
        share = prober(prober.z[rows] + steps).failed.mean()
    draws.stats[layout.FAILED_SOLVES] = share
    if not share or not _presses(prober):
        return
    precision = (
        "; or if rounding is the cause, call numpyro.enable_x64()" if program.dtype == np.float32 else ""
    )
    draws.failed_checks.append(
        f"{_CUT_OFF}, with NaN or an infinite output, and is cut off there ({share:.0%} of solves fail a "
        "standard deviation from the draws). Make the simulator work there, as with smaller steps; or rule "
        f"the region out, by the prior's support or a numpyro.factor of -inf{precision}"
    )


def only_cut_off(draws: Draws) -> bool:
    """Whether failed solves are the draws' one fault, which no other sampler would mend."""
    return len(draws.failed_checks) == 1 and draws.failed_checks[0].startswith(_CUT_OFF)


def _in_own_coordinates(prober: _Prober) -> _Prober:
    program, data = prober.experiment.program, prober.experiment.data
    z = prober.z[:: -(-len(prober.z) // draws_per_slice(prober.experiment))]
    values = prober.evaluate(z)["values"]
    draws = [{site.name: values[site.name][row] for site in program.latents} for row in range(len(z))]
    located = np.vstack([program.locate(np.zeros((1, program.dim)), draw, data) for draw in draws])
    return _Prober(prober.experiment, located, lambda z: program.evaluate(z, data))


def _presses(prober: _Prober) -> bool:
    """Whether enough short steps go over a cliff, beyond which the simulator fails.

    An unstable solver's output is huge before it is infinite, so a plunge in the likelihood counts as the
    edge too. A likelihood that has died away before the edge, as between two modes, hides no mass.
    """
    rows, steps = prober.steps(_PROBES)
    level = prober(prober.z).log_likelihood
    rows, steps = rows[np.isfinite(level[rows])], steps[np.isfinite(level[rows])]
    if not len(rows):
        return False
    starts, level = prober.z[rows], level[rows]
    near = prober(starts + _SHORT * steps)
    drops = level - near.log_likelihood
    # About two standard deviations of the change, from the smaller ones: the rest may step between modes.
    usual = 6 * np.quantile(np.append(abs(drops[np.isfinite(drops)]), 0), 0.25)
    plunge = _PLUNGE + 5 * usual
    over = np.flatnonzero(drops > plunge)
    if not len(over):
        return False
    starts, steps, level = starts[over], steps[over], level[over]
    beyond = prober(starts + steps).failed & np.isfinite(drops[over])
    inside, outside = np.zeros((len(over), 1)), np.full((len(over), 1), _SHORT)
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        holds = (level - prober(starts + middle * steps).log_likelihood < plunge)[:, None]
        inside, outside = np.where(holds, middle, inside), np.where(holds, outside, middle)
    early, late = (prober(starts + part * inside * steps).log_likelihood for part in (1 / 3, 2 / 3))
    fall_before_edge = np.maximum(level, early) - late
    cliffs = (near.failed[over] | beyond) & (fall_before_edge < 1 + usual)
    return bool(cliffs.sum() > _PRESSING * len(rows) and len(set(rows[over[cliffs]])) > 1)
