"""Inner loops that are written once, and run in NumPy beside a CPU or as one program on an accelerator.

A CPU has no transfers to save, and compiling a loop would cost more than running it. So a step is a pure
function over an array namespace `xp`, and `loop` is Python's for NumPy and `lax.while_loop` for JAX.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ppl_rom.deadlocks import prevent_deadlocks
from ppl_rom.threads import CORES
from ppl_rom.types import Array, Namespace, PyTree, Scalar

_Class = TypeVar("_Class", bound=type)
_State = TypeVar("_State")
_Arguments = ParamSpec("_Arguments")
_Size = int | tuple[int, ...]
Condition = bool | np.bool_ | np.ndarray | jax.Array  # one truth value, which under a trace is an array

FORCE = "PPL_ROM_FORCE_ACCELERATOR"  # set to 1, it takes the accelerator's path on any device

_BLOCK_WORK = 2**29  # elements computed by one block on an accelerator: a bound on what its gradient stores
_LARGEST_BLOCK = 1024
# JAX 0.10's older CPU code generator compiles in half the time, for slower code. Later versions lack it.
_QUICK_ON_CPU = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

_backend = cache(jax.default_backend)
_trace_key, _generation = jax.make_user_context(), object()

prevent_deadlocks()  # here, since all that compiles imports this module


def on_accelerator() -> bool:
    """True if JAX's default device is a GPU or TPU, or if the variable `FORCE` says to act as if it were."""
    return _backend() != "cpu" or os.environ.get(FORCE) == "1"


def precise(fn: Callable[_Arguments, _State]) -> Callable[_Arguments, _State]:
    """Make `fn` take its matrix products in full precision, where a GPU would round factors to 10 bits."""

    @wraps(fn)
    def at_full_precision(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _State:
        if not on_accelerator():  # a CPU's are exact anyway, and asking can slow them down
            return fn(*args, **kwargs)
        with jax.default_matmul_precision("highest"):  # for this thread and this call alone
            return fn(*args, **kwargs)

    return at_full_precision


@contextmanager
def current_traces() -> Iterator[None]:
    """While tracing, reuse only those of JAX's traces that were made here since `retire_traces`."""
    with _trace_key(_generation):
        yield


def retire_traces() -> None:
    """Stop `current_traces` from reusing earlier traces, whose constants may be out of date.

    Unlike `jax.clear_caches`, this keeps all compiled code, the user's too.
    """
    global _generation
    _generation = object()


def jit(fn: Callable[..., PyTree], heavy: bool = False, **options: Any) -> jax.stages.Wrapped:
    """`jax.jit`, with products in full precision, and with quicker compilation on a CPU.

    That takes compiler options, so the result can't be called under another trace. A `heavy` function runs
    for long enough to repay the slower compilation.
    """
    quick = _backend() == "cpu" and not heavy
    traced = current_traces()(precise(fn))  # JAX traces a user's derivative rules as late as this
    return jax.jit(traced, compiler_options=_QUICK_ON_CPU if quick else None, **options)


jit_once = cache(jit)  # for a module's functions: calling `jit` on import would start JAX's back end


def fused(fn: Callable[..., _State], static: tuple[int, ...] = ()) -> Callable[..., _State]:
    """Make an inner loop run in NumPy beside a CPU, and as one compiled program on an accelerator.

    There, NumPy generators among the arguments become `Random`s, and the results come back as NumPy arrays
    with floats in float64. `static` numbers the arguments that aren't pytrees of arrays. The program is
    compiled once for each `fn`, so pass the same function each time.
    """
    if not on_accelerator():
        return np.errstate(all="ignore")(fn)  # as in JAX, a step that overflows is refused without a warning

    def compiled(*args: PyTree) -> _State:
        traceable = jax.tree.map(
            lambda leaf: Random(leaf) if isinstance(leaf, np.random.Generator) else leaf, args
        )
        results = jax.device_get(jit_once(fn, static_argnums=static)(*traceable))
        return jax.tree.map(lambda leaf: leaf.astype(np.float64) if leaf.dtype.kind == "f" else leaf, results)

    return compiled


def fusable(on_host: _State, make_traceable: Callable[[], _State]) -> _State:
    """The form of an object that `fused` loops can use: `on_host`, or one that can be traced."""
    return make_traceable() if on_accelerator() else on_host


def lanes() -> int:
    """The number of compiled calls to make side by side. An accelerator is kept busy by one."""
    return 1 if on_accelerator() else CORES


def batch_size(count: int, on_cpu: int = 1) -> int:
    """How many of `count` independent runs go in one compiled call. An accelerator takes them all."""
    return count if on_accelerator() else on_cpu


def block_size(on_cpu: int, work: int) -> int:
    """Points per call, if each computes `work` elements. An accelerator takes as many as it has room for."""
    if not on_accelerator():
        return on_cpu
    fitting = np.clip(_BLOCK_WORK / max(work, 1), 1, _LARGEST_BLOCK)
    return 2 ** int(np.log2(fitting))


def namespace(*arrays: Scalar) -> Namespace:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def loop(
    xp: Namespace,
    unfinished: Callable[[_State], Condition],
    step: Callable[[_State], _State],
    state: _State,
    rng: "Generator | None" = None,
) -> _State:
    """``while unfinished(state): state = step(state)``. If `step` draws numbers, give their generator."""
    if xp is np:
        while unfinished(state):
            state = step(state)
        return state
    if not isinstance(rng, Random):
        return jax.lax.while_loop(unfinished, step, state)

    def with_key(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        rng.key = carry[1]
        return step(carry[0]), rng.key

    state, rng.key = jax.lax.while_loop(lambda carry: unfinished(carry[0]), with_key, (state, rng.key))
    return state


def repeat(
    xp: Namespace,
    count: Scalar,
    step: Callable[[_State], _State],
    state: _State,
    rng: "Generator | None" = None,
) -> _State:
    """Apply `step` to `state`, `count` times over."""
    return loop(xp, lambda at: at[0] < count, lambda at: (at[0] + 1, step(at[1])), (0, state), rng)[1]


def choose(condition: Condition, first: _State, second: _State) -> _State:
    """``first if condition else second``, for pytrees of one structure."""
    return either(condition, lambda: first, lambda: second)


def either(condition: Condition, first: Callable[[], _State], second: Callable[[], _State]) -> _State:
    """``first() if condition else second()``. For a traced condition, both are computed."""
    if not isinstance(condition, jax.Array):
        return first() if condition else second()
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), first(), second())


