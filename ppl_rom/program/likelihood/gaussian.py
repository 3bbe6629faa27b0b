"""Correlated Gaussians with missing components, using covariance factors without forming the covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from ppl_rom.types import Array

GAUSSIAN_VECTORS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_Whitened = tuple[jax.Array, jax.Array]  # residuals (..., m), and a scalar for each vector of them


def whiten(fn: dist.Distribution, value: Array, present: Array, partial: Array | bool = True) -> _Whitened:
    """Return whitened residuals r and a log normaliser c for the multivariate Gaussian `fn`.

    The marginal log density of the `present` components of `value` (..., n) is c - ½|r|².

    `partial` is False if every vector is whole or wholly missing, which saves a factorisation.
    """
    present = jnp.broadcast_to(present, jnp.shape(present)[:-1] + fn.event_shape)
    difference = jnp.where(present, value - fn.loc, 0)
    if isinstance(fn, dist.LowRankMultivariateNormal):
        residuals, log_det = _whiten_low_rank(fn, difference, present)
    else:
        factor = _marginal_factor(jnp.asarray(fn.scale_tril, float), present, partial)
        residuals = solve_triangular(factor, difference[..., None], lower=True)[..., 0]
        log_det = _log_det(factor)
    return residuals, -log_det - present.sum(-1) * np.log(2 * np.pi) / 2


def condition(fn: dist.Distribution, draw: jax.Array, value: Array) -> jax.Array:
    """Turn a `draw` from `fn` into a draw conditioned on the components of `value` that aren't NaN.

    By Matheron's rule it is x + Σ₊ₒ Σₒₒ⁻¹ (yₒ - xₒ), where x is the draw, y the value, Σ the covariance,
    o stands for those components, and + for all of them.
    """
    present = ~jnp.isnan(value)

    def misfit(shift: jax.Array) -> jax.Array:
        return (whiten(fn, fn.loc + shift, present)[0] ** 2).sum() / 2

    solved = jax.grad(misfit)(jnp.where(present, value, draw) - draw)
    noise = jnp.einsum("...ji,...j->...i", fn.scale_tril, solved)
    return draw + jnp.einsum("...ij,...j->...i", fn.scale_tril, noise)


def _marginal_factor(factor: jax.Array, present: jax.Array, partial: Array | bool) -> jax.Array:
    """Return a Cholesky factor (..., n, n) of the covariance, with missing components as unit white noise."""
    kept = jnp.where(present[..., None], jnp.tril(factor), 0)
    units = jnp.where(present[..., None], 0, jnp.eye(factor.shape[-1]))

    def triangularise(kept: jax.Array, units: jax.Array) -> jax.Array:
        root = jnp.concatenate([kept, units], axis=-1)
        return jnp.linalg.qr(root.mT, mode="r").mT

    return jax.lax.cond(partial, triangularise, jnp.add, kept, jnp.broadcast_to(units, kept.shape))


def _whiten_low_rank(fn: dist.Distribution, difference: jax.Array, present: jax.Array) -> _Whitened:
    """Return whitened residuals r (..., n + rank) and ½ log det Σ, for the covariance Σ = W Wᵀ + D.

    W is ``fn.cov_factor`` and D is the diagonal ``fn.cov_diag``, both for the `present` components only.
    `difference` (..., n) is the value less the mean.

    r is the part of the vector (D^-½ difference, 0) that lies outside the range of the matrix (D^-½ W, I).
    """
    sd = jnp.sqrt(jnp.where(present, fn.cov_diag, 1))
    loadings = jnp.where(present[..., None], fn.cov_factor, 0) / sd[..., None]
    rank = loadings.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(rank), (*loadings.shape[:-2], rank, rank))
    basis, triangle = jnp.linalg.qr(jnp.concatenate([loadings, identity], axis=-2))
    scaled = difference / sd
    padding = jnp.zeros((*scaled.shape[:-1], rank))
    scaled = jnp.concatenate([scaled, padding], axis=-1)
    explained = jnp.einsum("...ij,...j->...i", basis, jnp.einsum("...ji,...j->...i", basis, scaled))
    return scaled - explained, jnp.log(sd).sum(-1) + _log_det(triangle)


def _log_det(triangle: jax.Array) -> jax.Array:
    return jnp.log(abs(jnp.diagonal(triangle, axis1=-2, axis2=-1))).sum(-1)
