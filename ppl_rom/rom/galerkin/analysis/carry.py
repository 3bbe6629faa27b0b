"""Reading a `ProgramStep` off a program: which variables are its scan's carry, and what its step depends on.

The program is traced with one posterior draw, and rerun for a few steps. The variables that the rerun
reproduces are the state. Whatever else the step reads is an input, a parameter, or a value to store.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppl_rom.device import jit
from ppl_rom.internals.of_numpyro import ScanCall, is_latent
from ppl_rom.program.dynamics import Input, NamedArrays, ProgramStep, Spec, advance, array_leaves, first_slots
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.rewriting import without_callbacks
from ppl_rom.rom.galerkin.analysis.matching import masked_cells, match_leaves
from ppl_rom.types import Arrays, Model, PyTree, Scalar

PROBE_STEPS = 3  # few, since chaos would soon part a rerun from its draw
MOST_SEEDINGS = 256  # ways to pair variables with leaves, where the draws lack the sites of the first state


class Example(NamedTuple):
    """One posterior draw, with the arguments of the run that made it."""

    static: dict[str, object]  # arguments that are plain Python values
    arrays: Arrays  # the other arguments
    observed: set[str]  # the arguments that hold readings, which a ROM never stores
    split: set[str]  # those that differ between experiments, which it doesn't store either
    sites: Arrays
    series: Arrays  # the variables that may be the state, time first


class Reading(NamedTuple):
    """A program's step as `read_transition` found it, and how it lines up with the snapshots of the draws."""

    transition: ProgramStep
    offset: int  # the step that leads on from snapshot t is number t + offset
    fills: Arrays  # what the carry holds in the cells that a variable masks
    observed_inputs: set[str]  # the inputs that may be computed from readings


def read_transition(model: Model, example: Example, *, use_all: bool) -> Reading:
    """Extract a program's step, by finding which of a draw's time series make up its scan's carry.

    The draw's first steps are rerun, and compared with its series both before and after advancing. With
    `use_all` every series must be in the carry; otherwise the state is made of those that are.
    """
    program, matches = _TracedProgram(model, example), []
    for paths, offsets in program.reruns():
        leaves = {slot: path for slot, path in enumerate(paths) if use_all or slot not in program.counters}
        matches.append((*match_leaves(example.series, leaves, offsets), paths))
    offset, states, paths = max(matches, key=lambda match: len(match[1]))
    unmatched = [name for name in example.series if name not in states]
    if not states or (use_all and unmatched):
        program.require_sites(program.used_by_step())
        raise program.mismatch(f"{unmatched} equal none of them")
    transition = program.transition_of(states)
    program.require_sites({*transition.required, *transition.stored}, transition.inputs.values())
    fills = {name: program.fill_of(name, slot, paths[slot][-1]) for name, slot in states.items()}
    return Reading(transition, offset, fills, program.observed_inputs(transition))


