"""Square-root sigma-point filters, as the `Members` of a bank. They need Gaussian readings alone.

A move is run at the points ±wᵢ, which have the mean and covariance of (zₜ₋₁, uₜ) ~ N(0, I). The odd part of
what comes out is its regression on w, and the even part is the variance that the regression leaves. For a
linear-Gaussian chain that is the Kalman filter. Otherwise it is right to second order in the mean, where a
fit at the mode would bias the evidence, and so θ.

A nonlinear chain's members carry a shadow ensemble: draws that go through the program's own step, and are
nudged by the filter's gain. They are never made Gaussian again, so they show skewness and separate modes,
however slowly those build up.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy.special import ndtr

from ppl_rom.device import jit
from ppl_rom.online.bank.members import in_blocks
from ppl_rom.online.engine import Lost
from ppl_rom.online.series import TracedStep
from ppl_rom.program.statespace import StateSpace
from ppl_rom.transport.sequential.chain import Transition
from ppl_rom.transport.sequential.quadratic import lower_root

_BLOCK = 64  # members in a compiled call
_USUAL_WORK = 3e6  # of all members' factorisations in a step
_SHADOWS = 4096  # in all members together
_LEVELS = np.array([-1.4, -0.5, 0, 0.5, 1.4])  # in standard deviations, at which their CDF is compared
_LARGEST_GAP = 0.13  # between that CDF and the normal one, beyond Monte Carlo error; two modes give more
_TAIL_RATIO = 5  # between the number of shadows beyond the updated state, and the Gaussian's number
_LARGEST_SHIFT = 5  # of a state by one reading, in standard deviations: no point was run further out
_LARGEST_SURPRISE = 6  # of a reading, in its forecast's deviations: a mode too rare to hold may explain it
_CURVED_SHARE = 0.5  # of a forecast reading's variance, that may come from the even part
_CURVED_READING = 0.1  # of a reading's noise variance, that the curvature of the sensor itself may add


class Beliefs(NamedTuple):
    """The state is mean + factor z. Each array starts with the axis of members."""

    mean: Any
    factor: Any
    shadows: Any  # (shadows, state_dim)
    tails: Any  # the shares of the forecast that lie beyond the mean: by the Gaussian, and of the shadows
    link: Any  # (zₜ₋₁, uₜ) = link @ (1, zₜ, v) for a standard normal v; empty unless linked

    @property
    def failed(self) -> np.ndarray:
        return ~np.isfinite(self.mean).all(axis=1)


class Gaussians:
    """A cursor is the reference point z."""

    random = False

    def __init__(self, stepper: TracedStep, linear: bool) -> None:
        self.space = space = stepper.space
        self.linear, self.approximate, self._readings = linear, not linear, count_residuals(stepper)
        rows, dim = space.state_dim + max(self._readings), space.state_dim + space.noise_dim
        columns = (1 if linear else 2) * len(_points(dim, space.state_dim, linear)) + max(self._readings)
        self.width = 4 * columns * (rows + dim)
        affordable = int(_USUAL_WORK / (rows**2 * columns))
        least = 2 * _BLOCK if space.parameter_dim == 1 else 3 * _BLOCK
        count = np.clip(affordable, least, 8 * _BLOCK) * max(space.parameter_dim / 4, 1)
        self._block, self.count = (_BLOCK, _BLOCK * int(count // _BLOCK)) if space.parameter_dim else (1, 1)
        self._shadows = 0 if linear else max(_SHADOWS // self.count, 8)
        self._move = jit(self._move_block, heavy=affordable < _BLOCK, static_argnums=(2, 3))
        self._outcomes = jit(self._at_points, static_argnums=4)

    def move(
        self, thetas: np.ndarray, beliefs: Any, args: Any, size: int, rng: np.random.Generator, linked: bool
    ) -> tuple[Beliefs, np.ndarray]:
        count, later, dtype = len(thetas), beliefs is not None, self.space.dtype
        mean, factor, shadows, *_ = beliefs or self._empty(count)
        shadows = shadows[:, :0] if linked else shadows
        dim = (self.space.noise_dim if later else self.space.start_dim) + self._readings[later]
        chance = rng.standard_normal((*shadows.shape[:2], dim), np.float32).astype(dtype, copy=False)
        inputs = thetas, mean, factor, shadows, chance
        after, log_evidence = in_blocks(self._move, self._block, inputs, args, later, linked)
        return after, log_evidence.astype(float)

    def misfit(self, thetas: np.ndarray, before: Any, after: Any, args: Any, weights: np.ndarray) -> float:
        if self.linear:
            return 0.0
        best, (mean, factor, *_) = weights.argmax(), before or self._empty(len(thetas))
        outcomes = self._outcomes(thetas[best], mean[best], factor[best], args, before is not None)
        residuals, state = jax.tree.map(partial(np.asarray, dtype=float), outcomes)
        _check_linearisation(residuals, state, after.mean[best])
        held = weights > 1e-4 / len(weights)
        mean, shadows, weights = after.mean[held, None], after.shadows[held], weights[held]
        sd = np.linalg.norm(after.factor[held], axis=2)[:, None]
        varies = (sd > 100 * np.finfo(sd.dtype).eps * abs(mean)).all(axis=(0, 1))
        below = np.array([weights @ (shadows < mean + float(z) * sd).mean(axis=1) for z in _LEVELS])
        gap = float(abs(below - ndtr(_LEVELS)[:, None])[:, varies].max(initial=0))
        count = self._shadows / float(weights @ weights)
        gap -= 3 * 0.5 / count**0.5  # three standard errors
        tails = count * np.tensordot(weights, after.tails[held], 1)[:, varies]
        if (tails.max(axis=0) > _TAIL_RATIO * (tails.min(axis=0) + 2)).any():
            raise Lost("a reading fell in a tail of the forecast that is far from Gaussian")
        if gap > _LARGEST_GAP:
            raise Lost("the state is far from Gaussian")
        return max(gap, 0)

    def draw(self, beliefs: Beliefs, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((len(chosen), self.space.state_dim)).astype(self.space.dtype)

    def states(self, beliefs: Beliefs, chosen: np.ndarray, cursor: np.ndarray) -> np.ndarray:
        return beliefs.mean[chosen] + _apply(beliefs.factor, chosen, cursor)

    def back(
        self,
        thetas: np.ndarray,
        before: Beliefs | None,
        after: Beliefs,
        args: Any,
        chosen: np.ndarray,
        cursor: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        count, size = cursor.shape
        others = rng.standard_normal((count, after.link.shape[2] - 1 - size))
        both = _apply(
            after.link, chosen, np.hstack([np.ones((count, 1)), cursor, others], dtype=cursor.dtype)
        )
        size = 0 if before is None else size
        return both[:, :size], both[:, size:]

    def _empty(self, count: int) -> Beliefs:
        shapes = (0,), (0, 0), (self._shadows, 0), (2, 0), (0, 0)
        return Beliefs(*(np.zeros((count, *shape), self.space.dtype) for shape in shapes))

    def _at_points(self, theta: Any, mean: Any, factor: Any, args: Any, later: bool) -> tuple[Any, Any]:
        """The `_Parts` of the move's residuals and of its state."""
        transition, noise_dim = _transition(self.space, theta, args, later)
        half = _points(len(mean) + noise_dim, self.space.state_dim, self.linear)
        w = np.vstack([half, -half])
        moves = jax.vmap(transition)(mean + w[:, : len(mean)] @ factor.T, jnp.asarray(w[:, len(mean) :]))
        return _Parts.of(moves.residuals), _Parts.of(moves.state)

    def _move_block(self, rows: Any, args: Any, later: bool, linked: bool) -> tuple[Beliefs, jax.Array]:
        return jax.vmap(partial(self._move_one, args, later, linked))(*rows)

    def _move_one(
        self,
        args: Any,
        later: bool,
        linked: bool,
        theta: Any,
        mean: Any,
        factor: Any,
        shadows: Any,
        chance: Any,
    ) -> tuple[Beliefs, jax.Array]:
        """Conditions on residuals + ε = 0, by one triangular factor of (residuals + ε, state, w)."""
        transition, noise_dim = _transition(self.space, theta, args, later)
        residuals, state = self._at_points(theta, mean, factor, args, later)
        read, size, old = len(residuals.mean), self.space.state_dim, len(mean)
        half = _points(old + noise_dim, size, self.linear)
        w = _Parts(jnp.zeros(half.shape[1]), half.T / len(half) ** 0.5, 0 * half.T)
        parts = [residuals, state, w] if linked else [residuals, state]
        odd, even = jnp.vstack([part.odd for part in parts]), jnp.vstack([part.even for part in parts])
        spread = [jnp.eye(len(odd), read), odd] + ([] if self.linear else [even])
        root = lower_root(jnp.hstack(spread), read + size)
        innovation = root[:read, :read]
        crossed = jnp.vstack([root[read : read + size, :read], _solve(innovation, residuals.odd @ w.odd.T).T])
        surprise = _solve(innovation, residuals.mean)
        centre, lagged = jnp.split(jnp.concatenate([state.mean, w.mean]) - crossed @ surprise, [size])
        # The readings' normalising constant is taken where their residuals are small, and so round least.
        near = transition(mean + factor @ lagged[:old], lagged[old:])
        constant = near.log_weight + jnp.square(jnp.asarray(near.residuals)).sum() / 2
        log_evidence = constant - surprise @ surprise / 2 - jnp.log(jnp.diag(innovation)).sum()
        moved = jax.vmap(transition)(shadows, chance[:, :noise_dim])
        gain = crossed[:size] @ _solve(innovation, jnp.eye(read))
        shadows = moved.state - (moved.residuals + chance[:, noise_dim:]) @ gain.T
        tails = _tail_shares(state, centre, moved.state)
        link = jnp.column_stack([lagged, root[read + size :, read:]]) if linked else jnp.zeros((0, 0))
        after = Beliefs(centre, root[read : read + size, read : read + size], shadows, tails, link)
        alive = jnp.isfinite(log_evidence + centre.sum() + after.factor.sum())
        return after, jnp.where(alive, log_evidence, -jnp.inf)


