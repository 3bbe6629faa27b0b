"""Finds the most probable path of a chain, and the rules around it, by the passes of `whole_path`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import Array, either, jit, loop, on_accelerator
from ppl_rom.transport.gaussian import LOG_TWO_PI
from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.quadratic import TRUSTED_STEP
from ppl_rom.transport.sequential.whole_path import ModeGuess, Moves, Visit, bend, filtered_path, follow, plan

_MAX_ITERATIONS = 50
_TOLERANCE = 1e-2  # of a Gauss-Newton step's squared length, in standard deviations


class PathFit(NamedTuple):
    rules: Moves
    path: Moves  # that the rules were planned around
    log_evidence: float  # an approximation; -inf if the fit failed


class _Planned(NamedTuple):
    path: Moves
    rules: Moves
    decrement: Array  # the squared length of the step to the rules' centre


def zero_path(chain: Any, dtype: Any) -> tuple[np.ndarray, Moves]:
    """A last state and a path, with everything zero. `chain` may be anything with its sizes."""
    zeros: Any = partial(np.zeros, dtype=dtype)
    length = chain.length
    shapes = (0, chain.start_dim, ()), ((length, chain.state_dim), (length, chain.noise_dim), length)
    return zeros(chain.state_dim), Moves(*(Visit(*map(zeros, own)) for own in shapes))


class PathFitter:
    """Fits rules for the chains ``make_chain(theta, args)``. Each pass is compiled once, for all threads.

    Fits start from a filter's path. Chains that are `linear` and Gaussian need none, since one step from
    anywhere is exact. `origin` is the chains' `zero_path`.
    """

    def __init__(
        self, make_chain: Callable[[Any, Any], Chain], origin: tuple[np.ndarray, Moves], linear: bool
    ) -> None:
        def on_chain(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda inputs, *rest: function(make_chain(*inputs), *rest)

        self._filter, self._plan, self._bend = (jit(on_chain(each)) for each in (filtered_path, plan, bend))
        self._follow, self._origin, self.linear = jit(on_chain(follow)), jax.device_put(origin), linear
        first, steps = origin[1]
        points = first.noise, np.hstack([steps.noise, steps.before])
        self._zero_starts = jax.device_put(
            Moves(*(ModeGuess(w, np.zeros(w.shape[:-1], bool)) for w in points))
        )
        self._climb = partial(_climb, np, self._plan, self._follow)
        if on_accelerator():
            self._climb = jit(partial(_climb, jnp, on_chain(plan), on_chain(follow)))

    def quick_evidence(self, theta: np.ndarray, args: Any) -> float:
        """The log evidence by the extended Kalman filter, or the exact one of a linear-Gaussian chain."""
        if self.linear:
            return self.affine(theta, args).log_evidence
        return float(_total(np, [log_densities(np, self.filtered(theta, args)[1])]))

    def filtered(self, theta: np.ndarray, args: Any, starts: Moves | None = None) -> tuple[jax.Array, Moves]:
        """The last state and the path of `filtered_path`."""
        return self._filter((theta, args), starts or self._zero_starts)

    def around(self, theta: np.ndarray, args: Any, last: jax.Array, path: Moves) -> PathFit:
        """A start for `affine`, from a path whose moves needn't join up."""
        return PathFit(self._plan((theta, args), last, path)[0], path, -np.inf)

    def follow(self, theta: np.ndarray, args: Any, fit: PathFit) -> Moves:
        """The path at the centre of the fit's rules."""
        return self._follow((theta, args), fit.rules, fit.path, np.ones((), theta.dtype))[1]

    def affine(self, theta: np.ndarray, args: Any, near: PathFit | None = None) -> PathFit:
        """Gauss-Newton with step halving, from the start or from the fit for a `near` theta."""
        if near is None:
            near = self.around(theta, args, *(self._origin if self.linear else self.filtered(theta, args)))
        with np.errstate(invalid="ignore"):
            path, rules, decrement = self._climb((theta, args), near.rules, near.path)
        if (decrement := float(decrement)) > TRUSTED_STEP:
            rules = Moves(*(rule._replace(noise=at.noise) for rule, at in zip(rules, path, strict=True)))
        volume = _total(np, [np.asarray(rule.log_scale) + LOG_TWO_PI / 2 for rule in rules])
        value = _total(np, [log_densities(np, path)])
        return PathFit(rules, path, float(value + min(decrement, TRUSTED_STEP) / 2 + volume))

    def bent(self, theta: np.ndarray, args: Any, fit: PathFit) -> PathFit:
        rules, terms = self._bend((theta, args), fit.rules)
        return PathFit(rules, fit.path, float(_total(np, terms)))


def _climb(xp: Any, plan: Any, follow: Any, inputs: Any, rules: Moves, path: Moves) -> _Planned:
    """Follow `rules` from `path`, and go on from there to the most probable path."""
    one = xp.ones((), inputs[0].dtype)

    def planned(last: jax.Array, path: Moves) -> _Planned:
        rules, decrements = plan(inputs, last, path)
        return _Planned(path, rules, _total(xp, decrements))

    def unfinished(search: tuple[Any, Array, _Planned]) -> Array:
        moves, length, best = search
        return (moves < _MAX_ITERATIONS) & (length**2 * best.decrement > _TOLERANCE)

    def step(search: tuple[Any, Array, _Planned]) -> Any:
        moves, length, best = search
        last, path = follow(inputs, best.rules, best.path, length)
        new, old = log_densities(xp, path), log_densities(xp, best.path)
        # Differences first: a long path's total is too coarse in float32.
        better = xp.where(
            _total(xp, [old]) > -np.inf, _total(xp, [new - old]) > 0, _total(xp, [new]) > -np.inf
        )
        return either(
            better, lambda: (moves + 1, one, planned(last, path)), lambda: (moves, length / 2, best)
        )

    return loop(xp, unfinished, step, (1, one, planned(*follow(inputs, rules, path, one))))[2]


def log_densities(xp: Any, path: Moves) -> Array:
    """``(length + 1,)``: each move's share of the path's log density."""
    return xp.append(xp.asarray(path.first.log_density), xp.asarray(path.steps.log_density))


def _total(xp: Any, parts: Any) -> Array:
    """The sum of all entries, which NumPy takes in float64; -inf if it isn't finite."""
    with np.errstate(invalid="ignore"):
        total = sum(xp.asarray(part).sum(dtype=float) for part in parts)
    return xp.where(xp.isfinite(total), total, -np.inf)