def put(array: Array, index: PyTree, value: Array) -> Array:
    """Set `array` to `value` at `index`, and return it. A NumPy array is changed in place."""
    if isinstance(array, np.ndarray):
        array[index] = value
        return array
    return array.at[index].set(value)


def on_rows(chosen: Array, change: Callable[[Array], Array], rows: Array) -> Array:
    """Apply `change` to the `chosen` ones of `rows` (N, d). A NumPy array is changed in place."""
    if isinstance(rows, np.ndarray):
        return put(rows, chosen, change(rows[chosen]))
    return jnp.where(chosen[:, None], change(rows), rows)


def signature(tree: PyTree) -> Hashable:
    """A key that is equal for pytrees of the same structure and shapes, which can share compiled code."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))


def pytree(*leaves: str, static: tuple[str, ...] = ()) -> Callable[[_Class], _Class]:
    """Let a class pass through `jit` and `loop`, carrying only the attributes that are named.

    JAX's `register_dataclass` would run `__init__` at each crossing, and these classes build tables there.
    """

    def register(cls: _Class) -> _Class:
        def flatten(instance: object) -> tuple[list[PyTree], tuple[Hashable, ...]]:
            return [getattr(instance, n) for n in leaves], tuple(getattr(instance, n) for n in static)

        def unflatten(fixed: tuple[Hashable, ...], values: Iterable[PyTree]) -> object:
            instance: object = object.__new__(cls)
            vars(instance).update(zip((*leaves, *static), (*values, *fixed), strict=True))
            return instance

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


@pytree("key")
class Random:
    """The methods of NumPy's `Generator` that steps use, for JAX. Each call moves `key` on."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.key: Array = rng.integers(2**32, size=2, dtype=np.uint32)

    def _next(self) -> jax.Array:
        self.key = self.key + np.array([0, 1], np.uint32)  # any two keys give independent streams
        return jax.random.wrap_key_data(jnp.asarray(self.key), impl="threefry2x32")

    def standard_normal(self, size: _Size) -> jax.Array:
        return jax.random.normal(self._next(), _shape(size))

    def random(self, size: _Size, dtype: DTypeLike = float) -> jax.Array:
        return jax.random.uniform(self._next(), _shape(size), dtype)

    def uniform(self, low: float, high: float, size: _Size) -> jax.Array:
        return low + (high - low) * self.random(size)

    def standard_exponential(self, size: _Size) -> jax.Array:
        return -jnp.log(jnp.maximum(self.random(size), 2.0**-54))  # never zero, so it can be divided by

    def chisquare(self, degrees: int, size: _Size) -> jax.Array:
        return jnp.square(self.standard_normal((degrees, *_shape(size)))).sum(axis=0)

    def integers(self, high: int, size: _Size, dtype: DTypeLike = int) -> jax.Array:
        if high == 2**32:
            return jax.random.bits(self._next(), _shape(size), dtype)
        return jax.random.randint(self._next(), _shape(size), 0, high, dtype)

    def choice(self, count: int, size: _Size, p: Array) -> jax.Array:
        return jax.random.choice(self._next(), count, _shape(size), p=p)


Generator = np.random.Generator | Random  # for steps that run in NumPy and under a JAX trace


def _shape(size: _Size) -> tuple[int, ...]:
    return size if isinstance(size, tuple) else (size,)
