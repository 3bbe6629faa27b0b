"""A program with one scan as a hidden Markov chain: JAX functions, traced once, that threads may share.

The program is traced in pieces, each into a graph of its latents' coordinates:

- the *opening*, up to the scan. Among its outputs are the scan's inputs `xs`, and the arrays that the step
  closes over;
- the *step*, from a state, the step's noise and a row of `xs`;
- the *closing*, if there are deterministic sites after the scan;
- the *draws* of the initial state's noise and of a step's noise, where that isn't standard normal.

*Fed noise* is a latent with a row for each step, which is drawn before the scan and passed to it in `xs`.
"""

from collections.abc import Callable, Sequence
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
from ppl_rom.program.flat import N_STEPS, Program, pick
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
_OPENING_PARTS: dict[str, Callable[[PyTree], PyTree]] = {
    "first move": pick(*_MOVE),
    "context": pick("closure", "drawing_closure", "xs"),
    "xs": itemgetter("xs"),
}
_KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)


class StateSpace:
    """A program with one scan as a state-space model: a `Chain` for each value of its static parameters θ.

    Raises `NotMarkovError` if the program doesn't have that form.

    θ, the initial state's noise and each step's noise are the latents' non-centred coordinates, laid end to
    end. The joint density is N(θ; 0, I) times the chain's. The state is the scan's carry, flattened.

    Attributes:
        parameters: coordinate shapes, by site, of the latents before the scan that its steps use.
        initial: of those that only make the first carry.
        noise: of one step's latents. That includes noise that is drawn before the scan and fed to it by rows.
        carried: the latents that the step passes on unchanged in the carry.
        uses_length: whether any site outside the scan may have a time axis.
        kernels: what has been compiled for this structure, whatever the data.
    """

    def __init__(self, program: Program, data: ModelData) -> None:
        _check_sites(program)
        self.sites, self.dtype, self.length = program.sites, program.dtype, program.scan_lengths[0]
        before = {site.name: site.block_shape for site in program.latents if not site.in_scan}
        self._own_noise = {site.name: site.block_shape[1:] for site in program.latents if site.in_scan}
        self._graphs: dict[str, Graph] = {}
        inputs = jax.eval_shape(partial(_zeros, before)), data
        constants = {"opening": self._trace("opening", partial(self._open, program), *inputs)}
        opening, step = self._graphs["opening"], self._graphs["step"]
        for name, outputs in _OPENING_PARTS.items():
            self._graphs[name] = opening.select(outputs)
        self._sort_latents(before)
        self.state_dim = opening.shapes["state"].size

        if any(site.after_scan and not site.in_scan for site in self.sites):
            stacks = [row.update(shape=(self.length, *row.shape)) for row in step.shapes["stacks"]]
            result = step.shapes["state"], stacks
            constants["closing"] = self._trace("closing", partial(self._close, program), *inputs, result)
        if not all(site.normal for site in program.latents if site.name in self.initial):
            draw = partial(self._draw_initial, program)
            constants["first draw"] = self._trace("first draw", draw, *inputs, _KEY_DATA)
        self._constants = jax.device_put(constants)
        self.uses_length = bool(self._fed) or "closing" in constants

        # A log weight is a sum of squares if, given θ, the state and noise change only its residuals.
        state, noise, rows = step.needs(itemgetter("curved"))
        self._step_is_squares = not any([state, *noise.values(), *compress(rows, self._fed_rows)])
        self._start_is_squares = self._latents_behind("curved").isdisjoint(self.initial)
        self.step_fingerprint = step.fingerprint()
        key = ("state space", opening.fingerprint(), self.step_fingerprint)
        self.kernels = program.compiled.kernels.once(key, Kernels)
        if self._fed:
            self._check_fed_noise(data)

    def args(self, data: ModelData) -> ChainArgs:
        """Return what `chain` takes for one experiment: a pytree of arrays, to be passed through `jit`."""
        return data, self._constants

    def chain(self, theta: Array, args: ChainArgs) -> Chain:
        """Return the state-space model at the static parameters `theta` (parameter_dim,). Traceable.

        Its start and each step return a `Move`. That move's `outputs` hold, by site name, the ``"values"`` of
        latent and deterministic sites, the pointwise ``"log_likelihood"`` and the ``"observations"``; the
        ``"log_prior"`` part of its log weight; and for a step, the leaves that the scan ``"stacks"``.
        """
        data, blocks = args[0], self._blocks(theta)
        context = self._call("context", blocks, args)

        def step_inputs(t: Scalar, noise: Blocks) -> tuple[Blocks, list[jax.Array]]:
            rows = self._rows(t, context["xs"], blocks, noise, args)
            return pick(*self._own_noise)(noise), rows

        def start(_: jax.Array, noise: jax.Array) -> Move:
            outputs = self._call("first move", blocks | split(noise, self.initial), args)
            return _move(outputs, self._start_is_squares)

        def step(t: Scalar, state: jax.Array, noise: jax.Array) -> Move:
            """Advance `state` through time step `t` with this `noise`, and score the step's observations."""
            inputs = step_inputs(t, split(noise, self.noise))
            outputs = self._graphs["step"](state, *inputs, constants=context["closure"])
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
        """Draw from the prior the coordinates (start_dim,) of the latents that set the initial state."""
        noise, key_data = _normal_blocks(key, self.initial)
        if "first draw" in self._graphs:
            noise |= self._call("first draw", self._blocks(theta) | noise, args, key_data)
        return join(noise.values())

    def sites_along(
        self, theta: Array, first: jax.Array, noise: Array, last: Array, steps: PyTree, args: ChainArgs
    ) -> dict[str, PyTree]:
        """Return the ``"values"`` and ``"log_likelihood"`` of all sites along one trajectory.

        `theta` holds the static parameters, `first` the initial state's noise, `noise` (length, noise_dim)
        the steps' noise, `steps` their stacked outputs, and `last` the final state.
        """
        rows = jax.vmap(partial(split, shapes=self.noise))(noise)
        blocks = self._blocks(theta) | split(first, self.initial) | pick(*self._fed)(rows)
        before = self._call("first move", blocks, args)
        sites = {part: before[part] | steps[part] for part in ("values", "log_likelihood")}
        if "closing" in self._graphs:
            sites["values"] |= self._call("closing", blocks, args, (last, steps["stacks"]))
        return sites

    def inputs(self, theta: Array, args: ChainArgs) -> tuple[list[jax.Array], list[jax.Array]]:
        """Return the arrays that the scan's step closes over, and the leaves of the scan's inputs `xs`.

        Noise that is drawn before the scan and passed to it in `xs` has its coordinates at zero.
        """
        context = self._call("context", self._blocks(theta), args)
        return context["closure"], context["xs"]

    def parameter_coordinates(self, program: Program, values: Arrays, data: ModelData) -> np.ndarray:
        """Return the unconstrained coordinates (parameter_dim,) of the static parameters' `values`.

        Parameters that aren't in `values` are put at their prior's centre.
        """
        if not values:
            return np.zeros(self.parameter_dim)
        (z,) = program.locate(np.zeros((1, program.dim)), values, data)
        blocks = program.split(z)
        return np.hstack([blocks[name].ravel() for name in self.parameters])

    @current_traces()
    def is_linear_gaussian(self, args: ChainArgs) -> bool:
        """Tell whether the state-space model is linear and Gaussian once its static parameters are fixed.

        Raises if JAX can't differentiate it.
        """
        theta = np.zeros(self.parameter_dim, self.dtype)
        return self.kernels.once("linear", partial(is_linear_gaussian, self.chain, theta, args))

    @property
    def uniform_readings(self) -> list[str]:
        """The observed sites with a support bound that latents can cross, as in ``Uniform(x - 1, x + 1)``.

        The likelihood jumps at such a bound, and its derivatives don't show that.
        """
        edges, in_step = (self._graphs[name].select(itemgetter("edges")) for name in ("opening", "step"))
        moved = {name for name in edges.shapes if edges.needed_keys(pick(name))[0]}
        for name in in_step.shapes:
            state, noise, _ = in_step.needs(pick(name))
            if state or any(noise.values()):
                moved.add(name)
        return sorted(moved)

    def sites_needing_the_past(self) -> set[str]:
        """Name the sites outside the scan whose values depend on the initial state's noise or on step noise.

        The step noise that counts is that which is drawn before the scan and passed to it in `xs`.
        """
        before = self._graphs["opening"].select(itemgetter("values"))
        graphs = filter(None, [before, self._graphs.get("closing")])
        past = {*self.initial, *self._fed}
        return {site for graph in graphs for site in graph.shapes if graph.needed_keys(pick(site))[0] & past}

    def arguments_outside_rows(self) -> list[str]:
        """Name the data that the program uses in any other way than as rows of the scan's `xs`."""
        return sorted(self._graphs["opening"].needed_keys(pick("closure", *_MOVE))[1])

    def has_rows_without_data(self) -> bool:
        """Tell whether a leaf of the scan's `xs`, such as a counter, uses neither data nor step noise."""
        return any(not data and latents.isdisjoint(self._fed) for latents, data in self._row_sources)

    def _latents_behind(self, *outputs: str) -> set[str]:
        """Name the latents that these outputs of the code before the scan depend on."""
        return self._graphs["opening"].needed_keys(pick(*outputs))[0]

    def _sort_latents(self, before: Shapes) -> None:
        """Divide the latents `before` the scan into initial-state noise, static parameters and step noise.

        One that the steps use only through the first carry, if at all, is initial-state noise. One that has a
        row for each step and is used only through the scan's `xs` is step noise. The rest are parameters.
        """
        in_steps = self._latents_behind("closure", "xs")
        outside_rows = self._latents_behind("closure", "state", "log_prior", "log_likelihood")
        self.parameters: Shapes = {}
        self.initial: Shapes = {}
        self._fed: Shapes = {}
        self.noise = dict(self._own_noise)
        for name, shape in before.items():
            if name not in in_steps:
                self.initial[name] = shape
            elif name in outside_rows or shape[:1] != (self.length,):
                self.parameters[name] = shape
            else:
                self._fed[name], self.noise[name] = shape, shape[1:]
        self.parameter_dim, self.start_dim = _size(self.parameters), _size(self.initial)
        self.noise_dim = _size(self.noise)
        self.carried = sorted(self._latents_behind("held"))
        xs = self._graphs["xs"]
        self._row_sources = [xs.needed_keys(itemgetter(leaf)) for leaf in range(len(xs.shapes))]
        self._fed_rows = [not latents.isdisjoint(self._fed) for latents, _ in self._row_sources]

    def _blocks(self, theta: PyTree) -> Blocks:
        """Return the coordinates of the latents before the scan: `theta`, and zeros for all noise."""
        return _zeros(self.initial | self._fed) | split(theta, self.parameters)

    def _rows(self, t: Scalar, xs: PyTree, blocks: Blocks, noise: Blocks, args: ChainArgs) -> list[jax.Array]:
        """Return row `t` of the scan's inputs `xs`, with this step's `noise` in the leaves that hold noise.

        To recompute those leaves, the noise is repeated along time, which the compiler reduces to one row.
        """
        if self._fed:
            repeated = {name: jnp.broadcast_to(noise[name], shape) for name, shape in self._fed.items()}
            noisy = self._call("xs", blocks | repeated, args)
            xs = [new if fed else old for new, old, fed in zip(noisy, xs, self._fed_rows, strict=True)]
        return [jax.lax.dynamic_index_in_dim(leaf, t, keepdims=False) for leaf in xs]

    def _check_fed_noise(self, data: ModelData) -> None:
        """Raise unless each row of the scan's `xs` depends only on its own row of the noise passed in `xs`.

        This is tested at one random point.
        """

        def both(blocks: Blocks, args: ChainArgs) -> PyTree:
            """Compute the scan's `xs` twice: all at once, and each row from its own row of noise alone."""
            xs = self._call("xs", blocks, args)

            def row(step: tuple[jax.Array, Blocks]) -> list[jax.Array]:
                t, noise = step
                return self._rows(t, xs, blocks, noise, args)

            return xs, jax.lax.map(row, (jnp.arange(self.length), pick(*self._fed)(blocks)))

        shapes = self.parameters | self.initial | self._fed
        point = np.random.default_rng(0).uniform(-1, 1, _size(shapes))
        blocks = split(point.astype(self.dtype), shapes)
        whole, by_row = self.kernels.once("fed noise", partial(jit, both))(blocks, self.args(data))
        if not all(map(partial(np.allclose, rtol=1e-4, atol=0, equal_nan=True), whole, by_row)):
            raise NotMarkovError(f"a row of its scan's inputs depends on other rows of {list(self._fed)}")

    def _call(self, name: str, blocks: Blocks, args: ChainArgs, *more: PyTree) -> PyTree:
        """Evaluate the graph `name`, which runs the code before the scan, at latent coordinates `blocks`."""
        data, constants = args
        own = constants["opening" if name in _OPENING_PARTS else name]
        return self._graphs[name](blocks, data, *more, constants=own)

    def _trace(self, name: str, fn: Callable[..., PyTree], *inputs: PyTree) -> list[Array]:
        """Keep the graph of ``fn(*inputs)`` under `name`, and return the constants that it must be given."""
        graph = Graph.trace(fn, *inputs)
        self._graphs[name] = graph.without_constants()
        return graph.constants

    def _before_scan(self, program: Program, data: ModelData) -> ModelPiece:
        """Return the code before the scan, in a form that stops at the scan and returns it as a `Scan`."""
        inside = [site for site in self.sites if site.in_scan]
        before = [site for site in self.sites if not site.after_scan]
        return ModelPiece(partial(Scan, partial(program.call, data), inside), before)

    def _open(self, program: Program, blocks: Blocks, data: ModelData) -> dict[str, PyTree]:
        """Run the code before the scan at the latent coordinates `blocks`, and trace the scan's step.

        Returns that code's sites and log densities, the initial "state", the leaves of the scan's "xs", and
        the "closure": the arrays that the step closes over.
        """
        scan, outputs = weigh_move(self._before_scan(program, data), blocks)
        xs, xs_tree = jax.tree.flatten(scan.xs)
        first, self._carry_tree = jax.tree.flatten(scan.call.init)
        self._carry_shapes = {str(index): jnp.shape(leaf) for index, leaf in enumerate(first)}
        self._carry_dtypes = _real_dtypes(first)

        def piece(carry: PyTree, rows: list[jax.Array]) -> ModelPiece:
            return scan.step(carry, jax.tree.unflatten(xs_tree, rows))

        def step(state: jax.Array, noise: Blocks, rows: list[jax.Array]) -> dict[str, PyTree]:
            """Run one step from the flat `state`, and return the next state, sites and log densities."""
            given = self._carry(state)
            (carry, stacked), move = weigh_move(piece(given, rows), noise)
            leaves = jax.tree.leaves(carry)
            triples = zip(first, jax.tree.leaves(given), leaves, strict=True)
            outputs["held"] = [value for value, old, new in triples if old is new]  # passed on unchanged
            self._carry_dtypes = _real_dtypes(leaves)
            stacks, self._stacked_tree = jax.tree.flatten(stacked)
            return move | {"state": _as_state(leaves), "stacks": stacks}

        def draw(state: jax.Array, noise: Blocks, rows: list[jax.Array], key: jax.Array) -> Blocks:
            return draw_move(piece(self._carry(state), rows), noise, key, noise)

        outputs |= {"state": _as_state(first), "xs": xs, "drawing_closure": []}
        inputs = jnp.zeros_like(outputs["state"]), _zeros(self._own_noise), [leaf[0] for leaf in xs]
        closure = self._trace("step", step, *inputs)
        if self._carry_dtypes != _real_dtypes(first):  # a first carry of 0 that the step made a float
            closure = self._trace("step", step, *inputs)
        # The observations' support bounds, at any state and noise, show which of them the parameters move.
        outputs["edges"] |= self._graphs["step"].select(itemgetter("edges"))(*inputs, constants=closure)
        if not all(site.normal for site in scan.sites if site.kind == "latent"):
            outputs["drawing_closure"] = self._trace("step draw", draw, *inputs, _KEY_DATA)
        return outputs | {"closure": closure}

    def _draw_initial(self, program: Program, blocks: Blocks, data: ModelData, key: jax.Array) -> Blocks:
        """Draw from the prior those coordinates of the initial state's noise that aren't standard normal."""
        return draw_move(self._before_scan(program, data), blocks, key, self.initial)

    def _close(self, program: Program, blocks: Blocks, data: ModelData, result: PyTree) -> PyTree:
        """Return the deterministic sites after the scan, from its `result`: last state and stacked leaves."""
        last, stacks = result
        stacked = jax.tree.unflatten(self._stacked_tree, stacks)
        skip = intercept(partial(skip_scan, self._carry(last), stacked))
        outside = [site for site in self.sites if not site.in_scan]
        trace = ModelPiece(skip(partial(program.call, data)), outside).run_at(blocks).trace
        return {site.name: trace[site.name]["value"] for site in outside if site.after_scan}

    def _carry(self, state: jax.Array) -> PyTree:
        """Turn a state vector back into the scan's carry."""
        leaves = split(state, self._carry_shapes).values()
        return jax.tree.unflatten(self._carry_tree, map(_cast, leaves, self._carry_dtypes))


