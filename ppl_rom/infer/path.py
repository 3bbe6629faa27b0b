"""The posterior of a program with noisy dynamics, pulled back through a map of its whole path."""

import logging
from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import block_size
from ppl_rom.diagnostics.weights import variance_diagnostic
from ppl_rom.infer.experiments import Experiment
from ppl_rom.infer.job import Job
from ppl_rom.infer.proposal import HeavyTails, Proposal
from ppl_rom.infer.pulled_back import PulledBack, fit_flat
from ppl_rom.infer.records import bytes_per_draw
from ppl_rom.memory import require_memory
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.program.statespace import StateSpace
from ppl_rom.threads import thread_map
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.sequential import whole_path
from ppl_rom.transport.sequential.parameters import Frame, Surface, laplace_frame, nodes_for
from ppl_rom.transport.sequential.path_fit import PathFit, PathFitter, zero_path
from ppl_rom.transport.sequential.whole_path import Moves
from ppl_rom.transport.target import NO_DERIVATIVE, Batched, Density, Target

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
        raise NotMarkovError(f"its readings {space.uniform_readings} are uniform")
    if space.parameter_dim > MAX_PARAMETERS:
        raise NotMarkovError(f"its steps share {space.parameter_dim} parameters, over {MAX_PARAMETERS}")
    if (size := max(space.state_dim, space.noise_dim, space.start_dim)) > MAX_STATE:
        raise NotMarkovError(f"its state or noise has {size} components, over {MAX_STATE}")
    if "paths" not in space.kernels:
        space.kernels["paths"] = _Paths(space, space.args(experiment.data), bytes_per_draw(experiment))
    return partial(space.kernels["paths"].fit, space)


def path_fitter(space: StateSpace, args: Any) -> PathFitter:
    """One for each structure, shared by maps and twisted filters. Raises one of `NO_DERIVATIVE`."""
    origin = zero_path(space, space.dtype) if space.is_linear_gaussian(args) else None
    return space.kernels.setdefault("fitter", PathFitter(space.chain, origin))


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


class PathMap(NamedTuple):
    """x = (x for θ, x for the first move, x for each step) ↦ θ and a path."""

    rules: Moves  # with parameters, each leaf has a last axis of polynomials in θ
    frame: Frame | None = None
    coefficients: jax.Array | None = None  # of θ's polynomial layer


