"""Fit a transport map T to a posterior, and pull the posterior back through it, to about N(0, I).

The pull-back is the density π(T(x)) |det ∇T(x)| of the reference point x. Samplers draw x, and T(x) then has
the posterior π exactly, however poor the map is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from ppl_rom.device import fusable, signature
from ppl_rom.diagnostics import weights
from ppl_rom.program.sites import ModelData
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Job, SiteEvaluator
from ppl_rom.samplers.mcmc.mixing import Mixer
from ppl_rom.samplers.mcmc.moves import Setup
from ppl_rom.samplers.mcmc.transitions import Outputs
from ppl_rom.samplers.modes import Modes, find_modes
from ppl_rom.samplers.proposal import Proposal, StudentT
from ppl_rom.threads import thread_map
from ppl_rom.transport import Gaussian, GaussianMap, Map, PullBack, fit_map, laplace_fits, log_weights
from ppl_rom.transport.padding import pad_maps
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Density, Target
from ppl_rom.types import Array, Arrays, PyTree

POOR_DIAGNOSTIC = 0.5  # A map with a larger variance diagnostic is poor, and another is worth trying.
_TOLERANCE = 0.05  # At this variance diagnostic, about 80% of independence proposals are accepted.
_EXACT = 1e-4  # Below this variance diagnostic, the map's tails need no check.
_MISSED = 0.0025  # the share of the posterior that may lie where the map has hardly any density


@dataclass
class PulledBack:
    """A posterior in the reference coordinates x of a transport map. Its integral is the evidence.

    Attributes:
        density: the density for NumPy batches of x, which compiles little.
        sites: turns a batch of x into the sites' values and log likelihoods.
        outputs: the density and the sites at one x, for samplers that run inside JAX. It is the same object
            for all experiments of a program, so that compilations are shared.
        args: what `outputs` takes: the experiment's data, and a pytree of the constants and the map.
        proposal: an independence proposal for x.
        differentiable: says whether `density` has a gradient. It is called late, since that traces one.
        locate: finds x in JAX, from the latents' values and `args`. It is None if the map has no inverse.
        complete: False if the posterior has modes that the map lacks, so that no sampler can be trusted.
        covers: False if the posterior is known to have a tail that the proposal misses.
        merit: above 1 if the map is good. Otherwise it is between 0 and 1, and rates how easy the posterior
            is to sample in these coordinates without the map.
        dense: True if the map is a large matrix, which is far cheaper on batches than on single points.
    """

    density: HostDensity
    sites: SiteEvaluator
    outputs: Outputs
    args: tuple[ModelData, PyTree]
    proposal: Proposal
    differentiable: Callable[[], bool]
    locate: Callable[[Arrays, PyTree], Array] | None = None
    complete: bool = True
    covers: bool = True
    merit: float = 2.0
    dense: bool = False

    def mixer(self, rng: np.random.Generator) -> Mixer:
        """Set up MCMC moves for a population of particles in the transport map's reference coordinates."""
        return Mixer(Setup(self.density, self.proposal, rng), self.differentiable)


def fit_flat(job: Job) -> PulledBack:
    """Fit one transport map to all the latents at once, and return the posterior pulled back through it.

    It uses the non-centred parametrisation. If that map is poor, it tries the centred one and keeps the
    better.
    """
    pulled = pull_back(job, find_modes(job, job.experiment.target))
    if pulled.merit > 1 or (centred := job.experiment.recentred()).program is job.experiment.program:
        return pulled
    job = replace(job, experiment=centred)
    other = pull_back(job, find_modes(job, centred.target))
    return other if other.merit > pulled.merit else pulled


