"""Pull the posterior of a state-space model back through a transport map of its whole path.

The reference point x holds the static parameters θ and then each step's noise. If the posterior has several
modes, each gets a map, and one more coordinate of x picks among them.
"""

import logging
from dataclasses import replace
from functools import partial
from math import ceil

import jax
import numpy as np

from ppl_rom.device import block_size, signature
from ppl_rom.diagnostics.weights import variance_diagnostic
from ppl_rom.memory import require_memory
from ppl_rom.program.flat import pick
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.running import exclusive
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.chain_modes import ChainMode, find_chain_modes
from ppl_rom.samplers.experiment import Experiment, bytes_per_draw
from ppl_rom.samplers.job import Job
from ppl_rom.samplers.proposal import Proposal, StudentT, mode_shares
from ppl_rom.samplers.pullback import POOR_DIAGNOSTIC, PulledBack, fit_flat
from ppl_rom.threads import thread_map
from ppl_rom.transport.batching import Batched
from ppl_rom.transport.derivatives import lacks_derivative
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.sequential import whole_path
from ppl_rom.transport.sequential.parameters import Frame, nodes_for
from ppl_rom.transport.sequential.path_fit import PathFit, PathFitter, zero_path
from ppl_rom.transport.sequential.path_map import MODE_SPACING, PathMap
from ppl_rom.transport.target import Density, Target
from ppl_rom.types import Array, PyTree

logger = logging.getLogger("ppl_rom")

MAX_PARAMETERS = 32
MAX_STATE = 1000  # A step of the fit costs the cube of this.

_MAP_ELEMENTS = 2**23  # The map's dependence on θ has the highest degree that fits in this many numbers.
_BLOCK_BYTES = 2**25
_PILOT = 64  # draws by which two maps are compared


def fit_posterior(job: Job) -> PulledBack:
    """Fit a transport map to the posterior, and return the posterior in the map's reference coordinates.

    A state-space model with noisy steps gets a map that follows its path step by step, if it allows one. Any
    other program gets one map of all its latents at once.
    """
    try:
        paths = _prepare(job.experiment)
    except NotMarkovError as reason:
        logger.info("The program is treated as one density, not as a path, since %s.", reason)
        return fit_flat(job)
    return paths.fit(job)


@exclusive
def _prepare(experiment: Experiment) -> "_PathMaps":
    """Return the object that fits transport maps to this state-space model's paths.

    Raises `NotMarkovError`, with the reason, if the program doesn't allow such maps.
    """
    refuse_discrete(experiment.program.latents)
    space = experiment.noisy_space()
    if space.uniform_readings:
        raise NotMarkovError(f"its readings {space.uniform_readings} have a moving support")
    if space.parameter_dim > MAX_PARAMETERS:
        raise NotMarkovError(f"its steps share {space.parameter_dim} parameters, over {MAX_PARAMETERS}")
    if (size := max(space.state_dim, space.noise_dim, space.start_dim)) > MAX_STATE:
        raise NotMarkovError(f"its state or noise has {size} components, over {MAX_STATE}")
    try:
        fitter = path_fitter(space, space.args(experiment.data))
    except Exception as error:
        if not lacks_derivative(error):
            raise
        raise NotMarkovError(f"JAX can't differentiate its step in forward mode ({error})") from error
    return space.kernels.once("paths", partial(_PathMaps, space, fitter, bytes_per_draw(experiment)))


def path_fitter(space: StateSpace, args: ChainArgs) -> PathFitter:
    """Return the program's cached `PathFitter`, which approximates a path's posterior given the parameters.

    Transport maps and particle filters share it. It needs derivatives of the model's step.
    """
    linear = space.is_linear_gaussian(args)
    build = partial(PathFitter, space.chain, zero_path(space, space.dtype), linear)
    return space.kernels.once("fitter", build)


