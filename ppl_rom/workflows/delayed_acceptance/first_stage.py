"""Cheap stand-ins for an experiment's density, on the same coordinates: from a ROM, or from a program."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.program.dynamics import advance, first_slots
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.missing import Gappy, is_observation
from ppl_rom.program.markov import site_log_prob
from ppl_rom.program.scan import ScanCall, Trace, run_to_scan
from ppl_rom.results.labels import variable_name
from ppl_rom.rom import ROM
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.transport.target import Density, Target
from ppl_rom.workflows.delayed_acceptance.folding import Folded, bind, evaluate

Arrays = dict[str, Any]
FirstStage = Callable[[Mapping[str, Any]], Target]  # from an experiment's data

_BLOCK = 32
_ADVICE = "Write the reduced program yourself, and pass it as surrogate=."


def from_program(surrogate: Callable[..., Any], experiment: Experiment) -> FirstStage:
    """The density of the user's own cheap program, which has the full one's latents."""
    full = experiment.program
    cheap = Program(surrogate, full.fixed, experiment.data, stoppable=full.stoppable)
    wanted, found = ([(site.name, site.block_shape) for site in each.latents] for each in (full, cheap))
    if wanted != found:
        raise ValueError(f"surrogate= must have the model's latent sites in order, {wanted}; it has {found}.")
    return cheap.target


def from_rom(rom: ROM, experiment: Experiment) -> FirstStage:
    """The program's density with the ROM's step in place of its own. Sites after the scan are left out."""
    program, data = experiment.program, experiment.data
    if noisy := [site.name for site in program.latents if site.in_scan]:
        raise ValueError(f"The scan draws {noisy} at each step, but a ROM's step has no noise. {_ADVICE}")
    swap, z = _Swap(rom, program), jax.ShapeDtypeStruct((program.dim,), program.dtype)
    jax.eval_shape(swap.read, data, z)
    start = Graph.trace(swap.start, data, z)
    _, latents, carry, xs = start.shapes
    one_step = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape[1:], each.dtype), xs)
    graphs = start, Graph.trace(swap.step, data, (latents, carry, one_step))

    def build() -> tuple[Density, Callable[..., Any]]:
        readings = [prod(site.shape[site.in_scan :]) for site in program.sites_of("observed")]
        parts = [Folded(graph, max(program.dim, rom.rank, *readings)) for graph in graphs]
        density = Density(partial(_log_terms, parts[0], parts[1], swap.reverse), program.dim, _BLOCK)
        return density, jax.jit(partial(_fold, parts))

    key = ("first stage", swap.reverse, *(graph.key for graph in graphs))
    density, fold = program.compiled.kernels.once(key, build)
    constants = jax.device_put([graph.constants for graph in graphs])
    return lambda data: Target(density, (data, constants, fold(constants, data)))


def _fold(parts: list[Folded], constants: list[Any], data: Arrays) -> list[Any]:
    return [part.matrices(own, data) for part, own in zip(parts, constants, strict=True)]


def _log_terms(start: Folded, step: Folded, reverse: bool, z: jax.Array, args: Any) -> jax.Array:
    data, constants, matrices = args
    before, latents, carry, xs = start(constants[0], matrices[0], data, z)

    def one_step(carry: Any, x: Any) -> Any:
        return step(constants[1], matrices[1], data, (latents, carry, x))

    return jnp.append(jax.lax.scan(one_step, carry, xs, reverse=reverse)[1], before)


class _Swap:
    """A program's scan on the carry (reduced state, the leaves that the ROM doesn't cover)."""

    def __init__(self, rom: ROM, program: Program) -> None:
        self.rom, self.program, self.fields = rom, program, rom._layout.fields
        # Inputs that drive the step to their time may have an entry for the first state, before the scan's.
        self.from_end = bool(rom.summary().data.get("input_lead", 0))

    def read(self, data: Arrays, z: jax.Array) -> None:
        """Find the slot of each of the ROM's variables: by its size, and then by the site that records it."""
        call, _ = self._reach_scan(data, self._prior(data, z)[0])
        slots, size = first_slots(call), len(jax.tree.leaves(call.init))
        after, trace = advance(call, slots, {})
        recorded = {variable_name(name): site["value"] for name, site in trace.items()}
        self.reverse, self.slots = call.reverse, {}
        for name, field in self.fields.items():
            fits = [slot for slot in range(size) if slots[slot].size == field.template.size]
            same = [slot for slot in fits if any(recorded.get(name) is at[slot] for at in (slots, after))]
            if len(same or fits) != 1:
                raise ValueError(
                    f"The ROM's {name!r}, of shape {field.template.shape}, must be one leaf of the scan's "
                    f"carry, whose leaves have the shapes {[slot.shape for slot in slots[:size]]}. {_ADVICE}"
                )
            self.slots[name] = (same or fits)[0]

    def start(self, data: Arrays, z: jax.Array) -> Any:
        """The log density of all before the scan, the latents, the first carry, and the scan's xs."""
        latents, log_prior = self._prior(data, z)
        call, trace = self._reach_scan(data, latents)
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(call.init)]
        state = {name: leaves[self.slots[name]].reshape(f.template.shape) for name, f in self.fields.items()}
        reduced = jnp.asarray(self.rom.encode(state)).astype(z.dtype)
        steps = jnp.arange(call.length)
        active = steps < (data[N_STEPS] if self.program.stoppable == call.length else call.length)
        xs = (steps, active, [jnp.asarray(leaf) for leaf in jax.tree.leaves(call.xs)])
        return log_prior + _log_likelihood(trace), latents, (reduced, self._uncovered(leaves)), xs

    def step(self, data: Arrays, varying: Any) -> Any:
        """The next carry, and the step's log-likelihood."""
        latents, (reduced, others), (time, active, x) = varying
        call, before = self._reach_scan(data, latents)
        like = [jnp.asarray(leaf) for leaf in jax.tree.leaves(call.init)]
        carry = others | self._lift(reduced, like)
        slots = [carry[slot] for slot in range(len(like))] + x
        forcing = self._forcing(data, before, slots, time - call.length if self.from_end else time)
        advanced = self.rom.step(reduced, *forcing).astype(reduced.dtype)

        def own_step(slots: list[Any]) -> Any:
            after, trace = advance(call, slots, {})
            return after, _log_likelihood(trace)

        # A step may observe the state that it passes on. That is the ROM's too, so the simulator drops out.
        graph = Graph.trace(own_step, slots)
        outputs = graph.jaxpr.outvars
        given = {outputs[slot]: value for slot, value in self._lift(advanced, like).items()}
        *after, log_likelihood = evaluate(graph, given | bind(graph, graph.constants, slots), outputs, {})
        return (advanced, self._uncovered(after)), jnp.where(active, log_likelihood, 0)

    def _prior(self, data: Arrays, z: jax.Array) -> tuple[Arrays, Any]:
        names = [site.name for site in self.program.latents]
        graph = self.program.graph.select(
            lambda outputs: ({name: outputs["values"][name] for name in names}, outputs["prior_terms"])
        )
        latents, terms = graph(z, data)
        return latents, sum(terms.values())

    def _reach_scan(self, data: Arrays, latents: Arrays) -> tuple[ScanCall, Trace]:
        arguments = {name: value for name, value in data.items() if name != N_STEPS}
        call, trace = run_to_scan(self.program.model, {**self.program.fixed, **arguments}, latents)
        if call is None:
            raise ValueError(
                f"The model has no numpyro.contrib.control_flow.scan for the ROM to step. {_ADVICE}"
            )
        return call, trace

    def _uncovered(self, leaves: list[Any]) -> dict[int, Any]:
        return {slot: leaf for slot, leaf in enumerate(leaves) if slot not in self.slots.values()}

    def _lift(self, reduced: jax.Array, like: list[jax.Array]) -> dict[int, jax.Array]:
        """The carry's leaves that the ROM covers, by slot, with zero in masked cells."""
        lifted, leaves = self.rom.lift(reduced), {}
        for name, field in self.fields.items():
            state, slot = lifted[name] if len(self.fields) > 1 else lifted, self.slots[name]
            state = jnp.where(np.isnan(field.template.values), 0, state) if field.masked else state
            leaves[slot] = state.reshape(like[slot].shape).astype(like[slot].dtype)
        return leaves

    def _forcing(self, data: Arrays, before: Trace, slots: list[Any], time: jax.Array) -> tuple[Any, Any]:
        """The ROM's params and inputs. A projection knows its inputs' slots; others go by argument name."""
        known = {**self.program.fixed, **data} | {name: site["value"] for name, site in before.items()}
        known |= {variable_name(name): value for name, value in known.items()}
        by_slot = self.rom._dynamics.transition.inputs if self.rom.method == "galerkin" else {}  # type: ignore[union-attr]
        if missing := [
            name for name in (*self.rom.parameters, *self.rom.inputs) if name not in known | by_slot
        ]:
            raise ValueError(f"The ROM needs {missing}, which the model has not met by its scan. {_ADVICE}")
        inputs = {
            name: slots[by_slot[name].slot] if by_slot else jnp.asarray(known[name])[time]
            for name in self.rom.inputs
        }
        return {name: known[name] for name in self.rom.parameters} or None, inputs or None


def _log_likelihood(trace: Trace) -> jax.Array:
    sites = [site for site in trace.values() if site["type"] == "sample" and site["is_observed"]]
    sites = [{**site, "fn": Gappy(site["fn"])} if is_observation(site) else site for site in sites]
    return sum((site_log_prob(site).sum() for site in sites), jnp.zeros(()))
