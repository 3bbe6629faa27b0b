"""All that the package uses of JAX's internals: jaxprs, tracers, primitives and their lowering.

A *jaxpr* is JAX's record of a traced function: a list of equations, each of which applies one *primitive*
operation to variables and literals. JAX doesn't promise to keep any of this, so other modules take it from
here, and `tests/internals/test_of_jax.py` fails, naming the part, when a release changes one.
"""

import gc
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.state.discharge import discharge_state
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, get_opaque_trace_state
from jax.extend.core import jaxprs_in_params as inner_jaxprs
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_rom.types import Array, PyTree

Parameters = Mapping[str, Any]  # of one equation; their types differ from primitive to primitive

# The names of parameters: of a scan, of a cond, of a callback, of `checkpoint_name` and of an integer power.
CONTROL_OPTIONS = LENGTH, REVERSE, PLATFORMS = "length", "reverse", "branches_platforms"
CALLBACK, LABEL, EXPONENT = "callback", "name", "y"

# The names of primitives.
SCAN, COND, NAMED, STOP_GRADIENT = "scan", "cond", "name", "stop_gradient"
DIVIDE, POWER, CONVERT, SOLVE = "div", "pow", "convert_element_type", "custom_linear_solve"
WHOLE_POWERS = INTEGER_POWER, SQUARE = "integer_pow", "square"
IS_FINITE, EQUALITIES = "is_finite", ("eq", "ne")
CALLS = ("jit", "closed_call", "remat2")  # each only runs its body
CUSTOM_DERIVATIVES = CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"  # calls with a rule
IDENTITIES = (NAMED, "copy", "optimization_barrier")
NEW_REFS = ("new_ref", "empty_ref")  # each makes a mutable array
BILINEAR = ("mul", "dot_general", "conv_general_dilated")
FACTORISATIONS = ("cholesky", "eigh", "lu", "svd", "triangular_solve")

# These primitives only move entries about. The slice picks the arguments that hold the entries.
_ALL, _FIRST, _LAST, _ARRAY_AND_UPDATES = slice(None), slice(1), slice(-1, None), slice(0, 3, 2)
MOVING = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "tile"), _ALL),
    **dict.fromkeys(("concatenate", "stack", "split", "unstack", "pad"), _ALL),
    **dict.fromkeys(("gather", "dynamic_slice"), _FIRST),
    "dynamic_update_slice": slice(2),
    "scatter": _ARRAY_AND_UPDATES,
    "select_n": slice(1, None),
}
# These are linear in the arguments that the slice picks, if the other arguments are constant.
LINEAR = {
    **MOVING,
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum", "cumsum"), _ALL),
    **dict.fromkeys(("fft", "real", "imag", "conj", "complex", "device_put", CONVERT), _ALL),
    **dict.fromkeys(("scatter-add", "scatter-sub"), _ARRAY_AND_UPDATES),
    **dict.fromkeys(("triangular_solve", "tridiagonal_solve", SOLVE), _LAST),
    **dict.fromkeys(("bcoo_dot_general", "bcsr_dot_general"), _LAST),
    **dict.fromkeys((DIVIDE, "scatter-mul"), _FIRST),
}
# Bounds on jaxlib's count of operations for a LAPACK call on an m x n matrix, in units of m n min(m, n).
LAPACK_WORK = {
    **dict.fromkeys(("cholesky", "lu", "triangular_solve"), 3),
    **dict.fromkeys(("geqp3", "geqrf", "householder_product", "ormqr", "tridiagonal_solve"), 12),
    **dict.fromkeys(("eig", "eigh", "hessenberg", "schur", "svd", "tridiagonal"), 100),
}
# The classes of JAX's notes on a trace. The notes change as the trace is used, and they change no result.
BOOKKEEPING = ("Store", "EqualStore", "DebugInfo", "SourceInfo", "Traceback", "DynamicJaxprTrace")


def type_of(atom: Var | Literal | Tracer) -> ShapedArray:
    """The shape and dtype of a value in a jaxpr."""
    return cast(ShapedArray, atom.aval)


def atoms(jaxpr: Jaxpr) -> list[Var | Literal]:
    """The variables and literals that `jaxpr` reads or returns, without those of its inner jaxprs."""
    return [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]


def equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Every equation of `jaxpr`, with those inside its calls, loops and branches."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn.params):
            yield from equations(inner)


