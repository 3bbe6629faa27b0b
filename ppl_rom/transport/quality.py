"""How well a map fits a density, judged by the log importance weights of the map's own draws."""

from typing import NamedTuple, Protocol

import jax
import numpy as np

from ppl_rom.device import namespace, on_rows, pytree
from ppl_rom.diagnostics.weights import variance_diagnostic
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.maps import Map
from ppl_rom.types import SameArray


class HostDensity(Protocol):
    """A log density of batches of points ``(N, dim)``, such as a `Target`. It is -inf where there is no mass.

    It is a pytree, and takes NumPy arrays or arrays that JAX is tracing. Under a trace, the constant `offset`
    is subtracted from its values, to keep them precise in float32.
    """

    @property
    def offset(self) -> float: ...

    @property
    def dim(self) -> int: ...

    def log_density(self, z: SameArray) -> SameArray: ...

    def value_and_grad(self, z: SameArray) -> tuple[SameArray, SameArray]: ...


@pytree("target", static=("dim",))
class Counted:
    """A wrapper that counts a target density's evaluations.

    Log densities so low that later arithmetic would overflow become -inf.
    """

    count = 0

    def __init__(self, target: HostDensity) -> None:
        self.target, self.dim, self.offset = target, target.dim, target.offset

    def log_density(self, z: SameArray) -> SameArray:
        self.count += len(z)
        return _floored(self.target.log_density(z))

    def value_and_grad(self, z: SameArray) -> tuple[SameArray, SameArray]:
        self.count += len(z)
        values, gradients = self.target.value_and_grad(z)
        values = _floored(values)
        zeroed = on_rows(values == -np.inf, namespace(z).zeros_like, gradients)
        return values, zeroed  # type: ignore[return-value]


def add_evaluations(target: HostDensity, count: int) -> None:
    """Add evaluations that were made inside a compiled loop to each evaluation counter within `target`."""
    for node in jax.tree.leaves(target, is_leaf=lambda node: isinstance(node, Counted)):
        if isinstance(node, Counted):
            node.count += count


def _floored(values: SameArray) -> SameArray:
    lowest = -1e50 if values.dtype == np.float64 else -1e15
    return namespace(values).where(values < lowest, -np.inf, values)


def log_weights(transport: Map, target: HostDensity, x: np.ndarray) -> np.ndarray:
    """Find the log importance weights of a map's images of x ``(N, dim)``. An exact map's are all equal.

    For the map T and the target π, they are log π(T(x)) + log det ∇T(x) - log N(x; 0, I).
    """
    z, log_det = transport.forward(x)
    return target.log_density(z) + log_det - standard_normal_log_density(x)


class Quality(NamedTuple):
    """Figures of a map's fit to a density, from its log importance weights."""

    diagnostic: float  # ½ Var of the log weights, over the points where the target has density
    outside: float  # the share of points where it has none
    elbo: float  # the log evidence less KL(map ‖ target), with the map cut down to the target's support

    @classmethod
    def of(cls, log_weights: np.ndarray) -> "Quality":
        """Summarise the log importance weights ``(N,)`` of independent draws from a map."""
        finite = log_weights[np.isfinite(log_weights)]
        share = len(finite) / len(log_weights)
        if len(finite) < 2:
            return cls(np.inf, 1 - share, -np.inf)
        return cls(variance_diagnostic(finite), 1 - share, float(finite.mean() + np.log(share)))

    @property
    def loss(self) -> float:
        """Half the variance of the log importance weights, plus a penalty for draws outside the support.

        The penalty is the KL divergence that those draws stand for, -log(1 - their share).
        """
        return self.diagnostic - np.log1p(-self.outside) if self.outside < 1 else np.inf

    def beats(self, other: "Quality", margin: float = 0.0) -> bool:
        """True if this map's loss is lower than the other's by the share `margin`, on the same points.

        A map that is far too narrow has a modest variance too, so the KL divergence must not have risen. One
        wild point can ruin a variance, so a large fall in the KL divergence is enough alone.
        """
        gain = self.elbo - other.elbo if self.elbo > -np.inf else -np.inf
        return gain > 1 or (gain > -0.1 and self.loss < (1 - margin) * other.loss)
