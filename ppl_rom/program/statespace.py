"""A program with one scan as a hidden Markov chain: JAX functions, traced once, that threads may share.

The program is traced in pieces, each into a graph of its latents' coordinates:

- the *opening*, up to the scan. Among its outputs are the scan's inputs `xs`, and the arrays that the step
  closes over;
- the *step*, from a state, the step's noise and a row of `xs`;
- the *closing*, if there are deterministic sites after the scan;
- the *draws* of the first move's and of a step's noise, where that isn't standard normal.

*Fed noise* is a latent with a row for each step, which is drawn before the scan and passed to it in `xs`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from math import prod
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import current_traces, jit
from ppl_rom.internals.of_numpyro import skip_scan
from ppl_rom.program.cache import Kernels
from ppl_rom.program.flat import N_STEPS, Program, needed, pick
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.markov import NotMarkovError, Scan, draw_move, weigh_move
from ppl_rom.program.pieces import Blocks, ModelPiece, Shapes, join, split
from ppl_rom.program.running import intercept
from ppl_rom.program.sites import ModelData
from ppl_rom.program.structure import is_linear_gaussian
from ppl_rom.transport.sequential.chain import Chain, Move
from ppl_rom.types import Array, Arrays, PyTree, Scalar

ChainArgs = tuple[ModelData, dict[str, list[Array]]]  # one experiment's data, and each graph's constants

_MOVE = ("state", "log_prior", "log_drawn", "log_likelihood", "residuals", "kinks", "values", "observations")
_KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)


class StateSpace:
    """`program` as a `Chain` for each value of its static parameters θ. Raises `NotMarkovError` otherwise.

    θ, the first move's noise and each step's noise are the latents' non-centred coordinates, laid end to end.
    The joint density is N(θ; 0, I) times the chain's. The state is the scan's carry, flattened.

    Attributes:
        parameters: coordinate shapes, by site, of the latents before the scan that its steps use.
        initial: of those that only make the first carry.
        noise: of one step's latents. That includes noise that is drawn before the scan and fed to it by rows.
        carried: the latents that ride in the carry unchanged.
        uses_length: whether any site outside the scan may have a time axis.
        kernels: what has been compiled for this structure, whatever the data.
    """

    def __init__(self, program: Program, data: ModelData) -> None:
        _check_sites(program)
        self.sites, self.dtype, self.length = program.sites, program.dtype, program.scan_lengths[0]
        before = {site.name: site.block_shape for site in program.latents if not site.in_scan}
        self._own_noise = {site.name: site.block_shape[1:] for site in program.latents if site.in_scan}
        self._graphs: dict[str, Graph] = {}
        inputs = _abstract(before), data
        constants = {"opening": self._trace("opening", partial(self._open, program), *inputs)}
        self._opening, self._step = opening, step = self._graphs["opening"], self._graphs["step"]
        self._first, self._xs = opening.select(pick(*_MOVE)), opening.select(itemgetter("xs"))
        self._context = opening.select(pick("closure", "drawing_closure", "xs"))
        self._sort_latents(before)
        self.state_dim = opening.shapes["state"].size

        if any(site.after_scan and not site.in_scan for site in self.sites):
            stacks = [jax.ShapeDtypeStruct((self.length, *s.shape), s.dtype) for s in step.shapes["stacks"]]
            close = partial(self._close, program)
            constants["closing"] = self._trace("closing", close, *inputs, step.shapes["state"], stacks)
        if not all(site.normal for site in program.latents if site.name in self.initial):
            draw = partial(self._draw_initial, program)
            constants["first draw"] = self._trace("first draw", draw, *inputs, _KEY_DATA)
        self._constants = jax.device_put(constants)
        self.uses_length = bool(self._fed) or "closing" in constants

        state, noise, rows = step.needs(itemgetter("curved"))
        self._step_is_squares = not any([state, *noise.values(), *compress(rows, self._fed_rows)])
        self._start_is_squares = not needed(opening, pick("curved")) & self.initial.keys()
        self.step_fingerprint = step.fingerprint()
        key = ("state space", opening.fingerprint(), self.step_fingerprint)
        self.kernels = program.compiled.kernels.once(key, Kernels)
        if self._fed:
            self._check_fed_noise(data)

    def args(self, data: ModelData) -> ChainArgs:
        """Return what `chain` takes for one experiment: a pytree of arrays, to be passed through `jit`."""
        return data, self._constants

    def chain(self, theta: Array, args: ChainArgs) -> Chain:
        """Return the chain at the parameters `theta` (parameter_dim,). Traceable.

        A move's `outputs` hold, by site name, the ``"values"`` of latent and deterministic sites, the
        pointwise ``"log_likelihood"`` and the ``"observations"``; the ``"log_prior"`` part of its log weight;
        and for a step, the leaves that the scan ``"stacks"``.
        """
        data, blocks = args[0], self._blocks(theta)
        context = _evaluate(self._context, blocks, args)

        def step_inputs(t: Scalar, noise: Blocks) -> tuple[Blocks, list[jax.Array]]:
            own = {name: noise[name] for name in self._own_noise}
            return own, self._rows(t, context["xs"], blocks, noise, args)

        def start(_: jax.Array, noise: jax.Array) -> Move:
            outputs = _evaluate(self._first, blocks | split(noise, self.initial), args)
            return _move(outputs, self._start_is_squares)

        def step(t: Scalar, state: jax.Array, noise: jax.Array) -> Move:
            inputs = step_inputs(t, split(noise, self.noise))
            outputs = self._step(state, *inputs, constants=context["closure"])
            del outputs["curved"], outputs["edges"]
            if N_STEPS in data:  # past its end, an experiment keeps its state and observes nothing
                active = t < data[N_STEPS]
                outputs["state"] = jnp.where(active, outputs["state"], state)
                for part in ("log_likelihood", "residuals", "kinks"):
                    outputs[part] = jax.tree.map(lambda terms: jnp.where(active, terms, 0), outputs[part])
            return _move(outputs, self._step_is_squares)

        def draw_noise(t: Scalar, state: jax.Array, key: jax.Array) -> jax.Array:
            noise, key_data = _normal_blocks(key, self.noise)
            if draw := self._graphs.get("step draw"):
                noise |= draw(state, *step_inputs(t, noise), key_data, constants=context["drawing_closure"])
            return join(noise.values())

        return Chain(start, step, draw_noise, self.length, self.start_dim, self.state_dim, self.noise_dim)

    def draw_first(self, theta: Array, key: jax.Array, args: ChainArgs) -> jax.Array:
        """Draw the first move's noise (start_dim,) from its prior."""
        noise, key_data = _normal_blocks(key, self.initial)
        if draw := self._graphs.get("first draw"):
            noise |= draw(self._blocks(theta) | noise, args[0], key_data, constants=args[1]["first draw"])
        return join(noise.values())

    def sites_along(
        self, theta: Array, first: jax.Array, noise: Array, last: Array, steps: PyTree, args: ChainArgs
    ) -> dict[str, PyTree]:
        """Return the ``"values"`` and ``"log_likelihood"`` of all sites along one path.

        `first` is the first move's noise, `noise` (length, noise_dim) and `steps` the steps' noise and
        stacked outputs, and `last` the final state.
        """
        rows = jax.vmap(lambda row: split(row, self.noise))(noise)
        blocks = self._blocks(theta) | split(first, self.initial) | {name: rows[name] for name in self._fed}
        before = _evaluate(self._first, blocks, args)
        sites = {part: before[part] | steps[part] for part in ("values", "log_likelihood")}
        if close := self._graphs.get("closing"):
            sites["values"] |= close(blocks, args[0], last, steps["stacks"], constants=args[1]["closing"])
        return sites

    def inputs(self, theta: Array, args: ChainArgs) -> tuple[list[jax.Array], list[jax.Array]]:
        """Return the arrays that the step closes over, and the leaves of `xs` with fed noise at zero."""
        context = _evaluate(self._context, self._blocks(theta), args)
        return context["closure"], context["xs"]

    def parameter_coordinates(self, program: Program, values: Arrays, data: ModelData) -> np.ndarray:
        """Return the θ at which the parameters have `values`, and any others are at their prior's centre."""
        if not values:
            return np.zeros(self.parameter_dim)
        blocks = program.split(program.locate(np.zeros((1, program.dim)), values, data)[0])
        return np.hstack([blocks[name].ravel() for name in self.parameters])

    @current_traces()
    def is_linear_gaussian(self, args: ChainArgs) -> bool:
        """Tell whether the chain is linear and Gaussian, given θ. Raises if JAX can't differentiate it."""
        theta = np.zeros(self.parameter_dim, self.dtype)
        return self.kernels.once("linear", partial(is_linear_gaussian, self.chain, theta, args))

    @property
    def uniform_readings(self) -> list[str]:
        """The observed sites whose support has an edge that latents move, where derivatives don't see it."""
        edges, in_step = self._opening.select(itemgetter("edges")), self._step.select(itemgetter("edges"))
        by_state = {name for name in in_step.shapes if any(jax.tree.leaves(in_step.needs(pick(name))[:2]))}
        return [name for name in edges.shapes if name in by_state or needed(edges, pick(name))]

    def sites_needing_the_past(self) -> set[str]:
        """Name the sites outside the scan whose values depend on the first move's noise, or on fed noise."""
        graphs = filter(None, [self._opening.select(itemgetter("values")), self._graphs.get("closing")])
        past = {*self.initial, *self._fed}
        return {site for graph in graphs for site in graph.shapes if needed(graph, pick(site)) & past}

    def arguments_outside_rows(self) -> list[str]:
        """Name the data that the program uses in any other way than as rows of the scan's `xs`."""
        return sorted(needed(self._opening, pick("closure", *_MOVE), argument=1))

    def has_rows_without_data(self) -> bool:
        """Tell whether a leaf of the scan's `xs` comes from neither data nor fed noise, as a counter does."""
        rows = enumerate(self._fed_rows)
        return not all(fed or needed(self._xs, itemgetter(row), argument=1) for row, fed in rows)

    def _sort_latents(self, before: Shapes) -> None:
        """Divide the latents `before` the scan into fed noise, parameters and the first move's noise."""
        in_steps = needed(self._opening, pick("closure", "xs"))
        outside_rows = needed(self._opening, pick("closure", "state", "log_prior", "log_likelihood"))
        self.parameters: Shapes = {}
        self.initial: Shapes = {}
        self._fed: Shapes = {}
        for name, shape in before.items():
            if name not in in_steps:
                self.initial[name] = shape
            elif name in outside_rows or shape[:1] != (self.length,):
                self.parameters[name] = shape
            else:
                self._fed[name] = shape
        self.noise = self._own_noise | {name: shape[1:] for name, shape in self._fed.items()}
        self.parameter_dim, self.start_dim = _size(self.parameters), _size(self.initial)
        self.noise_dim = _size(self.noise)
        self.carried = sorted(needed(self._opening, pick("held")))
        rows = range(len(self._xs.shapes))
        self._fed_rows = [bool(needed(self._xs, itemgetter(row)) & self._fed.keys()) for row in rows]

    def _blocks(self, theta: Array) -> dict[str, PyTree]:
        """Return the coordinates of the latents before the scan: `theta`, and zeros for all noise."""
        zeros = {name: jnp.zeros(shape, self.dtype) for name, shape in (self.initial | self._fed).items()}
        return zeros | split(theta, self.parameters)

    def _rows(self, t: Scalar, xs: PyTree, blocks: Blocks, noise: Blocks, args: ChainArgs) -> list[jax.Array]:
        """Return row t of `xs`. Fed noise is repeated along time, which the compiler reduces to one row."""
        if self._fed:
            repeated = {name: jnp.broadcast_to(noise[name], shape) for name, shape in self._fed.items()}
            noisy = _evaluate(self._xs, blocks | repeated, args)
            xs = [new if fed else old for new, old, fed in zip(noisy, xs, self._fed_rows, strict=True)]
        return [jax.lax.dynamic_index_in_dim(leaf, t, keepdims=False) for leaf in xs]

    def _check_fed_noise(self, data: ModelData) -> None:
        """Raise unless, at a random point, each row of `xs` depends on its own row of the fed noise only."""

        def both(blocks: Blocks, args: ChainArgs) -> PyTree:
            xs = _evaluate(self._xs, blocks, args)
            rows = jnp.arange(self.length), {name: blocks[name] for name in self._fed}
            return xs, jax.lax.map(lambda row: self._rows(row[0], xs, blocks, row[1], args), rows)

        rng, shapes = np.random.default_rng(0), self.parameters | self.initial | self._fed
        blocks = {name: rng.uniform(-1, 1, shape).astype(self.dtype) for name, shape in shapes.items()}
        whole, by_row = self.kernels.once("fed noise", partial(jit, both))(blocks, self.args(data))
        if not all(map(partial(np.allclose, rtol=1e-4, atol=0, equal_nan=True), whole, by_row)):
            raise NotMarkovError(f"a row of its scan's inputs depends on other rows of {list(self._fed)}")

    def _trace(self, name: str, fn: Callable[..., PyTree], *inputs: PyTree) -> list[Array]:
        """Keep the graph of ``fn(*inputs)`` under `name`, and return the constants that it must be given."""
        graph = Graph.trace(fn, *inputs)
        self._graphs[name] = replace(graph, constants=[])
        return graph.constants

    def _before_scan(self, program: Program, data: ModelData) -> ModelPiece:
        """Return the code before the scan, as a piece that stops there and returns the `Scan`."""
        inside = [site for site in self.sites if site.in_scan]
        before = [site for site in self.sites if not site.after_scan]
        return ModelPiece(partial(Scan, partial(program.call, data), inside), before)

    def _open(self, program: Program, blocks: Blocks, data: ModelData) -> dict[str, PyTree]:
        """Run up to the scan, and trace its step. What the step closes over is among the outputs."""
        scan, outputs = weigh_move(self._before_scan(program, data), blocks)
        xs, xs_tree = jax.tree.flatten(scan.xs)
        first, self._carry_tree = jax.tree.flatten(scan.call.init)
        self._carry_shapes = {str(index): jnp.shape(leaf) for index, leaf in enumerate(first)}
        self._carry_dtypes = _real_dtypes(first)
        returned: list[np.dtype] = []

        def step(state: jax.Array, noise: Blocks, rows: list[jax.Array]) -> dict[str, PyTree]:
            given = self._carry(state)
            (carry, stacked), move = weigh_move(scan.step(given, xs_tree.unflatten(rows)), noise)
            leaves = jax.tree.leaves(carry)
            triples = zip(first, jax.tree.leaves(given), leaves, strict=True)
            outputs["held"] = [value for value, old, new in triples if old is new]  # passed on unchanged
            returned[:] = _real_dtypes(leaves)
            stacks, self._stacked_tree = jax.tree.flatten(stacked)
            return move | {"state": _as_state(leaves), "stacks": stacks}

        def draw(state: jax.Array, noise: Blocks, rows: list[jax.Array], key: jax.Array) -> Blocks:
            return draw_move(scan.step(self._carry(state), xs_tree.unflatten(rows)), noise, key, noise)

        outputs |= {"state": _as_state(first), "xs": xs, "drawing_closure": []}
        noise = {name: jnp.zeros(shape) for name, shape in self._own_noise.items()}
        inputs = jnp.zeros(outputs["state"].shape), noise, [leaf[0] for leaf in xs]
        closure = self._trace("step", step, *inputs)
        if returned != self._carry_dtypes:  # a first carry of 0 that becomes a float
            self._carry_dtypes = list(returned)
            closure = self._trace("step", step, *inputs)
        outputs["edges"] |= self._graphs["step"].select(itemgetter("edges"))(*inputs, constants=closure)
        if not all(site.normal for site in scan.sites if site.kind == "latent"):
            outputs["drawing_closure"] = self._trace("step draw", draw, *inputs, _KEY_DATA)
        return outputs | {"closure": closure}

    def _draw_initial(self, program: Program, blocks: Blocks, data: ModelData, key: jax.Array) -> Blocks:
        return draw_move(self._before_scan(program, data), blocks, key, self.initial)

    def _close(self, program: Program, blocks: Blocks, data: ModelData, last: Array, stacks: list) -> dict:
        """Return the deterministic sites after the scan, given its `last` state and what it `stacks`."""
        skip = intercept(partial(skip_scan, self._carry(last), self._stacked_tree.unflatten(stacks)))
        outside = [site for site in self.sites if not site.in_scan]
        trace = ModelPiece(skip(partial(program.call, data)), outside).run_at(blocks).trace
        return {site.name: trace[site.name]["value"] for site in outside if site.after_scan}

    def _carry(self, state: jax.Array) -> PyTree:
        """Turn a state vector back into the scan's carry."""
        leaves = []
        for leaf, dtype in zip(split(state, self._carry_shapes).values(), self._carry_dtypes, strict=True):
            leaves.append((leaf if jnp.issubdtype(dtype, jnp.floating) else jnp.round(leaf)).astype(dtype))
        return self._carry_tree.unflatten(leaves)


