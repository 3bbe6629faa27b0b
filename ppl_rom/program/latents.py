"""The handler that gives each latent site its value, even inside scans and conds.

A latent is known by its *key*, ``"<place>/<name>"``. A place such as ``0.scan1.cond2`` counts the scans and
conds around the site, and the name is the one it has there, before any outer scope renames it.
"""

from collections.abc import Callable, Mapping
from functools import partial

import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ppl_rom.internals import of_numpyro
from ppl_rom.internals.of_jax import get_opaque_trace_state
from ppl_rom.internals.of_numpyro import Message, Messenger, is_latent, scan_call, substitutions, wrap_bodies
from ppl_rom.program.likelihood.distributions import is_masked, per_step
from ppl_rom.program.likelihood.imputation import IMPUTED, UNOBSERVED
from ppl_rom.types import Array, PyTree

KEY = "ppl_rom_key"  # the entry of a latent site's `infer` that holds its key
OUTSIDE, FIRST_SCAN = "0", "0.scan1"  # the places outside all control flow, and in the first scan


class set_latents(handlers.substitute):
    """A handler that gives each latent site the value ``choose(key, site, given)``.

    `key` identifies the site by its name and by the scans and conds around it. `given` is ``by_key[key]``, or
    None if there is no such entry. Inside a scan, it is one step's slice of that. `place` says where in the
    whole program the wrapped code runs: by default, outside all scans and conds.
    """

    def __init__(
        self, choose: Callable[[str, Message, PyTree], Array], by_key: PyTree, place: str = OUTSIDE
    ) -> None:
        super().__init__(substitute_fn=self._value)
        self.choose, self.previous_name = choose, ""
        self.bodies: list[_Body] = []  # those that are running, outermost first
        self.bodies.append(_Body(self.bodies, place, by_key))

    def process_message(self, msg: Message) -> None:
        self.bodies[0].process_message(msg)
        if msg["type"] == "control_flow":  # a scan indexes series with a tracer, which NumPy arrays refuse
            stack = substitutions(msg)
            for at, (kind, source) in enumerate(stack):
                if isinstance(source, dict):
                    stack[at] = kind, {name: _indexable(value) for name, value in source.items()}
        super().process_message(msg)

    def _value(self, site: Message) -> Array | None:
        """Return the chosen value for a latent site that has none yet, and None for any other site.

        Inside a scan or a cond, also wrap each sample site's distribution so that scans can stack it safely.
        """
        if site["type"] != "sample":
            return None
        value, body = None, self.bodies[-1]
        if is_latent(site) and site["value"] is None:
            key = f"{body.place}/{site['name']}"
            site["infer"] = {IMPUTED: self._made_by_obs_mask(site), **site["infer"], KEY: key}
            value = self.choose(key, site, body.by_key.get(key))
        if len(self.bodies) > 1:
            stackable = per_step(site["fn"], site["value"] if value is None else value)
            of_numpyro.replace_distribution(site, stackable)
        self.previous_name = site["name"]
        return value

    def _made_by_obs_mask(self, site: Message) -> bool:
        """Tell whether a site is "y_unobserved", which ``sample("y", obs_mask=)`` puts after "y_observed"."""
        stem = self.previous_name.removesuffix("_observed")
        return stem != self.previous_name and site["name"] == stem + UNOBSERVED and is_masked(site["fn"])


def _indexable(value: PyTree) -> PyTree:
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


class _Body(Messenger):
    """A handler around one run of the program, or of the body of a scan or a cond.

    It numbers the scans and conds inside it, and gives each one the entries of `by_key` for its own latents.
    It raises `ValueError` for a site inside a JAX transformation, where NumPyro can't record it.
    """

    def __init__(self, running: list["_Body"], place: str, by_key: Mapping[str, PyTree]) -> None:
        super().__init__()
        self.running, self.place, self.by_key = running, place, by_key
        self.counts = {"scan": 0, "cond": 0}
        self.jax_trace = get_opaque_trace_state()

    def process_message(self, msg: Message) -> None:
        recorded = msg["type"] in ("sample", "deterministic", "control_flow")
        if recorded and get_opaque_trace_state() != self.jax_trace:
            what = f"Site {msg['name']!r}" if "name" in msg else "A scan or cond of NumPyro's"
            raise ValueError(
                f"{what} is inside a JAX transformation, where NumPyro can't record it. In place of "
                "jax.lax.scan or fori_loop, use numpyro.contrib.control_flow.scan; in place of jax.lax.cond, "
                "numpyro.contrib.control_flow.cond; in place of jax.vmap, numpyro.plate. Apply jax.jit only "
                "to functions without sites."
            )
        if msg["type"] == "control_flow":
            kind = "scan" if scan_call(msg) else "cond"
            self.counts[kind] += 1
            place = f"{self.place}.{kind}{self.counts[kind]}"
            within = f"{place}/", f"{place}."
            inner = {key: given for key, given in self.by_key.items() if key.startswith(within)}
            wrap_bodies(msg, partial(self._run_inner, place), inner)

    def _run_inner(self, place: str, run: Callable[[], PyTree], by_key: Mapping[str, PyTree]) -> PyTree:
        """Call `run`, the body of the scan or cond at `place`, under a new handler of this class."""
        self.running.append(_Body(self.running, place, by_key))
        try:
            with self.running[-1]:
                return run()
        finally:
            self.running.pop()
