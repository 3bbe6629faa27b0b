"""`delayed_acceptance`: MCMC that explores with a reduced model, and stays exact for the full one.

Throughout, π is the full program's posterior density, and π̃ is the cheap density of the first stage.
"""

from collections.abc import Callable, Sequence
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
from ppl_rom.samplers.experiment import Experiment, zero_density_error
from ppl_rom.samplers.job import Draws, Job, Sampler, Settings
from ppl_rom.samplers.mcmc.chains import MAX_R_HAT
from ppl_rom.samplers.mcmc.metropolis import accepts
from ppl_rom.samplers.modes import find_modes, find_starts
from ppl_rom.samplers.proposal import mode_shares
from ppl_rom.sampling.sample import sample
from ppl_rom.threads import thread_map
from ppl_rom.transport import Gaussian, Target
from ppl_rom.types import Array, Arrays, InferenceData, Model, PyTree
from ppl_rom.workflows.delayed_acceptance.first_stage import from_program, from_rom
from ppl_rom.workflows.delayed_acceptance.subchains import MixtureProposal, Subchain, SubchainEnd

_DIRECT_SHARES = (0.05, 0.5)  # bounds on the share of moves that ignore π̃, to reach what it rules out
_MARGIN = 3  # Subchains are this much longer than tuned, since the tails mix more slowly than the bulk.
_PILOTS = 5
_WINDOWS = 4  # The warm-up has this many windows for the error model, and one more for burn-in.
_SMALL_ERROR = 0.25  # Once log π - log π̃ has a smaller sd, it needs no more correction.


def delayed_acceptance(
    model: Model,
    data: object = None,
    *,
    rom: ROM | None = None,
    surrogate: Model | None = None,
    subchain: int | None = None,
    warmup: int = 100,
    omit: str | Sequence[str] = (),
    **options: Any,
) -> InferenceData:
    """Draw from the full program's posterior, with about one run of its simulator for each draw.

    In the first stage, a short chain on a cheap approximation π̃ of the posterior π goes from z to z'. The
    second stage accepts z' with probability min(1, π(z') π̃(z) / (π(z) π̃(z'))). A poor approximation costs
    speed, never exactness; but modes are searched for in it alone.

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
    if surrogate is not None and rom is None:
        first_stage = partial(from_program, surrogate)
    elif surrogate is not None or rom is None:
        raise ValueError("Give the first stage as either rom= or surrogate=.")
    elif isinstance(rom, ROM):
        first_stage = partial(from_rom, rom)
    else:
        kind = type(rom).__name__
        raise TypeError(f"rom= takes what build_rom returns, not a {kind}. Programs are surrogate=.")
    check_counts(subchain=(1 if subchain is None else subchain, 1))
    if refused := [name for name in ("method", "shared") if options.get(name)]:
        raise ValueError(f"delayed_acceptance can't take {refused[0]}=, which belongs to sample.")
    omitted = [omit] if isinstance(omit, str) else list(omit)
    choose = partial(_choose, first_stage, partial(_sample, subchain, omitted))
    return sample(model, data, method=choose, warmup=warmup, omit=omit, **options)


def _choose(first_stage: Callable, run: Callable, experiments: list[Experiment]) -> tuple[str, Sampler]:
    """Build the cheap density of each distinct program. Return the method's name and sampler for `sample`."""
    refuse_discrete(experiments[0].program.latents)
    examples = {experiment.program: experiment for experiment in experiments}
    stages = {program: first_stage(experiment) for program, experiment in examples.items()}
    return "delayed acceptance", lambda job: run(job, stages[job.experiment.program](job.experiment.data))


class _Solved(NamedTuple):
    """A point at which the full program has been run."""

    z: np.ndarray
    log_density: float
    sites: dict[str, Arrays]  # These are kept, so that recording a draw needs no second run.


_Solver = Callable[[np.ndarray], _Solved]


