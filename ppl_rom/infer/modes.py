"""Where samplers start: feasible points, and the Gaussian fits at the modes above them."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_rom.infer.experiments import zero_density_error
from ppl_rom.infer.job import Job
from ppl_rom.threads import run_together
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.laplace import DENSE_LIMIT, LaplaceFit, laplace_fits
from ppl_rom.transport.target import Target

_STARTS = 4
_CANDIDATES = (16, 1024)  # pairs of prior draws searched for starts: at first, and if too few are feasible
_ROUNDS = 6
_MOST_MODES = 8
_WAY = np.array([0, 0.08, 0.25, 0.5, 0.75])
_NEGLIGIBLE = 20  # a mode's log evidence, below the best one's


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


class Modes(NamedTuple):
    fits: list[
        LaplaceFit
    ]  # at the modes that matter, the heaviest first; none if the model has no derivatives
    complete: bool  # False if the search was still finding new ones when it stopped


def find_modes(job: Job, target: Target) -> Modes:
    """Climb from prior draws, then from beyond the known modes' valleys, until starts agree."""
    dense = target.dim <= DENSE_LIMIT
    starts: Any = run_together(  # a first call compiles side by side
        partial(target.compile_derivative, least_squares=dense),
        partial(_starts_and_sites, job, target, _STARTS if dense else 2),
    )[1]
    fits = laplace_fits(target, starts)
    if fits and job.experiment.program.dtype == np.float32:
        _check_resolution(job, target, fits[0].gaussian)
    for _ in range(_ROUNDS if fits else 0):
        before = {id(fit.gaussian) for fit in fits}
        starts = _beyond_valleys(job, target, fits)
        if fits[0].reached < 2:
            starts = np.vstack([starts, find_starts(job, target, _STARTS)])
        fits = laplace_fits(target, starts, fits) if len(starts) else fits
        heavy = [fit for fit in fits if fit.log_evidence > fits[0].log_evidence - _NEGLIGIBLE]
        if fits[0].reached > 1 and all(id(fit.gaussian) in before for fit in heavy):
            return Modes(heavy, True)
        if len(heavy) > _MOST_MODES:
            break
    return Modes([fit for fit in fits if fit.log_evidence > fits[0].log_evidence - _NEGLIGIBLE], not fits)


def _starts_and_sites(job: Job, target: Target, count: int) -> Any:
    """`find_starts`, and the compilation that will turn draws into sites, while a core is free for it."""
    starts = find_starts(job, target, count)
    job.experiment.program.evaluate(starts[:1], job.experiment.data)
    return starts


def _beyond_valleys(job: Job, target: Target, fits: list[LaplaceFit]) -> np.ndarray:
    """The highest few candidates from which the straight way to the nearest known mode goes down first.

    Candidates are prior draws, and known modes with one coordinate mirrored or drawn afresh: among many
    well-measured coordinates, a prior draw's gains in the rest would hide a valley in one.
    """
    rng, peaks = job.rng, np.array([fit.gaussian.mean for fit in fits])
    count = int(np.clip(target.density.block // 2, 16, 256))
    changed, rows = peaks[rng.integers(len(peaks), size=count)], np.arange(count)
    axes = np.resize(rng.permutation(target.dim), count)
    changed[rows, axes] = np.where(
        rows < min(target.dim, count // 2), -changed[rows, axes], rng.normal(0, 1.5, count)
    )
    candidates = np.vstack([changed, rng.standard_normal(changed.shape)])
    distances = [np.linalg.norm(fit.gaussian.inv(candidates), axis=-1) for fit in fits]
    ways = candidates + _WAY[:, None, None] * (peaks[np.argmin(distances, axis=0)] - candidates)
    heights = target.log_density(ways.reshape(-1, target.dim)).reshape(len(_WAY), -1)
    with np.errstate(invalid="ignore"):
        parted = np.isfinite(heights[0]) & (heights[1:].min(axis=0) < heights[0] - 1)
    order = np.argsort(-heights[0])
    return candidates[order[parted[order]][:_STARTS]]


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
