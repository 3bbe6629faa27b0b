"""The one hash of what a jaxpr computes. It is the same in every process with the same libraries.

Each value's hash is made from the hashes of what it is computed from, so the order of the equations doesn't
count. That order differs between processes, because NumPyro keeps the fields of a distribution in a set.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ppl_rom.program.jaxpr.closures import Describer, sha, shared_state

# Primitives whose operands and results are those of their bodies.
_CALLS = ("scan", "cond", "jit", "closed_call", "checkpoint", "remat2")
_SMALL = 64  # an array of up to this many entries may hold numbers of quite different sizes


class Hasher:
    """One walk through a jaxpr: its nested jaxprs and their constants, derivative rules and callbacks.

    Args:
        array: hashes an array: `exact` or `rounded`.

    Attributes:
        callbacks: the Python functions that the jaxpr calls when it runs.
        met_tracers: whether a derivative rule closes over a traced value.
    """

    def __init__(self, array: Callable[[np.ndarray], str]) -> None:
        self.array, self.describe = array, Describer(self._special)
        self.callbacks: list[object] = []
        self.met_tracers = False
        self._primitives: set[core.Primitive] = set()  # a user may define two of one name
        self._depth = 0  # of scans, so that an inner one's carry isn't taken for an outer one's

    @property
    def live_objects(self) -> list[object]:
        """What compiled code would keep using as it is then, and not as it was hashed."""
        functions = (getattr(callback, "callback_func", callback) for callback in self.callbacks)
        state = [part for function in functions for part in shared_state(function)]
        return [*state, *self.describe.opaque, *sorted(self._primitives, key=id)]

    def jaxpr(self, jaxpr: core.Jaxpr, constants: Sequence[str]) -> str:
        """The hash of `jaxpr`, given one for each of its constants."""
        inputs = [f"input {at} {_type(var)}" for at, var in enumerate(jaxpr.invars)]
        outputs, effects = self._outputs(jaxpr, [*constants, *inputs])
        return sha(*inputs, *outputs, *effects)

    def _special(self, value: Any) -> str | None:
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            body, constants = self._body(value)
            return self.jaxpr(body, constants)
        if isinstance(value, jax.core.Tracer):
            self.met_tracers = True
            return _type(value)
        if isinstance(value, jax.core.ShapedArray | jax.tree_util.PyTreeDef):
            return str(value)
        if isinstance(value, np.ndarray) and (value.dtype == object or np.ma.isMaskedArray(value)):
            return sha(value.shape, self.describe(value.tolist()))
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self.array(as_array(value))
        return None

    def _body(self, closed: Any) -> tuple[core.Jaxpr, list[str]]:
        body = getattr(closed, "jaxpr", closed)
        if hasattr(closed, "consts"):
            return body, [self.describe(value) for value in closed.consts]
        return body, [f"constant {at}" for at in range(len(body.constvars))]

    def _outputs(self, jaxpr: core.Jaxpr, given: Sequence[str]) -> tuple[list[str], list[str]]:
        """A hash of each output, and of each equation that has a side effect."""
        hashes, effects = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True)), []

        def read(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return f"{_type(atom)} {self.array(as_array(atom.val))}"
            return hashes[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            equation = self._call if eqn.primitive.name in _CALLS else self._primitive
            common, own = equation(eqn, operands)
            for var, text in zip(eqn.outvars, own, strict=True):
                hashes[var] = sha(common, text, _type(var))
            if eqn.effects:
                effects.append(common)
        return [read(atom) for atom in jaxpr.outvars], effects

    def _primitive(self, eqn: Any, operands: list[str]) -> tuple[str, list[str]]:
        """What all the results of an equation depend on, and what tells each from the others."""
        self._primitives.add(eqn.primitive)
        if "callback" in eqn.params:
            self.callbacks.append(eqn.params["callback"])
        options = [f"{key}={self.describe(param)}" for key, param in sorted(eqn.params.items())]
        return sha(eqn.primitive.name, *options, *operands), list(map(str, range(len(eqn.outvars))))

    def _call(self, eqn: Any, operands: list[str]) -> tuple[str, list[str]]:
        """The same, read through the body, so that the order of its operands and results doesn't count."""
        name, carried = eqn.primitive.name, 0
        common = [name, *(eqn.params.get(key) for key in ("length", "reverse", "branches_platforms"))]
        if name == "cond":
            common.append(operands.pop(0))
        if name == "scan":
            first, carried = _carry(eqn)
            for at in range(first, len(operands)):
                role = f"carry {at - first}" if at < first + carried else "row"
                operands[at] = f"{role} of scan {self._depth} {operands[at]}"
            common += operands[first : first + carried]
        bodies = eqn.params.get("branches") or [eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]]
        branches = []
        self._depth += name == "scan"
        for body, constants in map(self._body, bodies):
            outputs, effects = self._outputs(body, [*constants, *operands])
            branches.append(outputs)
            common += [outputs[:carried], effects]
        self._depth -= name == "scan"
        own = [" ".join(each) for each in zip(*branches, strict=True)]
        return sha(*common), [f"last {text}" if at < carried else text for at, text in enumerate(own)]


def _carry(scan: Any) -> tuple[int, int]:
    """Where a scan's carry starts among its operands, and its length. Only its values keep their shapes."""
    body = scan.params["jaxpr"].jaxpr
    whole_in = sum(a.aval.shape == b.aval.shape for a, b in zip(scan.invars, body.invars, strict=True))
    carried = sum(a.aval.shape == b.aval.shape for a, b in zip(scan.outvars, body.outvars, strict=True))
    return whole_in - carried, carried


def _type(var: Any) -> str:
    return _type_text(var.aval)


_type_text = lru_cache(maxsize=4096)(repr)


def as_array(value: Any) -> np.ndarray:
    """A constant of a jaxpr, which may be a random key."""
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def exact(value: object) -> str:
    """A hash of every bit of nested lists and dicts of arrays and plain values."""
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
    """Floats count to nine digits: their own, or in a large array those of its norm."""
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
    """Weights that look random to any data, and are the same in every version of NumPy."""
    return np.cos(np.arange(1.0, size + 1) ** 2)
