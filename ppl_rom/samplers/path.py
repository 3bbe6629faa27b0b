"""The posterior of a program with noisy dynamics, pulled back through a map of its whole path."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_rom.device import block_size, signature
from ppl_rom.diagnostics.weights import variance_diagnostic
from ppl_rom.memory import require_memory
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.chain_modes import ChainMode, find_chain_modes
from ppl_rom.samplers.experiment import Experiment, bytes_per_draw
from ppl_rom.samplers.job import TOO_MANY_MODES, Job
from ppl_rom.samplers.proposal import HeavyTails, Proposal, mode_shares
from ppl_rom.samplers.pullback import PulledBack, fit_flat
from ppl_rom.threads import thread_map
from ppl_rom.transport.derivatives import lacks_derivative
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.sequential import whole_path
from ppl_rom.transport.sequential.parameters import Frame, Surface, nodes_for
from ppl_rom.transport.sequential.path_fit import PathFit, PathFitter, zero_path
from ppl_rom.transport.sequential.path_map import MODE_SPACING, PathMap
from ppl_rom.transport.sequential.whole_path import Moves
from ppl_rom.transport.target import Batched, Density, Target

logger = logging.getLogger("ppl_rom")

MAX_PARAMETERS = 32
MAX_STATE = 1000  # a step of the fit costs its cube

_MAP_ELEMENTS = 2**23  # the rules' dependence on θ has the highest degree that fits in this many numbers
_BLOCK_BYTES = 2**25
_PILOT = 64
_POOR = 0.5  # a variance diagnostic at which the map without polynomial terms is worth a try


def prepare_paths(experiments: list[Experiment]) -> list[Callable[[Job], PulledBack]] | None:
    """For each experiment, a function that fits its map in any thread. None without the structure."""
    try:
        return [_prepare(experiment) for experiment in experiments]
    except NotMarkovError as reason:
        logger.info("The program is treated as one density, not as a path, since %s.", reason)
        return None


def _prepare(experiment: Experiment) -> Callable[[Job], PulledBack]:
    refuse_discrete(experiment.program.latents)
    space = experiment.noisy_space()
    if space.uniform_readings:
        raise NotMarkovError(f"its readings {space.uniform_readings} have a moving support")
    if space.parameter_dim > MAX_PARAMETERS:
        raise NotMarkovError(f"its steps share {space.parameter_dim} parameters, over {MAX_PARAMETERS}")
    if (size := max(space.state_dim, space.noise_dim, space.start_dim)) > MAX_STATE:
        raise NotMarkovError(f"its state or noise has {size} components, over {MAX_STATE}")
    build = partial(_Paths, space, space.args(experiment.data), bytes_per_draw(experiment))
    return partial(space.kernels.once("paths", build).fit, space)


def path_fitter(space: StateSpace, args: Any) -> PathFitter:
    """One for each structure, shared by maps and twisted filters. Raises if it lacks derivatives."""
    linear = space.is_linear_gaussian(args)
    return space.kernels.once(
        "fitter", lambda: PathFitter(space.chain, zero_path(space, space.dtype), linear)
    )


def _proposal(dim: int, parameter_dim: int, exact: bool) -> Proposal:
    """N(0, I) with a defence, which an exact map doesn't need. Heavy tails lie mostly in the parameters."""
    standard = Gaussian.standard(np.zeros(dim))
    if not parameter_dim:
        defence = 1e-12 if exact else 0.02
        return Proposal([standard], HeavyTails(dim), np.array([1 - defence, defence]))
    wider = [
        Gaussian(
            standard.mean, np.eye(dim, parameter_dim), np.full(parameter_dim, 1 + extra / parameter_dim**0.5)
        )
        for extra in (1.2, 3.5)
    ]
    return Proposal([standard, *wider], HeavyTails(dim), np.array([0.69, 0.2, 0.1, 0.01]))