class _Paths:
    """All that is compiled for one program's structure."""

    def __init__(self, space: StateSpace, args: Any, draw_bytes: int) -> None:
        try:
            exact = space.is_linear_gaussian(args)
        except NO_DERIVATIVE as error:
            raise NotMarkovError(f"JAX can't differentiate its step in forward mode ({error})") from error
        self.space, self.fitter = space, path_fitter(space, args)
        self.bends = whole_path.can_bend(space) and not exact
        self.dim = space.parameter_dim + space.start_dim + space.length * space.noise_dim
        self.proposal = _proposal(self.dim, space.parameter_dim, exact)
        self.rule_size = space.length * (space.state_dim + space.noise_dim + 2) * (space.noise_dim + 1)
        if space.parameter_dim:
            # A map of order 3 would flatten out in the tails, and put them beyond any proposal's reach.
            self.nodes = nodes_for(space.parameter_dim, 4, 2, _MAP_ELEMENTS // self.rule_size)
        self.outputs = self._outputs  # one object, by which samplers find what they have compiled
        block = block_size(int(2 ** np.clip(np.log2(_BLOCK_BYTES // draw_bytes + 1) // 1, 3, 7)), draw_bytes)
        batch = max(2**20 // self.dim, 32)  # about what a sampler weighs at a time: blocks should divide it
        weighed = block_size(ceil(batch / ceil(batch / 128)), 32 * self.dim + draw_bytes)
        self.by_bending = {  # maps with and without polynomial terms differ in structure
            bent: (
                Density(lambda x, args: self._outputs(x, args)["terms"], self.dim, weighed),
                Batched(lambda x, args: self._trace(x, args)[1], block),
            )
            for bent in (False, True)
        }

    def fit(self, space: StateSpace, job: Job) -> PulledBack:
        copies = 4 * (len(self.nodes.points) if space.parameter_dim else 1)
        require_memory(
            copies * self.rule_size * space.dtype.itemsize,
            f"A map of {space.length:,} steps with {space.state_dim} states",
            "Use method='nuts'.",
        )
        args = jax.device_put(space.args(job.experiment.data))
        fit_maps = self._fit_with_parameters if space.parameter_dim else self._fit_fixed
        best: tuple[float, PulledBack] | None = None
        for path_map in fit_maps(job, args):
            pulled = self._pulled_back(args, path_map)
            x = job.rng.standard_normal((_PILOT, self.dim))
            diagnostic = variance_diagnostic(pulled.host.log_density(x) - standard_normal_log_density(x))
            if best is None or diagnostic < best[0]:
                best = diagnostic, pulled
            if diagnostic < _POOR:
                break
        if best is None:
            logger.info(
                "The filter found no path with a finite density, so the program is fitted as a whole."
            )
            return fit_flat(job)
        return best[1]

    def _pulled_back(self, own: Any, path_map: PathMap) -> PulledBack:
        args = own[0], (own[1:], jax.device_put(path_map))
        density, sites = self.by_bending[path_map.rules.steps.coefficients is not None]
        return PulledBack(
            host=Target(density, args),
            sites=lambda x: sites(x, args),
            outputs=self.outputs,
            args=args,
            proposal=self.proposal,
        )

    def _fit_fixed(self, job: Job, args: Any) -> list[PathMap]:
        """The maps worth trying, the most refined first."""
        theta = np.zeros(0, self.space.dtype)
        fits = self._refinements(theta, args, self.fitter.affine(theta, args))
        return [PathMap(fit.rules) for fit in fits if np.isfinite(fit.log_evidence)]

    def _refinements(self, theta: np.ndarray, args: Any, affine: PathFit) -> list[PathFit]:
        return [self.fitter.bent(theta, args, affine), affine] if self.bends else [affine]

    def _fit_with_parameters(self, job: Job, args: Any) -> list[PathMap]:
        """θ's marginal comes from the evidence given θ: first the filter's, then the path fit's."""
        dtype = self.space.dtype

        def log_marginal(thetas: np.ndarray) -> np.ndarray:
            job.advance(0)
            evidence = [self.fitter.quick_evidence(theta, args) for theta in thetas.astype(dtype)]
            return evidence + standard_normal_log_density(thetas)

        starts = self._starts(job)
        if not np.isfinite(values := log_marginal(starts)).any():
            return []
        frame: Any = Frame._make(laplace_frame(log_marginal, starts[values.argmax()]))
        centre = self.fitter.affine(frame.mean.astype(dtype), args)

        def fit_node(theta: np.ndarray) -> list[PathFit]:
            job.advance(0)
            return jax.device_get(self._refinements(theta, args, self.fitter.affine(theta, args, centre)))

        for rounds_left in (2, 1, 0):
            thetas = frame.place(self.nodes.points).astype(dtype)
            kinds = list(zip(*thread_map(fit_node, thetas), strict=True))
            log_densities = np.array([[fit.log_evidence for fit in fits] for fits in kinds])
            log_densities += standard_normal_log_density(thetas)
            if not (usable := np.flatnonzero(np.isfinite(log_densities).mean(axis=1) > 0.75)).size:
                return []
            log_densities -= log_densities.max()
            better, near = self.nodes.reframe(frame, log_densities[usable[0]])
            if near or not rounds_left:
                break
            frame = better
        stacked = (
            jax.tree.map(lambda *leaves: np.stack(leaves), *(fit.rules for fit in kinds[kind]))
            for kind in usable
        )
        return [
            self._map_through_nodes(frame, *pair) for pair in zip(log_densities[usable], stacked, strict=True)
        ]

    def _starts(self, job: Job) -> np.ndarray:
        """Where the search for θ may start: at the user's values, or else at the best of a few points."""
        size = self.space.parameter_dim
        given = {name: value for name, value in job.settings.init.items() if name in self.space.parameters}
        if not given:
            return np.vstack([np.zeros(size), job.rng.standard_normal((7, size))])
        return self.space.parameter_coordinates(job.experiment.program, given, job.experiment.data)[None]

    def _map_through_nodes(self, frame: Frame, log_density: Any, rules: Moves) -> PathMap:
        with np.errstate(all="ignore"):  # at failed nodes
            surface: Surface = self.nodes.fit(frame, log_density, rules)
            return PathMap(surface.values, frame, self.nodes.fit_map(surface))

    def _outputs(self, x: jax.Array, args: tuple[Any, Any]) -> dict[str, Any]:
        terms, sites = self._trace(x, args)
        return {"terms": terms, "values": sites["values"]}

    def _trace(self, x: jax.Array, args: tuple[Any, Any]) -> tuple[jax.Array, dict[str, Any]]:
        """The terms of the pull-back's log density, and the sites."""
        data, (constants, (rules, frame, coefficients)) = args
        space, own = self.space, (data, *constants)
        theta, log_prior, features = x[: space.parameter_dim], jnp.zeros(()), None
        if frame is not None:
            xi, log_det = self.nodes.layer.apply(coefficients, theta)
            theta, features = frame.place(xi), self.nodes.polynomials(xi[None])[0]
            log_prior = standard_normal_log_density(theta) + log_det + jnp.log(jnp.diag(frame.factor)).sum()
        last, (first, steps) = whole_path.transport(
            space.chain(theta, own),
            rules,
            x[space.parameter_dim :],
            lambda rule: rule if features is None else jax.tree.map(lambda leaf: leaf @ features, rule),
        )
        terms = jnp.append(steps.log_density, log_prior + first.log_density)
        return terms, space.sites_along(theta, first.noise, steps.noise, last, steps.outputs, own)
