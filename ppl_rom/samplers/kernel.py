"""`TransportKernel`: map-preconditioned MCMC for NumPyro's own `MCMC`."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn
from numpyro.util import is_prng_key

from ppl_rom.device import current_traces, precise
from ppl_rom.diagnostics.weights import resample, weight_ess
from ppl_rom.program.digest import answers
from ppl_rom.program.flat import Program
from ppl_rom.program.jaxpr.closures import sha
from ppl_rom.program.jaxpr.fingerprint import Hasher, exact
from ppl_rom.program.leaks import gradient_needs_values
from ppl_rom.program.likelihood.imputation import impute_masked
from ppl_rom.samplers.checks.cross_check import filters_find_more
from ppl_rom.samplers.checks.failed_solves import check_failures
from ppl_rom.samplers.checks.precision import check_factorisations
from ppl_rom.samplers.evidence import importance_evidence
from ppl_rom.samplers.experiment import NEEDS_VALUES, Experiment, check_observations, idle_latents
from ppl_rom.samplers.job import Draws, Job, Settings
from ppl_rom.samplers.mcmc.transitions import MOVES, ChainState, MarkovKernel, transition
from ppl_rom.samplers.path import prepare_paths
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.samplers.pullback import PulledBack, fit_flat
from ppl_rom.samplers.transport import choose_move, pilot_size, weigh_proposals
from ppl_rom.threads import one_blas_thread, run_together

_CHECKED = 1024  # of the pilot's points, drawn by weight, from which failed solves are looked for
_LEAST_ESS = 100  # of the pilot, for those points to show the posterior's range
_STARTS = 64


@jax.tree_util.register_static
@dataclass(frozen=True)
class Recipe:
    """What a state needs of its kernel that isn't an array."""

    program: str  # a digest of the model, and of any data that it had to be given as constants
    traced: tuple[str, ...]  # the leaves of the model's arguments that may change without a new trace
    transition: int  # an index into the kernel's transitions


class TransportState(NamedTuple):
    """The kernel's state. Any of the first six fields can be named in ``extra_fields``."""

    z: dict[str, jax.Array]  # latent and deterministic sites, constrained
    i: jax.Array
    accept_prob: jax.Array
    diverging: Any
    num_steps: Any  # leapfrog steps, if the move is NUTS
    potential_energy: jax.Array  # of the reference point
    rng_key: jax.Array
    chain: ChainState
    fitted: tuple[Any, Proposal]  # the program's constants with the map, and the proposal; shared by chains
    checksum: jax.Array  # of the data that the map was fitted to
    recipe: Recipe


class _Fit(NamedTuple):
    pulled: PulledBack
    starts: np.ndarray
    recipe: Recipe
    program: Program


