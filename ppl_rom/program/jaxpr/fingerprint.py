"""The one hash of what a jaxpr computes. It is the same in every process with the same libraries.

Each value's hash is made from the hashes of what it is computed from, so the order of the equations doesn't
count. That order differs between processes, because NumPyro keeps the fields of a distribution in a set.

Stores and saved filters hold these hashes, so any change to the text that is hashed makes them unrecognised.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import jax
import numpy as np

from ppl_rom.internals import of_jax
from ppl_rom.internals.of_jax import CALLBACK, CALLS, COND, SCAN, ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from ppl_rom.program.jaxpr.closures import Describer, sha, shared_state

_SMALL = 64  # an array of up to this many entries may hold numbers of quite different sizes
_type_text = lru_cache(maxsize=4096)(repr)


def as_array(value: object) -> np.ndarray:
    """Convert a constant of a jaxpr to NumPy. A random key becomes its integers."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value)


def exact(value: object) -> str:
    """Hash every bit of an array or a plain value, or of nested lists and dicts of them."""
    if isinstance(value, Mapping):
        value = [[str(key), value[key]] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return sha(*map(exact, value))
    if not isinstance(value, np.ndarray):
        return sha(value)
    if value.dtype.kind in "OSUMmT":
        return sha(value.astype(str).tolist())
    if value.dtype.kind == "f":
        value = np.where(np.isnan(value), np.nan, value)  # NaN has many bit patterns
    return hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()


def rounded(array: np.ndarray) -> str:
    """Hash an array so that rounding errors don't count, as between BLAS runs on more or fewer threads.

    A small array's floats count to nine digits each. A large array counts by its largest entry, by its
    non-finite entries, and by its projection on a fixed pseudo-random vector, to nine digits of its norm.
    """
    if array.dtype.kind not in "fc":
        return exact(array)
    parts = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
    flat = parts.astype(np.float64).ravel()
    if flat.size <= _SMALL:
        return " ".join([str(array.shape), *(f"{entry:.9g}" for entry in flat)])
    finite = np.isfinite(flat)
    odd = exact([np.flatnonzero(~finite), flat[~finite]])
    largest = np.abs(flat[finite]).max(initial=0) or 1
    unit = np.where(finite, flat, 0) / largest
    projection = unit @ chirp(unit.size) / (np.linalg.norm(unit) or 1)
    return f"{array.shape} {odd} {largest:.9g} {round(projection, 9) + 0.0}"


def chirp(size: int) -> np.ndarray:
    """Give cos(k²) for k = 1 … `size`: numbers that look random and are the same in every NumPy version."""
    return np.cos(np.arange(1.0, size + 1) ** 2)


class Hasher:
    """Hashes what a jaxpr computes, including its nested jaxprs, constants, derivative rules and callbacks.

    Args:
        array: hashes one array. It is `exact` or `rounded`.

    Attributes:
        describe: hashes any Python object, with the arrays and jaxprs in it.
        callbacks: the Python functions that the jaxpr calls when it runs.
        met_tracers: whether a derivative rule closes over a traced value.
    """

    def __init__(self, array: Callable[[np.ndarray], str] = exact) -> None:
        self.array, self.describe = array, Describer(self._special)
        self.callbacks: list[object] = []
        self.met_tracers = False
        self._primitives: set[of_jax.Primitive] = set()  # a user may define two of one name
        self._depth = 0  # of scans, so that an inner one's carry isn't taken for an outer one's

    @property
    def live_objects(self) -> list[object]:
        """The objects that compiled code will read as they are when it runs, and not as they were hashed."""
        state = [part for each in self.callbacks for part in shared_state(of_jax.user_function(each))]
        return [*state, *self.describe.opaque, *sorted(self._primitives, key=id)]

    def jaxpr(self, jaxpr: Jaxpr, constants: Sequence[str]) -> str:
        """Hash `jaxpr`, given a hash for each of its constants."""
        inputs = [f"input {at} {_type_text(var.aval)}" for at, var in enumerate(jaxpr.invars)]
        outputs, effects = self._outputs(jaxpr, [*constants, *inputs])
        return sha(*inputs, *outputs, *effects)

    def _special(self, value: object) -> str | None:
        """Hash a jaxpr, a tracer, an array type, a pytree structure or an array. Otherwise return None."""
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self.jaxpr(*self._body(value))
        if isinstance(value, of_jax.Tracer):
            self.met_tracers = True
            return _type_text(value.aval)
        if isinstance(value, of_jax.ShapedArray | jax.tree_util.PyTreeDef):
            return str(value)
        if isinstance(value, np.ndarray) and (value.dtype == object or np.ma.isMaskedArray(value)):
            return sha(value.shape, self.describe(value.tolist()))
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self.array(as_array(value))
        return None

    def _body(self, closed: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, list[str]]:
        """Give an inner jaxpr with a hash for each constant: of its value if known, or else of its place."""
        body, values = of_jax.opened(closed)
        places = [f"constant {at}" for at in range(len(body.constvars))]
        return body, list(map(self.describe, values)) or places

    def _outputs(self, jaxpr: Jaxpr, given: Sequence[str]) -> tuple[list[str], list[str]]:
        """Hash each output, and each equation with a side effect, from the hashes of constants and inputs."""
        hashes, effects = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True)), []

        def read(atom: of_jax.Var | Literal) -> str:
            if isinstance(atom, Literal):
                return f"{_type_text(atom.aval)} {self.array(as_array(atom.val))}"
            return hashes[atom]

        for eqn in jaxpr.eqns:
            has_body = eqn.primitive.name in (SCAN, COND, *CALLS)
            equation = self._through_body if has_body else self._primitive
            common, own = equation(eqn, [read(atom) for atom in eqn.invars])
            for var, text in zip(eqn.outvars, own, strict=True):
                hashes[var] = sha(common, text, _type_text(var.aval))
            if eqn.effects:
                effects.append(common)
        return [read(atom) for atom in jaxpr.outvars], effects

    def _primitive(self, eqn: JaxprEqn, operands: list[str]) -> tuple[str, list[str]]:
        """Hash what all the results of an equation depend on, and give a text that tells each one apart."""
        self._primitives.add(eqn.primitive)
        if CALLBACK in eqn.params:
            self.callbacks.append(eqn.params[CALLBACK])
        options = [f"{key}={self.describe(param)}" for key, param in sorted(eqn.params.items())]
        return sha(eqn.primitive.name, *options, *operands), list(map(str, range(len(eqn.outvars))))

    def _through_body(self, eqn: JaxprEqn, operands: list[str]) -> tuple[str, list[str]]:
        """Hash a call, scan or cond by its body, so that the order of operands and results doesn't count.

        Returns a hash of what all its results depend on, and a text for each result that tells it apart.
        """
        name, carry = eqn.primitive.name, of_jax.carry_positions(eqn)
        common = [name, *map(eqn.params.get, of_jax.CONTROL_OPTIONS)]
        if name == COND:
            common.append(operands.pop(0))
        if name == SCAN:
            for at in range(carry.start, len(operands)):
                role = f"carry {at - carry.start}" if at in carry else "row"
                operands[at] = f"{role} of scan {self._depth} {operands[at]}"
            common += operands[carry.start : carry.stop]
        branches = []
        self._depth += name == SCAN
        for body, constants in map(self._body, of_jax.bodies(eqn)):
            outputs, effects = self._outputs(body, [*constants, *operands])
            branches.append(outputs)
            common += [outputs[: len(carry)], effects]
        self._depth -= name == SCAN
        own = [" ".join(each) for each in zip(*branches, strict=True)]
        last_carry = [f"last {text}" for text in own[: len(carry)]]
        return sha(*common), last_carry + own[len(carry) :]
