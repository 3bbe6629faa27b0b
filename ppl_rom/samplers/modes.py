"""Find where samplers start: points of nonzero density, and Gaussian fits at the posterior's modes."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np

from ppl_rom.samplers.checks.precision import check_resolution
from ppl_rom.samplers.experiment import zero_density_error
from ppl_rom.samplers.job import Job
from ppl_rom.samplers.proposal import Prior, Proposal, Weighed
from ppl_rom.threads import run_together
from ppl_rom.transport.modes.laplace import DENSE_LIMIT, LaplaceFit, laplace_fits
from ppl_rom.transport.modes.search import STARTS, Landscape, Modes, search_modes
from ppl_rom.transport.target import Target

_CANDIDATES = (16, 1024)  # pairs of prior draws to search for starts: at first, and if too few are feasible
_SCANNED_AXES, _SCAN_BUDGET = 16, 2**14


def find_starts(job: Job, target: Target, count: int) -> np.ndarray:
    """Find starting points (count, dim) of nonzero density, from the user's `init` or from the prior.

    Prior draws come in pairs z and -z, with the best pair first. That finds both modes of a symmetric
    posterior.
    """
    program, init = job.experiment.program, job.settings.init
    for candidates in _CANDIDATES:
        noise = job.rng.standard_normal((max(candidates, count), program.dim))
        z = np.stack([noise, -noise], axis=1).reshape(-1, program.dim)
        if init or program.centred:
            z = program.locate(z, init, job.experiment.data)
        values = target.log_density(z)
        best_pair, is_second = divmod(int(values.argmax()), 2)
        pairs = np.roll(np.arange(len(z)).reshape(-1, 2), -best_pair, axis=0)
        order = np.roll(pairs, is_second, axis=1).ravel()
        feasible = z[order[np.isfinite(values[order])]]
        if len(feasible) >= count:
            break
    if not len(feasible):
        raise zero_density_error(job.experiment, z)
    return np.resize(feasible, (count, program.dim))


def find_modes(job: Job, target: Target) -> Modes:
    """Search a program's density for its modes, and fit a Gaussian at each.

    Raises if the posterior is too narrow or too noisy for float32 to resolve.
    """
    program, dense = job.experiment.program, target.dim <= DENSE_LIMIT
    # Parameters make the density multimodal far more often than fields do, so the smallest sites are scanned.
    sites = sorted(program.split(np.arange(program.dim)).values(), key=np.size)
    scanned = compress(sites, np.cumsum([site.size for site in sites]) <= _SCANNED_AXES)

    def first_starts() -> np.ndarray:
        starts = find_starts(job, target, STARTS if dense else 2)
        program.evaluate(starts[:1], job.experiment.data)  # This compiles it while a core is free.
        return starts

    def climb(starts: np.ndarray, known: Sequence[LaplaceFit]) -> list[LaplaceFit]:
        fits = laplace_fits(target, starts, known)
        if fits and not known:
            check_resolution(job.experiment, target, fits[0].gaussian)
        return fits

    _, starts = run_together(partial(target.compile_derivative, least_squares=dense), first_starts)
    landscape = Landscape(
        target.log_density,
        climb,
        draw_starts=partial(find_starts, job, target, STARTS),
        axes=[int(axis) for site in scanned for axis in site.ravel()],
        candidates=int(np.clip(target.density.block // 2, 16, 256)),
        scan_budget=_SCAN_BUDGET,
    )
    return search_modes(landscape, np.asarray(starts), job.rng)


def draw_around(job: Job, fits: list[LaplaceFit]) -> tuple[Proposal, Weighed]:
    """Draw importance-weighted particles from a mixture of the prior and the Gaussian `fits` at the modes.

    Returns that mixture and the draws. Raises if all of them have zero density.
    """
    proposal = Proposal.mix(fits, Prior(job.experiment.program.normal_coordinates))
    weighed = proposal.weigh(job.experiment.target, job.rng, job.settings.particles)
    if not np.isfinite(weighed.log_weights).any():
        raise zero_density_error(job.experiment, weighed.z)
    return proposal, weighed
