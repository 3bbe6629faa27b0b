"""A posterior seen through a transport map, where it is close to N(0, I)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import on_accelerator, signature
from ppl_rom.diagnostics import weights
from ppl_rom.program.flat import Compiled
from ppl_rom.samplers.job import Job
from ppl_rom.samplers.mcmc.mixing import Mixer
from ppl_rom.samplers.modes import Modes, find_modes
from ppl_rom.samplers.proposal import HeavyTails, Proposal
from ppl_rom.threads import thread_map
from ppl_rom.transport import Gaussian, GaussianMap, Map, PullBack, fit_map, laplace_fits, log_weights
from ppl_rom.transport.modes.laplace import LaplaceFit
from ppl_rom.transport.padding import pad_maps
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Density, Target

Outputs = Callable[[jax.Array, tuple[Any, Any]], dict[str, Any]]

_TOLERANCE = 0.05  # of the variance diagnostic: about 80% of independent proposals are accepted
_EXACT = 1e-4
_MISSED = 0.0025  # the share of the posterior that a map may all but miss
_POOR = 0.5  # a diagnostic at which other coordinates are worth a try


@dataclass(frozen=True)
class PulledBack:
    """The density of the reference point x. It integrates to the evidence.

    The same density comes in two forms. `host` and `sites` take NumPy batches and should compile little;
    `outputs` is for samplers that run inside JAX.
    """

    host: HostDensity
    sites: Callable[[np.ndarray], dict[str, Any]]  # as `Program.evaluate`, but from x
    outputs: (
        Outputs  # (x, args) -> "terms" of the log density and sites' "values"; one object for one program
    )
    args: tuple[Any, Any]  # the experiment's `data`, and a pytree of all else: constants and the fitted map
    proposal: Proposal  # for x
    differentiable: bool = True
    failed_checks: tuple[str, ...] = ()  # reasons not to trust any sampler that starts from this fit
    covers: bool = True  # False if the posterior is known to have mass that the proposal misses
    locate: Callable[[Any, Any], jax.Array] | None = None  # (latents' values, args) -> x, in JAX
    dense: bool = (
        False  # whether the map is a large matrix, which is far cheaper on batches than on one point
    )


def fit_flat(job: Job) -> PulledBack:
    """The fit in non-centred coordinates; or, if that is poor and this is better, in centred ones."""
    pulled, merit = pull_back(job, find_modes(job, job.experiment.target))
    if merit <= 1 and (centred := job.experiment.recentred()).program is not job.experiment.program:
        job = replace(job, experiment=centred)
        other, other_merit = pull_back(job, find_modes(job, centred.target))
        if other_merit > merit:
            return other
    return pulled


def pull_back(job: Job, found: Modes, max_evaluations: int = 200_000) -> tuple[PulledBack, float]:
    """Fit a map at the first of the modes `found`, and return its merit too.

    That is above 1 if the map is good, and otherwise the acceptance rate of Hamiltonian moves without it.

    A nonlinear map would bend to cover several modes, and fit none. With several, the map stays Gaussian
    and the proposal visits the others.
    """
    program, data, target = job.experiment.program, job.experiment.data, job.experiment.target
    modes = found.fits
    start = modes[0].gaussian if modes else Gaussian.standard(np.zeros(program.dim))
    transport: Map = GaussianMap(start)
    merit, covers, proposal = 2.0, True, Proposal.standard(program.dim)
    if len(modes) > 1:
        centres = np.array([start.inv(mode.gaussian.mean) for mode in modes])
        proposal = Proposal.mix(laplace_fits(PullBack(target, transport), centres), HeavyTails(program.dim))
        share = (
            weights.weight_ess(proposal.weigh(PullBack(target, transport), job.rng, 512).log_weights) / 512
        )
        merit = float(share + (share > 0.3))
    elif target.differentiable:
        fit = fit_map(target, start, seed=job.rng, tolerance=_TOLERANCE, max_evaluations=max_evaluations)
        diagnostic = fit.diagnostic + fit.outside
        missed, acceptance = (0.0, 1.0) if diagnostic < _EXACT else _audit(job, start, fit.map)
        covers = missed < _MISSED
        merit = 2 - diagnostic if covers and diagnostic < _POOR else acceptance
        if covers:
            transport = fit.map

    def locate(values: Any, args: Any) -> jax.Array:
        return args[1][1].inv(program.traceable_locate(jnp.zeros((1, program.dim)), values, args[0])[0])

    outputs = program.compiled.kernels.once("pulled back", lambda: _through_map(program.compiled))
    host: HostDensity = PullBack(target, transport)
    args = data, (program.constants, pad_maps(transport) if on_accelerator() else transport)
    if on_accelerator():  # the map runs there too
        fresh = Density(lambda x, args: outputs(x, args)["terms"], program.dim, target.density.block)
        density = program.compiled.kernels.once(("pulled back", signature(args)), lambda: fresh)
        host = Target(density, args).near(np.zeros(program.dim))
    pulled = PulledBack(
        host=host,
        sites=lambda x: program.evaluate(_push(transport, x, program.dtype), data),
        outputs=outputs,
        args=args,
        proposal=proposal,
        differentiable=target.differentiable,
        covers=covers,
        failed_checks=()
        if found.complete
        else ("the posterior has more modes than were found; try method='smc'",),
        locate=locate,
        dense=bool(start.factor and start.factor.is_dense),
    )
    return pulled, merit * found.complete


def _push(transport: Map, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """T(x), in batches that stay in the cache."""
    z, size = np.empty(x.shape, dtype), max(2**18 // x.shape[1], 16)
    thread_map(
        lambda start: np.copyto(z[start : start + size], transport(x[start : start + size])),
        range(0, len(x), size),
    )
    return z


def _audit(job: Job, gaussian: Gaussian, transport: Map) -> tuple[float, float]:
    """The share of the posterior where the map has under a fiftieth of its density.

    A fit by KL can squeeze a hard tail out to infinity, where no draw through the map shows it.
    So the map's draws take a few Hamiltonian moves that don't use the map, and are weighed where they end.
    Returns those moves' acceptance rate too.
    """
    target = job.experiment.target.near(gaussian.mean)
    x = job.rng.standard_normal((int(np.clip(2**18 // target.dim, 64, 1024)), target.dim))
    drawn = log_weights(transport, target, x)
    if not np.isfinite(drawn).any():
        return 1.0, 0.0
    mover = Mixer(
        target, Proposal.mix([LaplaceFit(gaussian, 0.0)], HeavyTails(target.dim)), job.rng, lambda: True
    )
    population = mover.explore(transport(x[weights.resample(job.rng, drawn, len(x))]), 3)
    excess = population.log_target - transport.log_prob(population.z) - weights.log_mean_weight(drawn)
    return float(np.mean(~(excess < np.log(50)))), mover.acceptance


def _through_map(compiled: Compiled) -> Outputs:
    def outputs(x: jax.Array, args: tuple[Any, Any]) -> dict[str, Any]:
        data, (constants, transport) = args
        z, log_det = transport.forward(x)
        results = compiled.outputs(z, (data, constants))
        return {"terms": jnp.append(results["terms"], log_det), "values": results["values"]}

    return outputs
