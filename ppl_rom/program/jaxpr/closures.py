"""Hashing what a Python object will compute with: its code, and the values that the code can reach.

A jaxpr holds callbacks and derivative rules as Python functions, so it doesn't show what they do. Stores and
saved filters hold these hashes, so any change to the text that is hashed makes them unrecognised.
"""

import dis
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType

import jax
import numpy as np

from ppl_rom.internals.of_jax import BOOKKEEPING

_DEEPEST = 60  # nesting beyond this would exhaust Python's stack
# Code in these places is taken not to change while a study runs. The last but one is this package.
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(jax.__file__).parents[1] / "jax") + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    "<frozen",
)
# Calling one of these methods is taken to change the object.
_MUTATORS = ("append", "appendleft", "extend", "add", "update", "setdefault", "pop", "clear", "put", "write")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
# How each line of a formatted traceback starts. Equinox, and so diffrax, keeps one for its error messages.
_FRAME = '  File "'


def sha(*parts: object) -> str:
    """Hash the parts' text with SHA-256."""
    return hashlib.sha256(" ".join(map(str, parts)).encode(errors="backslashreplace")).hexdigest()


@dataclass(frozen=True)
class _Usage:
    """The globals, free variables and attributes that some code names, and those that it changes."""

    names: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()

    def __or__(self, other: "_Usage") -> "_Usage":
        return _Usage(self.names | other.names, self.written | other.written)


