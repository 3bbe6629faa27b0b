"""Where samplers start: feasible points, and the Gaussian fits at the modes above them."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from ppl_rom.program.flat import Program
from ppl_rom.samplers.checks.precision import check_resolution
from ppl_rom.samplers.experiment import zero_density_error
from ppl_rom.samplers.job import Job
from ppl_rom.threads import run_together
from ppl_rom.transport.modes.laplace import DENSE_LIMIT, LaplaceFit, laplace_fits
from ppl_rom.transport.modes.search import STARTS, Landscape, Modes, search_modes
from ppl_rom.transport.target import Target

_CANDIDATES = (16, 1024)  # pairs of prior draws searched for starts: at first, and if too few are feasible
_SCANNED_AXES, _SCAN_BUDGET = 16, 2**14


def find_starts(job: Job, target: Target, count: int) -> np.ndarray:
    """`count` feasible points: the user's `init`, or prior draws in mirrored pairs, the best pair first.

    Mirroring finds both modes of a symmetric posterior.
    """
    program, init = job.experiment.program, job.settings.init
    for candidates in _CANDIDATES:
        noise = job.rng.standard_normal((max(candidates, count), 1, program.dim)) * np.array([[1], [-1]])
        z = noise.reshape(-1, program.dim)
        if init or program.centred:
            z = program.locate(z, init, job.experiment.data)
        values = target.log_density(z).reshape(-1, 2)
        best = values.max(axis=1).argmax()
        values, z = np.roll(values, -best, axis=0), np.roll(z.reshape(-1, 2, program.dim), -best, axis=0)
        if values[0, 1] > values[0, 0]:
            values, z = values[:, ::-1], z[:, ::-1]
        feasible = z[np.isfinite(values)]
        if len(feasible) >= count:
            break
    if not len(feasible):
        raise zero_density_error(job.experiment, z.reshape(-1, program.dim))
    return np.resize(feasible, (count, program.dim))


def find_modes(job: Job, target: Target) -> Modes:
    """Search the program's whole density, from prior draws or from the user's `init`."""
    dense = target.dim <= DENSE_LIMIT
    starts: Any = run_together(  # a first call compiles side by side
        partial(target.compile_derivative, least_squares=dense),
        partial(_starts_and_sites, job, target, STARTS if dense else 2),
    )[1]

    def climb(starts: np.ndarray, known: Sequence[LaplaceFit]) -> list[LaplaceFit]:
        fits = laplace_fits(target, starts, known)
        if fits and not known:
            check_resolution(job.experiment, target, fits[0].gaussian)
        return fits

    landscape = Landscape(
        target.log_density,
        climb,
        draw_starts=partial(find_starts, job, target, STARTS),
        axes=_scanned_axes(job.experiment.program),
        candidates=int(np.clip(target.density.block // 2, 16, 256)),
        scan_budget=_SCAN_BUDGET,
    )
    return search_modes(landscape, starts, job.rng)


def _scanned_axes(program: Program) -> list[int]:
    """The coordinates of the smallest sites: parameters ripple the density far more often than fields do."""
    sites = sorted(program.split(np.arange(program.dim)).values(), key=np.size)
    fitting = np.cumsum([site.size for site in sites]) <= _SCANNED_AXES
    return [int(axis) for site in compress(sites, fitting) for axis in site.ravel()]


def _starts_and_sites(job: Job, target: Target, count: int) -> Any:
    """`find_starts`, and the compilation that will turn draws into sites, while a core is free for it."""
    starts = find_starts(job, target, count)
    job.experiment.program.evaluate(starts[:1], job.experiment.data)
    return starts