def _cast(leaf: jax.Array, dtype: np.dtype) -> jax.Array:
    return (leaf if jnp.issubdtype(dtype, jnp.floating) else jnp.round(leaf)).astype(dtype)


def _as_state(carry: Sequence[Scalar]) -> jax.Array:
    """Lay a carry's leaves end to end. A whole number that a float would round becomes NaN."""

    def exactly(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.integer):
            return leaf
        real = leaf.astype(float)
        return jnp.where(real.astype(leaf.dtype) == leaf, real, jnp.nan)

    return join(exactly(jnp.asarray(leaf)) for leaf in carry)


def _check_sites(program: Program) -> None:
    """Raise `NotMarkovError` unless the program has one scan, and no density comes after it."""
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
    """Pack the `outputs` of one step, or of the code before the scan, as a `Move`: a state and a log weight.

    Its residuals are kept only if `squares`, which says that the log weight is -½|residuals|² plus a
    constant.
    """
    log_weight = outputs["log_prior"] + sum(terms.sum() for terms in outputs["log_likelihood"].values())
    state, residuals, kinks = map(outputs.pop, ("state", "residuals", "kinks"))
    return Move(state, log_weight, residuals if squares else None, outputs, kinks)


def _normal_blocks(key: jax.Array, shapes: Shapes) -> tuple[Blocks, jax.Array]:
    """Draw a standard normal array for each of the named `shapes`. Also return a fresh key's raw data."""
    key, other = jax.random.split(key)
    noise = jax.random.normal(key, (_size(shapes),))
    return split(noise, shapes), jax.random.key_data(other)


def _size(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _zeros(shapes: Shapes) -> Blocks:
    return {name: jnp.zeros(shape) for name, shape in shapes.items()}