def pull_back(job: Job, found: Modes, max_evaluations: int = 200_000) -> PulledBack:
    """Fit a transport map, starting from the Gaussian at the main mode, and pull the posterior back by it.

    A nonlinear map would stretch to cover several modes, and fit none of them. So with several, the map stays
    Gaussian and the proposal gets a component at each mode.
    """
    target = job.experiment.target
    standard = Gaussian.standard(np.zeros(target.dim))
    start = found.fits[0].gaussian if found.fits else standard
    transport: Map = GaussianMap(start)
    merit, covers, proposal = 2.0, True, Proposal.around(standard)
    if len(found.fits) > 1:
        centres = np.array([start.inv(mode.gaussian.mean) for mode in found.fits])
        whitened = PullBack(target, transport)
        proposal = Proposal.mix(laplace_fits(whitened, centres), StudentT(target.dim))
        efficiency = proposal.weigh(whitened, job.rng, 512).efficiency
        merit = 1 + efficiency if efficiency > 0.3 else efficiency
    elif target.differentiable:
        fit = fit_map(target, start, seed=job.rng, tolerance=_TOLERANCE, max_evaluations=max_evaluations)
        diagnostic = fit.diagnostic + fit.outside
        covers, acceptance = (True, 1.0) if diagnostic < _EXACT else _check_tails(job, start, fit.map)
        merit = 2 - diagnostic if covers and diagnostic < POOR_DIAGNOSTIC else acceptance
        if covers:
            transport = fit.map
    pulled = _through(job.experiment, transport, proposal)
    pulled.dense = bool(start.factor and start.factor.is_dense)
    return replace(pulled, complete=found.complete, covers=covers, merit=merit if found.complete else 0)


def _through(experiment: Experiment, transport: Map, proposal: Proposal) -> PulledBack:
    """Express an experiment's posterior in the reference coordinates of a given transport map.

    On a CPU, the map itself runs in NumPy.
    """
    program, target, compiled = experiment.program, experiment.target, experiment.program.compiled

    def through_any_map(x: Array, args: PyTree) -> dict[str, PyTree]:
        data, (constants, transport) = args
        z, log_det = transport.forward(x)
        results = compiled.outputs(z, (data, constants))
        return {"terms": jnp.append(results["terms"], log_det), "values": results["values"]}

    def compiled_density() -> HostDensity:
        fresh = Density(lambda x, args: outputs(x, args)["terms"], target.dim, target.density.block)
        density = compiled.kernels.once(("pulled back", signature(args)), lambda: fresh)
        return Target(density, args).near(np.zeros(target.dim))

    def sites(x: np.ndarray) -> dict[str, Arrays]:
        z = np.empty(x.shape, program.dtype)
        size = max(2**18 // target.dim, 16)  # The map runs on all cores, in batches that stay in the cache.
        batches = [slice(start, start + size) for start in range(0, len(x), size)]
        thread_map(lambda rows: np.copyto(z[rows], transport(x[rows])), batches)
        return program.evaluate(z, experiment.data)

    def locate(values: Arrays, args: PyTree) -> Array:
        data, (_, transport) = args
        return transport.inv(program.traceable_locate(jnp.zeros((1, target.dim)), values, data)[0])

    outputs = compiled.kernels.once("pulled back", lambda: through_any_map)
    args = experiment.data, (program.constants, fusable(transport, lambda: pad_maps(transport)))
    in_numpy: HostDensity = PullBack(target, transport)
    density = fusable(in_numpy, compiled_density)
    return PulledBack(density, sites, outputs, args, proposal, lambda: target.differentiable, locate)


def _check_tails(job: Job, gaussian: Gaussian, transport: Map) -> tuple[bool, float]:
    """Check that a transport map covers the posterior's tails.

    Hardly any of the posterior may lie where the map's density is under a fiftieth of the posterior's.

    A fit that minimises the KL divergence can push a difficult tail out to infinity, where no draw through
    the map reveals it. So the map's draws take three Hamiltonian moves that don't use the map, and are
    weighed where they end. Returns whether the check passed, and the acceptance rate of those moves.
    """
    target = job.experiment.target.near(gaussian.mean)
    count = int(np.clip(2**18 // target.dim, 64, 1024))
    x = job.rng.standard_normal((count, target.dim))
    drawn = log_weights(transport, target, x)
    if not np.isfinite(drawn).any():
        return False, 0.0
    mixer = Mixer(Setup(target, Proposal.around(gaussian), job.rng))
    walk = mixer.explore(transport(x[weights.resample(job.rng, drawn, count)]), 3)
    z, log_target, _ = walk.population
    covered = log_target - transport.log_prob(z) - weights.log_mean_weight(drawn) < np.log(50)
    return bool(np.mean(~covered) < _MISSED), float(walk.acceptance)
