"""Reading a `ProgramStep` off a program: which variables are its carry, and what its step depends on."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppl_rom.device import jit
from ppl_rom.program.dynamics import Input, ProgramStep, Spec, advance, first_slots
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.rewriting import without_callbacks
from ppl_rom.program.scan import is_latent
from ppl_rom.rom.galerkin.analysis.matching import masked_cells, match_leaves

PROBE_STEPS = 3  # few, since chaos would soon part a rerun from its draw
MOST_SEEDINGS = 256  # ways to pair variables with leaves, where the draws lack the sites of the first state


@dataclass(frozen=True)
class Example:
    """One draw, with the arguments of the run that made it."""

    static: dict[str, Any]
    arrays: dict[str, np.ndarray]
    observed: set[str]  # the arguments that hold readings
    split: set[str]  # those that differ between experiments
    sites: dict[str, np.ndarray]
    series: dict[str, np.ndarray]  # the variables that may be the state, time first

    @property
    def private(self) -> set[str]:
        """The arguments that a transition never stores."""
        return self.observed | self.split


class Reading(NamedTuple):
    transition: ProgramStep
    offset: int  # the step that leads on from snapshot t is number t + offset
    fills: dict[str, np.ndarray]  # what the carry holds in the cells that a variable masks
    observed_inputs: set[str]  # the inputs that may be computed from readings


def read_transition(model: Callable[..., Any], example: Example, *, use_all: bool) -> Reading:
    """Rerun the draw's first steps, and find its series among the carry's leaves, before or after advancing.

    With `use_all` every series must be a leaf; otherwise the state is made of those that are.
    """
    program = _Program(model, example)

    def matched(paths: list[np.ndarray], offsets: tuple[int, ...]) -> tuple[int, dict[str, int], list]:
        leaves = {slot: path for slot, path in enumerate(paths) if use_all or slot not in program.counters}
        return *match_leaves(example.series, leaves, offsets), paths

    offset, states, paths = max((matched(*each) for each in program.reruns()), key=lambda each: len(each[1]))
    if not states or (use_all and len(states) < len(example.series)):
        program.require_sites(program.used_by_step())
        raise program.mismatch(
            f"{[name for name in example.series if name not in states]} equal none of them"
        )
    transition = program.transition_of(states)
    program.require_sites(program.used_by(transition))
    fills = {
        name: paths[slot][-1].ravel()[masked_cells(example.series[name])] for name, slot in states.items()
    }
    program.refuse_observed_fills(states, fills)
    return Reading(transition, offset, fills, program.observed_inputs(transition))


class _Program:
    """A program's structure, found by tracing it with one draw."""

    def __init__(self, model: Callable[..., Any], example: Example) -> None:
        self.example = example
        self.base = _callable_form(model, example)
        given = {**example.sites, **{name: example.arrays[name] for name in self.base.traced}}
        jax.eval_shape(self._survey, given)
        given |= {name: np.ones(spec.shape, spec.dtype) for name, spec in self.absent.items()}
        self.values = {name: given[name] for name in self.base.traced + self.parameters}
        specs = {name: self.base.specs[name] for name in self.base.concrete}
        self.base = replace(self.base, specs=specs | {name: Spec.of(v) for name, v in self.values.items()})
        self.noise = {name: given[name][:PROBE_STEPS] for name in self.step_latents}
        self._start = Graph.trace(lambda values: first_slots(self.base.reach_scan(values)[0]), self.values)
        self.slots = self._start.shapes
        self.counters = self._find_counters()

    def _survey(self, values: dict[str, Any]) -> None:
        call, trace = self.base.reach_scan(values)
        slots = first_slots(call)
        carry, step_trace = advance(call, slots, self._first_of(values, call.length, trace))
        self.length, self.n_leaves = call.length, len(carry)
        self.parameters = [name for name, site in trace.items() if is_latent(site)]
        self.step_latents = [name for name, site in step_trace.items() if is_latent(site)]
        specs = {name: Spec.of(jnp.asarray(trace[name]["value"])) for name in self.parameters}
        for name in self.step_latents:
            each = Spec.of(jnp.asarray(step_trace[name]["value"]))
            specs[name] = each._replace(shape=(call.length, *each.shape))
        # Other tools may keep only some sites. Ones stand in for the rest, which mustn't matter.
        self.absent = {name: spec for name, spec in specs.items() if name not in values}
        self.passed_on = {slot for slot, leaf in enumerate(carry) if leaf is slots[slot]}
        self.names: list[str] = []
        self.paths: list[tuple] = []
        for (part, *keys), leaf in jax.tree.leaves_with_path((call.init, call.xs)):
            path = tuple(
                next(getattr(k, at) for at in ("key", "name", "idx") if hasattr(k, at)) for k in keys
            )
            guesses = [name for name in self.base.traced if values[name] is leaf and part.idx == 1]
            guesses += [key for key in path[-1:] if isinstance(key, str)]
            guesses.append(("carry", "xs")[part.idx] + jax.tree_util.keystr(tuple(keys)))
            self.names.append(next(name for name in guesses if name not in self.names))
            self.paths.append(path)

    @staticmethod
    def _first_of(values: Mapping[str, Any], length: int, before: Mapping[str, Any]) -> dict[str, Any]:
        return {
            n: value[0] for n, value in values.items() if n not in before and value.shape[:1] == (length,)
        }

    def _start_needs(self, slot: int) -> set[str]:
        (used,) = self._start.needs(lambda slots: slots[slot])
        return {name for name in used if used[name]}

    @cached_property
    def _step(self) -> Graph:
        def step(slots: list, values: dict, noise: dict) -> list:
            return advance(self.base.reach_scan(values)[0], slots, noise)[0]

        return Graph.trace(step, self.slots, self.values, {n: value[0] for n, value in self.noise.items()})

    def used_by_step(self) -> set[str]:
        """The sites that the next carry depends on, other than through the first state."""
        moving = set(range(self.n_leaves)) - self.passed_on
        slots, values, noise = self._step.needs(lambda carry: [carry[slot] for slot in moving])
        fixed = [self._start_needs(slot) for slot, used in enumerate(slots) if used and slot not in moving]
        return {name for name, used in (values | noise).items() if used}.union(*fixed)

    def used_by(self, transition: ProgramStep) -> set[str]:
        inputs = (self._start_needs(each.slot) for each in transition.inputs.values())
        return {*transition.required, *transition.stored}.union(*inputs)

    def require_sites(self, names: set[str]) -> None:
        if missing := [name for name in self.absent if name in names]:
            raise ValueError(
                f"Galerkin checks the program's step against the draws, which lack its sites {missing}. "
                "Is this the program that was sampled?"
            )

    def observed_inputs(self, transition: ProgramStep) -> set[str]:
        observed = self.example.observed
        untraced = bool(observed & set(self.base.concrete))  # then any derived row of xs may hold readings
        return {
            name
            for name, each in transition.inputs.items()
            if self._start_needs(each.slot) & observed
            or (untraced and each.path is not None and name not in self.base.traced)
        }

    def refuse_observed_fills(self, states: dict[str, int], fills: dict[str, np.ndarray]) -> None:
        """A ROM stores what the carry holds in masked cells, so that mustn't come from the readings."""
        for name, slot in states.items():
            if fills[name].size and (used := self._start_needs(slot) & self.example.observed):
                start, cells = _probe(self._start, self.values), masked_cells(self.example.series[name])
                changed = self.values | {key: 2 * self.values[key] for key in used}
                first, other = (np.ravel(start(each)[slot])[cells] for each in (self.values, changed))
                if ((first == fills[name]) & (first != other)).any():
                    raise ValueError(
                        f"The cells that {name!r} masks hold readings from {sorted(used)}, which a ROM can't "
                        "store. Start those cells at a constant."
                    )

    def _find_counters(self) -> set[int]:
        """Scalar leaves that nothing random ever reaches, such as the time."""
        scalars = [slot for slot in range(self.n_leaves) if not self.slots[slot].shape]
        scalars = [slot for slot in scalars if not self._start_needs(slot) & set(self.parameters)]
        counters = set()
        for slot in scalars:
            slots, values, noise = self._step.needs(lambda carry, slot=slot: carry[slot])  # type: ignore[misc]
            others = slots[:slot] + slots[slot + 1 : self.n_leaves]
            if not any([*others, *noise.values(), *(values[name] for name in self.parameters)]):
                counters.add(slot)
        return counters - self.passed_on

    def reruns(self) -> Iterator[tuple[list[np.ndarray], tuple[int, ...]]]:
        """Each leaf of the carry at the start and after the draw's first steps, with the offsets to try.

        A leaf whose start needs an absent site is seeded with a variable's first snapshot, each way in turn.
        """
        series, run = self.example.series, jit(self._rerun)
        unknown = [
            slot
            for slot in range(self.n_leaves)
            if self._start_needs(slot) & set(self.absent)
            and self.slots[slot].dtype.kind == "f"
            and slot not in self.passed_on
        ]
        options = [[*(n for n in series if series[n][0].size == self.slots[s].size), None] for s in unknown]
        pairings = (names for names in product(*options) if all(names.count(n) < 2 for n in series))
        for names in islice(pairings, MOST_SEEDINGS):
            seeds = {
                slot: np.resize(series[name][0] if name else np.nan, self.slots[slot].shape).astype(float)
                for slot, name in zip(unknown, names, strict=True)
            }
            for offsets in [(0,), (1,)] if unknown else [(0, 1)]:
                yield jax.device_get(run(self.values, self.noise, seeds, offsets[0])), offsets

    def _rerun(self, values: dict, noise: dict, seeds: dict[int, Any], offset: int) -> list:
        call, steps = self.base.reach_scan(values)[0], min(PROBE_STEPS, self.length)

        def seeded(carry: list, time: Any) -> list:
            for slot, seed in seeds.items():
                due = (time == offset) & ~jnp.isnan(seed)
                carry[slot] = jnp.where(due, seed.astype(carry[slot].dtype), carry[slot])
            return carry

        def step(carry: list, given: tuple) -> tuple[list, list]:
            carry = seeded(advance(call, carry + given[0], given[1])[0], given[2])
            return carry, carry

        start = seeded(first_slots(call)[: self.n_leaves], 0)
        xs = [leaf[:steps] for leaf in jax.tree.leaves(call.xs)]
        later = jax.lax.scan(step, start, (xs, noise, jnp.arange(1, steps + 1)))[1]
        return [jnp.concatenate([first[None], rest]) for first, rest in zip(start, later, strict=True)]

    def mismatch(self, problem: str) -> ValueError:
        leaves = {self.names[slot]: self.slots[slot].shape for slot in range(self.n_leaves)}
        variables = {name: value.shape[1:] for name, value in self.example.series.items()}
        return ValueError(
            f"Galerkin's variables {variables} must be the leaves of the scan's carry, {leaves}, but "
            f"{problem}. Record each leaf with numpyro.deterministic, all before or all after advancing; "
            "check that this is the program that was sampled; or use method='dmd'."
        )

    def transition_of(self, states: dict[str, int]) -> ProgramStep:
        """The transition of these leaves, which asks only for what their next values depend on."""
        if counts := [name for name, slot in states.items() if self.slots[slot].dtype.kind != "f"]:
            raise ValueError(f"Galerkin can't project {counts}, which the scan carries as integers.")
        shocks, averaged = self._noise_drawn_in_advance()
        free = set(range(len(self.slots))) - set(states.values()) - self.passed_on - averaged
        inputs = dict(self._input(slot, shocks) for slot in sorted(free))
        noisy = replace(self.base, states=states, inputs=inputs, sites=list(self.example.sites))
        mean = _at_mean(noisy, shocks)
        values = {name: value for name, value in self.values.items() if name not in shocks}
        state = {name: self.slots[slot] for name, slot in states.items()}
        given = {name: self.slots[each.slot] for name, each in inputs.items()}
        _, used_values, used_inputs = Graph.trace(mean.step, state, values, given).needs()

        inputs = {name: each for name, each in inputs.items() if used_inputs[name]}
        hidden = [
            n for n, each in inputs.items() if each.slot < self.n_leaves and each.slot not in self.counters
        ]
        if hidden:
            raise self.mismatch(f"the step also depends on {hidden}, which no variable equals")
        needed = [name for name in values if used_values[name]]
        shared = [name for name in needed if name in self.base.traced and name not in self.example.private]
        scales = self._noise_scales([name for name in needed if name in self.parameters], mean)
        stored = {name: np.asarray(values[name]) for name in shared + scales}
        required = [name for name in needed if name not in stored]
        return self._forget_unused(
            replace(mean, stored={**mean.stored, **stored}, required=required, inputs=inputs)
        )

    def _input(self, slot: int, shocks: set[str]) -> tuple[str, Input]:
        """A slot with its name. One like gain * forcing is named by its place, lest it pass for the data."""
        name, spec = self.names[slot], Spec.of(self.slots[slot])
        if slot < self.n_leaves:
            return name, Input(slot, spec, None)
        sampled = self._start_needs(slot) & set(self.parameters)
        if not sampled or sampled & shocks:
            return name, Input(slot, spec, self.paths[slot])
        name = "xs" + "".join(f"[{key!r}]" for key in self.paths[slot])
        return name, Input(slot, spec, self.paths[slot], tuple(sorted(sampled)))

    def _noise_drawn_in_advance(self) -> tuple[set[str], set[int]]:
        """Sites with a value for each step that reach the scan through xs, and the slots that they fill."""
        per_step = {name for name in self.parameters if self.values[name].shape[:1] == (self.length,)}
        reached = {slot: self._start_needs(slot) & per_step for slot in range(self.n_leaves, len(self.slots))}
        shocks = set().union(*reached.values())
        if not shocks:
            return set(), set()
        mean = _at_mean(self.base, shocks)
        xs = jit(lambda values: jax.tree.leaves(mean.reach_scan(values)[0].xs))(self.values)
        steady = [(leaf == leaf[0]).all() for leaf in jax.device_get(xs)]
        return shocks, {slot for slot in reached if reached[slot] and steady[slot - self.n_leaves]}

    def _noise_scales(self, names: list[str], mean: ProgramStep) -> list[str]:
        """Those of `names` that move the state only by multiplying the noise, as in x + sigma * eps."""
        if not names or not (self.noise or mean.specs != self.base.specs):
            return []
        noise = {name: value[0] for name, value in self.noise.items()}

        def both_steps(values: dict) -> list:
            results = []
            for transition, latents in ((mean, {}), (self.base, noise)):
                call, _ = transition.reach_scan(values)
                slots, start = first_slots(call), self._start(self.values)
                for slot in (*mean.states.values(), *(each.slot for each in mean.inputs.values())):
                    slots[slot] = _jostled(start[slot])
                carry = advance(call, slots, latents)[0]
                results.append(jnp.concatenate([carry[slot].ravel() for slot in mean.states.values()]))
            return results

        def unmoved(name: str) -> list[bool]:
            moved = steps({**self.values, name: np.asarray(1.5 * self.values[name])})
            return [np.array_equal(a, b, equal_nan=True) for a, b in zip(moved, usual, strict=True)]

        steps = _probe(both_steps, self.values)
        usual = steps(self.values)
        return [n for n in names if self.values[n].dtype.kind == "f" and unmoved(n) == [True, False]]

    def _forget_unused(self, transition: ProgramStep) -> ProgramStep:
        """Arguments that can't be traced may be observations. Keep one only if zeros change the step."""

        def result(candidate: ProgramStep) -> Any:
            def step(values: dict) -> jax.Array:
                slots = [_jostled(slot) for slot in self._start(values)]
                state = {name: slots[slot] for name, slot in candidate.states.items()}
                inputs = {name: slots[each.slot] for name, each in candidate.inputs.items()}
                return ravel_pytree(candidate.step(state, values, inputs))[0]

            return _probe(step, self.values)(self.values)

        if not transition.concrete:
            return transition
        usual = result(transition)
        for name in transition.concrete:
            without = replace(transition, stored={k: v for k, v in transition.stored.items() if k != name})
            try:
                with np.errstate(all="ignore"):
                    unused = np.array_equal(result(without), usual, equal_nan=True)
            except (ValueError, TypeError, IndexError, ArithmeticError):  # the program refuses zeros there
                unused = False
            if unused:
                transition = without
            elif name in self.example.private:
                raise ValueError(
                    f"The step depends on the data {name!r}, which a ROM can't store, and takes it through "
                    "NumPy, so it can't be passed later. Use jax.numpy on it."
                )
        return transition


