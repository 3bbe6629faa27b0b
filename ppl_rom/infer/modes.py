"""Where samplers start: feasible points, and the Gaussian fits at the modes above them."""

import numpy as np

from ppl_rom.infer.experiments import zero_density_error
from ppl_rom.infer.job import Job
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.laplace import LaplaceFit, laplace_fits
from ppl_rom.transport.target import Target

_STARTS = 4
_CANDIDATES = (16, 1024)  # pairs of prior draws searched for starts: at first, and if too few are feasible
_NEGLIGIBLE = 30  # a mode's log evidence, below the best one's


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


def find_modes(job: Job, target: Target) -> list[LaplaceFit]:
    """Fits at the modes that matter, the heaviest first. There are none if the model has no derivatives."""
    fits = laplace_fits(target, find_starts(job, target, _STARTS))
    if fits and job.experiment.program.dtype == np.float32:
        _check_resolution(job, target, fits[0].gaussian)
    return [fit for fit in fits if fit.log_evidence > fits[0].log_evidence - _NEGLIGIBLE]


def _check_resolution(job: Job, target: Target, gaussian: Gaussian) -> None:
    """Refuse a posterior so narrow that rounding, not the model, shapes its density.

    On lines through the fit, rounding shows as plateaus a standard deviation wide, or as noise over far less.
    """
    directions = job.rng.standard_normal((2, 1, gaussian.dim))
    lines = np.linspace(-1, 1, 8)[:, None] * directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    points = gaussian(np.stack([lines, lines / 50]).reshape(-1, gaussian.dim))
    wide, narrow = target.log_density(points).reshape(2, 2, -1)
    with np.errstate(invalid="ignore"):
        plateaus, noise = (
            np.median(np.abs(np.diff(wide))) < 1e-3,
            2 < np.median(np.abs(np.diff(narrow, 3))) < np.inf,
        )
    spacing = np.spacing(np.abs(gaussian.mean).astype(np.float32)) * job.rng.choice([-1, 1], gaussian.dim)
    if plateaus or noise or np.linalg.norm(gaussian.stretch(spacing, -1)) > 1:
        raise ValueError(
            f"The posterior{job.experiment.where} is too narrow for float32 to resolve. Call "
            "numpyro.enable_x64() first."
        )
