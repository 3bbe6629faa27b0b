"""Find a state-space model's most probable path, and the transport map that draws paths around it.

The forward and backward passes are those of `whole_path`. Methods take the model's static parameters `theta`,
and the `args` that hold its observations.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ppl_rom.device import Condition, either, fusable, jit
from ppl_rom.transport.gaussian import LOG_TWO_PI
from ppl_rom.transport.line_search import LineSearch, StepOutcome, line_search
from ppl_rom.transport.sequential import whole_path
from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.quadratic import TRUSTED_STEP
from ppl_rom.transport.sequential.whole_path import ChainSizes, ModeGuess, Moves, Visit
from ppl_rom.types import Array, Namespace, PyTree

_MAX_STEPS = 49
_TOLERANCE = 1e-2  # of a Gauss-Newton step's squared length, in standard deviations

_Ended = tuple[Array, Moves]  # a path's last state, and the path
_Pass = Callable[..., PyTree]  # one of `whole_path`'s, with (theta, args) in the place of the chain


class PathFit(NamedTuple):
    """A transport map fitted to the posterior of a state-space model's path, for given static parameters."""

    rules: Moves  # of `Rule`s, the maps that draw each step's noise
    path: Moves  # of `Visit`s, the path about which those maps were linearised
    log_evidence: float = -np.inf  # an approximation; -inf if the fit failed, or is only a start for one


def zero_path(chain: ChainSizes, dtype: DTypeLike) -> _Ended:
    """Make an all-zero last state and path, with the shapes of this state-space model."""
    zeros: Callable[..., PyTree] = partial(np.zeros, dtype=dtype)
    first, length = Visit(zeros(0), zeros(chain.start_dim), zeros(())), chain.length
    steps = Visit(zeros((length, chain.state_dim)), zeros((length, chain.noise_dim)), zeros(length))
    return zeros(chain.state_dim), Moves(first, steps)


class PathFitter:
    """Fits transport maps to the path posteriors of the state-space models ``make_chain(theta, args)``.

    Each pass over time is compiled once, for all threads. Fits start from an extended Kalman filter's path.
    Models that are `linear` and Gaussian start from `origin`, their all-zero path, since one Gauss-Newton
    step from anywhere is exact.
    """

    def __init__(self, make_chain: Callable[..., Chain], origin: _Ended, linear: bool) -> None:
        def on_chain(function: _Pass) -> _Pass:
            return lambda inputs, *rest: function(make_chain(*inputs), *rest)

        plan = on_chain(lambda *arguments: whole_path.plan_ahead(*arguments)[:2])
        follow = on_chain(whole_path.follow)
        self._plan, self._follow = jit(plan), jit(follow)
        self._filter = jit(on_chain(whole_path.filtered_path))
        self._add_polynomials = jit(on_chain(whole_path.add_polynomials))
        on_host: _Pass = partial(_ascend, np, self._plan, self._follow)
        self._ascend = fusable(on_host, lambda: jit(partial(_ascend, jnp, plan, follow)))
        self._origin, self.linear = jax.device_put(origin), linear
        points = (np.hstack([visit.noise, visit.before]) for visit in origin[1])
        guesses = (ModeGuess(point, np.zeros(point.shape[:-1], bool)) for point in points)
        self._zero_starts = jax.device_put(Moves(*guesses))

    def quick_evidence(self, theta: np.ndarray, args: PyTree) -> float:
        """Estimate the log evidence by the extended Kalman filter, exactly for a linear-Gaussian model."""
        if self.linear:
            return self.affine(theta, args).log_evidence
        return float(_total(np, [log_densities(np, self.filtered(theta, args)[1])]))

    def filtered(self, theta: np.ndarray, args: PyTree, starts: Moves | None = None) -> _Ended:
        """Run the iterated extended Kalman filter, and give its last state and path. See `filtered_path`."""
        return self._filter((theta, args), starts or self._zero_starts)

    def around(self, theta: np.ndarray, args: PyTree, last: Array, path: Moves) -> PathFit:
        """Make a starting fit for `affine`, by one backward Gauss-Newton pass around `path`.

        A step of that path needn't end at the state where the next begins.
        """
        return PathFit(self._plan((theta, args), last, path)[0], path)

    def follow(self, theta: np.ndarray, args: PyTree, fit: PathFit) -> Moves:
        """Run the model with each step's noise at its mean under the fit's affine map, and give that path."""
        return self._follow((theta, args), fit.rules, fit.path, np.ones((), theta.dtype))[1]

    def affine(self, theta: np.ndarray, args: PyTree, near: PathFit | None = None) -> PathFit:
        """Make the Laplace fit to the state path by Gauss-Newton steps, starting from `near` if given."""
        if near is None:
            start = self._origin if self.linear else self.filtered(theta, args)
            near = self.around(theta, args, *start)
        with np.errstate(invalid="ignore"):
            rules, path, decrement = self._ascend((theta, args), near.rules, near.path)
        if (decrement := float(decrement)) > TRUSTED_STEP:
            rules = Moves(*(rule._replace(noise=at.noise) for rule, at in zip(rules, path, strict=True)))
        volume = _total(np, [np.asarray(rule.log_scale) + LOG_TWO_PI / 2 for rule in rules])
        value = _total(np, [log_densities(np, path)])
        return PathFit(rules, path, float(value + min(decrement, TRUSTED_STEP) / 2 + volume))

    def with_polynomials(self, theta: np.ndarray, args: PyTree, fit: PathFit) -> PathFit:
        """Add polynomial terms to each step's map in a Laplace `fit`, for a posterior that isn't Gaussian."""
        rules, terms = self._add_polynomials((theta, args), fit.rules)
        return PathFit(rules, fit.path, float(_total(np, terms)))