class TransportKernel(MCMCKernel):
    """An MCMC kernel that fits a transport map to the posterior, then samples its pull-back exactly.

    Use it like NUTS: ``MCMC(TransportKernel(model), num_warmup=200, num_samples=1000)``. The map is fitted
    once for all chains, before the first step. NaN in observed data means missing.

    Args:
        move: "independent" (Metropolis, with heavy-tailed proposals), or "pcn" or "nuts" after each such
            proposal. By default a pilot run chooses. Only the last two use the warm-up steps.
        seed: for the fit, which all chains share. The chains follow the key that ``run`` is given.

    Attributes:
        diagnostics: after a run, the move in use, and the pilot's variance diagnostic, weight ESS, Pareto k
            and log evidence.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, model: Callable[..., Any], *, move: str = "auto", seed: int = 0) -> None:
        if move not in ("auto", *MOVES):
            raise ValueError(f"Unknown move {move!r}: choose one of auto, {', '.join(MOVES)}.")
        self.model, self.move, self.seed = model, move, seed
        self.diagnostics: dict[str, Any] = {}
        self._transitions: list[MarkovKernel] = []
        self._last: tuple[Any, _Fit] | None = None  # chains that run in turn share it

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: tuple, model_kwargs: dict
    ) -> TransportState:
        # Chains that run in parallel call this under a JAX trace. A new thread has none.
        with one_blas_thread():
            (fit,) = run_together(partial(self._fit, num_warmup, model_args, model_kwargs))
        pulled, step = fit.pulled, self._transitions[fit.recipe.transition]
        if init_params is not None and pulled.locate is None:
            raise ValueError("This model's chains start from the fitted path map: leave out init_params.")

        @current_traces()
        @precise
        def start(key: jax.Array, params: Any, starts: jax.Array, args: Any) -> ChainState:
            key, pick = jax.random.split(key)
            x = starts[jax.random.randint(pick, (), 0, len(starts))]
            if params is not None and pulled.locate is not None:
                x = pulled.locate(constrain_fn(self.model, model_args, model_kwargs, params), args)
            return step.start(x, key, args)

        starter = start if is_prng_key(rng_key) else jax.vmap(start, in_axes=(0, 0, None, None))
        if init_params is None:  # the same function each time, so that later chains find it compiled
            starter = step.compiled.once(("start", is_prng_key(rng_key)), lambda: starter)

        arrays = jax.device_put((pulled.args[1], pulled.proposal))
        chain = jax.jit(starter)(rng_key, init_params, fit.starts, (pulled.args[0], arrays[0]))
        return _state(chain, step, arrays, _checksum(pulled.args[0]), fit.recipe)

    @current_traces()
    @precise
    def sample(self, state: TransportState, model_args: tuple, model_kwargs: dict) -> TransportState:
        _refuse_if(self._last is None or state.recipe.program != self._last[1].recipe.program)
        step, (constants, proposal) = self._transitions[state.recipe.transition], state.fitted
        leaves = _leaves(model_args, model_kwargs)
        data = {name: _as_array(leaves[name]) for name in state.recipe.traced}
        # A state resumed on other data would have the wrong map, and a density that could pin it for ever.
        stale = _checksum(data) != state.checksum
        jax.lax.cond(stale, partial(jax.debug.callback, _refuse_if), lambda _: None, stale)
        each = (lambda fn: fn) if is_prng_key(state.rng_key) else jax.vmap
        chain = state.chain._replace(rng_key=state.rng_key, point=state.chain.point._replace(values=state.z))
        chain = each(partial(step.step, args=(data, constants), proposal=proposal))(chain)
        return _state(chain, step, state.fitted, state.checksum, state.recipe)

    def get_diagnostics_str(self, state: TransportState) -> str:
        return f"{self.diagnostics['move']} move, acceptance {state.accept_prob:.2f}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_transitions": [], "_last": None}

    def _fit(self, warmup: int, args: tuple, kwargs: dict) -> _Fit:
        experiment = _read_call(self.model, args, kwargs)
        if keys := idle_latents([experiment]):
            experiment = _read_call(impute_masked(self.model, keys), args, kwargs)
        program = experiment.program
        # Callbacks run as they are now, so a fit serves while they give the same answers.
        answered = answers(program, experiment.data) if program.graph.hasher.callbacks else ""
        digest = program.graph.digest(Hasher(exact))
        key = exact(experiment.data), answered, warmup
        if self._last and self._last[0] == key:
            last = self._last[1]
            if digest == (last.program.graph.digest(Hasher(exact)) if answered else last.recipe.program):
                return last
        check_observations(experiment)
        job = Job(experiment, Settings(1, 0, warmup, 0, {}), np.random.default_rng(self.seed), lambda _: None)
        check_factorisations(experiment)
        paths = prepare_paths([experiment])
        pulled = (paths or [fit_flat])[0](job)
        for doubt in pulled.failed_checks:
            warnings.warn(f"The draws are unreliable: {doubt} in ppl_rom.sample.", stacklevel=2)
        pilot = weigh_proposals(job, pulled, pilot_size(pulled.host.dim))
        picks = resample(job.rng, pilot.log_weights, _CHECKED)
        likely = Draws(pilot.z[picks], importance_evidence(pilot.log_weights), sites=pulled.sites)
        likely.multimodal = pulled.proposal.has_several_modes
        check_failures(experiment, likely)
        comparable = paths and not pulled.failed_checks and weight_ess(pilot.log_weights) > _LEAST_ESS
        if comparable and filters_find_more(experiment.noisy_space(), job, likely):
            likely.failed_checks.append(
                "particle filters found a mode that the map misses; use ppl_rom.sample"
            )
        for doubt in likely.failed_checks:
            warnings.warn(f"The draws are unreliable: {doubt}.", stacklevel=2)
        move = choose_move(job, pulled, pilot) if self.move == "auto" else self.move
        if move == "nuts" and not pulled.differentiable:
            raise ValueError("NUTS needs gradients, and JAX can't differentiate this model. Use move='pcn'.")
        self.diagnostics = {"move": move, **pilot.summary(), **likely.stats}
        step = transition(program, pulled.outputs, move, warmup, record=True, whitened=True)
        if step not in self._transitions:
            self._transitions.append(step)
        recipe = Recipe(
            sha(digest, answered) if answered else digest,
            tuple(experiment.data),
            self._transitions.index(step),
        )
        self._last = key, _Fit(pulled, pilot.starts(job.rng, _STARTS), recipe, program)
        return self._last[1]


def _refuse_if(stale: Any) -> None:
    if stale:
        raise ValueError(
            "This state was fitted to another model or other data. Set post_warmup_state = None."
        )


def _state(
    chain: ChainState, step: MarkovKernel, fitted: Any, checksum: Any, recipe: Recipe
) -> TransportState:
    shape, point = chain.i.shape, chain.point
    nuts = chain.adaptation if step.move == "nuts" else None
    return TransportState(
        point.values,
        chain.i,
        chain.accept_prob,
        nuts.diverging if nuts else np.zeros(shape, bool),
        nuts.num_steps if nuts else np.zeros(shape, np.int32),
        point.energy,
        chain.rng_key,
        chain._replace(point=point._replace(values={})),
        fitted,
        checksum,
        recipe,
    )


def _leaves(args: tuple, kwargs: dict) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path((args, kwargs))}


def _as_array(leaf: Any) -> Any:
    dtype = jnp.result_type(leaf)
    return leaf.astype(dtype) if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf, dtype)


def _read_call(model: Callable[..., Any], args: tuple, kwargs: dict) -> Experiment:
    """The call ``model(*args, **kwargs)``, with as many of its numbers traced as the model can bear."""
    leaves = _leaves(args, kwargs)
    structure: Any = jax.tree.structure((args, kwargs))

    def call(**traced: Any) -> None:
        positional, keywords = structure.unflatten((leaves | traced).values())
        model(*positional, **keywords)

    def read(names: list[str]) -> Experiment:
        data = {name: _as_array(leaves[name]) for name in names}
        program = Program(call, {}, data)
        return Experiment(program, data, data, program.shapes, "")

    kinds = {
        name: np.asarray(leaf).dtype.kind
        for name, leaf in leaves.items()
        if isinstance(leaf, np.ndarray | jax.Array | float | int)
    }
    numbers = [name for name in kinds if kinds[name] in "fiub"]
    without_sizes = [name for name in numbers if not isinstance(leaves[name], int)]
    floats = [name for name in numbers if kinds[name] == "f"]
    for names in dict.fromkeys(map(tuple, (numbers, without_sizes, floats))):
        with suppress(*NEEDS_VALUES, TypeError, AssertionError):  # a traced size fails in many ways
            experiment = read(list(names))
            if not gradient_needs_values(experiment.program, experiment.data):
                return experiment
    return read([])


def _checksum(data: dict[str, Any]) -> Any:
    """A number that changes with the data. NumPy arrays compile nothing, and give what traced ones do."""
    total = np.uint32(0)
    with np.errstate(over="ignore"):
        for position, array in enumerate(data.values()):
            words = array.astype(np.float32).reshape(-1).view(np.uint32)
            odd = 2 * np.arange(position, position + words.size, dtype=np.uint32) + 1
            total = total * np.uint32(31) + (words * odd).sum(dtype=np.uint32)
    return total