class _TracedProgram:
    """A program's structure, found by tracing it with one draw.

    Attributes:
        base: a step that reaches the scan, with no state or inputs chosen yet.
        values: the draw's parameters, which are the latents before the scan, and the traced arguments.
        noise: the draw's latents inside the scan, for its first few steps.
        slots: the shape and dtype of each array that a step receives: the carry's `n_carry` leaves, and then
            those of one row of xs. A position in this list is called a slot.
        start_needs: for each slot, the names among `values` that its first value is computed from.
        counters: the slots of the carry that count something, such as the time.
    """

    def __init__(self, model: Model, example: Example) -> None:
        self.example, self.base = example, _callable_form(model, example)
        self.private = example.observed | example.split
        given = {**example.sites, **{name: example.arrays[name] for name in self.base.traced}}
        jax.eval_shape(self._survey, given)
        given |= self.absent
        self.values = {name: given[name] for name in self.base.traced + self.parameters}
        specs = {name: self.base.specs[name] for name in self.base.concrete}
        self.base = replace(self.base, specs=specs | {name: Spec.of(v) for name, v in self.values.items()})
        self.noise = {name: given[name][:PROBE_STEPS] for name in self.step_latents}
        self._first_noise = {name: value[0] for name, value in self.noise.items()}
        self._start = Graph.trace(lambda values: first_slots(self.base.reach_scan(values)[0]), self.values)
        self.slots = self._start.shapes
        self.start_needs = [self._start.needed_keys(itemgetter(slot))[0] for slot in range(len(self.slots))]
        self.counters = set(filter(self._is_counter, range(self.n_carry)))

    def _survey(self, values: NamedArrays) -> None:
        """Trace the program through its first step, to note its latents and the step's input arrays."""
        call, before = self.base.reach_scan(values)
        series = [name for name in values if name not in before and values[name].shape[:1] == (call.length,)]
        slots = first_slots(call)
        carry, inside = advance(call, slots, {name: values[name][0] for name in series})
        self.length, self.n_carry = call.length, len(carry)
        self.passed_on = {slot for slot, leaf in enumerate(carry) if leaf is slots[slot]}
        self.parameters = [name for name, site in before.items() if is_latent(site)]
        self.step_latents = [name for name, site in inside.items() if is_latent(site)]
        # Other tools may keep only some sites. Ones stand in for the rest, which mustn't matter.
        self.absent = {}
        for name in (name for name in self.parameters + self.step_latents if name not in values):
            spec = Spec.of(jnp.asarray((before | inside)[name]["value"]))
            shape = (call.length, *spec.shape) if name in inside else spec.shape
            self.absent[name] = np.ones(shape, spec.dtype)
        self.paths = _name_slots(call, {name: values[name] for name in self.base.traced})
        self.names = list(self.paths)

    @cached_property
    def _step(self) -> Graph:
        """The next carry, as a traced function of a step's arrays, the parameters and data, and the noise."""

        def step(slots: list, values: NamedArrays, noise: NamedArrays) -> list:
            return advance(self.base.reach_scan(values)[0], slots, noise)[0]

        return Graph.trace(step, self.slots, self.values, self._first_noise)

    def _is_counter(self, slot: int) -> bool:
        """Tell whether a leaf of the carry is a changing scalar that nothing random ever reaches."""
        if self.slots[slot].shape or slot in self.passed_on or self.start_needs[slot] & set(self.parameters):
            return False
        slots, values, noise = self._step.needed_keys(itemgetter(slot))
        other_leaves = set(range(self.n_carry)) - {slot}
        return not (slots & other_leaves or noise or values & set(self.parameters))

    def used_by_step(self) -> set[str]:
        """Find the sites that the next carry depends on, other than through the first state."""
        moving = set(range(self.n_carry)) - self.passed_on
        slots, values, noise = self._step.needed_keys(lambda carry: [carry[slot] for slot in moving])
        return values.union(noise, *(self.start_needs[slot] for slot in slots - moving))

    def require_sites(self, names: set[str], inputs: Iterable[Input] = ()) -> None:
        """Raise if the draws lack one of the sites `names`, or one that the `inputs` are computed from."""
        names = names.union(*(self.start_needs[each.slot] for each in inputs))
        if missing := [name for name in self.absent if name in names]:
            raise ValueError(
                f"Galerkin checks the program's step against the draws, which lack its sites {missing}. "
                "Is this the program that was sampled?"
            )

    def observed_inputs(self, transition: ProgramStep) -> set[str]:
        """Find the step's inputs that may be computed from readings."""
        observed, inputs = self.example.observed, transition.inputs
        found = {name for name in inputs if self.start_needs[inputs[name].slot] & observed}
        if observed & set(self.base.concrete):  # readings that aren't traced may be in any derived row of xs
            found |= {name for name in inputs if inputs[name].path is not None} - set(self.base.traced)
        return found

    def fill_of(self, name: str, slot: int, leaf: np.ndarray) -> np.ndarray:
        """Give the values that the carry's array `leaf` holds in the cells where the variable `name` is NaN.

        A ROM stores them, so this raises `ValueError` if they come from observed data.
        """
        cells = masked_cells(self.example.series[name])
        fill, used = leaf.ravel()[cells], self.start_needs[slot] & self.example.observed
        if fill.size and used:
            start = _probe(self._start, self.values)
            changed = self.values | {key: 2 * self.values[key] for key in used}
            first, other = (np.ravel(start(each)[slot])[cells] for each in (self.values, changed))
            if ((first == fill) & (first != other)).any():
                raise ValueError(
                    f"The cells that {name!r} masks hold readings from {sorted(used)}, which a ROM can't "
                    "store. Start those cells at a constant."
                )
        return fill

    def reruns(self) -> Iterator[tuple[list[np.ndarray], tuple[int, ...]]]:
        """Rerun the draw's first steps, and yield the carry's leaves (time first) with time offsets to try.

        The offset is 0 if the program records its state before advancing, and 1 if after. A leaf whose
        initial value needs a site that the draws lack is started from a variable's first snapshot instead.
        There is then a rerun for each pairing of such leaves with variables, up to a limit.
        """
        series, run = self.example.series, jit(self._rerun)
        floats = [slot for slot in range(self.n_carry) if self.slots[slot].dtype.kind == "f"]
        unknown = [s for s in floats if s not in self.passed_on and self.start_needs[s] & set(self.absent)]
        options = [[*self._variables_like(slot), None] for slot in unknown]
        pairings = (names for names in product(*options) if all(names.count(n) < 2 for n in series))
        for names in islice(pairings, MOST_SEEDINGS):
            seeds = {
                slot: np.resize(series[name][0] if name else np.nan, self.slots[slot].shape).astype(float)
                for slot, name in zip(unknown, names, strict=True)
            }
            for offsets in [(0,), (1,)] if unknown else [(0, 1)]:
                yield jax.device_get(run(self.values, self.noise, seeds, offsets[0])), offsets

    def _variables_like(self, slot: int) -> list[str]:
        series = self.example.series
        return [name for name in series if series[name][0].size == self.slots[slot].size]

    def _rerun(self, values: dict, noise: dict, seeds: dict[int, jax.Array], offset: int) -> list:
        """Run the scan's first few steps, and return each leaf of the carry over time, from its first value.

        `seeds` overwrites leaves, by position, after `offset` steps. Its NaN entries overwrite nothing.
        """
        call, steps = self.base.reach_scan(values)[0], min(PROBE_STEPS, self.length)

        def seeded(carry: list, time: Scalar) -> list:
            for slot, seed in seeds.items():
                due = (time == offset) & ~jnp.isnan(seed)
                carry[slot] = jnp.where(due, seed.astype(carry[slot].dtype), carry[slot])
            return carry

        def step(carry: list, given: tuple) -> tuple[list, list]:
            row, latents, time = given
            carry = seeded(advance(call, carry + row, latents)[0], time)
            return carry, carry

        start = seeded(array_leaves(call.init), 0)
        xs = [leaf[:steps] for leaf in jax.tree.leaves(call.xs)]
        later = jax.lax.scan(step, start, (xs, noise, jnp.arange(1, steps + 1)))[1]
        return [jnp.concatenate([first[None], rest]) for first, rest in zip(start, later, strict=True)]

    def mismatch(self, problem: str) -> ValueError:
        """Make the error for variables that aren't the scan's carry."""
        leaves = {self.names[slot]: self.slots[slot].shape for slot in range(self.n_carry)}
        variables = {name: value.shape[1:] for name, value in self.example.series.items()}
        return ValueError(
            f"Galerkin's variables {variables} must be the leaves of the scan's carry, {leaves}, but "
            f"{problem}. Record each leaf with numpyro.deterministic, all before or all after advancing; "
            "check that this is the program that was sampled; or use method='dmd'."
        )

    def transition_of(self, states: dict[str, int]) -> ProgramStep:
        """Make the `ProgramStep` for `states`, which gives each state variable's position in the carry.

        That step asks only for the parameters and inputs that the next state depends on.
        """
        if counts := [name for name, slot in states.items() if self.slots[slot].dtype.kind != "f"]:
            raise ValueError(f"Galerkin can't project {counts}, which the scan carries as integers.")
        shocks, averaged = self._noise_drawn_in_advance()
        free = set(range(len(self.slots))) - set(states.values()) - self.passed_on - averaged
        inputs = dict(self._input(slot, shocks) for slot in sorted(free))
        noisy = replace(self.base, states=states, inputs=inputs, sites=list(self.example.sites))
        mean = _at_mean(noisy, shocks)
        values = {name: value for name, value in self.values.items() if name not in shocks}
        _, used_values, used_inputs = Graph.trace(mean.step, *_split(mean, self.slots, values)).needed_keys()

        inputs = {name: each for name, each in inputs.items() if name in used_inputs}
        carried = [name for name in inputs if inputs[name].path is None]
        if hidden := [name for name in carried if inputs[name].slot not in self.counters]:
            raise self.mismatch(f"the step also depends on {hidden}, which no variable equals")
        needed = [name for name in values if name in used_values]
        to_store = [name for name in needed if name in self.base.traced and name not in self.private]
        real = [name for name in needed if name in self.parameters and values[name].dtype.kind == "f"]
        if real and (self.noise or shocks):
            to_store += self._noise_scales(real, mean, noisy)
        stored = mean.stored | {name: np.asarray(values[name]) for name in to_store}
        required = [name for name in needed if name not in stored]
        return self._forget_unused(replace(mean, stored=stored, required=required, inputs=inputs))

    def _input(self, slot: int, shocks: set[str]) -> tuple[str, Input]:
        """Name and describe the time-varying input at position `slot` among the arrays that a step receives.

        One computed from sampled parameters is named `xs[i]`, to avoid clashing with an argument. `shocks`
        are the noise sites drawn before the scan, and an input that uses them keeps its usual name.
        """
        name, spec = self.names[slot], Spec.of(self.slots[slot])
        if slot < self.n_carry:
            return name, Input(slot, spec, None)
        path, sampled = self.paths[name], self.start_needs[slot] & set(self.parameters)
        if not sampled or sampled & shocks:
            return name, Input(slot, spec, path)
        name = "xs" + "".join(f"[{key!r}]" for key in path)
        return name, Input(slot, spec, path, tuple(sorted(sampled)))

    def _noise_drawn_in_advance(self) -> tuple[set[str], set[int]]:
        """Find the sites with a value for each step that reach the scan through xs.

        Also find the step's input arrays, by position, that those sites fill and that stay constant in time
        once the sites are at their mean.
        """
        per_step = {name for name in self.parameters if self.values[name].shape[:1] == (self.length,)}
        reached = {slot: self.start_needs[slot] & per_step for slot in range(self.n_carry, len(self.slots))}
        if not (shocks := set().union(*reached.values())):
            return set(), set()
        mean = _at_mean(self.base, shocks)
        xs = jit(lambda values: jax.tree.leaves(mean.reach_scan(values)[0].xs))(self.values)
        steady = [(leaf == leaf[0]).all() for leaf in jax.device_get(xs)]
        return shocks, {slot for slot in reached if reached[slot] and steady[slot - self.n_carry]}

    def _noise_scales(self, names: list[str], mean: ProgramStep, noisy: ProgramStep) -> list[str]:
        """Find the parameters that move the state only by multiplying the noise, as in x + sigma * eps."""
        without_noise, with_noise = self._probed_step(mean, {}), self._probed_step(noisy, self._first_noise)

        def moves(step: Callable, name: str) -> bool:
            larger = np.asarray(1.5 * self.values[name])
            return _differ(step(self.values | {name: larger}), step(self.values))

        return [name for name in names if not moves(without_noise, name) and moves(with_noise, name)]

    def _forget_unused(self, transition: ProgramStep) -> ProgramStep:
        """Drop each stored NumPy argument that the step doesn't use, since it may hold observed data.

        An argument counts as used if zeros in its place change the step. Raises `ValueError` if a used one
        holds observations or differs between experiments.
        """
        usual = self._probed_step(transition, {})(self.values) if transition.concrete else None
        for name in transition.concrete:
            without = replace(transition, stored={k: v for k, v in transition.stored.items() if k != name})
            try:
                with np.errstate(all="ignore"):
                    used = _differ(self._probed_step(without, {})(self.values), usual)
            except (ValueError, TypeError, IndexError, ArithmeticError):  # the program refuses zeros there
                used = True
            if not used:
                transition = without
            elif name in self.private:
                raise ValueError(
                    f"The step depends on the data {name!r}, which a ROM can't store, and takes it through "
                    "NumPy, so it can't be passed later. Use jax.numpy on it."
                )
        return transition

    def _probed_step(self, transition: ProgramStep, noise: Arrays) -> Callable[[dict], jax.Array]:
        """Compile the flat next state as a function of the parameters and data, to test which ones matter.

        The state and inputs are fixed near their first values, and the user's callbacks are not run.
        """

        def step(values: NamedArrays, first_values: NamedArrays) -> jax.Array:
            slots = [_perturbed(slot) for slot in self._start(first_values)]
            return ravel_pytree(transition.step(*_split(transition, slots, values), noise))[0]

        compiled = _probe(step, self.values, self.values)
        return lambda values: compiled(values, self.values)


