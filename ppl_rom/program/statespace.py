"""A program with one scan as a hidden Markov chain: JAX functions, traced once, that threads may share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import current_traces, jit
from ppl_rom.program.cache import Kernels
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.pieces import Blocks, as_state, given_scan, join, reach_scan, run_sites
from ppl_rom.program.structure import is_linear_gaussian
from ppl_rom.transport.sequential.chain import Chain, Move

Shapes = dict[str, tuple[int, ...]]

_MOVE = ("state", "log_prior", "log_drawn", "log_likelihood", "residuals", "kinks", "values", "observations")
_CONTEXT = ("closure", "drawing_closure", "xs")


class StateSpace:
    """`program` as a `Chain` for each value of its static parameters θ. Raises `NotMarkovError` otherwise.

    θ, the first move's noise and each step's noise are the latents' non-centred coordinates, laid end to end.
    The joint density is N(θ; 0, I) times the chain's. The state is the scan's carry, flattened.

    Attributes:
        parameters: coordinate shapes, by site, of the latents before the scan that its steps use.
        initial: of those that only make the first carry.
        noise: of one step's latents. That includes noise that is drawn before the scan and fed to it by rows.
        carried: the latents that ride in the carry unchanged.
        kernels: what has been compiled for this structure, whatever the data.
    """

    def __init__(self, program: Program, data: Mapping[str, Any]) -> None:
        _check_sites(program)
        self.sites, self.dtype, self.length = program.sites, program.dtype, program.scan_lengths[0]
        before = {site.name: site.block_shape for site in program.latents if not site.in_scan}
        self._own_noise = {site.name: site.block_shape[1:] for site in program.latents if site.in_scan}
        opening = Graph.trace(lambda *args: self._open(program, *args), self._abstract(before), data)
        self._opening, self._closing, constants = replace(opening, constants=[]), None, []
        if any(site.after_scan and not site.in_scan for site in self.sites):
            step = self._step.shapes
            stacks = [jax.ShapeDtypeStruct((self.length, *leaf.shape), leaf.dtype) for leaf in step["stacks"]]
            closing = Graph.trace(
                lambda *args: self._close(program, *args), self._abstract(before), step["state"], stacks, data
            )
            self._closing, constants = replace(closing, constants=[]), closing.constants

        in_steps, in_rows = (opening.needs(_pick(name))[0] for name in ("closure", "xs"))
        elsewhere = opening.needs(_pick("closure", "state", "log_prior", "log_likelihood"))[0]
        self._fed = {
            name: shape
            for name, shape in before.items()
            if in_rows[name] and not elsewhere[name] and shape[:1] == (self.length,)
        }
        rest = {name: shape for name, shape in before.items() if name not in self._fed}
        self.parameters = {name: shape for name, shape in rest.items() if in_steps[name] or in_rows[name]}
        self.initial = {name: shape for name, shape in rest.items() if name not in self.parameters}
        self.noise = self._own_noise | {name: shape[1:] for name, shape in self._fed.items()}
        self.parameter_dim, self.start_dim, self.noise_dim = map(
            _size, (self.parameters, self.initial, self.noise)
        )
        self.carried = [name for name, used in opening.needs(_pick("held"))[0].items() if used]
        self.state_dim = opening.shapes["state"].size
        self._first_drawing, drawing_constants = None, []
        if not all(site.normal for site in program.latents if site.name in self.initial):
            key_data = jax.ShapeDtypeStruct((2,), np.uint32)
            drawing = Graph.trace(
                partial(self._draw_initial, program), self._abstract(before), data, key_data
            )
            self._first_drawing, drawing_constants = replace(drawing, constants=[]), drawing.constants
        self._constants = jax.device_put((opening.constants, constants, drawing_constants))

        self._fed_rows = [
            any(opening.needs(lambda outputs, row=row: outputs["xs"][row])[0][name] for name in self._fed)  # type: ignore[misc]
            for row in range(len(opening.shapes["xs"]))
        ]
        curved = opening.needs(_pick("curved"))[0]
        self._start_is_squares = not any(curved[name] for name in self.initial)
        state, noise, rows = self._step.needs(_pick("curved"))
        self._step_is_squares = not (
            state or any(noise.values()) or np.any(np.logical_and(rows, self._fed_rows))
        )
        self._parts: dict[tuple[str, ...], Graph] = {
            names: self._opening.select(_pick(*names)) for names in (_MOVE, _CONTEXT, ("xs",))
        }
        self.step_fingerprint = self._step.fingerprint()
        key = ("state space", opening.fingerprint(), self.step_fingerprint)
        self.kernels = program.compiled.kernels.once(key, Kernels)
        if self._fed:
            self._check_fed_noise(data)

    def parameter_coordinates(
        self, program: Program, values: Mapping[str, Any], data: Mapping[str, Any]
    ) -> np.ndarray:
        """θ with the parameters in `values` there, and any others at the centre of their prior."""
        if not values:
            return np.zeros(self.parameter_dim)
        blocks = program.split(program.locate(np.zeros((1, program.dim)), values, data)[0])
        return np.hstack(
            [blocks[site.key].ravel() for site in program.latents if site.name in self.parameters]
        )

    def args(self, data: Mapping[str, Any]) -> Any:
        """What `chain` takes for one experiment: a pytree of arrays, to be passed through `jit`."""
        return data, *self._constants

    def chain(self, theta: Any, args: Any) -> Chain:
        """The chain at the parameters `theta` ``(parameter_dim,)``. Traceable.

        A move's `outputs` hold, by site name, the ``"values"`` of latent and deterministic sites, the
        pointwise ``"log_likelihood"`` and the ``"observations"``; the ``"log_prior"`` part of its log weight;
        and for a step, the leaves that the scan ``"stacks"``.
        """
        blocks = self._blocks(theta)
        context = self._evaluate(_CONTEXT, blocks, args)

        def start(_: jax.Array, noise: jax.Array) -> Move:
            outputs = self._evaluate(_MOVE, blocks | _split(noise, self.initial), args)
            return _move(outputs, self._start_is_squares)

        def step(t: Any, state: jax.Array, noise: jax.Array) -> Move:
            own = _split(noise, self.noise)
            rows = self._rows(t, context["xs"], blocks, own, args)
            own = {name: own[name] for name in self._own_noise}
            outputs = self._step(state, own, rows, constants=context["closure"])
            if N_STEPS in args[0]:  # past its end, an experiment keeps its state and observes nothing
                active = t < args[0][N_STEPS]
                outputs["state"] = jnp.where(active, outputs["state"], state)
                for part in ("log_likelihood", "residuals", "kinks"):
                    outputs[part] = jax.tree.map(lambda terms: jnp.where(active, terms, 0), outputs[part])
            return _move(outputs, self._step_is_squares)

        def draw_noise(t: Any, state: jax.Array, key: jax.Array) -> jax.Array:
            key, other = jax.random.split(key)
            noise = _split(jax.random.normal(key, (self.noise_dim,)), self.noise)
            if self._drawing:
                rows = self._rows(t, context["xs"], blocks, noise, args)
                own, closure = {name: noise[name] for name in self._own_noise}, context["drawing_closure"]
                noise |= self._drawing(state, own, rows, jax.random.key_data(other), constants=closure)
            return join(noise.values(), self.dtype)

        return Chain(start, step, draw_noise, self.length, self.start_dim, self.state_dim, self.noise_dim)

    def draw_first(self, theta: jax.Array, key: jax.Array, args: Any) -> jax.Array:
        """The first move's noise, by its prior."""
        key, other = jax.random.split(key)
        noise = _split(jax.random.normal(key, (self.start_dim,)), self.initial)
        if self._first_drawing:
            blocks = self._blocks(theta) | noise
            noise |= self._first_drawing(blocks, args[0], jax.random.key_data(other), constants=args[3])
        return join(noise.values(), self.dtype)

    def sites_along(
        self, theta: jax.Array, first: jax.Array, noise: jax.Array, last: jax.Array, steps: Any, args: Any
    ) -> dict[str, Any]:
        """The ``"values"`` and ``"log_likelihood"`` of all sites along one path.

        `first` is the first move's noise, `noise` ``(length, noise_dim)`` and `steps` the steps' noise and
        stacked outputs, and `last` the final state.
        """
        rows = jax.vmap(lambda noise: _split(noise, self.noise))(noise)
        blocks = self._blocks(theta) | _split(first, self.initial) | {name: rows[name] for name in self._fed}
        before = self._evaluate(_MOVE, blocks, args)
        sites = {part: before[part] | steps[part] for part in ("values", "log_likelihood")}
        if self._closing:
            sites["values"] |= self._closing(blocks, last, steps["stacks"], args[0], constants=args[2])
        return sites

    def inputs(self, theta: jax.Array, args: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        """The arrays that the step closes over, and the leaves of the scan's `xs` without any fed noise."""
        context = self._evaluate(_CONTEXT, self._blocks(theta), args)
        return context["closure"], context["xs"]

    @current_traces()
    def is_linear_gaussian(self, args: Any) -> bool:
        """Whether the chain is, given θ. Raises if JAX can't differentiate it."""
        theta = np.zeros(self.parameter_dim, self.dtype)
        return self.kernels.once("linear", partial(is_linear_gaussian, self.chain, theta, args))

    @property
    def uniform_readings(self) -> list[str]:
        """The observed sites whose support has an edge that latents move, where derivatives don't see it."""
        opening, step = self._opening, self._step
        by_parameters = [
            name
            for part in ("edges", "step_edges")
            for name in opening.shapes[part]
            if any(opening.select(itemgetter(part)).needs(itemgetter(name))[0].values())
        ]
        edges = step.select(itemgetter("edges"))
        by_state = [name for name in edges.shapes if any(jax.tree.leaves(edges.needs(itemgetter(name))[:2]))]
        return list(dict.fromkeys(by_parameters + by_state))

    @property
    def uses_length(self) -> bool:
        """Whether any site outside the scan may have a time axis."""
        return bool(self._fed or self._closing)

    def sites_needing_the_past(self) -> set[str]:
        """The sites outside the scan whose values depend on the first move's noise, or on fed noise."""
        graphs = [self._opening.select(lambda outputs: outputs["values"]), *filter(None, [self._closing])]
        return {
            site
            for graph in graphs
            for site in graph.shapes
            if any(graph.needs(_pick(site))[0][name] for name in self.initial | self._fed)
        }

    def arguments_outside_rows(self) -> list[str]:
        """The data that the program uses in any other way than as rows of the scan's `xs`."""
        needed = self._opening.needs(_pick("closure", *_MOVE))[1]
        return [name for name, used in needed.items() if used]

    def has_rows_without_data(self) -> bool:
        """Whether a leaf of the scan's `xs` comes from neither data nor fed noise, as a step counter does."""
        return any(
            not (fed or any(self._opening.needs(lambda out, row=row: out["xs"][row])[1].values()))  # type: ignore[misc]
            for row, fed in enumerate(self._fed_rows)
        )

    def _abstract(self, shapes: Shapes) -> Blocks:
        return {name: jax.ShapeDtypeStruct(shape, self.dtype) for name, shape in shapes.items()}

    def _blocks(self, theta: jax.Array) -> Blocks:
        zeros = {name: jnp.zeros(shape, self.dtype) for name, shape in (self.initial | self._fed).items()}
        return zeros | _split(theta, self.parameters)

    def _evaluate(self, names: tuple[str, ...], blocks: Blocks, args: Any) -> dict[str, Any]:
        return self._parts[names](blocks, args[0], constants=args[1])

    def _rows(self, t: Any, xs: list[jax.Array], blocks: Blocks, noise: Blocks, args: Any) -> list[jax.Array]:
        """Row t of `xs`. Fed noise is repeated along time, which the compiler reduces to the one row."""
        if self._fed:
            repeated = {name: jnp.broadcast_to(noise[name], shape) for name, shape in self._fed.items()}
            noisy = self._evaluate(("xs",), blocks | repeated, args)["xs"]
            xs = [new if fed else old for new, old, fed in zip(noisy, xs, self._fed_rows, strict=True)]
        return [jax.lax.dynamic_index_in_dim(leaf, t, keepdims=False) for leaf in xs]

    def _check_fed_noise(self, data: Mapping[str, Any]) -> None:
        def both(blocks: Blocks, args: Any) -> Any:
            xs = self._evaluate(("xs",), blocks, args)["xs"]
            fed = {name: blocks[name] for name in self._fed}
            by_row = jax.lax.map(
                lambda row: self._rows(row[0], xs, blocks, row[1], args), (jnp.arange(self.length), fed)
            )
            return xs, by_row

        rng, shapes = np.random.default_rng(0), self.parameters | self.initial | self._fed
        blocks = {name: rng.uniform(-1, 1, shape).astype(self.dtype) for name, shape in shapes.items()}
        whole, by_row = self.kernels.once("fed noise", partial(jit, both))(blocks, self.args(data))
        if not all(
            np.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True) for a, b in zip(whole, by_row, strict=True)
        ):
            raise NotMarkovError(f"a row of its scan's inputs depends on other rows of {list(self._fed)}")

    def _open(self, program: Program, blocks: Blocks, data: Mapping[str, Any]) -> dict[str, Any]:
        """Run up to the scan, and trace its step. What the step closes over is among the outputs."""
        scan, outputs = self._run_to_scan(program, blocks, data)
        xs, xs_tree = jax.tree.flatten(scan.xs)
        leaves, self._carry_tree = jax.tree.flatten(scan.call.init)
        self._carry_dtypes = dtypes = [jnp.result_type(leaf) for leaf in leaves]
        self._carry_shapes = shapes = {str(index): jnp.shape(leaf) for index, leaf in enumerate(leaves)}
        _check_real(dtypes)
        returned: list[Any] = []
        held: list[Any] = []  # first values of the carry's leaves that steps pass on unchanged

        inside = [site for site in self.sites if site.in_scan]

        def run(carry: Any, noise: Blocks, rows: list[jax.Array], key: Any = None) -> Any:
            return scan.run_step(carry, jax.tree.unflatten(xs_tree, rows), noise, inside, key)

        def draw(state: jax.Array, noise: Blocks, rows: list[jax.Array], key: jax.Array) -> Blocks:
            run(self._carry(state), noise, rows, key)
            return noise

        def step(state: jax.Array, noise: Blocks, rows: list[jax.Array]) -> dict[str, Any]:
            given = self._carry(state)
            (carry, stacked), outputs = run(given, noise, rows)
            pairs = zip(jax.tree.leaves(given), jax.tree.leaves(carry), leaves, strict=True)
            held[:] = [first for before, after, first in pairs if before is after]
            returned[:] = map(jnp.result_type, jax.tree.leaves(carry))
            _check_real(returned)
            stacks, self._stacked_tree = jax.tree.flatten(stacked)
            return outputs | {"state": as_state(jax.tree.leaves(carry), self.dtype), "stacks": stacks}

        rows = [jax.ShapeDtypeStruct(jnp.shape(leaf)[1:], jnp.result_type(leaf)) for leaf in xs]
        inputs = jax.ShapeDtypeStruct((_size(shapes),), self.dtype), self._abstract(self._own_noise), rows
        graph = Graph.trace(step, *inputs)
        if returned != dtypes:  # a first carry of 0 that becomes a float
            dtypes[:] = returned
            graph = Graph.trace(step, *inputs)
        self._step, self._drawing = replace(graph, constants=[]), None
        outputs |= {
            "state": as_state(leaves, self.dtype),
            "closure": graph.constants,
            "drawing_closure": [],
            "held": held,
            "step_edges": graph.select(itemgetter("edges"))(
                *jax.tree.map(jnp.zeros_like, inputs[:2]), [leaf[0] for leaf in xs]
            ),
            "xs": xs,
        }
        if not all(site.normal for site in inside if site.kind == "latent"):
            graph = Graph.trace(draw, *inputs, jax.ShapeDtypeStruct((2,), np.uint32))
            self._drawing, outputs["drawing_closure"] = replace(graph, constants=[]), graph.constants
        return outputs

    def _run_to_scan(self, program: Program, blocks: Blocks, data: Any, *drawing: Any) -> Any:
        before = [site for site in self.sites if not site.after_scan]
        inside = [site for site in self.sites if site.in_scan]
        return run_sites(lambda: reach_scan(lambda: _run(program, data), inside), blocks, before, *drawing)

    def _draw_initial(self, program: Program, blocks: Blocks, data: Any, key: jax.Array) -> Blocks:
        self._run_to_scan(program, blocks, data, key, self.parameters)
        return {name: blocks[name] for name in self.initial}

    def _close(
        self, program: Program, blocks: Blocks, last: jax.Array, stacks: list[jax.Array], data: Any
    ) -> dict[str, Any]:
        """The deterministic sites after the scan, given what it returns."""
        given = given_scan(
            self._carry(last), jax.tree.unflatten(self._stacked_tree, stacks), lambda: _run(program, data)
        )
        values = run_sites(given, blocks, [site for site in self.sites if not site.in_scan])[1]["values"]
        return {site.name: values[site.name] for site in self.sites if site.after_scan and not site.in_scan}

    def _carry(self, state: jax.Array) -> Any:
        leaves = _split(state, self._carry_shapes).values()
        return jax.tree.unflatten(self._carry_tree, map(_cast, leaves, self._carry_dtypes))


