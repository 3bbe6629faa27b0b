"""The first stage of delayed acceptance: a cheap approximation of an experiment's posterior density.

It has the same coordinates as the full density, and is made from a ROM or from a second, cheaper program.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.internals.of_numpyro import ScanCall, Trace
from ppl_rom.program.dynamics import NamedArrays, advance, advance_to, array_leaves, first_slots
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.missing import Gappy, is_observation
from ppl_rom.program.pieces import site_log_prob
from ppl_rom.program.scan import run_to_scan
from ppl_rom.results.labels import variable_name
from ppl_rom.rom import ROM
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.transport.target import Density, Target
from ppl_rom.types import Array, Arrays, Model, PyTree
from ppl_rom.workflows.delayed_acceptance.folding import Folded

FirstStage = Callable[[Arrays], Target]  # gives the cheap density for an experiment's data

_BLOCK = 32
_ADVICE = "Write the reduced program yourself, and pass it as surrogate=."


def from_program(surrogate: Model, experiment: Experiment) -> FirstStage:
    """Make delayed acceptance's cheap density from the user's `surrogate` program.

    It must have the full program's latent sites, in the same order. The result is a function from an
    experiment's data to the density.
    """
    full = experiment.program
    cheap = Program(surrogate, full.fixed, experiment.data, stoppable=full.stoppable)
    wanted, found = ([(site.name, site.block_shape) for site in each.latents] for each in (full, cheap))
    if wanted != found:
        raise ValueError(f"surrogate= must have the model's latent sites in order, {wanted}; it has {found}.")
    return cheap.target


def from_rom(rom: ROM, experiment: Experiment) -> FirstStage:
    """Make delayed acceptance's cheap density: the program's, with the ROM's step in place of its own.

    The result is a function from an experiment's data to the density. Sites after the scan are left out.
    Where the observations are linear in the full state, that state is never formed.
    """
    program, data = experiment.program, experiment.data
    if noisy := [site.name for site in program.latents if site.in_scan]:
        raise ValueError(f"The scan draws {noisy} at each step, but a ROM's step has no noise. {_ADVICE}")
    scan, z = _ReducedScan(rom, program), jax.ShapeDtypeStruct((program.dim,), program.dtype)
    start = Graph.trace(scan.start, data, z)
    _, latents, carry, xs = start.shapes
    one_step = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape[1:], each.dtype), xs)
    graphs = start, Graph.trace(scan.step, data, (latents, carry, one_step))

    def build() -> tuple[Density, Callable]:
        readings = [prod(site.shape[site.in_scan :]) for site in program.sites_of("observed")]
        parts = [Folded(graph, max(program.dim, rom.rank, *readings)) for graph in graphs]
        density = Density(partial(_log_terms, parts, scan.reverse), program.dim, _BLOCK)
        return density, jax.jit(partial(_matrices, parts))

    key = ("first stage", scan.reverse, *(graph.key for graph in graphs))
    density, matrices = program.compiled.kernels.once(key, build)
    constants = jax.device_put([graph.constants for graph in graphs])
    return lambda data: Target(density, (data, constants, matrices(constants, data)))


def _matrices(parts: list[Folded], constants: list[list], data: NamedArrays) -> list[list]:
    return [part.matrices(own, data) for part, own in zip(parts, constants, strict=True)]


def _log_terms(parts: list[Folded], reverse: bool, z: jax.Array, args: PyTree) -> jax.Array:
    """Compute the terms of the cheap log density at z, in which a ROM steps the state.

    They are each step's log-likelihood, and last the log density of all that comes before the scan.
    """
    (start, step), (data, constants, matrices) = parts, args
    before, latents, carry, xs = start(constants[0], data, z, matrices[0])

    def one_step(carry: PyTree, x: PyTree) -> PyTree:
        return step(constants[1], data, (latents, carry, x), matrices[1])

    return jnp.append(jax.lax.scan(one_step, carry, xs, reverse=reverse)[1], before)


class _ReducedScan:
    """A program's scan over time, with a ROM advancing the state in place of the simulator.

    Its carry is the ROM's reduced state, and those leaves of the original carry that the ROM doesn't cover.
    Its methods are meant to be traced, `start` first.
    """

    def __init__(self, rom: ROM, program: Program) -> None:
        self.rom, self.program, self.fields = rom, program, rom._layout.fields
        # Inputs that drive the step to their time may have an entry for the first state, before the scan's.
        self.from_end = bool(rom.summary().data.get("input_lead", 0))

    def start(self, data: NamedArrays, z: jax.Array) -> PyTree:
        """Run the program up to its scan at the point z, and encode the initial state for the ROM.

        Returns the log density of all that precedes the scan, the latents' values, the first carry, and the
        scan's per-step inputs.
        """
        latents, prior_terms = self.program.graph.select(self._latents_and_prior)(z, data)
        call, trace = self._reach_scan(data, latents)
        self.reverse, self.slots = call.reverse, self._find_slots(call)
        leaves, steps = array_leaves(call.init), jnp.arange(call.length)
        state = {name: leaves[self.slots[name]].reshape(f.template.shape) for name, f in self.fields.items()}
        carry = jnp.asarray(self.rom.encode(state)).astype(z.dtype), self._uncovered(leaves)
        active = steps < (data[N_STEPS] if self.program.stoppable == call.length else call.length)
        before = sum(prior_terms.values()) + _log_likelihood(trace)
        return before, latents, carry, (steps, active, array_leaves(call.xs))

    def step(self, data: NamedArrays, varying: PyTree) -> PyTree:
        """Advance the reduced state by one ROM step. Return the next carry, and the step's log-likelihood."""
        latents, (reduced, others), (time, active, x) = varying
        call, before = self._reach_scan(data, latents)
        like = array_leaves(call.init)
        slots = jax.tree.leaves(others | self._lift(reduced, like)) + x  # JAX sorts a dict by its keys
        forcing = self._forcing(data, before, slots, time - call.length if self.from_end else time)
        advanced = self.rom.step(reduced, *forcing).astype(reduced.dtype)
        after, log_likelihood = advance_to(call, slots, {}, self._lift(advanced, like), _log_likelihood)
        return (advanced, self._uncovered(after)), jnp.where(active, log_likelihood, 0)

    def _latents_and_prior(self, outputs: PyTree) -> PyTree:
        latents = {site.name: outputs["values"][site.name] for site in self.program.latents}
        return latents, outputs["prior_terms"]

    def _reach_scan(self, data: NamedArrays, latents: NamedArrays) -> tuple[ScanCall, Trace]:
        """Run the model with these latents up to its scan. Return that call, and the sites before it."""
        arguments = {name: value for name, value in data.items() if name != N_STEPS}
        call, trace = run_to_scan(self.program.model, {**self.program.fixed, **arguments}, latents)
        if call is None:
            raise ValueError(
                f"The model has no numpyro.contrib.control_flow.scan for the ROM to step. {_ADVICE}"
            )
        return call, trace

    def _find_slots(self, call: ScanCall) -> dict[str, int]:
        """Find the position of each of the ROM's variables among the leaves of the scan's carry.

        A leaf is matched by its size, and then by the site that records it. Raises unless exactly one
        matches.
        """
        slots, found = first_slots(call), {}
        after, trace = advance(call, slots)
        recorded = {variable_name(name): site["value"] for name, site in trace.items()}
        for name, field in self.fields.items():
            fits = [slot for slot in range(len(after)) if slots[slot].size == field.template.size]
            same = [slot for slot in fits if any(recorded.get(name) is at[slot] for at in (slots, after))]
            if len(same or fits) != 1:
                raise ValueError(
                    f"The ROM's {name!r}, of shape {field.template.shape}, must be one leaf of the scan's "
                    f"carry, whose leaves have the shapes {[s.shape for s in slots[: len(after)]]}. {_ADVICE}"
                )
            found[name] = (same or fits)[0]
        return found

    def _uncovered(self, leaves: list[jax.Array]) -> dict[int, jax.Array]:
        return {slot: leaf for slot, leaf in enumerate(leaves) if slot not in self.slots.values()}

    def _lift(self, reduced: Array, like: list[jax.Array]) -> dict[int, jax.Array]:
        """Expand a reduced state to the full arrays of the scan's carry, keyed by their positions there.

        Masked cells are zero. `like` gives the arrays' shapes and dtypes.
        """
        lifted, leaves = self.rom.lift(reduced), {}
        for name, field in self.fields.items():
            slot = self.slots[name]
            state = jnp.asarray(lifted[name] if isinstance(lifted, Mapping) else lifted)
            state = jnp.where(np.isnan(field.template.values), 0, state) if field.masked else state
            leaves[slot] = state.reshape(like[slot].shape).astype(like[slot].dtype)
        return leaves

    def _forcing(self, data: NamedArrays, before: Trace, slots: list, time: jax.Array) -> PyTree:
        """Find the values of the ROM's params and inputs at one step, among the model's data and sites.

        A Galerkin ROM takes its inputs by position from `slots`, the leaves of the scan's carry and xs. Other
        ROMs find theirs by name.
        """
        known = {**self.program.fixed, **data} | {name: site["value"] for name, site in before.items()}
        known |= {variable_name(name): value for name, value in known.items()}
        by_slot = self.rom._dynamics.transition.inputs if self.rom.method == "galerkin" else {}  # type: ignore[union-attr]
        needed = *self.rom.parameters, *self.rom.inputs
        if missing := [name for name in needed if name not in known | by_slot]:
            raise ValueError(f"The ROM needs {missing}, which the model has not met by its scan. {_ADVICE}")
        inputs = {
            name: slots[by_slot[name].slot] if by_slot else jnp.asarray(known[name])[time]
            for name in self.rom.inputs
        }
        return {name: known[name] for name in self.rom.parameters} or None, inputs or None


def _log_likelihood(trace: Trace) -> jax.Array:
    """Sum the log densities of the observed sites and factors, leaving out missing readings."""
    sites = [site for site in trace.values() if site["type"] == "sample" and site["is_observed"]]
    sites = [{**site, "fn": Gappy(site["fn"])} if is_observation(site) else site for site in sites]
    return sum((site_log_prob(site).sum() for site in sites), jnp.zeros(()))
