"""A reading that the program goes on to use: a gap in it is a latent, as with NumPyro's ``obs_mask=``."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax.extend import core
from numpyro import primitives

from ppl_rom.program.coordinates import IMPUTED
from ppl_rom.program.likelihood import gaussian
from ppl_rom.program.likelihood.distributions import core_of
from ppl_rom.program.likelihood.missing import is_observation, spread_over
from ppl_rom.program.scan import is_latent, wrap_bodies

UNOBSERVED, FILLED = "_unobserved", "_filled"  # the suffixes of the sites that are added
OWN_NAME = "ppl_rom_own_name"  # in a site: its name before any scope outside its scan renames it


class replace_readings(primitives.Messenger):
    """Hand the program ``replace(site)`` in place of each reading. The trace keeps the reading itself.

    A step that passes on its own input, and not what ``sample`` returned for it, passes on the replacement.
    """

    def __init__(
        self, replace: Callable[[dict[str, Any]], Any], fn: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(fn)
        self.replace = replace
        self.replaced: list[tuple[Any, Any]] | None = None
        self.arrived: dict[int, dict[str, Any]] = {}  # sites on their way, before outer handlers change them

    def process_message(self, msg: dict[str, Any]) -> None:
        wrap_bodies(msg, self._run_body)
        if msg["type"] == "sample" and not msg.get("_control_flow_done"):
            msg[OWN_NAME] = msg["name"]
            self.arrived[id(msg)] = {part: msg[part] for part in ("name", "fn", "scale", "value")}

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if not (site := self.arrived.pop(id(msg), None)) or not is_observation(msg):
            return
        reading = msg["value"]
        if jnp.issubdtype(jnp.result_type(reading), jnp.floating):
            with self._outer_handlers_only():
                msg["value"] = self.replace(site | {"value": reading})
            if self.replaced is not None:
                self.replaced.append((reading if site["value"] is None else site["value"], msg["value"]))

    def _run_body(self, body: Callable[[], Any], _: None) -> Any:
        inner = replace_readings(self.replace)
        pairs: list[tuple[Any, Any]] = []
        inner.replaced = pairs
        with inner:
            result = body()
        return jax.tree.map(lambda leaf: next((new for old, new in pairs if old is leaf), leaf), result)

    @contextmanager
    def _outer_handlers_only(self) -> Iterator[None]:
        """The inner ones have already renamed, expanded and masked the reading."""
        stack = primitives._PYRO_STACK
        inner = stack[stack.index(self) :]
        del stack[-len(inner) :]
        try:
            yield
        finally:
            stack.extend(inner)


def impute_gaps(model: Callable[..., Any], names: Collection[str]) -> Callable[..., Any]:
    """`model`, with latents in the gaps of the readings `names`: see `Site.feeds`."""
    return replace_readings(partial(_impute, names), model)


def _impute(names: Collection[str], site: dict[str, Any]) -> Any:
    name, reading = site["name"], site["value"]
    if name not in names:
        return reading
    fn, gaps = spread_over(site["fn"], reading), jnp.isnan(reading)
    whole = gaps.all(tuple(range(-fn.event_dim, 0)))
    with nullcontext() if site["scale"] is None else numpyro.handlers.scale(scale=site["scale"]):
        draw = numpyro.sample(name + UNOBSERVED, fn.mask(whole), infer={IMPUTED: True})
    if isinstance(core_of(fn), gaussian.GaussianVector):
        draw = gaussian.condition(core_of(fn), draw, reading)
    return numpyro.deterministic(name + FILLED, jnp.where(gaps, draw, reading))


def impute_masked(model: Callable[..., Any], keys: Collection[str]) -> Callable[..., Any]:
    """`model`, in which the masked entries of the latents with these `Site.key` keep their density."""
    names = {key.partition("/")[2] for key in keys}

    def mark(site: dict[str, Any]) -> None:
        if is_latent(site) and site["name"] in names:
            site["infer"] = {**site["infer"], IMPUTED: True}

    return numpyro.handlers.substitute(model, substitute_fn=mark)


def tests_for_nan(jaxpr: core.Jaxpr, marked: Sequence[bool]) -> bool:
    """Whether the program asks if something is NaN that it computed from the `marked` inputs."""
    return _follow(jaxpr, marked)[0]


def _follow(jaxpr: core.Jaxpr, marked: Sequence[bool]) -> tuple[bool, list[bool]]:
    """That answer, and which outputs depend on those inputs."""
    reached = {id(var) for var, mark in zip(jaxpr.invars, marked, strict=True) if mark}
    for eqn in jaxpr.eqns:
        inputs, name = [id(var) in reached for var in eqn.invars], eqn.primitive.name
        if not any(inputs):
            continue
        if name == "is_finite" or (name in ("ne", "eq") and eqn.invars[0] is eqn.invars[1]):
            return True, []
        outputs = [True] * len(eqn.outvars)
        # Functions with derivative rules of their own, such as softplus, test for NaN only to pass it on.
        for body in core.jaxprs_in_params(eqn.params) if name in ("jit", "scan", "cond") else ():
            tests, found = _follow(body, inputs[1:] if name == "cond" else inputs)
            while name == "scan" and not tests and (grown := _with_carry(eqn, body, inputs, found)) != inputs:
                tests, found = _follow(body, inputs := grown)
            if tests:
                return True, []
            outputs = outputs if name == "cond" else found
        reached.update(id(var) for var, mark in zip(eqn.outvars, outputs, strict=True) if mark)
    return False, [id(var) in reached for var in jaxpr.outvars]


def _with_carry(eqn: core.JaxprEqn, body: core.Jaxpr, inputs: list[bool], outputs: list[bool]) -> list[bool]:
    """A scan takes (constants, carry, xs) and gives (carry, ys). Only xs and ys gain an axis outside it."""

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    count, end = unstacked(eqn.outvars, body.outvars), unstacked(eqn.invars, body.invars)
    carried = [given or made for given, made in zip(inputs[end - count : end], outputs[:count], strict=True)]
    return inputs[: end - count] + carried + inputs[end:]