def _run(program: Program, data: Mapping[str, Any]) -> None:
    program.model(**program.fixed, **{name: value for name, value in data.items() if name != N_STEPS})


def _check_sites(program: Program) -> None:
    if len(program.scan_lengths) != 1:
        raise NotMarkovError(f"it has {len(program.scan_lengths)} numpyro.contrib.control_flow.scan, not one")
    weighing = program.sites_of("latent", "observed", "factor")
    if later := [site.name for site in weighing if site.after_scan and not site.in_scan]:
        raise NotMarkovError(f"the sites {later} come after its scan")


def _check_real(dtypes: list[Any]) -> None:
    if not all(
        any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, np.bool_)) for dtype in dtypes
    ):
        raise NotMarkovError("its scan carries something other than real numbers")


def _move(outputs: dict[str, Any], squares: bool) -> Move:
    log_weight = outputs["log_prior"] + sum(terms.sum() for terms in outputs["log_likelihood"].values())
    spent = ("state", "residuals", "curved", "kinks", "edges")
    kept = {name: part for name, part in outputs.items() if name not in spent}
    return Move(
        outputs["state"], log_weight, outputs["residuals"] if squares else None, kept, outputs["kinks"]
    )


def _pick(*names: str) -> Callable[[Any], Any]:
    return lambda outputs: {name: outputs[name] for name in names}


def _size(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _split(vector: jax.Array, shapes: Shapes) -> Blocks:
    ends = np.cumsum([prod(shape) for shape in shapes.values()], dtype=int).tolist()
    return {
        name: vector[end - prod(shape) : end].reshape(shape)
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }


def _cast(leaf: jax.Array, dtype: Any) -> jax.Array:
    return (leaf if jnp.issubdtype(dtype, jnp.floating) else jnp.round(leaf)).astype(dtype)