class _Parts(NamedTuple):
    """A function of w ~ N(0, I), whose covariance is odd oddᵀ + even evenᵀ."""

    mean: Any  # (size,)
    odd: Any  # (size, pairs)
    even: Any

    @classmethod
    def of(cls, values: Any) -> "_Parts":
        """From its `values` at the points w, and then at -w."""
        ahead, behind = jnp.split(values - values[0], 2)  # so that constants stay exact
        middle, scale = (ahead + behind) / 2, len(ahead) ** -0.5
        mean = middle.mean(axis=0)
        return cls(values[0] + mean, scale * (ahead - behind).T / 2, scale * (middle - mean).T)


def count_residuals(stepper: TracedStep) -> tuple[int, ...]:
    """For the first move and for a step. Empty unless both have log weights that are least squares."""
    space = stepper.space

    def residuals(theta: jax.Array, args: Any) -> Any:
        chain = space.chain(theta, args)
        first = chain.start(jnp.zeros(0), jnp.zeros(space.start_dim))
        return first.residuals, chain.step(0, first.state, jnp.zeros(space.noise_dim)).residuals

    both = jax.eval_shape(residuals, np.zeros(space.parameter_dim, space.dtype), space.args(stepper.example))
    return () if any(each is None for each in both) else tuple(each.size for each in both)