class _PathMaps:
    """Fits transport maps of the whole path to a state-space model's experiments, sharing compiled code."""

    def __init__(self, space: StateSpace, fitter: PathFitter, draw_bytes: int) -> None:
        self.space, self.fitter, self.draw_bytes = space, fitter, draw_bytes
        self.dim = space.parameter_dim + space.start_dim + space.length * space.noise_dim
        self.map_size = space.length * (space.state_dim + space.noise_dim + 2) * (space.noise_dim + 1)
        if space.parameter_dim:
            # A map of order 3 would flatten out in θ's tails, and put them beyond any proposal's reach.
            self.nodes = nodes_for(space.parameter_dim, 4, 2, _MAP_ELEMENTS // self.map_size)

    def fit(self, job: Job) -> PulledBack:
        """Fit a transport map at each posterior mode, and return the posterior in reference coordinates."""
        space = job.experiment.noisy_space()  # It has this experiment's constants, and `self.space` may not.
        copies = 4 * (len(self.nodes.points) if space.parameter_dim else 1)
        what = f"A map of {space.length:,} steps with {space.state_dim} states"
        require_memory(copies * self.map_size * space.dtype.itemsize, what, "Use method='nuts'.")
        args = jax.device_put(space.args(job.experiment.data))
        modes, complete = find_chain_modes(job, space, self.fitter, args)
        modes = modes if complete else modes[:1]
        nonlinear = len(modes) == 1 and whole_path.allows_polynomials(space) and not self.fitter.linear
        fits = [self._fit_mode(job, args, mode, nonlinear) for mode in modes]
        if not (fits := [(maps, log_evidence) for maps, log_evidence in fits if maps]):
            logger.info("The filter found no path of finite density, so the program is fitted as a whole.")
            return fit_flat(job)
        candidates, log_evidence = zip(*fits, strict=True)
        if len(fits) == 1:
            pulled = self._best_of(job, args, candidates[0])
        else:
            logger.info("The map is a mixture of %d modes.", len(fits))
            proposal = _at_each_mode(self._proposal(self.dim + 1, exact=False), list(log_evidence))
            pulled = self._pull_back(args, PathMap.mix([maps[-1] for maps in candidates]), proposal)
        return replace(pulled, complete=complete and len(fits) == len(modes))

    def _fit_mode(
        self, job: Job, args: ChainArgs, mode: ChainMode, nonlinear: bool
    ) -> tuple[list[PathMap], float]:
        """Fit candidate transport maps at one mode. Return them, the affine one last, and its log evidence.

        If there are static parameters θ, the path is fitted at a fixed pattern of θ values, the nodes, around
        θ's mode. The map interpolates between those fits, and their evidence gives θ's marginal posterior.
        The nodes move up to twice to follow it.
        """

        def refine(theta: np.ndarray, affine: PathFit) -> list[PathFit]:
            return [self.fitter.with_polynomials(theta, args, affine), affine] if nonlinear else [affine]

        def fit_node(theta: np.ndarray) -> list[PathFit]:
            job.advance(0)
            return jax.device_get(refine(theta, self.fitter.affine(theta, args, mode.path)))

        if not self.space.parameter_dim:
            fits = refine(np.zeros(0, self.space.dtype), mode.path)
            maps = [PathMap(fit.rules) for fit in fits if np.isfinite(fit.log_evidence)]
            return maps, mode.path.log_evidence
        frame = Frame._make((mode.parameters.mean, mode.parameters.cholesky()))
        for rounds_left in (2, 1, 0):
            thetas = np.asarray(frame.place(self.nodes.points), self.space.dtype)
            kinds = list(zip(*thread_map(fit_node, thetas), strict=True))  # the nonlinear and the affine fits
            log_densities = np.array([[fit.log_evidence for fit in fits] for fits in kinds])
            log_densities += standard_normal_log_density(thetas)
            if not (usable := np.flatnonzero(np.isfinite(log_densities).mean(axis=1) > 0.75)).size:
                return [], -np.inf
            log_evidence = np.logaddexp.reduce(self.nodes.log_weights(frame, log_densities[usable[0]]))
            log_densities -= log_densities.max()
            better, near = self.nodes.reframe(frame, log_densities[usable[0]])
            if near or not rounds_left:
                break
            frame = better
        maps = []
        for kind in usable:
            rules = jax.tree.map(lambda *leaves: np.stack(leaves), *(fit.rules for fit in kinds[kind]))
            with np.errstate(all="ignore"):  # Some nodes may have failed.
                surface = self.nodes.fit(frame, log_densities[kind], rules)
                maps.append(PathMap(surface.values, frame, self.nodes.fit_map(surface)))
        return maps, float(log_evidence)

    def _best_of(self, job: Job, args: ChainArgs, maps: list[PathMap]) -> PulledBack:
        """Pull the posterior back through the first of `maps` that is good, or else through the best one.

        A map is judged by its variance diagnostic: how much the log importance weights of its draws vary.
        """
        tried, proposal = [], self._proposal(self.dim, exact=self.fitter.linear)
        for path_map in maps:
            pulled = self._pull_back(args, path_map, proposal)
            x = job.rng.standard_normal((_PILOT, self.dim))
            diagnostic = variance_diagnostic(pulled.density.log_density(x) - standard_normal_log_density(x))
            tried.append((diagnostic, pulled))
            if diagnostic < POOR_DIAGNOSTIC:
                break
        return min(tried, key=lambda pair: pair[0])[1]

    def _proposal(self, dim: int, exact: bool) -> Proposal:
        """Make a proposal near N(0, I), with wider components for the parameters, where most heavy tails lie.

        If the transport map is `exact` and there are no parameters, the heavy-tailed component gets next to
        no weight.
        """
        standard, size = Gaussian.standard(np.zeros(dim)), self.space.parameter_dim
        if not size:
            return Proposal.around(standard, defence=1e-12 if exact else 0.02)
        widths = 1 + np.array([1.2, 3.5]) / size**0.5
        wider = [Gaussian(standard.mean, np.eye(dim, size), np.full(size, width)) for width in widths]
        return Proposal([standard, *wider], StudentT(dim), np.array([0.69, 0.2, 0.1, 0.01]))

    def _pull_back(self, own: ChainArgs, path_map: PathMap, proposal: Proposal) -> PulledBack:
        """Express an experiment's posterior in the reference coordinates of the transport map `path_map`.

        `own` holds the experiment's data and constants. Maps of the same shapes share their compiled code.
        """
        (data, constants), dim = own, proposal.defence.dim
        args = data, (constants, jax.device_put(path_map))
        batch = max(2**20 // dim, 32)  # A sampler weighs about this many points at a time.
        density_block = block_size(ceil(batch / ceil(batch / 128)), 32 * dim + self.draw_bytes)  # divides it
        fitting = np.clip(_BLOCK_BYTES // self.draw_bytes + 1, 8, 128)
        sites_block = block_size(2 ** int(np.log2(fitting)), self.draw_bytes)

        def build() -> tuple[Density, Batched]:
            density = Density(lambda x, args: self._outputs(x, args)["terms"], dim, density_block)
            only_sites = pick("values", "log_likelihood")
            return density, Batched(lambda x, args: only_sites(self._outputs(x, args)), sites_block)

        density, sites = self.space.kernels.once(("path map", signature(path_map)), build)
        target = Target(density, args)  # The fit needs only forward mode, so this may have no gradient.
        own_sites = partial(sites, args=args)
        return PulledBack(target, own_sites, self._outputs, args, proposal, lambda: target.differentiable)

    def _outputs(self, x: Array, args: PyTree) -> dict[str, PyTree]:
        """Map the reference point x to a path. Return the "terms" of x's log density, and the sites."""
        data, (constants, path_map) = args
        space, own = self.space, (data, constants)
        nodes = self.nodes if space.parameter_dim else None
        terms, theta, last, (first, steps) = path_map.draw(lambda theta: space.chain(theta, own), nodes, x)
        return {"terms": terms} | space.sites_along(theta, first.noise, steps.noise, last, steps.outputs, own)


def _at_each_mode(single: Proposal, log_evidence: list[float]) -> Proposal:
    """Extend a proposal for one mode to a mixture of transport maps, one for each mode.

    The last coordinate selects the map. So the Gaussians of `single` are repeated at each mode's value of
    that coordinate, and weighted by the mode's evidence.
    """
    last_axis = np.eye(1, single.defence.dim, single.defence.dim - 1)[0]
    centres = [MODE_SPACING * mode * last_axis for mode in range(len(log_evidence))]
    gaussians = [gaussian.centred_at(centre) for centre in centres for gaussian in single.gaussians]
    shares = np.outer(mode_shares(log_evidence), single.shares[:-1])
    return Proposal(gaussians, single.defence, np.append(shares, single.shares[-1]))
