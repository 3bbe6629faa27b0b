"""Posteriors without a trajectory to reduce, on which samplers are tested and timed.

Lynx-hare, eight schools and GARCH(1, 1) follow their definitions in posteriordb, whose data they take.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppl_rom.types import Array


def banana() -> None:
    """A curved prior without data: five independent pairs, u ~ N(0, 1) and v ~ N(u², 0.5²)."""
    with numpyro.plate("pair", 5):
        u = numpyro.sample("u", dist.Normal())
        numpyro.sample("v", dist.Normal(u**2, 0.5))


def banana_density() -> None:
    """The same banana as a bare density, which leaves no prior to non-centre."""
    u, v = numpyro.sample("uv", dist.ImproperUniform(constraints.real, (), (2, 5)))
    numpyro.factor("banana", dist.Normal().log_prob(u).sum() + dist.Normal(u**2, 0.5).log_prob(v).sum())


def lynx_hare(y: Array, steps_per_year: int = 5) -> None:
    """Lotka-Volterra dynamics by Runge-Kutta steps. `y` has the yearly pelts, with dims (time, species)."""
    rates = dist.TruncatedNormal(np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05]), low=0.0)
    growth, predation, death, feeding = numpyro.sample("theta", rates)
    start = numpyro.sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    h = 1 / steps_per_year

    def rate(z: jax.Array) -> jax.Array:
        return z * jnp.stack([growth - predation * z[1], feeding * z[0] - death])

    def step(z: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        k1 = rate(z)
        k2 = rate(z + h / 2 * k1)
        k3 = rate(z + h / 2 * k2)
        return z + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(z + h * k3)), z

    _, path = jax.lax.scan(step, start, length=(len(y) - 1) * steps_per_year + 1)
    numpyro.sample("y", dist.LogNormal(jnp.log(path[::steps_per_year]), sigma), obs=y)


def eight_schools(y: Array, sigma: Array) -> None:
    """Rubin's eight schools, non-centred: effects `y`, measured with errors `sigma`, share a normal prior."""
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def garch(y: Array, sigma1: float) -> None:
    """GARCH(1, 1), with a flat prior on the triangle alpha1 + beta1 < 1: one support depends on a latent."""

    def flat(name: str, support: constraints.Constraint) -> jax.Array:
        return numpyro.sample(name, dist.ImproperUniform(support, (), ()))

    mu, alpha0 = flat("mu", constraints.real), flat("alpha0", constraints.positive)
    alpha1 = flat("alpha1", constraints.unit_interval)
    beta1 = flat("beta1", constraints.interval(0, 1 - alpha1))

    def step(variance: jax.Array, y_t: jax.Array) -> tuple[jax.Array, jax.Array]:
        shock = (y_t - mu) ** 2
        return alpha0 + alpha1 * shock + beta1 * variance, variance

    first = jnp.square(sigma1)
    _, variances = jax.lax.scan(step, first, jnp.asarray(y))
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def cox_process(side: int = 64, cells: int = 30) -> tuple[Callable[..., None], Callable[[int], np.ndarray]]:
    """A log-Gaussian Cox process on the unit square, counted in a few cells: a model and ``simulate(seed)``.

    The log intensity has mean log 126 - 0.955 and covariance 1.91 exp(-33 r). It is whitened by the Cholesky
    factor of that covariance, of which only the counted cells' rows are needed.
    """
    centres = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    covariance = 1.91 * np.exp(-33 * np.hypot(*(centres[:, None] - centres).transpose(2, 0, 1)))
    rows = np.linalg.cholesky(covariance)[np.random.default_rng(0).choice(side**2, cells, replace=False)]
    offset = np.log(126) - 0.955 + np.log(1 / 16)

    def model(counts: Array | None = None) -> None:
        z = numpyro.sample("z", dist.Normal().expand([side**2]).to_event(1))
        numpyro.sample("counts", dist.Poisson(jnp.exp(offset + rows @ z)), obs=counts)

    def simulate(seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return rng.poisson(np.exp(offset + rows @ rng.standard_normal(side**2)))

    return model, simulate