def _sample(length: int | None, omit: list[str], job: Job, cheap: Target) -> Draws:
    """Sample one experiment by delayed acceptance, with proposals from short chains on the `cheap` density.

    Those subchains are tuned first, and take `length` steps if that is given. The warm-up then fits a
    correction to the cheap density's error, before the main chains run.
    """
    program, settings = job.experiment.program, job.settings
    args = jax.device_put(job.experiment.target.args)

    def kept_sites(outputs: PyTree) -> PyTree:
        values = {name: value for name, value in outputs["values"].items() if name not in omit}
        return {"values": values, "log_likelihood": outputs["log_likelihood"]}

    def solve(z: np.ndarray) -> _Solved:
        outputs = program.compiled.inspect(z := z.astype(program.dtype), args)
        total = np.asarray(outputs["terms"]).sum(dtype=np.float64)
        return _Solved(z, total if np.isfinite(total) else -np.inf, jax.device_get(kept_sites(outputs)))

    subchain = _tune(job, cheap)
    job.advance(0.1)
    error, direct_share = np.nan, _DIRECT_SHARES[0]
    if window := settings.warmup // (_WINDOWS + 1):
        error = _fit_error(job, subchain, solve, window)
        direct_share = np.clip(max(error / 3, _weigh_modes(job, subchain, solve)), *_DIRECT_SHARES)
    length = length or _MARGIN * subchain.length
    job.advance(0.1)

    z = np.empty((settings.total, program.dim))
    log_densities = np.empty(settings.total)
    sites = jax.tree.map(
        lambda like: np.empty((len(z), *like.shape), like.dtype), kept_sites(program.graph.shapes)
    )
    columns = jax.tree.leaves((z, log_densities, sites))
    generators = job.rng.spawn(settings.chains)

    def run(chain: int) -> int:
        point, rng, accepted = solve(subchain.starts[chain]), generators[chain], 0
        for index in range(-window, settings.draws):
            direct = rng.random() < direct_share
            end = subchain.walk(rng, point.z, 1 if direct else length, direct)
            before, point = point, _second_stage(rng, point, end, solve)
            if index >= 0:
                accepted += point is not before
                for column, value in zip(columns, jax.tree.leaves(point), strict=True):
                    column[chain * settings.draws + index] = value
            job.advance(0.8 / settings.chains / (window + settings.draws))
        return accepted

    rate = sum(thread_map(run, range(settings.chains))) / len(z)
    if np.isinf(log_densities).any():
        raise zero_density_error(job.experiment, z[np.isinf(log_densities)])
    rows = {row.tobytes(): number for number, row in enumerate(z)}

    def recall(points: np.ndarray) -> dict[str, Arrays]:
        numbers = [rows[point.tobytes()] for point in points]
        return jax.tree.map(lambda column: column[numbers], sites)

    stats = {layout.ACCEPTANCE: rate, "subchain": length, "first_stage_error": error}
    # Omitted sites weren't kept, and recording the results checks them for every draw.
    return check_mixing(Draws(z, stats, sites=None if omit else recall), settings)


def check_mixing(draws: Draws, settings: Settings) -> Draws:
    """Record the chains' effective sample size, and fail the draws if it is low or the chains disagree."""
    ess = draws.stats[layout.ESS] = worst_ess(draws.z, settings.chains)
    if (r_hat := worst_r_hat(draws.z, settings.chains)) > MAX_R_HAT or ess < settings.least_ess:
        draws.fail(
            f"the worst ESS is {ess:.0f} and R-hat is {r_hat:.2f}, with {draws.stats[layout.ACCEPTANCE]:.0%} "
            "of proposals accepted; use a better ROM, or raise warmup= and draws="
        )
    return draws


def _second_stage(rng: np.random.Generator, point: _Solved, end: SubchainEnd, solve: _Solver) -> _Solved:
    """Accept or reject, by the full posterior density, the `end` of a short chain on the cheap density.

    That chain is reversible for its own density, so that density's ratio stands for the proposal's in the
    Metropolis-Hastings ratio. The full program isn't run if the chain never moved.
    """
    if not end.accepted:
        return point
    proposed = solve(end.z)
    with np.errstate(invalid="ignore"):
        log_odds = proposed.log_density - point.log_density - (end.log_densities[1] - end.log_densities[0])
    return proposed if accepts(log_odds, rng.standard_exponential()) else point


def _tune(job: Job, cheap: Target) -> Subchain:
    """Tune the proposal and length of short chains on the `cheap` density, until they forget their starts.

    The full program isn't run.
    """
    at_prior_draws = cheap.log_density(job.rng.standard_normal((256, cheap.dim)))
    if not (job.settings.init or np.isfinite(at_prior_draws).any()):
        raise ValueError(
            f"The first stage is zero or NaN at 256 draws from the prior{job.experiment.where}. Check that "
            "the ROM stays finite over the record, and that the data lies in its distribution's support."
        )
    if fits := find_modes(job, cheap).fits:
        gaussians = [fit.gaussian for fit in fits]
        shares = mode_shares([fit.log_evidence for fit in fits])
        starts = np.resize([gaussian.mean for gaussian in gaussians], (job.settings.chains, cheap.dim))
    else:
        gaussians = [Gaussian.standard(np.zeros(cheap.dim))]
        shares = np.ones(1)
        starts = find_starts(job, cheap, job.settings.chains)
    subchain = Subchain(job, cheap, MixtureProposal(gaussians, np.log(shares), np.float64(1)), starts)
    for pilot in range(_PILOTS):
        before, (points, _) = subchain.length, subchain.explore()
        if pilot:
            subchain.lengthen(points)
            if subchain.length < 1.5 * before:
                break
        subchain.refit(points)
        job.advance(0)
    return subchain