def _transition(space: StateSpace, theta: jax.Array, args: Any, later: bool) -> tuple[Transition, int]:
    chain = space.chain(theta, args)
    return (partial(chain.step, 0), space.noise_dim) if later else (chain.start, space.start_dim)


def _points(dim: int, state_dim: int, linear: bool) -> np.ndarray:
    """``(pairs, dim)`` with the second moments I. Dense points, unlike the axes, see products of states."""
    if linear:
        return np.eye(max(dim, 1), dim) * dim**0.5
    pairs = max(dim, 2 * state_dim, 16)
    return np.linalg.qr(np.random.default_rng(0).standard_normal((pairs, dim)))[0] * pairs**0.5


def _tail_shares(forecast: _Parts, updated: jax.Array, shadows: jax.Array) -> jax.Array:
    """``(2, state_dim)``; see `Beliefs`."""
    sd = jnp.linalg.norm(jnp.hstack([forecast.odd, forecast.even]), axis=1)
    shift = updated - forecast.mean
    beyond = jnp.where(shift < 0, shadows < updated, shadows > updated).sum(axis=0) / max(len(shadows), 1)
    return jnp.stack([jax.scipy.special.ndtr(-abs(shift) / jnp.where(sd > 0, sd, 1)), beyond])


def _solve(lower: jax.Array, values: jax.Array) -> jax.Array:
    return solve_triangular(lower, values, lower=True) if len(lower) else values


def _apply(matrices: np.ndarray, chosen: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each of the `vectors` times its chosen matrix, without a copy of the matrix for each."""
    if matrices[0].size < 1000:
        return np.einsum("nij,nj->ni", matrices[chosen], vectors)
    products = np.empty((len(vectors), matrices.shape[1]), vectors.dtype)
    for member in np.unique(chosen):
        products[chosen == member] = vectors[chosen == member] @ matrices[member].T
    return products


def _check_linearisation(residuals: _Parts, state: _Parts, updated: np.ndarray) -> None:
    """Raise `Lost` unless the readings are near linear in the state, and fall where the points were."""
    curved = np.square(residuals.even).sum(axis=1)
    variance = 1 + curved + np.square(residuals.odd).sum(axis=1)
    if (abs(residuals.mean) > _LARGEST_SURPRISE * np.sqrt(variance)).any():
        raise Lost("a reading fell far out of its forecast")
    if curved.max(initial=0) > _CURVED_READING:  # the part that the state doesn't share is the sensor's own
        shared = np.linalg.qr(state.even.T)[0]
        own = curved - np.square(residuals.even @ shared).sum(axis=1)
        if (curved / variance).max() > _CURVED_SHARE or own.max() > _CURVED_READING:
            raise Lost("the readings are far from linear in the state")
    sd = np.linalg.norm(np.hstack([state.odd, state.even]), axis=1)
    if (abs(updated - state.mean) > _LARGEST_SHIFT * sd + 1e-5 * abs(updated)).any():
        raise Lost("a reading moved the state far out of its forecast")
