"""Fingerprints that are the same in every process: a store, or a worker, knows a call by them."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ppl_rom.infer.experiments import Experiment
from ppl_rom.infer.request import Campaign
from ppl_rom.program.flat import Program
from ppl_rom.program.graph import as_array
from ppl_rom.results.labels import Labels
from ppl_rom.results.replay import chirp

_ADDRESS = re.compile(r"0x[0-9a-f]+")
# Primitives whose operands and results are those of their bodies.
_CALLS = ("scan", "cond", "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
MODEL = "model (its code, its constants or the version of JAX)"
_SMALL = 64  # an array of up to this many entries may hold numbers of quite different sizes


def identities(campaign: Campaign, labels: Labels) -> list[dict[str, Any]]:
    """For each experiment, what its results depend on. The keys name them in messages."""
    request, settings = campaign.request, campaign.request.settings
    common = {
        "precision": str(campaign.experiments[0].program.dtype),
        "method=": request.method if isinstance(request.method, str) else campaign.method,
        **{f"{name}=": int(getattr(settings, name)) for name in ("chains", "draws", "warmup", "particles")},
        "seed=": request.streams,
        "shared=": sorted(request.shared),
        "omit=": sorted(request.omit),
        "prior_draws=": int(request.prior_draws),
        "starting values": _digest(settings.init),
        "data's size": _digest([len(campaign.experiments), labels.lengths]),
    }
    coords = {name: [coord.dims, coord.values, coord.attrs] for name, coord in labels.coords.items()}
    described = {"dims, coords or attrs": _digest([labels.dims, labels.attrs, coords])}
    plain = {name: value for name, value in request.data.others.items() if isinstance(value, int | str)}
    data = [_digest([plain, request.data.experiment(index)]) for index in range(len(campaign.experiments))]
    if request.shared:  # each experiment's draws then depend on the data of all
        data = [_digest(data)] * len(data)
    return [
        common | {"data": own, MODEL: model} | described
        for own, model in zip(data, model_digests(campaign.experiments), strict=True)
    ]


def model_digests(experiments: list[Experiment]) -> list[dict[str, str]]:
    """What each experiment's program computes, with every constant that it closes over.

    Programs are the same if either digest is. "exact" has every bit of the constants. "rounded" allows for a
    BLAS on more or fewer threads, so it misses a change in entries that are tiny beside their array's
    largest. It makes up for that with the program's answers at one point.
    """
    examples = {experiment.program: experiment.data for experiment in experiments}
    known = {program: _model_digests(program, data) for program, data in examples.items()}
    return [known[experiment.program] for experiment in experiments]


@dataclass
class _Reading:
    """One walk through a graph."""

    constant: Callable[[Any], str]
    primitives: set[str] = field(default_factory=set)  # those that it has met


def _model_digests(program: Program, data: Mapping[str, Any]) -> dict[str, str]:
    graph, readings = program.graph, {"exact": _Reading(_exact), "rounded": _Reading(_rounded)}
    trees = [str(graph.in_tree), str(graph.out_tree)]
    parts = {kind: trees + _outputs(graph.jaxpr, graph.constants, None, r) for kind, r in readings.items()}

    def answers(data: Mapping[str, Any]) -> list[str]:
        return list(map(_rounded, jax.tree.leaves(program.inspect(chirp(program.dim) / 2, data))))

    if any("callback" in name for name in readings["exact"].primitives):  # Python code shows only its answers
        # With stand-ins for the data, mending one experiment's doesn't pass for a change of model.
        parts["exact"] += answers({k: np.ones_like(v) if v.dtype.kind == "f" else v for k, v in data.items()})
    parts["rounded"] += answers(data)
    return {kind: _digest(" ".join(each)) for kind, each in parts.items()}


def _outputs(
    jaxpr: core.Jaxpr, constants: Sequence[Any], inputs: list[str] | None, reading: _Reading
) -> list[str]:
    """A hash of each output, made from the hashes of what it is computed from.

    `Graph.fingerprint` follows the order of the equations, and of what goes in and out of a scan. That
    differs between processes, because NumPyro keeps the fields of a distribution in a set.
    """
    inputs = [f"input {at} {var.aval}" for at, var in enumerate(jaxpr.invars)] if inputs is None else inputs
    constant = reading.constant
    hashes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, constants), *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[str]:
        return [constant(atom.val) if isinstance(atom, core.Literal) else hashes[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        reading.primitives.add(eqn.primitive.name)
        results = _results(eqn, read(eqn.invars), reading)
        hashes.update(zip(eqn.outvars, map(_digest, results), strict=True))
    return read(jaxpr.outvars)


def _results(eqn: Any, operands: list[str], reading: _Reading) -> list[str]:
    """Text that fixes each result of one equation."""
    name, bodies, options = eqn.primitive.name, list[tuple[Any, Any]](), []
    for key, param in sorted(eqn.params.items()):
        items = param if isinstance(param, tuple) else [param]
        inner = [item for item in items if isinstance(item, core.ClosedJaxpr | core.Jaxpr)]
        bodies += [(getattr(item, "jaxpr", item), getattr(item, "consts", ())) for item in inner]
        if not inner and key != "name" and (name not in _CALLS or isinstance(param, int)):
            options.append(f"{key}={_ADDRESS.sub('', repr(param))}")
    if name not in _CALLS:
        common = _digest(f"{name} {options} {operands} {[_outputs(*body, None, reading) for body in bodies]}")
        return [f"{common} {at} {var.aval}" for at, var in enumerate(eqn.outvars)]
    common = f"{name} {options} {operands.pop(0) if name == 'cond' else ''}"
    first, carried = _carry(eqn) if name == "scan" else (0, 0)
    operands[first : first + carried] = [f"carry {at} {operands[first + at]}" for at in range(carried)]
    branches = [_outputs(*body, operands, reading) for body in bodies]
    common = _digest(f"{common} {branches[0][:carried]}")
    return [f"{common} {each} {var.aval}" for var, *each in zip(eqn.outvars, *branches, strict=True)]


def _carry(scan: Any) -> tuple[int, int]:
    """Where a scan's carry starts among its operands, and its length. Only its values keep their shapes."""
    body = scan.params["jaxpr"].jaxpr
    whole_in = sum(a.aval.shape == b.aval.shape for a, b in zip(scan.invars, body.invars, strict=True))
    carried = sum(a.aval.shape == b.aval.shape for a, b in zip(scan.outvars, body.outvars, strict=True))
    return whole_in - carried, carried