def _at_each_mode(single: Proposal, log_evidence: list[float]) -> Proposal:
    """`single`'s Gaussians at each value of a mixture's last coordinate, weighted by the modes' evidence."""
    last_axis = np.eye(1, single.defence.dim, single.defence.dim - 1)[0]
    gaussians = [
        Gaussian(MODE_SPACING * mode * last_axis, gaussian.directions, gaussian.scales)
        for mode in range(len(log_evidence))
        for gaussian in single.gaussians
    ]
    shares = np.outer(mode_shares(log_evidence), single.shares[:-1])
    return Proposal(gaussians, single.defence, np.append(shares, single.shares[-1]))


class _Fitted(NamedTuple):
    maps: list[PathMap]  # those worth trying at one mode, the most refined first; the last is affine
    log_evidence: float


class _Paths:
    """All that is compiled for one program's structure."""

    def __init__(self, space: StateSpace, args: Any, draw_bytes: int) -> None:
        try:
            self.fitter = path_fitter(space, args)
        except Exception as error:
            if not lacks_derivative(error):
                raise
            raise NotMarkovError(f"JAX can't differentiate its step in forward mode ({error})") from error
        self.space, self.draw_bytes = space, draw_bytes
        self.dim = space.parameter_dim + space.start_dim + space.length * space.noise_dim
        self.rule_size = space.length * (space.state_dim + space.noise_dim + 2) * (space.noise_dim + 1)
        if space.parameter_dim:
            # A map of order 3 would flatten out in the tails, and put them beyond any proposal's reach.
            self.nodes = nodes_for(space.parameter_dim, 4, 2, _MAP_ELEMENTS // self.rule_size)
        self.outputs = self._outputs  # one object, by which samplers find their compilations

    def fit(self, space: StateSpace, job: Job) -> PulledBack:
        copies = 4 * (len(self.nodes.points) if space.parameter_dim else 1)
        require_memory(
            copies * self.rule_size * space.dtype.itemsize,
            f"A map of {space.length:,} steps with {space.state_dim} states",
            "Use method='nuts'.",
        )
        args = jax.device_put(space.args(job.experiment.data))
        modes, complete = find_chain_modes(job, space, self.fitter, args)
        modes = modes if complete else modes[:1]
        bend = len(modes) == 1 and whole_path.can_bend(space) and not self.fitter.linear
        fit_mode = self._fit_with_parameters if space.parameter_dim else self._fit_fixed
        fits = [fit for fit in (fit_mode(job, args, mode, bend) for mode in modes) if fit.maps]
        if not fits:
            logger.info(
                "The filter found no path with a finite density, so the program is fitted as a whole."
            )
            return fit_flat(job)
        if len(fits) > 1:
            logger.info("The map is a mixture of %d modes.", len(fits))
            single = _proposal(self.dim + 1, space.parameter_dim, exact=False)
            proposal = _at_each_mode(single, [fit.log_evidence for fit in fits])
            pulled = self._pulled_back(args, PathMap.mix([fit.maps[-1] for fit in fits]), proposal)
        else:
            pulled = self._best_of(job, args, fits[0].maps)
        return (
            pulled
            if complete and len(fits) == len(modes)
            else replace(pulled, failed_checks=(TOO_MANY_MODES,))
        )

    def _best_of(self, job: Job, args: Any, maps: list[PathMap]) -> PulledBack:
        """The first map that is good, or else the one with the least variance diagnostic."""
        tried, proposal = [], _proposal(self.dim, self.space.parameter_dim, self.fitter.linear)
        for path_map in maps:
            pulled = self._pulled_back(args, path_map, proposal)
            x = job.rng.standard_normal((_PILOT, self.dim))
            diagnostic = variance_diagnostic(pulled.host.log_density(x) - standard_normal_log_density(x))
            tried.append((diagnostic, pulled))
            if diagnostic < _POOR:
                break
        return min(tried, key=lambda pair: pair[0])[1]

    def _pulled_back(self, own: Any, path_map: PathMap, proposal: Proposal) -> PulledBack:
        args, dim = (own[0], (own[1:], jax.device_put(path_map))), proposal.defence.dim
        block = int(2 ** np.clip(np.log2(_BLOCK_BYTES // self.draw_bytes + 1) // 1, 3, 7))
        batch = max(2**20 // dim, 32)  # about what a sampler weighs at a time: blocks should divide it
        weighed = block_size(ceil(batch / ceil(batch / 128)), 32 * dim + self.draw_bytes)
        density, sites = self.space.kernels.once(
            ("path map", signature(path_map)),
            lambda: (
                Density(lambda x, args: self._trace(x, args)[0], dim, weighed),
                Batched(lambda x, args: self._trace(x, args)[1], block_size(block, self.draw_bytes)),
            ),
        )
        return PulledBack(
            host=Target(density, args),
            sites=lambda x: sites(x, args),
            outputs=self.outputs,
            args=args,
            proposal=proposal,
        )

    def _fit_fixed(self, job: Job, args: Any, mode: ChainMode, bend: bool) -> _Fitted:
        fits = self._refinements(np.zeros(0, self.space.dtype), args, mode.path, bend)
        maps = [PathMap(fit.rules) for fit in fits if np.isfinite(fit.log_evidence)]
        return _Fitted(maps, mode.path.log_evidence)

    def _refinements(self, theta: np.ndarray, args: Any, affine: PathFit, bend: bool) -> list[PathFit]:
        return [self.fitter.bent(theta, args, affine), affine] if bend else [affine]

    def _fit_with_parameters(self, job: Job, args: Any, mode: ChainMode, bend: bool) -> _Fitted:
        """θ's marginal near a mode comes from the path fit's evidence at the nodes."""
        frame: Any = Frame._make((mode.parameters.mean, mode.parameters.cholesky()))

        def fit_node(theta: np.ndarray) -> list[PathFit]:
            job.advance(0)
            affine = self.fitter.affine(theta, args, mode.path)
            return jax.device_get(self._refinements(theta, args, affine, bend))

        for rounds_left in (2, 1, 0):
            thetas = frame.place(self.nodes.points).astype(self.space.dtype)
            kinds = list(zip(*thread_map(fit_node, thetas), strict=True))
            log_densities = np.array([[fit.log_evidence for fit in fits] for fits in kinds])
            log_densities += standard_normal_log_density(thetas)
            if not (usable := np.flatnonzero(np.isfinite(log_densities).mean(axis=1) > 0.75)).size:
                return _Fitted([], -np.inf)
            log_evidence = np.logaddexp.reduce(self.nodes.log_weights(frame, log_densities[usable[0]]))
            log_densities -= log_densities.max()
            better, near = self.nodes.reframe(frame, log_densities[usable[0]])
            if near or not rounds_left:
                break
            frame = better
        stacked = (
            jax.tree.map(lambda *leaves: np.stack(leaves), *(fit.rules for fit in kinds[kind]))
            for kind in usable
        )
        pairs = zip(log_densities[usable], stacked, strict=True)
        return _Fitted([self._map_through_nodes(frame, *pair) for pair in pairs], float(log_evidence))

    def _map_through_nodes(self, frame: Frame, log_density: Any, rules: Moves) -> PathMap:
        with np.errstate(all="ignore"):  # at failed nodes
            surface: Surface = self.nodes.fit(frame, log_density, rules)
            return PathMap(surface.values, frame, self.nodes.fit_map(surface))

    def _outputs(self, x: jax.Array, args: tuple[Any, Any]) -> dict[str, Any]:
        terms, sites = self._trace(x, args)
        return {"terms": terms, "values": sites["values"]}

    def _trace(self, x: jax.Array, args: tuple[Any, Any]) -> tuple[jax.Array, dict[str, Any]]:
        """The terms of the pull-back's log density, and the sites."""
        data, (constants, path_map) = args
        space, own = self.space, (data, *constants)
        nodes = self.nodes if space.parameter_dim else None
        terms, theta, last, (first, steps) = path_map.draw(lambda theta: space.chain(theta, own), nodes, x)
        return terms, space.sites_along(theta, first.noise, steps.noise, last, steps.outputs, own)