def _name_slots(call: ScanCall, arguments: NamedArrays) -> dict[str, tuple]:
    """Name each array that a scan's step receives, and give the keys that lead to it in the carry or in xs.

    Its name is that of the argument that it is, or else its key in a dict or named tuple, or else its place.
    """
    paths: dict[str, tuple] = {}
    for part, tree in (("carry", call.init), ("xs", call.xs)):
        for keys, leaf in jax.tree.leaves_with_path(tree):
            path = tuple(map(_plain_key, keys))
            guesses = [name for name in arguments if arguments[name] is leaf and part == "xs"]
            guesses += [key for key in path[-1:] if isinstance(key, str)]
            guesses.append(part + jax.tree_util.keystr(keys))
            paths[next(name for name in guesses if name not in paths)] = path
    return paths


def _plain_key(key: object) -> str | int:
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))


def _split(transition: ProgramStep, slots: list, values: NamedArrays) -> tuple[dict, NamedArrays, dict]:
    """Arrange a scan step's arrays (`slots`) and parameters as the arguments of ``transition.step``."""
    state = {name: slots[slot] for name, slot in transition.states.items()}
    return state, values, {name: slots[each.slot] for name, each in transition.inputs.items()}


def _at_mean(transition: ProgramStep, shocks: set[str]) -> ProgramStep:
    """Return the step with the noise sites `shocks` at their mean.

    Their entries in `specs` are dropped, so they are given no value, and a site with no value takes its mean.
    """
    return replace(transition, specs={n: spec for n, spec in transition.specs.items() if n not in shocks})