class Describer:
    """Hashes objects by value, so that equal ones agree in any process. It calls none of them.

    A function is its bytecode, defaults, closure and the globals that it names, and so on recursively. Left
    out are what differs between two runs of one program: variables that the code itself changes (counters,
    logs and memos), and absolute paths, which say nothing of a file's contents.

    Args:
        special: gives the hash of an array or a jaxpr, and None for anything else.
        blank: the text that stands in for each thing that is left out or can't be read.

    Attributes:
        opaque: the objects met so far that don't show their state.
    """

    def __init__(self, special: Callable[[object], str | None], blank: str = "") -> None:
        self.special, self.blank, self.opaque = special, blank, list[object]()
        self._open: list[int] = []  # the objects that are being described, outermost first
        self._done: dict[tuple[int, _Usage], tuple[object, str]] = {}

    def __call__(self, value: object, usage: _Usage = _Usage()) -> str:
        """Hash `value`. `usage` tells which attributes the code that reached it reads and changes."""
        if issubclass(type(value), str | PurePath) and str(value).startswith(os.sep):
            return "a path" + self.blank
        if value is None or issubclass(type(value), int | float | complex | str | bytes | np.dtype):
            return repr(value)
        if id(value) in self._open:
            return f"cycle {self._open[::-1].index(id(value))}"
        key = id(value), usage
        if key not in self._done:
            self._open.append(id(value))
            try:
                text = self.special(value) or sha(*self._parts(value, usage))
            except Exception:  # such as a lock, which can't be pickled, or an array that has been deleted
                text = sha(*self._unknown(value))
            self._open.pop()
            self._done[key] = value, text  # holding the value keeps its id from being reused
        return self._done[key][1]

    def described(self) -> dict[int, tuple[object, str]]:
        """Give each object that has been met, and its hash, by its identity."""
        return {id(value): (value, text) for value, text in self._done.values()}

    def _parts(self, value: object, usage: _Usage) -> list[object]:
        """List what an object's hash is made from, according to its type."""
        kind = type(value)
        if len(self._open) > _DEEPEST:
            return self._unknown(value)
        if kind.__name__ in BOOKKEEPING and kind.__module__.startswith("jax"):
            return []
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            own = _Usage(frozenset([getattr(value, "__name__", "")]))
            return [self(value.__func__), self(value.__self__, usage | own)]
        if isinstance(value, ModuleType):
            named = {name: vars(value)[name] for name in usage.names & vars(value).keys()}
            return [value.__name__] if _in_library(value.__name__) else self._variables(named, usage)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return [self(value.fget)]
        if isinstance(value, list | tuple):
            if kind is list and any(isinstance(item, str) and item.startswith(_FRAME) for item in value):
                return []
            if kind in (list, tuple) and set(map(type, value)) <= {int, float}:  # quicker for a long one
                return [value]
            return [self(kind), *(self(item, usage) for item in value)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(self(item, usage) for item in value)]
        if isinstance(value, dict | MappingProxyType):
            return [self(kind), *(self(each, usage) for item in value.items() for each in item)]
        if kind.__module__.startswith(("builtins", "functools", "jaxlib", "numba")):
            with suppress(AttributeError):  # it only compiles or remembers the function that it wraps
                return [self(value.__wrapped__)]  # type: ignore[attr-defined]
        return self._instance(value, usage)

    def _variables(self, variables: Mapping[str, object], usage: _Usage) -> list[object]:
        """Hash named values, except those that the code itself changes, such as counters."""
        read = sorted(name for name in variables if name.lstrip(".") not in usage.written)
        blanks = [self.blank] if self.blank and len(read) < len(variables) else []
        return [*(f"{name}={self(variables[name], usage)}" for name in read), *blanks]

    def _function(self, function: FunctionType) -> list[object]:
        """List what a function's hash is made from: its bytecode, defaults, globals and closure."""
        code = function.__code__
        text, usage, global_names = _read_code(code)
        variables = {name: function.__globals__[name] for name in global_names & function.__globals__.keys()}
        if code.co_filename.startswith(_LIBRARIES):  # following its calls would read the whole library
            variables = {name: v for name, v in variables.items() if isinstance(v, float | np.ndarray)}
        variables |= {f".{name}": vars(function)[name] for name in usage.names & vars(function).keys()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                variables[name] = cell.cell_contents
        defaults = self((function.__defaults__, function.__kwdefaults__), usage)
        return [text, defaults, *self._variables(variables, usage)]

    def _class(self, kind: type) -> list[object]:
        """List what a class is hashed by: its name if it is a library's, or else its bases and members."""
        if _in_library(kind.__module__):
            return [kind.__module__, kind.__qualname__]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [*map(self, kind.__bases__), *self._variables(members, _Usage())]

    def _instance(self, value: object, usage: _Usage) -> list[object]:
        """Hash any other object by its class and by the state that pickle would send."""
        if isinstance(value, Iterator):  # reading moves it on, so it is a variable that the code changes
            return self._unknown(value)
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        _, arguments, state, *items = (*reduced, None, None, None)[:5]
        usage = _with_methods(type(value), usage)
        parts: list[object] = [self(type(value)), self(arguments, usage)]
        for each in state if isinstance(state, tuple) else [state]:
            if isinstance(each, dict) and all(isinstance(name, str) for name in each):
                # SciPy's sparse matrices, among others, note in private flags what they have found out.
                flags = [name for name in each if name.startswith("_has_") and isinstance(each[name], bool)]
                parts += self._variables({name: each[name] for name in each.keys() - flags}, usage)
            else:
                parts.append(self(each, usage))
        return [*parts, *(self(list(each), usage) for each in items if each is not None)]

    def _unknown(self, value: object) -> list[object]:
        """Record an object whose state can't be read, and give its type's name to hash in its place."""
        self.opaque.append(value)
        return [type(value).__qualname__ + self.blank]


def _in_library(module: str) -> bool:
    """Tell whether a module belongs to Python, an installed library or this package, and not to the user."""
    if module in ("__main__", "__mp_main__") or module not in sys.modules:
        return False
    return (vars(sys.modules[module]).get("__file__") or "<frozen").startswith(_LIBRARIES)


def _with_methods(kind: type, usage: _Usage) -> _Usage:
    """Add to `usage` the names read or changed by the methods of a user's class that the code may call.

    Methods that are called only through other methods count too.
    """
    if _in_library(kind.__module__):
        return usage
    while True:
        methods = (getattr(kind, name, None) for name in (usage.names | {"__call__"}) - {"__init__"})
        wider = usage
        for method in methods:
            if isinstance(method, FunctionType):
                wider |= _read_code(method.__code__)[1]
        if wider == usage:
            return usage
        usage = wider


@lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> tuple[str, _Usage, frozenset[str]]:
    """Hash bytecode, apart from its name and its place in a file.

    Also give the names that it reads and changes, and the globals that it loads. Nested functions count too.
    """
    steps = list(dis.get_instructions(code))
    usage = _Usage(frozenset(code.co_names), frozenset(_written(steps)) - set(code.co_cellvars))
    global_names = frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, inner_usage, inner_globals = _read_code(constant)
            usage, global_names = usage | inner_usage, global_names | inner_globals
        constants.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return sha(code.co_code.hex(), code.co_names, code.co_freevars, arguments, constants), usage, global_names


def _written(steps: list[dis.Instruction]) -> Iterator[str]:
    """Yield each non-local name x that bytecode changes, by ``x = ...``, ``x[i] = ...`` or ``x.append()``."""
    last_loaded: dict[object, str] = {}  # by where its expression starts in the source
    for before, step in pairwise(steps):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            yield step.argval
        elif step.opname == "STORE_SUBSCR" and start in last_loaded:
            yield last_loaded[start]
        elif step.opname in _LOADS:
            last_loaded[start] = step.argval
            if step.argval in _MUTATORS and before.opname in _LOADS and step.opname in _LOADS[2:]:
                yield before.argval


def shared_state(function: object) -> list[object]:
    """List the objects that a function is made of: its code, globals, closure and defaults.

    Two functions that have the very same ones act alike, whatever changes later.
    """
    if isinstance(function, FunctionType):
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [function.__code__, function.__globals__, *(function.__closure__ or ()), *defaults]
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, partial):
        return [*shared_state(function.func), *function.args, *function.keywords.values()]
    return [function]