def _as_state(carry: Sequence[Scalar]) -> jax.Array:
    """Lay a carry's leaves end to end. A whole number that a float would round becomes NaN."""

    def exactly(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.integer):
            return leaf
        return jnp.where(leaf.astype(float).astype(leaf.dtype) == leaf, leaf.astype(float), jnp.nan)

    return join(exactly(jnp.asarray(leaf)) for leaf in carry)


def _check_sites(program: Program) -> None:
    if len(program.scan_lengths) != 1:
        raise NotMarkovError(f"it has {len(program.scan_lengths)} numpyro.contrib.control_flow.scan, not one")
    weighing = program.sites_of("latent", "observed", "factor")
    if later := [site.name for site in weighing if site.after_scan and not site.in_scan]:
        raise NotMarkovError(f"the sites {later} come after its scan")


def _real_dtypes(carry: Sequence[Scalar]) -> list[np.dtype]:
    """Return the dtypes of a carry's leaves, which must be ones that a state vector can hold."""
    dtypes = list(map(jnp.result_type, carry))
    for dtype in dtypes:
        if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, np.bool_)):
            raise NotMarkovError("its scan carries something other than real numbers")
    return dtypes


def _move(outputs: dict[str, PyTree], squares: bool) -> Move:
    """Make a `Move` of what `weigh_move` gave. It has residuals only if its weight is least `squares`."""
    log_weight = outputs["log_prior"] + sum(terms.sum() for terms in outputs["log_likelihood"].values())
    state, residuals, kinks = map(outputs.pop, ("state", "residuals", "kinks"))
    return Move(state, log_weight, residuals if squares else None, outputs, kinks)


def _evaluate(part: Graph, blocks: Blocks, args: ChainArgs) -> PyTree:
    """Evaluate a `part` of the opening's graph."""
    return part(blocks, args[0], constants=args[1]["opening"])


def _normal_blocks(key: jax.Array, shapes: Shapes) -> tuple[Blocks, jax.Array]:
    """Draw standard normal blocks, and return the data of a fresh key with them."""
    key, other = jax.random.split(key)
    return split(jax.random.normal(key, (_size(shapes),)), shapes), jax.random.key_data(other)


def _size(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _abstract(shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for name, shape in shapes.items()}