def _fit_error(job: Job, subchain: Subchain, solve: _Solver, count: int) -> float:
    """Fit a linear correction to the error of the cheap log density, and add it to `subchain`.

    The error is the full log density minus the cheap one. It is measured in a few rounds, each of `count`
    runs of the full program for each chain. Returns its standard deviation in the last round.
    """
    spread = np.inf
    seen: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(_WINDOWS):
        points, cheap = subchain.explore(count)
        z = np.concatenate(points)
        errors = thread_map(lambda point: solve(point).log_density, z) - cheap.ravel()
        job.advance(0)
        if (finite := np.isfinite(errors)).sum() < 4:
            continue
        z, errors = z[finite], errors[finite]
        spread = errors.std()
        shares = weights.normalise(errors / max(spread, 1))
        subchain.starts = starts = job.rng.choice(z, job.settings.chains, p=shares)
        if spread < _SMALL_ERROR:
            break
        # Windows with much larger errors lay elsewhere, and would distort the fit.
        seen = [window for window in seen if window[1].std() < 3 * spread] + [(z, errors)]
        z, errors = map(np.concatenate, zip(*seen, strict=True))
        slope = whitened_ridge(subchain.moves.gaussians[0], subchain.features(z), errors)
        seen = [(z, errors - subchain.features(z) @ slope) for z, errors in seen]
        subchain.tilt(slope)
        subchain.refit(subchain.explore()[0])
        subchain.starts = starts  # Unlike the pilot's ends, these were picked by the full density.
    return spread


def _weigh_modes(job: Job, subchain: Subchain, solve: _Solver) -> float:
    """Set the proposal's mixture weights from each mode's mass under both the full and the cheap density.

    Returns the share of the mass on which the two disagree. Chains on the cheap density hardly visit a mode
    to which it gives little mass, so the fitted correction never learns of that mode.
    """
    gaussians = subchain.moves.gaussians
    if len(gaussians) == 1:
        return 0.0
    full = [solve(gaussian.mean).log_density for gaussian in gaussians]
    cheap = [subchain.walk(job.rng, gaussian.mean, 0).log_densities[0] for gaussian in gaussians]
    log_masses = np.array([full, cheap]) + [gaussian.log_det for gaussian in gaussians]
    if np.isinf(log_masses).all(axis=1).any():
        return 1.0
    masses = weights.normalise(log_masses)
    shares = 0.8 * masses.mean(axis=0) + 0.2 / len(gaussians)
    subchain.moves = subchain.moves._replace(log_shares=np.log(shares))
    return abs(masses[0] - masses[1]).sum() / 2


def whitened_ridge(frame: Gaussian, features: Array, targets: np.ndarray) -> np.ndarray:
    """Regress `targets` (N,) on `features` (N, dim), and return the slope (dim,).

    It is a ridge regression in the coordinates that whiten `frame`, with the penalty of the highest marginal
    likelihood.
    """
    whitened = frame.stretch(features - features.mean(axis=0), -1)
    left, values, right = np.linalg.svd(whitened, full_matrices=False)
    targets = targets - targets.mean()
    along = targets @ left
    penalties = len(targets) * np.logspace(-4, 4, 33)
    ratios = values**2 / penalties[:, None]
    unexplained = np.square(targets - left @ along).sum()
    misfit = unexplained + (along**2 / (1 + ratios)).sum(axis=1)
    losses = (len(targets) - 1) * np.log(misfit) + np.log1p(ratios).sum(axis=1)
    slope = (along * values / (values**2 + penalties[np.argmin(losses)])) @ right
    # Whitening applies A⁻¹, where Σ = A Aᵀ. A slope transforms back by A⁻ᵀ = Σ⁻¹ A, which isn't A⁻¹.
    return frame.stretch(frame.stretch(slope), -2)