def _ascend(xp: Namespace, plan: _Pass, follow: _Pass, inputs: PyTree, rules: Moves, path: Moves) -> PyTree:
    """Find a state-space model's most probable path by Gauss-Newton steps, with a line search.

    `rules` are the affine maps that give each step's noise, and the first step follows them from `path`.
    Returns those maps at the optimum, the path there, and the squared length of the Gauss-Newton step that
    remains.
    """
    one = xp.ones(())

    def planned(last: jax.Array, path: Moves) -> PyTree:
        rules, decrements = plan(inputs, last, path)
        return rules, path, _total(xp, decrements)

    def attempt(best: PyTree, length: Array) -> StepOutcome:
        """Try `length` times the Gauss-Newton step, and linearise anew if the path's density rises."""
        last, path = follow(inputs, *best[:2], length)
        new, old = log_densities(xp, path), log_densities(xp, best[1])
        # Differences first: a long path's total is too coarse in float32.
        gains = _total(xp, [new - old]) > 0
        was_finite = _total(xp, [old]) > -np.inf
        better = xp.where(was_finite, gains, _total(xp, [new]) > -np.inf)
        return StepOutcome(either(better, lambda: planned(last, path), lambda: best), better, one)

    def unfinished(search: LineSearch) -> Condition:
        return (search.accepted < _MAX_STEPS) & (search.length**2 * search.best[2] > _TOLERANCE)

    return line_search(xp, attempt, planned(*follow(inputs, rules, path, one)), unfinished).best


def log_densities(xp: Namespace, path: Moves) -> np.ndarray:
    """List the shares ``(length + 1,)`` of a path's log density: the initial state's, then each step's."""
    return xp.append(xp.asarray(path.first.log_density), xp.asarray(path.steps.log_density))


def _total(xp: Namespace, parts: Iterable[Array]) -> float:
    """Add up all entries, which NumPy does in float64. A sum that isn't finite gives -inf."""
    with np.errstate(invalid="ignore"):
        total = sum(xp.asarray(part).sum(dtype=float) for part in parts)
    return xp.where(xp.isfinite(total), total, -np.inf)
