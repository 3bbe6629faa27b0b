"""`TransportKernel`: MCMC through a transport map, as a kernel for NumPyro's own `MCMC`."""

import warnings
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn

from ppl_rom.device import Condition, current_traces, precise
from ppl_rom.diagnostics.weights import resample, weight_ess
from ppl_rom.internals import of_jax
from ppl_rom.internals.of_numpyro import is_single_key
from ppl_rom.program.digest import answers
from ppl_rom.program.flat import NEEDS_VALUES, Program
from ppl_rom.program.jaxpr.closures import sha
from ppl_rom.program.jaxpr.fingerprint import exact
from ppl_rom.program.leaks import gradient_needs_values
from ppl_rom.program.likelihood.imputation import impute_masked
from ppl_rom.samplers.auto import check_posterior
from ppl_rom.samplers.checks.precision import check_factorisations
from ppl_rom.samplers.evidence import importance_evidence
from ppl_rom.samplers.experiment import Experiment, check_observations, idle_latents
from ppl_rom.samplers.job import Draws, Job, Settings
from ppl_rom.samplers.mcmc.transitions import MOVES, ChainState, MarkovKernel
from ppl_rom.samplers.path import fit_posterior
from ppl_rom.samplers.pullback import PulledBack
from ppl_rom.samplers.transport import choose_move, pilot_size, through_map, weigh_proposals
from ppl_rom.threads import one_blas_thread, run_together
from ppl_rom.types import Array, Model, PyTree

_CHECKED = 1024  # This many of the pilot's points, drawn by weight, stand in for the posterior in checks.
_LEAST_ESS = 100  # The pilot needs this ESS for those points to show the posterior's range.
_STARTS = 64


@jax.tree_util.register_static
class _Recipe(NamedTuple):
    """The part of a chain's state that isn't an array. When it changes, JAX compiles the chain again."""

    program: str  # a digest of the model, and of any data that it had to be given as constants
    traced: tuple[str, ...]  # the leaves of the model's arguments that may change without a new trace
    transition: int  # an index into the kernel's list of transitions


class _Fit(NamedTuple):
    """A transport map fitted to one model and its data, kept so that later chains needn't fit it again."""

    key: tuple  # a digest of the data, the answers of the model's callbacks, and the length of the warm-up
    program: Program
    pulled: PulledBack
    starts: np.ndarray
    recipe: _Recipe


class TransportKernel(MCMCKernel):
    """An MCMC kernel that fits a transport map to the posterior, then samples its pull-back exactly.

    Use it like NUTS: ``MCMC(TransportKernel(model), num_warmup=200, num_samples=1000)``. The map is fitted
    once for all chains, before the first step. NaN in observed data means missing. ``extra_fields`` can name
    "i", "accept_prob", "diverging", "num_steps" and "potential_energy", which is that of the pull-back.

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

    def __init__(self, model: Model, *, move: str = "auto", seed: int = 0) -> None:
        if move not in ("auto", *MOVES):
            raise ValueError(f"Unknown move {move!r}: choose one of auto, {', '.join(MOVES)}.")
        self.model, self.move, self.seed = model, move, seed
        self.diagnostics: dict[str, str | float] = {}
        self._transitions: list[MarkovKernel] = []
        self._last: _Fit | None = None

    def init(
        self, rng_key: Array, num_warmup: int, init_params: PyTree, model_args: tuple, model_kwargs: dict
    ) -> ChainState:
        """Fit the transport map, unless the last one was for the same model and data; start the chains."""
        # Chains that run in parallel call this under a JAX trace. A new thread has none.
        with one_blas_thread():
            (fit,) = run_together(partial(self._fit, num_warmup, model_args, model_kwargs))
        self._last = fit
        pulled, transition = fit.pulled, self._transitions[fit.recipe.transition]
        if init_params is not None and pulled.locate is None:
            raise ValueError("This model's chains start from the fitted path map: leave out init_params.")

        @current_traces()
        @precise
        def start(key: Array, params: PyTree, starts: Array, args: PyTree) -> ChainState:
            key, pick = jax.random.split(key)
            x = starts[jax.random.randint(pick, (), 0, len(starts))]
            if params is not None and pulled.locate:
                x = pulled.locate(constrain_fn(self.model, model_args, model_kwargs, params), args)
            return transition.start(x, key, args)

        starter = start if is_single_key(rng_key) else jax.vmap(start, in_axes=(0, 0, None, None))
        if init_params is None:  # Later chains reuse the same function, and find it compiled.
            starter = transition.compiled.once(("start", is_single_key(rng_key)), lambda: starter)
        data = pulled.args[0]
        constants, proposal = jax.device_put((pulled.args[1], pulled.proposal))
        state = jax.jit(starter)(rng_key, init_params, fit.starts, (data, constants))
        return state._replace(shared=(fit.recipe, _checksum(data), constants, proposal))

    @current_traces()
    @precise
    def sample(self, state: ChainState, model_args: tuple, model_kwargs: dict) -> ChainState:
        """Take one step of each chain."""
        recipe, checksum, constants, proposal = state.shared
        _refuse_if(self._last is None or recipe.program != self._last.recipe.program)
        leaves = _leaves(model_args, model_kwargs)
        data = {name: _as_array(leaves[name]) for name in recipe.traced}
        # A state resumed on other data would have the wrong map, and a density that could pin it for ever.
        stale = _checksum(data) != checksum
        jax.lax.cond(stale, partial(jax.debug.callback, _refuse_if), lambda _: None, stale)
        single = partial(self._transitions[recipe.transition].step, args=(data, constants), proposal=proposal)
        step = single if is_single_key(state.rng_key) else jax.vmap(single)
        return step(state._replace(shared=None))._replace(shared=state.shared)

    def get_diagnostics_str(self, state: ChainState) -> str:
        return f"{self.diagnostics['move']} move, acceptance {state.accept_prob:.2f}"

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_transitions": [], "_last": None}

    def _fit(self, warmup: int, args: tuple, kwargs: dict) -> _Fit:
        """Fit a transport map to the posterior of ``model(*args, **kwargs)``, and choose the MCMC move.

        A trial run of importance sampling checks the map, and a warning is given for each check that fails.
        The last fit is reused if the model, the data and the warm-up are unchanged.
        """
        experiment = _read_call(self.model, args, kwargs)
        if keys := idle_latents([experiment]):
            experiment = _read_call(impute_masked(self.model, keys), args, kwargs)
        program, last = experiment.program, self._last
        # Callbacks run as they are now, so a fit serves for as long as they give the same answers.
        answered = answers(program, experiment.data) if program.graph.hasher.callbacks else ""
        digest = program.graph.digest()
        key = exact(experiment.data), answered, warmup
        if last and last.key == key:
            last_digest = last.program.graph.digest() if answered else last.recipe.program
            if digest == last_digest:
                return last
        check_observations(experiment)
        check_factorisations(experiment)
        settings = Settings(chains=1, draws=pilot_size(program.dim), warmup=warmup, particles=0, init={})
        job = Job(experiment, settings, np.random.default_rng(self.seed), lambda _: None)
        pulled = fit_posterior(job)
        pilot = weigh_proposals(job, pulled, settings.draws)
        picks = resample(job.rng, pilot.log_weights, _CHECKED)
        draws = through_map(pulled, Draws(pilot.z[picks], importance_evidence(pilot.log_weights)))
        if weight_ess(pilot.log_weights) <= _LEAST_ESS:
            draws.cross_check = None
        check_posterior(job, draws)
        for reason in draws.failed_checks:
            warnings.warn(
                f"The draws are unreliable: {reason}. ppl_rom.sample has more methods.", stacklevel=2
            )
        move = choose_move(job, pulled, pilot) if self.move == "auto" else self.move
        if move == "nuts" and not pulled.differentiable():
            raise ValueError("NUTS needs gradients, and JAX can't differentiate this model. Use move='pcn'.")
        self.diagnostics = {"move": move, **pilot.summary(), **draws.stats}
        transition = MarkovKernel(pulled.outputs, move, warmup, record=True, whitened=True)
        if transition not in self._transitions:
            self._transitions.append(transition.kept_in(program.compiled.kernels))
        identity = sha(digest, answered) if answered else digest
        recipe = _Recipe(identity, tuple(experiment.data), self._transitions.index(transition))
        return _Fit(key, program, pulled, pilot.starts(job.rng, _STARTS), recipe)


def _refuse_if(stale: Condition) -> None:
    if stale:
        raise ValueError(
            "This state was fitted to another model or other data. Set post_warmup_state = None."
        )


def _leaves(args: tuple, kwargs: dict) -> dict[str, PyTree]:
    """Name each leaf of a call's arguments by its path."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path((args, kwargs))}


