"""`delayed_acceptance`: MCMC that explores with a reduced model, and stays exact for the full one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess, worst_r_hat
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.results import layout
from ppl_rom.rom import ROM
from ppl_rom.samplers.auto import Sampler
from ppl_rom.samplers.experiment import Experiment, zero_density_error
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.modes import find_modes, find_starts
from ppl_rom.samplers.proposal import Prior, Proposal
from ppl_rom.sampling.sample import sample
from ppl_rom.threads import thread_map
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.target import Target
from ppl_rom.workflows.delayed_acceptance.first_stage import FirstStage, from_program, from_rom
from ppl_rom.workflows.delayed_acceptance.subchains import (
    DensityCorrection,
    MixtureProposal,
    Subchain,
    compiled_walk,
)

_DIRECT_SHARES = (0.05, 0.5)  # of moves that skip the first stage, and so reach what it rules out
_MARGIN = 3  # on a subchain's length, since tails are slower than the bulk that it is tuned on
_PILOTS, _PILOT_WALKS = 5, 400
_WINDOWS = 4  # of warm-up for the error model; one more is burn-in
_SMALL_ERROR = 0.25  # the sd of log π - log π̃ that needs no more correction
_LEAST_ESS_SHARE = 0.05


def delayed_acceptance(
    model: Callable[..., Any],
    data: Any = None,
    *,
    rom: ROM | None = None,
    surrogate: Callable[..., Any] | None = None,
    subchain: int | None = None,
    warmup: int = 100,
    omit: str | Sequence[str] = (),
    **options: Any,
) -> Any:
    """Draw from the full program's posterior, with about one run of its simulator for each draw.

    A chain on a cheap density π̃ proposes z', which is accepted with probability π(z') π̃(z) / (π(z) π̃(z')).
    A poor first stage costs speed, never exactness; but modes are searched for in it alone.

    Args:
        model: the full program. It needs no derivatives.
        data: as for `sample`.
        rom: a ROM of the scan's carry. The first stage is `model` with this ROM's step in place of its own,
            and with linear maps to and from the full state multiplied out.
        surrogate: instead of `rom`, a cheap program with the same arguments and latent sites.
        subchain: first-stage steps for each proposal. By default, enough to forget their start.
        warmup: the most full runs per chain for fitting the first stage's error, and for burn-in.
        omit: deterministic sites to leave out of the results.
        options: passed on to `sample`, such as ``draws=``, ``chains=``, ``seed=`` or ``dims=``.

    Returns:
        InferenceData as from `sample`, with no evidence. ``acceptance_rate`` is that of the second stage,
        and ``first_stage_error`` the sd of log π - log π̃ in the last window of warm-up.
    """
    if (rom is None) == (surrogate is None):
        raise ValueError("Give the first stage as either rom= or surrogate=.")
    if rom is not None and not isinstance(rom, ROM):
        raise TypeError(
            f"rom= takes what build_rom returns, not a {type(rom).__name__}. Programs are surrogate=."
        )
    check_counts(subchain=(1 if subchain is None else subchain, 1))
    if refused := [name for name in ("method", "shared") if options.get(name)]:
        raise ValueError(f"delayed_acceptance can't take {refused[0]}=, which belongs to sample.")
    stage = partial(from_program, surrogate) if rom is None else partial(from_rom, rom)  # type: ignore[arg-type]
    choose = partial(_choose, stage, subchain, [omit] if isinstance(omit, str) else list(omit))
    return sample(model, data, method=choose, warmup=warmup, omit=omit, **options)


def _choose(
    make_stage: Callable[[Experiment], FirstStage],
    length: int | None,
    omit: list[str],
    experiments: list[Experiment],
) -> tuple[str, list[Sampler]]:
    refuse_discrete(experiments[0].program.latents)
    examples = {id(experiment.program): experiment for experiment in experiments}
    stages = {key: make_stage(experiment) for key, experiment in examples.items()}
    samplers: list[Sampler] = [partial(_sample, stages[id(own.program)], length, omit) for own in experiments]
    return "delayed acceptance", samplers


class _Point(NamedTuple):
    z: np.ndarray
    log_density: float
    sites: dict[str, Any]  # kept, so that recording a draw needs no second run


def _solve(experiment: Experiment, args: Any, omit: Sequence[str], z: np.ndarray) -> _Point:
    outputs = experiment.program.compiled.inspect(z.astype(experiment.program.dtype), args)
    total = np.asarray(outputs["terms"]).sum(dtype=np.float64)
    return _Point(z, total if np.isfinite(total) else -np.inf, jax.device_get(_kept(outputs, omit)))


def _kept(outputs: dict[str, Any], omit: Sequence[str]) -> dict[str, Any]:
    values = {name: value for name, value in outputs["values"].items() if name not in omit}
    return {"values": values, "log_likelihood": outputs["log_likelihood"]}


def _sample(stage: FirstStage, length: int | None, omit: list[str], job: Job) -> Draws:
    experiment, settings = job.experiment, job.settings
    args = jax.device_put((experiment.data, experiment.program.constants))
    solve = partial(_solve, experiment, args, omit)
    window = settings.warmup // (_WINDOWS + 1)
    subchain, starts = _tune(job, stage(experiment.data))
    job.advance(0.1)
    error = misplaced = 0.0
    if window:
        subchain, starts, error = _correct(job, subchain, starts, solve, window)
        subchain, misplaced = _weigh_modes(job, subchain, solve)
    subchain = replace(subchain, length=length or _MARGIN * subchain.length)
    direct_share = np.clip(max(error / 3, misplaced), *_DIRECT_SHARES)
    job.advance(0.1)

    count, shapes = settings.chains * settings.draws, experiment.program.graph.shapes
    z, log_densities = np.empty((count, experiment.program.dim)), np.empty(count)
    sites = jax.tree.map(lambda like: np.empty((count, *like.shape), like.dtype), _kept(shapes, omit))
    columns, generators = jax.tree.leaves((z, log_densities, sites)), job.rng.spawn(settings.chains)

    def run(chain: int) -> int:
        point, rng, accepted = solve(starts[chain].astype(experiment.program.dtype)), generators[chain], 0
        for index in range(-window, settings.draws):
            before, point = point, _transition(rng, subchain, solve, point, rng.random() < direct_share)
            if index >= 0:
                accepted += point is not before
                for column, value in zip(columns, jax.tree.leaves(point), strict=True):
                    column[chain * settings.draws + index] = value
            job.advance(0.8 / settings.chains / (window + settings.draws))
        return accepted

    accepted = sum(thread_map(run, range(settings.chains)))
    if np.isinf(log_densities).any():
        raise zero_density_error(experiment, z[np.isinf(log_densities)])
    stats = {
        layout.ESS: worst_ess(z, settings.chains),
        layout.ACCEPTANCE: accepted / count,
        "subchain": subchain.length,
        "first_stage_error": error if window else np.nan,
    }
    rows = {row.tobytes(): number for number, row in enumerate(z)}

    def recall(points: np.ndarray) -> dict[str, Any]:
        numbers = [rows[point.tobytes()] for point in points]
        return jax.tree.map(lambda column: column[numbers], sites)

    # Omitted sites weren't kept, and recording checks them for every draw.
    return Draws(
        z, stats, failed_checks=_failed_checks(z, stats, settings.chains), sites=None if omit else recall
    )


def _transition(
    rng: np.random.Generator,
    subchain: Subchain,
    solve: Callable[[np.ndarray], _Point],
    point: _Point,
    direct: bool,
) -> _Point:
    """The walk is reversible for its own density, so that density's ratio stands for the proposal's."""
    walk = subchain.walk(rng, point.z, direct)
    if not walk.accepted:
        return point
    proposed = solve(walk.z)
    with np.errstate(invalid="ignore"):
        log_odds = proposed.log_density - point.log_density - (walk.log_densities[1] - walk.log_densities[0])
    return proposed if -rng.standard_exponential() < log_odds else point


def _tune(job: Job, target: Target) -> tuple[Subchain, np.ndarray]:
    """Subchains that mix on the first stage, and a start for each chain. The full model has no part in it."""
    chains, dtype = job.settings.chains, job.experiment.program.dtype
    heights = target.log_density(job.rng.standard_normal((256, target.dim)))
    if not (job.settings.init or np.isfinite(heights).any()):
        raise ValueError(
            f"The first stage is zero or NaN at 256 draws from the prior{job.experiment.where}. Check that "
            "the ROM stays finite over the record, and that the data lies in its distribution's support."
        )
    if fits := find_modes(job, target).fits:
        mixture = Proposal.mix(fits, Prior(job.experiment.program.normal_coordinates))
        gaussians, shares = mixture.gaussians, mixture.shares[:-1]
        starts = np.array([gaussians[chain % len(fits)].mean for chain in range(chains)])
    else:
        starts = find_starts(job, target, chains)
        gaussians, shares = [Gaussian.standard(np.zeros(target.dim))], np.ones(1)
    moves = MixtureProposal(gaussians, np.log(shares), np.float64(1))
    errors = DensityCorrection(starts[0], job.experiment.program.uniform_coordinates, np.zeros(target.dim))
    walk = compiled_walk(target, job.experiment.program.compiled.kernels)
    subchain = Subchain(walk, jax.device_put(target.args), moves, errors)
    for pilot in range(_PILOTS):
        subchain, points, _ = subchain.explore(job.rng, starts.astype(dtype), _pilot_walks(job))
        before, starts = subchain.length, points[-1]
        subchain = subchain.lengthened(points) if pilot else subchain
        if pilot and subchain.length < 1.5 * before:
            break
        subchain = subchain.fitted_to(points)
        job.advance(0)
    return subchain, starts


def _correct(
    job: Job, subchain: Subchain, starts: np.ndarray, solve: Callable[[np.ndarray], _Point], count: int
) -> tuple[Subchain, np.ndarray, float]:
    """Fit the error model, in windows of `count` draws a chain. Gives new starts, and the last error's sd."""
    dtype, spread = job.experiment.program.dtype, np.inf
    seen: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(_WINDOWS):
        subchain, points, cheap = subchain.explore(job.rng, starts.astype(dtype), count)
        z, starts = points.reshape(-1, points.shape[-1]), points[-1]
        errors = thread_map(lambda point: solve(point).log_density, z) - cheap.ravel()
        job.advance(0)
        if (finite := np.isfinite(errors)).sum() < 4:
            continue
        z, errors, spread = z[finite], errors[finite], errors[finite].std()
        starts = z[job.rng.choice(len(z), len(starts), p=weights.normalise(errors / max(spread, 1)))]
        if spread < _SMALL_ERROR:
            break
        # Windows with much larger errors lay elsewhere, and would bend the fit.
        seen = [window for window in seen if window[1].std() < 3 * spread] + [(z, errors)]
        z, errors = (np.concatenate(part) for part in zip(*seen, strict=True))
        frame, features = subchain.moves.gaussians[0], subchain.errors.features
        slope = frame.stretch(_ridge(frame.stretch(features(z), -1), errors), -1)
        seen = [(z, errors - features(z) @ slope) for z, errors in seen]
        subchain, points, _ = subchain.tilted(slope).explore(job.rng, starts.astype(dtype), _pilot_walks(job))
        subchain = subchain.fitted_to(points)
    return subchain, starts, spread


def _weigh_modes(
    job: Job, subchain: Subchain, solve: Callable[[np.ndarray], _Point]
) -> tuple[Subchain, float]:
    """Share the moves out by both stages' weights of the modes. Gives the mass on which these disagree.

    Subchains hardly visit a mode that the first stage makes light, so the error model never hears of it.
    """
    gaussians, dtype = subchain.moves.gaussians, job.experiment.program.dtype
    if len(gaussians) == 1:
        return subchain, 0.0
    peaks, still = [gaussian.mean.astype(dtype) for gaussian in gaussians], replace(subchain, length=0)
    heights = [(solve(z).log_density, still.walk(job.rng, z).log_densities[0]) for z in peaks]
    log_masses = np.transpose(heights) + [gaussian.log_det for gaussian in gaussians]
    if np.isinf(log_masses).all(axis=1).any():
        return subchain, 1.0
    full, cheap = weights.normalise(log_masses)
    moves = subchain.moves._replace(log_shares=np.log(0.4 * (full + cheap) + 0.2 / len(peaks)))
    return replace(subchain, moves=moves), abs(full - cheap).sum() / 2


def _pilot_walks(job: Job) -> int:
    return -(-_PILOT_WALKS // job.settings.chains)


def _ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The slope of a ridge regression, with the penalty of the highest marginal likelihood."""
    left, values, right = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    targets = targets - targets.mean()
    along, penalties = targets @ left, len(targets) * np.logspace(-4, 4, 33)[:, None]
    misfit = np.square(targets - left @ along).sum() + (along**2 / (1 + values**2 / penalties)).sum(axis=1)
    losses = (len(targets) - 1) * np.log(misfit) + np.log1p(values**2 / penalties).sum(axis=1)
    return (along * values / (values**2 + penalties[np.argmin(losses)])) @ right


def _failed_checks(z: np.ndarray, stats: dict[str, Any], chains: int) -> list[str]:
    r_hat = worst_r_hat(z, chains)
    if not (r_hat > 1.2 or stats[layout.ESS] < min(100, _LEAST_ESS_SHARE * len(z))):
        return []
    return [
        f"the worst ESS is {stats[layout.ESS]:.0f} and R-hat is {r_hat:.2f}, with "
        f"{stats[layout.ACCEPTANCE]:.0%} of proposals accepted; use a better ROM, or raise warmup= and draws="
    ]
