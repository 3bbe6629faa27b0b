"""Square-root sigma-point Kalman filters that run side by side. All readings must have Gaussian noise.

Let w = (zₜ₋₁, uₜ) ~ N(0, I) be the whitened previous state and the step's noise. A step is run at pairs of
points ±wᵢ, which have that mean and covariance. The odd part of what comes out is its regression on w, and
the even part is the variance that the regression leaves. For a linear-Gaussian model that is the Kalman
filter. Otherwise it is right to second order in the mean, where a fit at the mode would bias the evidence,
and so the static parameters.

For a nonlinear model each filter also carries a check ensemble, its *shadows*: draws that go through the
program's own step, and are nudged by the filter's Kalman gain. They are never made Gaussian again, so they
show skewness and separate modes, however slowly those build up.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy.special import ndtr

from ppl_rom.device import namespace
from ppl_rom.online.bank.members import BankMove, Picks
from ppl_rom.online.compiled import MoveKernel
from ppl_rom.online.engine import Lost
from ppl_rom.online.series import TracedStep
from ppl_rom.program.statespace import ChainArgs
from ppl_rom.samplers.particles.forward import Propagator
from ppl_rom.transport.sequential.quadratic import lower_root
from ppl_rom.types import Array, PyTree

_BLOCK = 64  # filters in a compiled call
_USUAL_WORK = 3e6  # of all the filters' factorisations in a step
_SHADOWS = 4096  # draws in the check ensembles of all the filters together
_LEVELS = np.array([-1.4, -0.5, 0, 0.5, 1.4])  # in standard deviations, at which those draws' CDF is checked
_LARGEST_GAP = 0.13  # between that CDF and the normal one, beyond Monte Carlo error; two modes give more
_TAIL_RATIO = 5  # between the number of check draws beyond the updated mean, and the Gaussian's number
_LARGEST_SHIFT = 5  # of a state by one reading, in standard deviations: no point was run further out
_LARGEST_SURPRISE = 6  # of a reading, in its forecast's deviations: a mode too rare to hold may explain it
_CURVED_SHARE = 0.5  # of a forecast reading's variance, that may come from nonlinearity
_CURVED_READING = 0.1  # of a reading's noise variance, that the curvature of the sensor itself may add


class Beliefs(NamedTuple):
    """The Gaussian filtering distributions of many filters: state = mean + factor z, for z ~ N(0, I).

    Arrays start with the axis of filters.
    """

    mean: Array
    factor: Array
    shadows: Array  # (draws, state_dim): an ensemble that follows the nonlinear model, to check the Gaussian
    tails: Array  # the forecast's mass beyond the updated mean: by the Gaussian, and by that ensemble
    # The previous z and the step's noise are link @ (1, z, v), for a standard normal v. Only for smoothing.
    link: Array

    @property
    def failed(self) -> np.ndarray:
        """A mask of the filters whose mean isn't finite, because the simulator wasn't."""
        return np.logical_not(np.isfinite(np.asarray(self.mean)).all(axis=1))


class _Parts(NamedTuple):
    """The moments of a function of a standard normal vector w, from its values at sigma points ±w.

    `odd` holds the part that changes sign with w, and `even` the part that doesn't, which comes from
    curvature. The function's covariance is odd oddᵀ + even evenᵀ.
    """

    mean: Array  # (size,)
    odd: Array  # (size, pairs)
    even: Array

    @classmethod
    def of(cls, values: jax.Array) -> "_Parts":
        """Split a function into its mean and its odd and even parts, from its `values` at the sigma points.

        `values` is ``(2 pairs, size)``: first at the points w, and then at -w.
        """
        ahead, behind = jnp.split(values - values[0], 2)  # so that constants stay exact
        middle, scale = (ahead + behind) / 2, len(ahead) ** -0.5
        mean = middle.mean(axis=0)
        return cls(values[0] + mean, scale * (ahead - behind).T / 2, scale * (middle - mean).T)

    @property
    def sd(self) -> Array:
        """The standard deviation of each component."""
        xp = namespace(self.odd)
        return xp.linalg.norm(xp.hstack([self.odd, self.even]), axis=1)


class Gaussians:
    """Square-root sigma-point Kalman filters that run side by side, each at its own static parameters.

    The methods are described in `Members`. A draw is held as its standard normal point z, where state = mean
    + factor z.
    """

    random = False

    def __init__(self, stepper: TracedStep) -> None:
        self.space = space = stepper.space
        self.approximate, self._readings = not stepper.linear, count_residuals(stepper)
        rows, dim = space.state_dim + max(self._readings), space.state_dim + space.noise_dim
        columns = (2 if self.approximate else 1) * len(self._points(dim)) + max(self._readings)
        self.width = 4 * columns * (rows + dim)
        affordable = int(_USUAL_WORK / (rows**2 * columns))
        least = 2 * _BLOCK if space.parameter_dim == 1 else 3 * _BLOCK
        count = np.clip(affordable, least, 8 * _BLOCK) * max(space.parameter_dim / 4, 1)
        self._block, self.count = (_BLOCK, _BLOCK * int(count // _BLOCK)) if space.parameter_dim else (1, 1)
        self._shadows = max(_SHADOWS // self.count, 8) if self.approximate else 0
        heavy = affordable < _BLOCK
        self._moves = [MoveKernel(space, partial(self._move_one, linked), heavy) for linked in (False, True)]
        self._outcomes = MoveKernel(space, self._at_points)

    def advance(self, move: BankMove, size: int, linked: bool) -> tuple[Beliefs, np.ndarray]:
        thetas, mean, factor, shadows = self._before(move)
        shadows = shadows[:, :0] if linked else shadows
        dim = (self.space.noise_dim if move.later else self.space.start_dim) + self._readings[move.later]
        noise = move.rng.standard_normal((*shadows.shape[:2], dim), np.float32)
        inputs = thetas, mean, factor, shadows, noise.astype(self.space.dtype, copy=False)
        after, log_evidence = self._moves[linked](inputs, move.args, later=move.later, block=self._block)
        return after, log_evidence.astype(float)

    def misfit(self, move: BankMove, after: Beliefs, weights: np.ndarray) -> float:
        """Measure how far the state is from Gaussian, as the largest gap between two CDFs beyond chance.

        One is the Gaussian's, and the other that of the *shadows*, an ensemble that follows the nonlinear
        model. Raises `Lost` if the gap is large, if they differ in the tail where the reading fell, or if the
        heaviest filter's linearisation fails.
        """
        if not self.approximate:
            return 0.0
        best = weights.argmax()
        member = tuple(part[best, None] for part in self._before(move)[:3])
        outcomes = self._outcomes(member, move.args, later=move.later)
        residuals, state = jax.tree.map(lambda leaf: np.asarray(leaf, float)[0], outcomes)
        _check_linearisation(residuals, state, after.mean[best])
        held = weights > 1e-4 / len(weights)
        mean, shadows, weights = np.asarray(after.mean)[held, None], after.shadows[held], weights[held]
        sd = np.linalg.norm(after.factor[held], axis=2)[:, None]
        varies = (sd > 100 * float(np.finfo(sd.dtype).eps) * abs(mean)).all(axis=(0, 1))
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

    def draw(self, beliefs: Beliefs, members: np.ndarray, rng: np.random.Generator) -> Picks:
        z = rng.standard_normal((len(members), self.space.state_dim))
        return Picks(members, z.astype(self.space.dtype))

    def states(self, beliefs: Beliefs, picks: Picks) -> np.ndarray:
        return _apply(beliefs.factor, *picks) + np.asarray(beliefs.mean)[picks.members]

    def back(self, move: BankMove, after: Beliefs, picks: Picks) -> tuple[Picks, np.ndarray]:
        members, z = picks
        v = move.rng.standard_normal((len(z), after.link.shape[2] - 1 - z.shape[1]))
        both = _apply(after.link, members, np.hstack([np.ones((len(z), 1)), z, v], dtype=z.dtype))
        size = z.shape[1] if move.later else 0
        return Picks(members, both[:, :size]), both[:, size:]

    def _before(self, move: BankMove) -> tuple[np.ndarray, ...]:
        """Return each filter's parameters, mean, covariance factor and check ensemble before a time step.

        Before the initial state is drawn there is no state, so the last three are then empty.
        """
        if move.later:
            return move.thetas, *move.before[:3]
        shapes = (0,), (0, 0), (self._shadows, 0)
        return move.thetas, *(np.zeros((len(move.thetas), *shape), self.space.dtype) for shape in shapes)

    def _points(self, dim: int) -> np.ndarray:
        """Return one of each ± pair of sigma points ``(pairs, dim)``, with identity covariance.

        For a nonlinear model they are dense, since points on the axes would miss cross terms.
        """
        if not self.approximate:
            return np.eye(max(dim, 1), dim) * dim**0.5
        pairs = max(dim, 2 * self.space.state_dim, 16)
        return np.linalg.qr(np.random.default_rng(0).standard_normal((pairs, dim)))[0] * pairs**0.5

    def _at_points(self, mover: Propagator, mean: jax.Array, factor: jax.Array) -> tuple[_Parts, _Parts]:
        """Run one model step at the sigma points of its noise and of the state N(mean, factor factorᵀ).

        Returns the moments of the readings' standardised residuals, and those of the next state.
        """
        half = self._points(len(mean) + mover.noise_dim)
        z, noise = np.hsplit(np.vstack([half, -half]), [len(mean)])
        moves: PyTree = jax.vmap(mover.transition)(mean + z @ factor.T, jnp.asarray(noise))
        return _Parts.of(moves.residuals), _Parts.of(moves.state)

    def _move_one(self, linked: bool, mover: Propagator, *member: jax.Array) -> tuple[Beliefs, jax.Array]:
        """Predict and update one sigma-point filter. Returns its new Gaussian and the step's log evidence.

        `member` holds its mean, covariance factor and check ensemble, and noise for that ensemble. If
        `linked`, the result also keeps what backward sampling needs.

        The readings say that residuals + ε = 0, for a standard normal ε. One triangular factor of the joint
        covariance of (residuals + ε, state, w) conditions on that, where w is the whitened previous state and
        the step's noise.
        """
        mean, factor, shadows, noise = member
        transition, noise_dim = mover.transition, mover.noise_dim
        residuals, state = self._at_points(mover, mean, factor)
        read, size, old = len(residuals.mean), self.space.state_dim, len(mean)
        half = self._points(old + noise_dim)
        w = _Parts(jnp.zeros(half.shape[1]), half.T / len(half) ** 0.5, 0 * half.T)
        parts = [residuals, state, w] if linked else [residuals, state]
        odd, even = jnp.vstack([part.odd for part in parts]), jnp.vstack([part.even for part in parts])
        spread = [jnp.eye(len(odd), read), odd] + ([even] if self.approximate else [])
        root = lower_root(jnp.hstack(spread), read + size)
        innovation = root[:read, :read]
        state_rows = root[read : read + size]
        crossed = jnp.vstack([state_rows[:, :read], _solve(innovation, residuals.odd @ w.odd.T).T])
        surprise = _solve(innovation, residuals.mean)
        centre, lagged = jnp.split(jnp.concatenate([state.mean, w.mean]) - crossed @ surprise, [size])
        # The readings' normalising constant is taken where their residuals are small, and so round least.
        near = transition(mean + factor @ lagged[:old], lagged[old:])
        constant = near.log_weight + jnp.square(jnp.asarray(near.residuals)).sum() / 2
        log_evidence = constant - surprise @ surprise / 2 - jnp.log(jnp.diag(innovation)).sum()
        moved: PyTree = jax.vmap(transition)(shadows, noise[:, :noise_dim])
        gain = crossed[:size] @ _solve(innovation, jnp.eye(read))
        shadows = moved.state - (moved.residuals + noise[:, noise_dim:]) @ gain.T
        tails = _tail_shares(state, centre, moved.state)
        link = jnp.column_stack([lagged, root[read + size :, read:]]) if linked else jnp.zeros((0, 0))
        after = Beliefs(centre, state_rows[:, read : read + size], shadows, tails, link)
        alive = jnp.isfinite(log_evidence + centre.sum() + after.factor.sum())
        return after, jnp.where(alive, log_evidence, -jnp.inf)


def count_residuals(stepper: TracedStep) -> tuple[int, ...]:
    """Count the scalar Gaussian readings of the initial state, and those of one time step.

    Returns an empty tuple unless both have log weights that are sums of squared residuals.
    """
    space = stepper.space

    def residuals(theta: jax.Array, args: ChainArgs) -> PyTree:
        chain = space.chain(theta, args)
        first = chain.start(jnp.zeros(0), jnp.zeros(space.start_dim))
        return first.residuals, chain.step(0, first.state, jnp.zeros(space.noise_dim)).residuals

    both = jax.eval_shape(residuals, np.zeros(space.parameter_dim, space.dtype), space.args(stepper.example))
    return () if any(each is None for each in both) else tuple(each.size for each in both)


def _tail_shares(forecast: _Parts, updated: jax.Array, shadows: jax.Array) -> jax.Array:
    """Return the forecast's probability of lying beyond the `updated` mean, as ``(2, state_dim)``.

    The first row is by the Gaussian `forecast`, and the second by `shadows`, draws from the nonlinear model.
    """
    sd, shift = forecast.sd, updated - forecast.mean
    beyond = jnp.where(shift < 0, shadows < updated, shadows > updated).sum(axis=0) / max(len(shadows), 1)
    return jnp.stack([jax.scipy.special.ndtr(-abs(shift) / jnp.where(sd > 0, sd, 1)), beyond])


def _solve(lower: jax.Array, values: Array) -> Array:
    """Solve with a lower triangular matrix, which is empty in a step without readings."""
    return solve_triangular(lower, values, lower=True) if len(lower) else values


def _apply(matrices: Array, chosen: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each of `vectors` by its `chosen` matrix, without a copy of a large matrix for each."""
    if matrices[0].size < 1000:
        return np.einsum("nij,nj->ni", matrices[chosen], vectors)
    products = np.empty((len(vectors), matrices.shape[1]), vectors.dtype)
    for member in np.unique(chosen):
        products[chosen == member] = vectors[chosen == member] @ matrices[member].T
    return products


def _check_linearisation(residuals: _Parts, state: _Parts, updated: Array) -> None:
    """Raise `Lost` unless a sigma-point update can be trusted.

    The readings must be near linear in the state and near their forecast, and the `updated` mean must stay
    within a few standard deviations of the forecast `state`, where the sigma points were.
    """
    curved = np.square(residuals.even).sum(axis=1)
    variance = 1 + curved + np.square(residuals.odd).sum(axis=1)
    if (abs(residuals.mean) > _LARGEST_SURPRISE * np.sqrt(variance)).any():
        raise Lost("a reading fell far out of its forecast")
    if curved.max(initial=0) > _CURVED_READING:  # the part that the state doesn't share is the sensor's own
        shared = np.linalg.qr(state.even.T)[0]
        own = curved - np.square(residuals.even @ shared).sum(axis=1)
        if (curved / variance).max() > _CURVED_SHARE or own.max() > _CURVED_READING:
            raise Lost("the readings are far from linear in the state")
    if (np.abs(updated - state.mean) > _LARGEST_SHIFT * state.sd + 1e-5 * np.abs(updated)).any():
        raise Lost("a reading moved the state far out of its forecast")
