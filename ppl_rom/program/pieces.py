"""Running a program, or a piece of one, with its latents at given coordinates, and scoring its sites.

Both the flat density and the state-space form are built from this. All of it is for tracing only.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import jax
import jax.numpy as jnp

from ppl_rom.internals.of_numpyro import Message, Messenger, Trace, attach
from ppl_rom.program.coordinates import site_transform
from ppl_rom.program.latents import KEY, OUTSIDE, set_latents
from ppl_rom.program.likelihood.distributions import gaussian_residuals, log_prob
from ppl_rom.program.likelihood.imputation import IMPUTED
from ppl_rom.program.likelihood.missing import mask_missing
from ppl_rom.program.running import ModelRun, run_model
from ppl_rom.program.sites import Site, of_kind
from ppl_rom.types import Array, PyTree, SameArray

Blocks = dict[str, jax.Array]  # each latent's block of unconstrained coordinates, by site name
Shapes = dict[str, tuple[int, ...]]  # by site name


@dataclass(frozen=True)
class ModelPiece:
    """Code that can run on its own: a whole program, the part before its scan, or one step of the scan.

    Attributes:
        sites: those that ``run()`` meets.
        around: the handlers that surround it in the whole program, outermost first.
        place: where it lies in the program's control flow; see `latents`.
    """

    run: Callable[[], PyTree]
    sites: Sequence[Site]
    around: Sequence[Messenger] = ()
    place: str = OUTSIDE

    def run_with(self, choose: Callable[[Site, Message, PyTree], Array], given: PyTree) -> ModelRun:
        """Run the code with each latent at ``choose(site, message, given[site.name])``.

        NaN observations are left out as missing, unless they depend on latents.

        Inside a scan, `choose` gets one step's slice of what is given.
        """
        latents = {site.key: site for site in of_kind(self.sites, "latent")}
        by_key = {key: given[site.name] for key, site in latents.items()}
        setter = set_latents(lambda key, *rest: choose(latents[key], *rest), by_key, self.place)
        # Where an observed value depends on latents, its NaN may be a failed solve, and not a gap.
        exempt = [site.name for site in of_kind(self.sites, "observed") if site.dependent]
        return run_model(self.run, mask_missing(exempt=exempt), *self.around, setter)

    def run_at(self, blocks: Blocks) -> ModelRun:
        """Run the code with its latents at the unconstrained coordinates `blocks`, which are by site name.

        A latent whose coordinates aren't standard normal has log |d value / d coordinates| attached to it.
        """

        def choose(site: Site, message: Message, block: jax.Array) -> jax.Array:
            transform = site_transform(message, site.centred)
            value = transform(block)
            if not site.normal:
                attach(message, jnp.sum(transform.log_abs_det_jacobian(block, value)))
            return value

        return self.run_with(choose, blocks)

    def outputs(self, trace: Trace) -> dict[str, PyTree]:
        """Return what a run's sites hold. Each of these entries is a dict by site name.

        - "values": of latent and deterministic sites.
        - "observations": the observed values, except those that depend on latents.
        - "log_prior": the pointwise log density of latents whose coordinates aren't standard normal.
        - "log_likelihood": the pointwise log density of observations and factors.
        """
        parts: PyTree = {"values": {}, "observations": {}, "log_prior": {}, "log_likelihood": {}}
        for site in self.sites:
            message = trace[site.name]
            if site.kind in ("latent", "deterministic"):
                parts["values"][site.name] = message["value"]
            else:
                parts["log_likelihood"][site.name] = site_log_prob(message)
            if site.kind == "latent" and not site.normal:
                parts["log_prior"][site.name] = site_log_prob(message)
            if site.kind == "observed" and not site.dependent:
                parts["observations"][site.name] = message["value"]
        return parts


def site_log_prob(site: Message) -> Array:
    """Return the pointwise log density of a sample site, masked and scaled as NumPyro does it.

    A latent that fills in missing observations keeps the density of its unused entries, so that they
    integrate to one.
    """
    notes, scale = site["infer"], site["scale"]
    score = partial(log_prob, site["fn"], site["value"], inside=KEY in notes)
    if scale is None:
        return score(masks=not notes.get(IMPUTED))
    if notes.get(IMPUTED):
        return score(masks=False) + (scale - 1) * score()
    return scale * score()


def site_residuals(site: Message) -> PyTree:
    """Write a Gaussian observation's log density as -½|r|² + c. Return residuals r, and what c depends on.

    Returns None if the site isn't Gaussian, or if a handler scales it.
    """
    return gaussian_residuals(site["fn"], site["value"]) if site["scale"] is None else None


def split(vector: SameArray, shapes: Shapes) -> dict[str, SameArray]:
    """Cut a vector into consecutive blocks of the given shapes."""
    blocks: PyTree = {}
    start = 0
    for name, shape in shapes.items():
        blocks[name] = vector[start : start + prod(shape)].reshape(shape)
        start += prod(shape)
    return blocks


def join(arrays: Iterable[Array]) -> jax.Array:
    """Lay arrays end to end, as one vector of floats."""
    parts = [jnp.ravel(array).astype(float) for array in arrays]
    return jnp.concatenate(parts) if parts else jnp.zeros(0)
