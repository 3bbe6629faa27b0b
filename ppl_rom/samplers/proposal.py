"""Independent proposals: Gaussians at the posterior's modes, mixed with something wide as a defence."""

from functools import partial, reduce
from math import lgamma
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import Array, namespace, on_rows, pytree
from ppl_rom.diagnostics import weights
from ppl_rom.results import layout
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.modes.laplace import LaplaceFit
from ppl_rom.transport.quality import HostDensity

DEFENCE_SHARE = 0.05
_DEGREES = 3


@pytree("normal", "_light", "_heavy")
class Prior:
    """The prior of z, where that is N(0, I). Other coordinates get Student's t₂, whose tails cover theirs."""

    def __init__(self, normal: np.ndarray) -> None:
        self.normal, self._light, self._heavy = normal, np.flatnonzero(normal), np.flatnonzero(~normal)

    @property
    def dim(self) -> int:
        return len(self.normal)

    def widen(self, rng: Any, noise: Array) -> Array:
        """Draws, from standard normal ones."""
        xp = namespace(noise)
        return noise / xp.sqrt(xp.where(self.normal, 1, rng.standard_exponential(noise.shape)))

    def log_prob(self, z: Array) -> Array:
        heavy = -1.5 * namespace(z).log(2 + z[:, self._heavy] ** 2).sum(axis=-1)
        return standard_normal_log_density(z[:, self._light]) + heavy

    def score(self, z: Array) -> Array:
        return -z * namespace(z).where(self.normal, 1, 3 / (2 + z**2))


@jax.tree_util.register_static
class HeavyTails(NamedTuple):
    """The multivariate Student's t₃, for a density that a map has made about N(0, I)."""

    dim: int

    def widen(self, rng: Any, noise: Array) -> Array:
        return noise * namespace(noise).sqrt(_DEGREES / rng.chisquare(_DEGREES, (len(noise), 1)))

    def log_prob(self, x: Any) -> Any:
        power = (_DEGREES + self.dim) / 2
        log_norm = lgamma(power) - lgamma(_DEGREES / 2) - self.dim / 2 * np.log(_DEGREES * np.pi)
        xp = x.__array_namespace__()
        return log_norm - power * xp.log1p(xp.vecdot(x, x) / _DEGREES)

    def score(self, x: Array) -> Array:
        return -x * (_DEGREES + self.dim) / (_DEGREES + namespace(x).vecdot(x, x)[:, None])