def operation_name(eqn: JaxprEqn) -> str:
    """The name of an equation's primitive, or a distinct name for a nonlinear use of a linear primitive.

    ``x.at[i].apply(f)`` is a scatter that computes. A solve that iterates may stop before it has converged,
    and conjugate gradients are then not linear in the right-hand side.
    """
    name = eqn.primitive.name
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return "scatter-apply"
    solver = equations(eqn.params["jaxprs"].solve) if name == SOLVE else ()
    return "iterative_solve" if any(each.primitive.name in (SCAN, "while") for each in solver) else name


def bodies(eqn: JaxprEqn) -> Sequence[Jaxpr | ClosedJaxpr]:
    """The branches of a cond, or the one body of a scan, a call or a function with a derivative rule."""
    return eqn.params.get("branches") or [eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]]


def opened(body: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, Sequence[Array]]:
    """A jaxpr and the values of its constants, if it has them. JAX 0.12 has one class for both kinds."""
    return cast(Jaxpr, getattr(body, "jaxpr", body)), getattr(body, "consts", ())


def carry_positions(eqn: JaxprEqn) -> range:
    """Where the carry is among a scan's operands. For any other equation, the range is empty.

    A scan takes (constants, carry, xs) and gives (carry, ys). Only xs and ys have one axis less in its body.
    """
    if eqn.primitive.name != SCAN:
        return range(0)

    def unstacked(outer: Sequence[Var | Literal], inner: Sequence[Var | Literal]) -> int:
        return sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(outer, inner, strict=True))

    body = eqn.params["jaxpr"].jaxpr
    end = unstacked(eqn.invars, body.invars)
    return range(end - unstacked(eqn.outvars, body.outvars), end)


def without_refs(jaxpr: Jaxpr) -> ClosedJaxpr:
    """A jaxpr of the same constants and inputs, all as inputs, in which each write makes a new array."""
    constants, inputs = (list(map(type_of, part)) for part in (jaxpr.constvars, jaxpr.invars))
    return discharge_state(jax.make_jaxpr(partial(eval_jaxpr, jaxpr))(constants, *inputs))


def apply_primitive(primitive: Primitive, params: Parameters, *args: Array) -> Sequence[jax.Array]:
    """The results of one equation on `args`, under any JAX transformation."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def user_function(callback: object) -> object:
    """The Python function that an equation's callback parameter wraps."""
    return getattr(callback, "callback_func", callback)


def refresh_conversion(array: np.ndarray) -> None:
    """Bring JAX's copy of a NumPy array up to date.

    JAX converts an array once, and reuses the result for as long as any trace holds it, even after an edit in
    place. Nothing clears that cache, so its entry is overwritten.
    """
    traced = jax.make_jaxpr(lambda: array)()
    result = traced.jaxpr.outvars[0]
    converted = result.val if isinstance(result, Literal) else traced.consts[0]
    if isinstance(converted, np.ndarray) and not np.may_share_memory(converted, array):
        converted[...] = array


def forget_conversions() -> None:
    """Drop every cached trace, since JAX reuses their copies of NumPy arrays even in another precision."""
    jax.clear_caches()
    gc.collect()


def rewrite_on_cpu(names: Container[str], rewrite: Callable[..., Callable[..., PyTree] | None]) -> None:
    """From now on, compile the primitives with these `names` as ``rewrite(name, function, shapes)``.

    That is a function of the operands, or None to leave the call as it is. Sharded operands and symbolic
    shapes are always left, since a loop can't run over them.
    """

    def lower(primitive: Primitive, rule: Callable, ctx: Any, *operands: Any, **params: object) -> list:
        """Lower one call of a primitive by its rewritten function, if any, or else by JAX's own rule."""
        shapes = [aval.shape for aval in ctx.avals_in]
        symbolic = not all(isinstance(size, int) for shape in shapes for size in shape)
        plain = not symbolic and not any(any(aval.sharding.spec) for aval in ctx.avals_in)
        if plain and (function := rewrite(primitive.name, partial(primitive.bind, **params), shapes)):
            return mlir.lower_fun(function, primitive.multiple_results)(ctx, *operands)
        return rule(ctx, *operands, **params)

    for primitive, entry in list(mlir._platform_specific_lowerings["cpu"].items()):
        if primitive.name in names:
            mlir.register_lowering(primitive, partial(lower, primitive, entry.rule), "cpu")


def convert_callback_arguments(convert: Callable[[np.ndarray], np.ndarray]) -> None:
    """From now on, apply `convert` to each array that compiled code passes to a callback. For JAX < 0.12."""
    from jax._src import callback

    def converting(call: Callable, *arrays: np.ndarray, **params: object) -> object:
        return call(*map(convert, arrays), **params)

    callback.pure_callback_impl = partial(converting, callback.pure_callback_impl)
    callback.io_callback_impl = partial(converting, callback.io_callback_impl)
