"""Correlated Gaussians with missing components, from their square roots: no covariance is formed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

GaussianVector = dist.MultivariateNormal | dist.LowRankMultivariateNormal


def whiten(
    fn: Any, value: ArrayLike, present: ArrayLike, partial: ArrayLike = True
) -> tuple[jax.Array, jax.Array]:
    """r and c, such that the `present` components of `value` have the log density c - ½|r|².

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


def condition(fn: Any, draw: jax.Array, value: jax.Array) -> jax.Array:
    """A `draw` from `fn`, moved to a draw given the components of `value` that aren't NaN.

    By Matheron's rule it is x + Σ₊ₒ Σₒₒ⁻¹ (yₒ - xₒ), where o stands for those components.
    """
    present = ~jnp.isnan(value)

    def misfit(shift: jax.Array) -> jax.Array:
        return (whiten(fn, fn.loc + shift, present)[0] ** 2).sum() / 2

    solved = jax.grad(misfit)(jnp.where(present, value, draw) - draw)
    noise = jnp.einsum("...ji,...j->...i", fn.scale_tril, solved)
    return draw + jnp.einsum("...ij,...j->...i", fn.scale_tril, noise)


def _marginal_factor(factor: jax.Array, present: jax.Array, partial: ArrayLike) -> jax.Array:
    """A lower triangular root of the covariance in which missing components are independent unit noise."""
    kept = jnp.where(present[..., None], jnp.tril(factor), 0)
    units = jnp.broadcast_to(jnp.where(present[..., None], 0, jnp.eye(factor.shape[-1])), kept.shape)

    def triangularise(kept: jax.Array, units: jax.Array) -> jax.Array:
        return jnp.linalg.qr(jnp.concatenate([kept, units], axis=-1).mT, mode="r").mT

    return jax.lax.cond(partial, triangularise, jnp.add, kept, units)


def _whiten_low_rank(fn: Any, difference: jax.Array, present: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For Σ = W Wᵀ + D, r is the part of (D^-½ difference, 0) outside the range of (D^-½ W, I)."""
    sd = jnp.sqrt(jnp.where(present, fn.cov_diag, 1))
    loadings = jnp.where(present[..., None], fn.cov_factor, 0) / sd[..., None]
    rank = loadings.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(rank), (*loadings.shape[:-2], rank, rank))
    basis, triangle = jnp.linalg.qr(jnp.concatenate([loadings, identity], axis=-2))
    scaled = difference / sd
    scaled = jnp.concatenate([scaled, jnp.zeros((*scaled.shape[:-1], rank))], axis=-1)
    explained = jnp.einsum("...ij,...j->...i", basis, jnp.einsum("...ji,...j->...i", basis, scaled))
    return scaled - explained, jnp.log(sd).sum(-1) + _log_det(triangle)


def _log_det(triangle: jax.Array) -> jax.Array:
    return jnp.log(abs(jnp.diagonal(triangle, axis1=-2, axis2=-1))).sum(-1)
