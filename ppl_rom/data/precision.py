"""The precision in which a model gets its data, which is JAX's."""

import jax
import numpy as np


def jax_dtype(dtype: np.dtype) -> np.dtype:
    """Give the type in which a model gets an array of this type."""
    return jax.dtypes.canonicalize_dtype(float if dtype.kind == "f" else dtype)


def check_precision(name: str, values: np.ndarray) -> None:
    """Raise ValueError if rounding to JAX's 32 bits would change the data by over 1% of its variation."""
    dtype, rows = jax.dtypes.canonicalize_dtype(values.dtype), np.atleast_1d(values)
    if dtype == values.dtype or not (values := values[np.isfinite(values)]).size:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = np.abs(values.astype(dtype) - values).max()
        size, detail, steps = np.abs(values).max(), np.ptp(values), np.diff(rows)
    steps = steps[np.isfinite(steps)]
    few = min(8, values.size / 2)
    if detail < 1e-12 * size or (detail < 1e-7 * size and len(np.unique(values)) <= few):
        detail = size  # a constant, but for the rounding of its own arithmetic
    elif steps.size > 1 and (steps >= 0).all() and steps.any():
        detail = np.median(steps[steps > 0])  # times, whose differences a model takes
    if rounding > 0.01 * detail:
        raise ValueError(
            f"{name!r} (from {values.min():.12g} to {values.max():.12g}) loses its detail in {dtype}. "
            "Shift or rescale it, or call numpyro.enable_x64() first."
        )
