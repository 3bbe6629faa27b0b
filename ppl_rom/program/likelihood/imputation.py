"""Turning missing observations into latents where the program goes on to use them, as ``obs_mask=`` does."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpyro

from ppl_rom.internals.of_numpyro import Message, Messenger, is_latent, is_replayed, outside_of, wrap_bodies
from ppl_rom.program.likelihood.distributions import core_of, is_floating, spread_over
from ppl_rom.program.likelihood.gaussian import GAUSSIAN_VECTORS, condition
from ppl_rom.program.likelihood.missing import is_observation
from ppl_rom.types import Array, Model, PyTree

UNOBSERVED, FILLED = "_unobserved", "_filled"  # the suffixes of the sites that are added
# Entries of a site's `infer`:
IMPUTED = "ppl_rom_imputed"  # true if a latent stands in for missing readings; its masked entries are unused
OWN_NAME = "ppl_rom_own_name"  # the site's name before any scope outside its scan renames it


class replace_readings(Messenger):
    """A handler that hands the program ``replace(site)`` in place of each real-valued reading.

    The trace keeps the reading itself. A step that passes on its own input, and not what ``sample`` returned
    for it, passes on the replacement too.
    """

    def __init__(self, replace: Callable[[Message], Array], fn: Model | None = None) -> None:
        super().__init__(fn)
        self.replace = replace
        self.replaced: list[tuple[Array, Array]] | None = None  # in a body: readings and their replacements
        self.arrived: dict[int, Message] = {}  # sites on their way, before outer handlers change them

    def process_message(self, msg: Message) -> None:
        wrap_bodies(msg, self._run_body)
        if msg["type"] == "sample" and not is_replayed(msg):
            msg["infer"] = {**msg["infer"], OWN_NAME: msg["name"]}
            self.arrived[id(msg)] = msg.copy()

    def postprocess_message(self, msg: Message) -> None:
        site = self.arrived.pop(id(msg), None)
        if site and is_observation(msg) and is_floating(msg["value"]):
            given = msg["value"] if site["value"] is None else site["value"]
            site["value"] = msg["value"]
            with outside_of(self):  # the inner handlers have already renamed, expanded and masked the reading
                msg["value"] = self.replace(site)
            if self.replaced is not None:
                self.replaced.append((given, msg["value"]))

    def _run_body(self, body: Callable[[], PyTree], _: None) -> PyTree:
        """Run a scan's or cond's body with its observed values replaced, also among the values it returns."""
        inner = replace_readings(self.replace, body)
        pairs: list[tuple[Array, Array]] = []
        inner.replaced = pairs

        def passed_on(leaf: Array) -> Array:
            return next((new for old, new in pairs if old is leaf), leaf)

        return jax.tree.map(passed_on, inner())


def impute_gaps(model: Model, names: Collection[str]) -> Model:
    """Return `model` with latents in place of the missing (NaN) entries of the observed sites `names`.

    A site inside a scan goes by its name there, before any outer scope renames it.
    """
    return replace_readings(partial(_impute, names), model)


def _impute(names: Collection[str], site: Message) -> Array:
    """If the site is in `names`, fill its NaN entries with a latent drawn given its observed components."""
    name, reading = site["name"], site["value"]
    if name not in names:
        return reading
    fn, gaps = spread_over(site["fn"], reading), jnp.isnan(reading)
    whole = gaps.all(tuple(range(-fn.event_dim, 0)))
    with nullcontext() if site["scale"] is None else numpyro.handlers.scale(scale=site["scale"]):
        draw = numpyro.sample(name + UNOBSERVED, fn.mask(whole), infer={IMPUTED: True})
    if isinstance(core_of(fn), GAUSSIAN_VECTORS):
        draw = condition(core_of(fn), draw, reading)
    return numpyro.deterministic(name + FILLED, jnp.where(gaps, draw, reading))


def impute_masked(model: Model, keys: Collection[str]) -> Model:
    """Return `model`, changed so that the masked entries of the latents `keys` keep their prior density.

    They then count as imputed observations. Each key is a `Site.key`, such as "0.scan1/x".
    """
    names = {key.partition("/")[2] for key in keys}

    def mark(site: Message) -> None:
        if is_latent(site) and site["name"] in names:
            site["infer"] = {**site["infer"], IMPUTED: True}

    return numpyro.handlers.substitute(model, substitute_fn=mark)