def _probe(fn: Callable, *args: PyTree) -> Callable:
    """Compile `fn` for made-up values, to see which of them matter. It runs none of the user's callbacks."""
    graph = Graph.trace(fn, *args)
    return jit(replace(graph, jaxpr=without_callbacks(graph.jaxpr)).__call__)


def _differ(first: PyTree, second: PyTree) -> bool:
    return not np.array_equal(first, second, equal_nan=True)


def _perturbed(slot: jax.Array) -> jax.Array:
    """Perturb one of a step's input arrays, since at rest, or at time zero, a dependence could hide.

    Floats are shifted slightly, and other types become ones.
    """
    if jnp.issubdtype(slot.dtype, jnp.floating):
        cells = jnp.arange(slot.size, dtype=slot.dtype).reshape(slot.shape)
        return slot + (0.2 + 0.1 * jnp.cos(cells))
    return jnp.ones_like(slot)


def require_arguments(model: Model, arguments: Mapping[str, object]) -> None:
    """Raise a ValueError if the program can't be called with the arguments stored with the draws."""
    try:
        inspect.signature(model).bind(**arguments)
    except TypeError as error:
        raise ValueError(
            f"The draws come with the arguments {list(arguments)}, which don't fit the program: "
            f"{error}. Bind any others with functools.partial."
        ) from error


def _callable_form(model: Model, example: Example) -> ProgramStep:
    """Make a `ProgramStep` that can run the program up to its scan, with no state or inputs chosen yet.

    Each array argument is traced if the program allows that, and is otherwise stored as a NumPy array.
    """
    arrays = example.arrays
    specs = {name: Spec.of(value) for name, value in {**example.sites, **arrays}.items()}

    def form(traced: list[str]) -> ProgramStep:
        stored = {name: arrays[name] for name in arrays if name not in traced}
        return ProgramStep(model, example.static, list(stored), traced, specs, stored)

    def traces(traced: list[str]) -> bool:
        try:
            jax.eval_shape(lambda: form(traced).step({}, {}, {}))
        except (TypeError, IndexError):  # what JAX raises for a tracer where a value is needed
            return False
        return True

    if traces(list(arrays)):
        return form(list(arrays))
    return form([name for name in arrays if traces([name])])
