"""NaN in an observation means that it is missing, component by component."""

from collections.abc import Callable, Container

import numpy as np
import numpyro.distributions as dist

from ppl_rom.internals.of_jax import Tracer
from ppl_rom.internals.of_numpyro import Message, Messenger, wrap_bodies
from ppl_rom.program.likelihood.distributions import Gappy, core_of, is_floating, partly_missing, per_step
from ppl_rom.program.likelihood.gaussian import GAUSSIAN_VECTORS
from ppl_rom.program.running import intercept
from ppl_rom.types import Array, Model, PyTree


class mask_missing(Messenger):
    """A NumPyro handler that treats NaN in observed values as not observed.

    Independent components are dropped one by one, and a correlated Gaussian is marginalised. Any other
    multivariate observation must be whole or wholly missing. ``sample`` applies this handler itself; wrap a
    model in it for NumPyro's own ``MCMC`` and ``SVI``.

    Args:
        fn: the model.
        exempt: sites at which NaN is a failure, not a gap.
    """

    def __init__(self, fn: Model | None = None, exempt: Container[str] = ()) -> None:
        super().__init__(fn)
        self.exempt = exempt

    def process_message(self, msg: Message) -> None:
        wrap_bodies(msg, _keep_steps_apart)
        if not is_observation(msg) or msg["name"] in self.exempt or isinstance(msg["fn"], Gappy):
            return
        if holds_nan(msg["value"]):
            check_gaps(msg["name"], indivisible_dims(msg["fn"]), msg["value"])
        if may_have_gaps(msg["value"]):
            msg["fn"] = Gappy(msg["fn"])


def _keep_steps_apart(body: Callable[[], PyTree], _: None) -> PyTree:
    """Run a scan's or cond's body, wrapping each observation's distribution to be scored a step at a time."""

    def wrap(msg: Message) -> None:
        wrap_bodies(msg, _keep_steps_apart)
        if is_observation(msg):
            msg["fn"] = per_step(msg["fn"], msg["value"])

    with intercept(wrap):
        return body()


def holds_nan(array: Array) -> bool:
    """Tell whether an array is known to hold NaN, which a traced one never is."""
    if isinstance(array, Tracer) or not is_floating(array):
        return False
    return bool(np.isnan(np.asarray(array)).any())


def may_have_gaps(array: Array) -> bool:
    """Tell whether an array holds NaN, or is a traced array of floats, which later might."""
    return is_floating(array) if isinstance(array, Tracer) else holds_nan(array)


def is_observation(site: Message) -> bool:
    """Tell whether a site holds data. A `numpyro.factor` counts as observed, but holds none."""
    return site["type"] == "sample" and site["is_observed"] and not isinstance(core_of(site["fn"]), dist.Unit)


def indivisible_dims(fn: dist.Distribution) -> int:
    """Count the trailing axes of a value of `fn` that must be present or missing together."""
    return 0 if type(core_of(fn)) in GAUSSIAN_VECTORS else core_of(fn).event_dim


def check_gaps(name: str, indivisible: int, value: Array) -> None:
    """Raise if the reading of site `name` is only partly missing over its last `indivisible` axes."""
    if partly_missing(np.isnan(np.asarray(value)), indivisible):
        raise ValueError(
            f"Site {name!r} has partly missing vectors, and its distribution can't be marginalised. Use "
            "independent components or a MultivariateNormal, or set the whole vector to NaN."
        )