class Weighed(NamedTuple):
    """Independent draws from a proposal."""

    z: np.ndarray  # (N, dim)
    log_target: np.ndarray
    log_proposal: np.ndarray
    fit_log_weights: np.ndarray  # of the feasible draws from the main fit, as if it were the whole proposal

    @property
    def log_weights(self) -> np.ndarray:
        return self.log_target - self.log_proposal

    def summary(self) -> dict[str, float]:
        """The figures by which a proposal is judged, under their names in ``sample_stats``."""
        return {
            layout.WEIGHT_ESS: float(weights.weight_ess(self.log_weights)),
            layout.PARETO_K: weights.pareto_k(self.log_weights),
            layout.VARIANCE_DIAGNOSTIC: weights.variance_diagnostic(self.fit_log_weights),
        }

    def starts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Points drawn by weight, with the weights flattened until the points are distinct."""
        log_weights = self.log_weights
        while weights.weight_ess(log_weights) < min(4 * count, np.isfinite(log_weights).sum() / 2):
            log_weights = log_weights / 2
        return self.z[rng.permutation(weights.resample(rng, log_weights, count))]


class Proposal(NamedTuple):
    gaussians: list[Gaussian]  # the main mode's first
    defence: Prior | HeavyTails
    shares: Any  # of each Gaussian, then of the defence

    @classmethod
    def mix(cls, fits: list[LaplaceFit], defence: Prior | HeavyTails) -> "Proposal":
        """The Gaussian at each mode, and the defence."""
        if not fits:
            return cls([], defence, np.ones(1))
        shares = mode_shares([fit.log_evidence for fit in fits])
        shares = np.append(shares * (1 - DEFENCE_SHARE), DEFENCE_SHARE)
        return cls([fit.gaussian for fit in fits], defence, shares)

    @classmethod
    def standard(cls, dim: int) -> "Proposal":
        """For a density that is close to N(0, I)."""
        return cls.mix([LaplaceFit(Gaussian.standard(np.zeros(dim)), 0.0)], HeavyTails(dim))

    def sample(self, rng: Any, count: int) -> Array:
        """`rng` is NumPy's generator, or a `device.Random`."""
        return self._sample(rng, count)[0]

    def weigh(self, target: HostDensity, rng: np.random.Generator, count: int) -> "Weighed":
        z, chosen = self._sample(rng, count)
        with np.errstate(all="ignore"):  # the defence reaches far
            log_target, parts = target.log_density(z), self._log_parts(z)
            log_target = np.where(np.isfinite(log_target), log_target, -np.inf)
            own = (log_target - parts[0])[np.isfinite(log_target) & (chosen == 0)]
        return Weighed(z, log_target, np.logaddexp.reduce(parts), own)

    def _sample(self, rng: Any, count: int) -> tuple[Array, Array]:
        chosen = rng.choice(len(self.shares), count, p=self.shares)
        z = rng.standard_normal((count, self.defence.dim))
        for index, gaussian in enumerate(self.gaussians):
            if not _is_standard(gaussian):
                z = on_rows(chosen == index, gaussian, z)
        return on_rows(chosen == len(self.gaussians), partial(self.defence.widen, rng), z), chosen

    def sample_one(self, key: jax.Array, current: jax.Array | None = None) -> jax.Array:
        """One draw in JAX, where the defence is `HeavyTails`. One array of noise compiles fastest.

        Half of the time a `current` point hops instead: it keeps its place in its own Gaussian, and takes
        another one. That crosses between modes where fresh draws are refused. Both moves are reversible for
        this density.
        """
        noise, radial, lots = jnp.split(
            jax.random.normal(key, (self.defence.dim + _DEGREES + 3,)),
            [self.defence.dim, self.defence.dim + _DEGREES],
        )
        choice, owner, coin = jax.scipy.special.ndtr(lots)
        options = [gaussian(noise) for gaussian in self.gaussians] + [noise / jnp.sqrt(jnp.mean(radial**2))]
        fresh = jnp.stack(options)[weights.pick(jnp.asarray(self.shares), choice)]
        if current is None or len(self.gaussians) < 2:
            return fresh
        own = weights.pick(jax.nn.softmax(jnp.stack(self._log_parts(current))), owner)
        place = jnp.stack([gaussian.inv(current) for gaussian in self.gaussians] + [current])[own]
        hops = jnp.stack([gaussian(place) for gaussian in self.gaussians])
        hop = jnp.where(own < len(hops), hops[weights.pick(jnp.asarray(self.shares[:-1]), choice)], current)
        return jnp.where(coin < 0.5, hop, fresh)

    @property
    def has_several_modes(self) -> bool:
        return any((gaussian.mean != self.gaussians[0].mean).any() for gaussian in self.gaussians)

    def log_prob(self, z: Any) -> Any:
        return reduce(z.__array_namespace__().logaddexp, self._log_parts(z))

    def score(self, z: Array) -> Array:
        """The gradient of `log_prob`."""
        scores = [gaussian.stretch(gaussian.mean - z, -2) for gaussian in self.gaussians]
        xp = namespace(z)
        parts = xp.stack(self._log_parts(z))
        shares = xp.exp(parts - parts.max(axis=0))
        return xp.einsum(
            "kn,knd->nd", shares / shares.sum(axis=0), xp.stack([*scores, self.defence.score(z)])
        )

    def _log_parts(self, z: Any) -> list[Any]:
        parts = [standard_normal_log_density(z) if _is_standard(g) else g.log_prob(z) for g in self.gaussians]
        log_shares = z.__array_namespace__().log(self.shares)
        return [part + log_shares[index] for index, part in enumerate([*parts, self.defence.log_prob(z)])]


def mode_shares(log_evidence: list[float]) -> np.ndarray:
    """Modes share by their Laplace evidence, flattened since that can be far out for a skewed mode."""
    return 0.8 * weights.normalise(log_evidence) + 0.2 / len(log_evidence)


def _is_standard(gaussian: Gaussian) -> bool:
    """Spares several passes over a large batch."""
    unscaled = not len(gaussian.scales) and not gaussian.factor
    return isinstance(gaussian.mean, np.ndarray) and unscaled and not gaussian.mean.any()
