"""Independence proposals: Gaussians at the posterior's modes, mixed with a wide defensive component.

The defensive component keeps importance weights bounded where the Gaussians' tails are too light. Methods
run in NumPy or under a JAX trace.
"""

from functools import reduce
from math import lgamma
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import Generator, namespace, on_rows, pytree
from ppl_rom.diagnostics import weights
from ppl_rom.results import layout
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.modes.laplace import LaplaceFit
from ppl_rom.transport.quality import HostDensity
from ppl_rom.types import Array

_DEFENCE_SHARE = 0.05


@jax.tree_util.register_static
class StudentT(NamedTuple):
    """The standard multivariate Student's t: N(0, I) times √(ν / χ²), with ν = `degrees` of freedom."""

    dim: int
    degrees: int = 3

    def scales(self, rng: Generator, count: int) -> Array:
        """Draw the factors (count, 1) that turn standard normal draws into draws of this distribution."""
        return (self.degrees / rng.chisquare(self.degrees, (count, 1))) ** 0.5

    def log_prob(self, x: Array) -> Array:
        """Return the log density at x (..., dim)."""
        xp, (dim, degrees) = namespace(x), self
        power = (degrees + dim) / 2
        log_norm = lgamma(power) - lgamma(degrees / 2) - dim / 2 * np.log(degrees * np.pi)
        return log_norm - power * xp.log1p(xp.vecdot(x, x) / degrees)

    def score(self, x: Array) -> Array:
        """Return the gradient of the log density at x (N, dim)."""
        squares = namespace(x).vecdot(x, x)[:, None]
        return -x * (self.degrees + self.dim) / (self.degrees + squares)


@pytree("normal", "_light", "_heavy", static=("dim",))
class Prior:
    """A heavy-tailed density that covers a program's prior, for use as a proposal's defensive component.

    It is N(0, 1) in the coordinates where `normal` (dim,) is True, as the prior is. The others are
    independent Student's t with 2 degrees of freedom, whose tails cover the prior's.
    """

    def __init__(self, normal: np.ndarray) -> None:
        self.normal, self.dim = normal, len(normal)
        self._light, self._heavy = np.flatnonzero(normal), np.flatnonzero(~normal)

    def scales(self, rng: Generator, count: int) -> Array:
        exponential = rng.standard_exponential((count, self.dim))
        return namespace(exponential).where(self.normal, 1, exponential) ** -0.5

    def log_prob(self, z: Array) -> Array:
        light, heavy = z[:, self._light], z[:, self._heavy]
        log_heavy = -1.5 * namespace(z).log(2 + heavy**2).sum(axis=-1)
        return standard_normal_log_density(light) + log_heavy

    def score(self, z: Array) -> Array:
        return -z * namespace(z).where(self.normal, 1, 3 / (2 + z**2))


