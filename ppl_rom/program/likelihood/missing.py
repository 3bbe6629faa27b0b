"""NaN in an observation means that it is missing, component by component."""

from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from ppl_rom.program.likelihood.distributions import Gappy, PerStep, core_of, has_layer
from ppl_rom.program.likelihood.gaussian import GaussianVector
from ppl_rom.program.scan import wrap_bodies


class mask_missing(Messenger):
    """A NumPyro handler that treats NaN in observed values as not observed.

    Independent components are dropped one by one, and a correlated Gaussian is marginalised. Any other
    multivariate observation must be whole or wholly missing. ``sample`` applies this handler itself; wrap a
    model in it for NumPyro's own ``MCMC`` and ``SVI``.

    Args:
        fn: the model.
        exempt: sites at which NaN is a failure, not a gap.
    """

    def __init__(self, fn: Callable[..., Any] | None = None, exempt: Container[str] = ()) -> None:
        self.exempt = exempt
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        wrap_bodies(msg, _keep_steps_apart)
        if not is_observation(msg) or msg["name"] in self.exempt or isinstance(msg["fn"], Gappy):
            return
        value = msg["value"]
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            return
        if isinstance(value, jax.core.Tracer):
            msg["fn"] = Gappy(msg["fn"])
        elif np.isnan(value).any():
            check_gaps(msg["name"], indivisible_dims(msg["fn"]), value)
            msg["fn"] = Gappy(msg["fn"])


class _readings_per_step(Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        wrap_bodies(msg, _keep_steps_apart)
        if is_observation(msg):
            msg["fn"] = per_step(msg)


def _keep_steps_apart(body: Callable[[], Any], _: None) -> Any:
    with _readings_per_step():
        return body()


def per_step(site: dict[str, Any]) -> dist.Distribution:
    """The distribution of a site in a scan or a cond, ready to be stacked."""
    return site["fn"] if has_layer(site["fn"], PerStep) else PerStep(spread_over(site["fn"], site["value"]))


def spread_over(fn: dist.Distribution, value: Any) -> dist.Distribution:
    """`fn` with the batch axes of `value`, which may repeat it."""
    shape = fn.shape() if value is None else jnp.shape(value)
    if len(shape) < len(fn.shape()) or any(
        a not in (1, b) for a, b in zip(fn.shape()[::-1], shape[::-1], strict=False)
    ):
        return fn
    return fn.expand(shape[: len(shape) - fn.event_dim])


def is_observation(site: dict[str, Any]) -> bool:
    """Whether a site holds data. A `numpyro.factor` counts as observed, but holds none."""
    return site["type"] == "sample" and site["is_observed"] and not isinstance(core_of(site["fn"]), dist.Unit)


def indivisible_dims(fn: dist.Distribution) -> int:
    """How many trailing axes of a value must be present or missing together."""
    fn = core_of(fn)
    return 0 if type(fn) in GaussianVector.__args__ else fn.event_dim


def check_gaps(name: str, indivisible: int, value: Any) -> None:
    missing, axes = np.isnan(value), tuple(range(-indivisible, 0))
    if (missing.any(axes) != missing.all(axes)).any():
        raise ValueError(
            f"Site {name!r} has partly missing vectors, and its distribution can't be marginalised. Use "
            "independent components or a MultivariateNormal, or set the whole vector to NaN."
        )
