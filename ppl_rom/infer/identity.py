"""Fingerprints that are the same in every process: a store, or a worker, knows a call by them."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ppl_rom.infer.experiments import Experiment
from ppl_rom.infer.request import Campaign
from ppl_rom.program.flat import Program
from ppl_rom.program.graph import describe
from ppl_rom.results.labels import Labels
from ppl_rom.results.replay import chirp

_ADDRESS = re.compile(r"0x[0-9a-f]+")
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
    return [
        common | {"data": _digest([plain, request.data.experiment(index)])} | model | described
        for index, model in enumerate(model_identities(campaign.experiments))
    ]


def model_identities(experiments: list[Experiment]) -> list[dict[str, Any]]:
    """What each experiment's program computes, with every constant that it closes over."""
    known: dict[Program, dict[str, Any]] = {}
    for experiment in experiments:
        if experiment.program not in known:
            known[experiment.program] = _model_identity(experiment)
    return [known[experiment.program] for experiment in experiments]


def _model_identity(experiment: Experiment) -> dict[str, Any]:
    program, graph = experiment.program, experiment.program.graph
    parts = [str(graph.in_tree), str(graph.out_tree), *describe(graph.jaxpr), *graph.constants]
    if any(isinstance(part, str) and part == "callback" for part in parts):  # only its answers can be seen
        parts += jax.tree.leaves(program.inspect(chirp(program.dim) / 2, _filled(experiment.data)))
    exact, floats = [], []
    for part in parts:
        if isinstance(part, str):
            exact.append(_ADDRESS.sub("", part))
            continue
        is_key = isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(part) if is_key else part)
        if array.dtype.kind in "fc":
            floats += [array.real, array.imag] if array.dtype.kind == "c" else [array]
        else:
            exact.append(_digest(array))
    return {"model (or version of JAX)": _digest("\n".join(exact)), "model's constants": _condensed(floats)}


def _filled(data: Mapping[str, Any]) -> dict[str, Any]:
    """Stand-ins for the observations, so that mending one experiment's doesn't pass for another model."""
    return {name: np.ones_like(value) if value.dtype.kind == "f" else value for name, value in data.items()}


def _condensed(arrays: Iterable[np.ndarray]) -> float:
    """One number that moves with any relative change of the arrays, and only as far as they do.

    A hash would tell the same constants apart once a BLAS on more or fewer threads had rounded them.
    """
    signs, sizes = [np.zeros(0)], [np.zeros(0)]
    for array in arrays:
        flat = array.astype(np.float64).ravel()
        if flat.size > _SMALL:
            finite = np.isfinite(flat)
            odd = np.nan_to_num(flat[~finite], nan=1, posinf=2, neginf=3) @ chirp(flat.size)[~finite]
            flat = np.where(finite, flat, 0)
            largest = np.abs(flat).max() or 1
            unit = flat / largest
            signs.append(np.array([odd, unit @ chirp(flat.size) / (np.linalg.norm(unit) or 1)]))
            flat = np.array([largest])
        signs.append(np.nan_to_num(np.sign(flat), nan=0.5))
        sizes.append(np.log(np.nan_to_num(np.abs(flat), nan=1).clip(1e-300)))
    figures = np.concatenate(signs + sizes)
    return float(figures @ (2 + chirp(len(figures))))


def _digest(value: Any) -> str:
    """A hash of nested lists and dicts of arrays and plain values."""
    if isinstance(value, Mapping):
        value = [[str(key), value[key]] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        value = " ".join(map(_digest, value))
    if not isinstance(value, np.ndarray):
        return hashlib.sha256(str(value).encode()).hexdigest()
    if value.dtype.kind not in "fiub":
        return _digest(str(value.astype(str).tolist()))
    if value.dtype.kind == "f":
        value = np.where(np.isnan(value), np.nan, value)  # NaN has many bit patterns
    return hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()