def _exact(value: Any) -> str:
    return _digest(as_array(value))


def _rounded(value: Any) -> str:
    """Floats count to nine digits: their own, or in a large array those of its norm."""
    array = as_array(value)
    if array.dtype.kind not in "fc":
        return _digest(array)
    flat = (
        (np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
    )
    if flat.size <= _SMALL:
        return " ".join([str(array.shape), *(f"{entry:.9g}" for entry in flat)])
    finite = np.isfinite(flat)
    odd = _digest([np.flatnonzero(~finite), flat[~finite]])
    largest = np.abs(flat[finite]).max(initial=0) or 1
    unit = np.where(finite, flat, 0) / largest
    projection = unit @ chirp(unit.size) / (np.linalg.norm(unit) or 1)
    return f"{array.shape} {odd} {largest:.9g} {round(projection, 9) + 0.0}"


def _digest(value: Any) -> str:
    """A hash of nested lists and dicts of arrays and plain values."""
    if isinstance(value, str):
        return hashlib.sha256(value.encode()).hexdigest()
    if isinstance(value, Mapping):
        value = [[str(key), value[key]] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return _digest(" ".join(map(_digest, value)))
    if not isinstance(value, np.ndarray):
        return _digest(str(value))
    if value.dtype.kind not in "fiubc":
        return _digest(str(value.astype(str).tolist()))
    if value.dtype.kind == "f":
        value = np.where(np.isnan(value), np.nan, value)  # NaN has many bit patterns
    return hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()