def _at_mean(transition: ProgramStep, shocks: set[str]) -> ProgramStep:
    """A site that has no spec gets no value, and so takes its mean."""
    return replace(transition, specs={n: spec for n, spec in transition.specs.items() if n not in shocks})


def _probe(fn: Callable[[dict], Any], values: dict) -> Callable[[dict], Any]:
    """`fn` compiled for made-up values, to see which of them matter. It runs none of the user's callbacks."""
    graph = Graph.trace(fn, values)
    return jit(replace(graph, jaxpr=without_callbacks(graph.jaxpr)).__call__)


def _jostled(slot: jax.Array) -> jax.Array:
    """A value near `slot`. At rest, or at time zero, a dependence could hide."""
    if jnp.issubdtype(slot.dtype, jnp.floating):
        return slot + (0.2 + 0.1 * jnp.cos(jnp.arange(slot.size, dtype=slot.dtype))).reshape(slot.shape)
    return jnp.ones_like(slot)


def require_arguments(model: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    try:
        inspect.signature(model).bind(**arguments)
    except TypeError as error:
        raise ValueError(
            f"The draws come with the arguments {list(arguments)}, which don't fit the program: "
            f"{error}. Bind any others with functools.partial."
        ) from error


def _callable_form(model: Callable[..., Any], example: Example) -> ProgramStep:
    """A transition that reaches the scan, tracing every array argument that the program lets it."""
    arrays = example.arrays

    def form(traced: list[str]) -> ProgramStep:
        concrete = [name for name in arrays if name not in traced]
        specs = {name: Spec.of(value) for name, value in {**example.sites, **arrays}.items()}
        stored = {name: arrays[name] for name in concrete}
        return ProgramStep(model, example.static, concrete, traced, specs, stored)

    def traces(traced: list[str]) -> bool:
        def first_step() -> None:
            call, _ = form(traced).reach_scan({})
            advance(call, first_slots(call), {})

        try:
            jax.eval_shape(first_step)
        except (TypeError, IndexError):  # what JAX raises for a tracer where a value is needed
            return False
        return True

    traced = list(arrays) if traces(list(arrays)) else [name for name in arrays if traces([name])]
    return form(traced)