class Weighed(NamedTuple):
    """Independent draws from a proposal, with the log densities of the target and the proposal at each."""

    z: np.ndarray  # (N, dim)
    log_target: np.ndarray
    log_proposal: np.ndarray
    fit_log_weights: np.ndarray  # of the main Gaussian's feasible draws, as if it were the whole proposal

    @property
    def log_weights(self) -> np.ndarray:
        """The log importance weights (N,)."""
        return self.log_target - self.log_proposal

    @property
    def efficiency(self) -> float:
        """The effective sample size of the importance weights, as a share of the draws."""
        return float(weights.weight_ess(self.log_weights)) / len(self.z)

    def summary(self) -> dict[str, float]:
        """Compute the importance weights' effective sample size, Pareto k and variance diagnostic.

        They are keyed by their names in ``sample_stats``.
        """
        return {
            layout.WEIGHT_ESS: float(weights.weight_ess(self.log_weights)),
            layout.PARETO_K: weights.pareto_k(self.log_weights),
            layout.VARIANCE_DIAGNOSTIC: weights.variance_diagnostic(self.fit_log_weights),
        }

    def starts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Resample `count` of the draws as starts for chains, flattening the weights so that they differ."""
        log_weights = self.log_weights
        while weights.weight_ess(log_weights) < min(4 * count, np.isfinite(log_weights).sum() / 2):
            log_weights = log_weights / 2
        return self.z[rng.permutation(weights.resample(rng, log_weights, count))]


class Proposal(NamedTuple):
    """An independence proposal: a mixture of Gaussians and one heavy-tailed, defensive component.

    The defensive component, `defence`, bounds importance weights where the Gaussians' tails are too light.
    """

    gaussians: list[Gaussian]  # The main mode's comes first.
    defence: Prior | StudentT
    shares: Array  # the mixture weight of each Gaussian, and then that of the defence

    @classmethod
    def mix(cls, fits: list[LaplaceFit], defence: Prior | StudentT) -> "Proposal":
        """Mix the Gaussian `fits` at the posterior's modes, if any, with the heavy-tailed `defence`."""
        if not fits:
            return cls([], defence, np.ones(1))
        shares = mode_shares([fit.log_evidence for fit in fits]) * (1 - _DEFENCE_SHARE)
        return cls([fit.gaussian for fit in fits], defence, np.append(shares, _DEFENCE_SHARE))

    @classmethod
    def around(cls, gaussian: Gaussian, defence: float = _DEFENCE_SHARE) -> "Proposal":
        """Mix one Gaussian with a standard Student's t, whose mixture weight is `defence`."""
        return cls([gaussian], StudentT(gaussian.dim), np.array([1 - defence, defence]))

    def sample(self, rng: Generator, count: int) -> tuple[Array, Array]:
        """Draw points (count, dim), and give the index of the component that each came from."""
        chosen = rng.choice(len(self.shares), count, p=self.shares)
        z = rng.standard_normal((count, self.defence.dim))
        for index, gaussian in enumerate(self.gaussians):
            if not _is_standard(gaussian):
                z = on_rows(chosen == index, gaussian, z)
        defensive = chosen == len(self.gaussians)
        return on_rows(defensive, lambda u: u * self.defence.scales(rng, len(u)), z), chosen

    def weigh(self, target: HostDensity, rng: np.random.Generator, count: int) -> Weighed:
        """Draw `count` points and compute their importance weights for `target`."""
        z, chosen = self.sample(rng, count)
        with np.errstate(all="ignore"):  # The defence's draws can be far enough out to overflow.
            log_target, parts = np.asarray(target.log_density(z)), self._log_parts(z)
            log_target = np.where(np.isfinite(log_target), log_target, -np.inf)
            own = (log_target - parts[0])[np.isfinite(log_target) & (chosen == 0)]
        return Weighed(np.asarray(z), log_target, np.logaddexp.reduce(parts), own)

    def sample_one(self, key: Array, current: Array | None = None) -> Array:
        """Draw one point from the mixture in JAX. Its heavy-tailed component must be a `StudentT`.

        If there are several Gaussians, then half of the time the `current` point hops instead. It keeps its
        whitened position in its own Gaussian, and moves to another one. That crosses between modes where
        fresh draws would be rejected. Both moves are reversible for this mixture.
        """
        assert isinstance(self.defence, StudentT)
        dim, degrees = self.defence
        # All the random numbers come from one call, because each call is slow to compile.
        normals = jax.random.normal(key, (dim + degrees + 3,))
        noise, radial, lots = jnp.split(normals, [dim, dim + degrees])
        choice, owner, coin = jax.scipy.special.ndtr(lots)
        heavy = noise / jnp.sqrt(jnp.mean(radial**2))
        shares = jnp.asarray(self.shares)
        options = [gaussian(noise) for gaussian in self.gaussians]
        fresh = jnp.stack([*options, heavy])[weights.pick(shares, choice)]
        if current is None or len(self.gaussians) < 2:
            return fresh
        own = weights.pick(jax.nn.softmax(jnp.stack(self._log_parts(current))), owner)
        place = jnp.stack([gaussian.inv(current) for gaussian in self.gaussians] + [current])[own]
        hops = jnp.stack([gaussian(place) for gaussian in self.gaussians])
        hop = jnp.where(own < len(hops), hops[weights.pick(shares[:-1], choice)], current)
        return jnp.where(coin < 0.5, hop, fresh)

    def log_prob(self, z: Array) -> Array:
        """Return the mixture's log density at z (..., dim)."""
        return reduce(namespace(z).logaddexp, self._log_parts(z))

    def score(self, z: Array) -> Array:
        """Return the gradient of the log density at z (N, dim)."""
        xp = namespace(z)
        scores = [gaussian.stretch(gaussian.mean - z, -2) for gaussian in self.gaussians]
        scores.append(self.defence.score(z))
        parts = xp.stack(self._log_parts(z))
        shares = xp.exp(parts - parts.max(axis=0))
        return xp.einsum("kn,knd->nd", shares / shares.sum(axis=0), xp.stack(scores))

    def _log_parts(self, z: Array) -> list[Array]:
        """Return each component's log density at z, plus the log of its mixture weight."""
        parts = [standard_normal_log_density(z) if _is_standard(g) else g.log_prob(z) for g in self.gaussians]
        log_shares = namespace(z).log(self.shares)
        return [part + log_shares[index] for index, part in enumerate([*parts, self.defence.log_prob(z)])]


def mode_shares(log_evidence: list[float]) -> np.ndarray:
    """Return a mixture weight for each mode, from the Laplace estimates of the modes' log masses.

    A fifth of the weight is shared equally, since those estimates are poor for a skewed mode.
    """
    return 0.8 * weights.normalise(log_evidence) + 0.2 / len(log_evidence)


def refit_gaussian(fit: Gaussian, z: Array, shrinkage: float, floor: float) -> Gaussian:
    """Move a Gaussian to the mean and covariance of the points z (N, dim), if N is at least 2 dim.

    In the coordinates that whiten `fit`, correlations are shrunk by the share ``shrinkage * dim / N``, since
    few points can't resolve them, and `floor` is added to each variance.
    """
    xp, (count, dim) = namespace(z), z.shape
    if count < 2 * dim:
        return fit
    shrink = min(shrinkage * dim / count, 1)
    covariance = xp.atleast_2d(xp.cov(fit.inv(z).T))
    covariance = (1 - shrink) * covariance + xp.diag(shrink * xp.diag(covariance) + floor)
    factor = fit.stretch(xp.linalg.cholesky(covariance).T).T
    return Gaussian.from_factor(xp.mean(z, axis=0), factor)


def _is_standard(gaussian: Gaussian) -> bool:
    """True if the Gaussian is known to be N(0, I). Skipping it then saves passes over a large batch."""
    unscaled = not len(gaussian.scales) and not gaussian.factor
    return isinstance(gaussian.mean, np.ndarray) and unscaled and not gaussian.mean.any()
