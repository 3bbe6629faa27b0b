"""What a sampler is given for one experiment, and what it gives back."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from ppl_rom.infer.experiments import Experiment

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Settings:
    chains: int
    draws: int  # per chain
    warmup: int
    particles: int
    init: Mapping[str, Any]


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    settings: Settings
    rng: np.random.Generator  # this experiment's own stream
    advance: Callable[[float], None]  # reports a share of the work as done; raises if the run was stopped


@dataclass
class Draws:
    """A sampler's answer, in the program's coordinates or in those of `sites`."""

    z: np.ndarray  # (chains * draws, dim), equally weighted, chain by chain
    stats: dict[str, Any]  # one figure for the experiment
    draw_stats: dict[str, np.ndarray] = field(default_factory=dict)  # (chains * draws,)
    particles: np.ndarray | None = None  # (N, dim), where weights are unequal
    log_weights: np.ndarray | None = None  # (N,)
    doubts: list[str] = field(default_factory=list)  # reasons not to trust the draws
    multimodal: bool = False  # if so, a local sampler's passing its checks would mean nothing
    sites: Callable[[np.ndarray], dict[str, Any]] | None = None  # stands in for `Program.evaluate`


_thread_pools = cache(ThreadpoolController)  # looking for the libraries is slow


def one_blas_thread() -> Any:
    """A context in which NumPy leaves the cores to our own threads, and results don't depend on them."""
    return _thread_pools().limit(limits=1, user_api="blas")


def in_thread(fn: Callable[[], Result]) -> Result:
    return thread_map(lambda call: call(), [fn])[0]


def thread_map(fn: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`fn` over `items` on all cores, in the caller's precision. Compiled code releases Python's lock."""
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def call(item: Item) -> Result:
        with jax.enable_x64(x64):
            return fn(item)

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