def _as_array(leaf: Array) -> Array:
    """Convert to JAX's precision, but stay in NumPy unless the value is traced."""
    dtype = jnp.result_type(leaf)
    return leaf.astype(dtype) if isinstance(leaf, of_jax.Tracer) else np.asarray(leaf, dtype)


def _read_call(model: Model, args: tuple, kwargs: dict) -> Experiment:
    """Turn the call ``model(*args, **kwargs)`` into an experiment, tracing as many arguments as it allows.

    Traced arguments can change without a new compilation.

    It tries all numbers, then all but Python integers, which may be sizes, then floats alone, and then none.
    """
    leaves = _leaves(args, kwargs)
    structure = jax.tree.structure((args, kwargs))

    def call(**traced: Array) -> None:
        positional, keywords = jax.tree.unflatten(structure, (leaves | traced).values())
        model(*positional, **keywords)

    def read(names: tuple[str, ...]) -> Experiment:
        data: PyTree = {name: _as_array(leaves[name]) for name in names}
        program = Program(call, {}, data)
        return Experiment(program, data, data, program.shapes, "")

    arrays = [name for name in leaves if isinstance(leaves[name], np.ndarray | jax.Array | float | int)]
    kinds = {name: np.asarray(leaves[name]).dtype.kind for name in arrays}
    numbers = [name for name in arrays if kinds[name] in "fiub"]
    without_sizes = [name for name in numbers if not isinstance(leaves[name], int)]
    floats = [name for name in numbers if kinds[name] == "f"]
    for names in dict.fromkeys(map(tuple, (numbers, without_sizes, floats))):
        with suppress(*NEEDS_VALUES, TypeError, AssertionError):  # A traced size fails in many ways.
            experiment = read(names)
            if not gradient_needs_values(experiment.program, experiment.data):
                return experiment
    return read(())


def _checksum(data: PyTree) -> Array | np.uint32:
    """Hash named arrays to one integer, to detect that the data has changed.

    NumPy arrays are hashed without compiling anything, and give the same result as traced ones.
    """
    total = np.uint32(0)
    with np.errstate(over="ignore"):
        for position, array in enumerate(data.values()):
            words = array.astype(np.float32).reshape(-1).view(np.uint32)
            odd = 2 * np.arange(position, position + words.size, dtype=np.uint32) + 1
            total = total * np.uint32(31) + (words * odd).sum(dtype=np.uint32)
    return total
