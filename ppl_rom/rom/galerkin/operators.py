"""Building a program's reduced operators, by differentiating its own step or right-hand side.

The function is expanded as a polynomial in the state. Its other terms are interpolated from a few cells.
The polynomial's weights on the basis are then its Taylor coefficients at zero.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.internals import of_jax
from ppl_rom.program.jaxpr.degrees import expand, is_interpolated
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import Level, Node, ancestors, evaluate
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.galerkin import deim
from ppl_rom.rom.galerkin.analysis.integrator import Embedding, RungeKutta, recover_integrator
from ppl_rom.rom.galerkin.analysis.pointwise import CellTracer
from ppl_rom.rom.galerkin.analysis.unrolled import Unrolled, Unsupported, rounding
from ppl_rom.rom.galerkin.fast_step import BLOCK_VALUES, FastStep, padded_blocks
from ppl_rom.rom.polynomial import MonomialBlock, count_monomials, monomial_table
from ppl_rom.types import Array, PyTree

DEGREES = (4, 3, 2)  # tried in turn; higher powers of the state are interpolated
CELLS_PER_MODE = (2, 4)  # of an interpolated term, tried in turn
MOST_WEIGHTS = 2**22
MOST_NODES = 3000  # in the function that is differentiated, which bounds the time to compile it
_CHEAP_WEIGHTS = 2**16  # up to so many weights are kept even if the full model is quicker
_MOST_WORK = 2**30  # monomials times cells, which bounds the time to build
_MOST_SAMPLED = 2**28  # numbers in an interpolated term's samples


class TrainingPoints(NamedTuple):
    """Reduced states, with their parameters and inputs, at which a reduced step is fitted or checked."""

    reduced: np.ndarray  # (N, k)
    known: np.ndarray  # (N, K): the parameters and inputs, flat


class Candidate(NamedTuple):
    """A cheap reduced step that has yet to be checked against the exact Galerkin projection."""

    step: FastStep
    degree: int  # in the state, of the polynomial part
    cells: int  # at which nonlinear terms are evaluated
    # (K,): which parameters and inputs the interpolated terms take. None if there are no such terms.
    interpolated_in: np.ndarray | None


class Projected:
    """The part of the program to project on the basis, as a traced function of the full state.

    If `marked`, it is the time derivative that `right_hand_side` marks, and `integrator` is the Runge-Kutta
    method around it. Otherwise it is the whole step.
    """

    def __init__(self, graph: Graph, marked: bool) -> None:
        step = Unrolled(graph, cut=marked)
        self.integrator: RungeKutta | None = None
        self.output, self.state, self.forcing = step.output, step.state, step.forcing
        size = step.state.aval.size
        self.embedding = Embedding(np.arange(size), np.zeros(size))
        if marked:
            self.integrator, self.embedding = recover_integrator(step)
            self.output, self.state = step.rates[0], step.marked
        self.nodes = ancestors([self.output])
        self.rounding = rounding(self.nodes)  # relative
        self.width = max(node.aval.size for node in [self.state, *self.nodes] if node.level)

        def values(node: Node, state: jax.Array, known: jax.Array) -> jax.Array:
            return jnp.ravel(next(evaluate([node], self.leaves(state, known))))

        self._compiled = jit(lambda node, *rows: jax.vmap(partial(values, node))(*rows), static_argnums=0)

    def __call__(self, states: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Evaluate the function at full states (B, n), with parameters and inputs (B, K), to give (B, n)."""
        return self._values(self.output, states, known)[:, self.embedding.cells]

    def sample(self, node: Node, basis: Basis, points: TrainingPoints) -> np.ndarray:
        """Give an intermediate result's values (N, size) at the points, with zeros where it isn't finite."""
        count = len(points.reduced)
        if count * node.aval.size > _MOST_SAMPLED:
            raise Unsupported("the samples of its nonlinear part would take over 2 GB")
        values = np.empty((count, node.aval.size))
        for rows in padded_blocks(count, int(np.clip(4 * BLOCK_VALUES // self.width, 1, 64))):
            values[rows] = self._values(node, basis.decode(points.reduced[rows]), points.known[rows])
        values[~np.isfinite(values).all(axis=1)] = 0
        return values

    def leaves(self, state: Array, known: Array) -> dict[Node, Array]:
        """Map the graph's input nodes to their values: `state`, and the parameters and inputs in `known`."""
        ranges = _ranges(0, self.forcing, {})
        return {self.state: state} | {leaf: known[at.start : at.stop] for leaf, at in ranges.items()}

    def _values(self, node: Node, states: np.ndarray, known: np.ndarray) -> np.ndarray:
        embedded = self.embedding.spread(states) + self.embedding.background
        return np.asarray(self._compiled(node, embedded, known), float)


def candidates(
    function: Projected, basis: Basis, training: Callable[[int], TrainingPoints]
) -> Iterator[Candidate]:
    """Yield reduced steps for `function` on `basis`, as a polynomial plus DEIM terms, the cheapest first.

    There are several only if a term is interpolated, and they differ in its number of cells.
    `training(count)` draws the points at which such terms are sampled.
    """
    if len(function.nodes) > MOST_NODES:
        raise Unsupported(f"it takes over {MOST_NODES:,} operations")
    rank = len(basis.modes)
    expansion = _affordable_expansion(function, rank)
    if any(factor.is_a(jnp.complexfloating) for factor in expansion.factors):
        raise Unsupported("its nonlinear part takes complex numbers")
    trial = CellTracer(expansion.monomials)  # refuse early what can't be sampled
    for factor in expansion.factors:
        trial.at(factor, np.array([factor.aval.size // 2]))
    points, modes = training(max(256, 6 * rank)), {}
    for term in filter(is_interpolated, expansion.factors):
        samples = function.sample(term, basis, points)
        modes[term] = deim.leading_modes(samples, CELLS_PER_MODE[-1] * rank, function.rounding)
        if not len(modes[term]):
            raise Unsupported(
                "a nonlinear term is zero or not finite on all draws, so they can't show its form"
            )
    for cells in (each * rank for each in CELLS_PER_MODE):
        interpolants = {term: deim.interpolate(modes[term][:cells]) for term in modes}
        yield expansion.project(basis, interpolants)
        if all(len(each) <= cells for each in modes.values()):
            return


def _affordable_expansion(function: Projected, rank: int) -> "_Expansion":
    """Expand `function` as a polynomial of the highest degree that is worth building at this `rank`."""
    size = function.state.aval.size
    of_state = [node for node in function.nodes if node.level == Level.STATE]
    full_cost = sum(node.aval.size * node.params.get(of_jax.LENGTH, 1) for node in of_state)
    full_cost += 2 * size * rank // (function.integrator.calls if function.integrator else 1)
    # A product in a matrix multiplication costs a fraction of one in an array operation.
    most = min(max(_CHEAP_WEIGHTS, 4 * full_cost), MOST_WEIGHTS, rank * _MOST_WORK // size)
    for degree in DEGREES:
        expansion = _Expansion(function, degree)
        sizes = dict.fromkeys(filter(is_interpolated, expansion.factors), CELLS_PER_MODE[-1] * rank)
        if (count := rank * count_monomials(expansion.blocks(rank, sizes))) <= most:
            return expansion
    raise Unsupported(f"at rank {rank} its operators would hold {count:,} numbers, and the limit is {most:,}")


class _Expansion:
    """A function as a polynomial in (1, z, known, e), up to `degree` in the reduced state z.

    `known` is the parameters and inputs. e holds the values that are no polynomial in those, such as 1 / Re,
    or a nonlinear term at its interpolation cells.

    Attributes:
        terms: the function's monomials, as products of nodes.
        factors: the nodes that make up e.
    """

    def __init__(self, function: Projected, degree: int) -> None:
        self.function, self.monomials = function, expand([function.output], function.state, degree)
        self.terms = self.monomials[function.output]
        computed = {factor for term in self.terms for factor in term if factor.primitive}
        self.factors = sorted(computed, key=lambda factor: factor.number)

    def blocks(self, rank: int, sizes: dict[Node, int]) -> list[MonomialBlock]:
        """List the polynomial's monomials in blocks, the affine ones first.

        A block has one range of variable numbers for each factor. `sizes` counts the cells at which each
        non-polynomial factor is evaluated.
        """
        ranges = _ranges(1 + rank, [*self.function.forcing, *self.factors], sizes)
        affine = range(1 + rank + sum(leaf.aval.size for leaf in self.function.forcing))
        ranges[self.function.state] = range(1 + rank)  # the state is center + z modes, so it takes in the 1
        return [[affine], *([ranges[factor] for factor in term] for term in self.terms)]

    def project(self, basis: Basis, interpolants: dict[Node, deim.Interpolant]) -> Candidate:
        """Build the reduced step: the projection on `basis`, with `interpolants` for nonlinear terms."""
        function, rank, tracer = self.function, len(basis.modes), CellTracer(self.monomials)
        cells = {factor: np.arange(factor.aval.size) for factor in self.factors}
        cells |= {factor: each.cells for factor, each in interpolants.items()}
        outputs = tuple((tracer.at(factor, chosen), len(chosen)) for factor, chosen in cells.items())
        sizes = {factor: len(chosen) for factor, chosen in cells.items()}
        blocks = self.blocks(rank, sizes)
        table, n_affine, embedding = monomial_table(blocks), len(blocks[0][0]), function.embedding
        in_order = np.array_equal(embedding.cells, np.arange(len(embedding.background)))

        def projected(variables: jax.Array, arrays: PyTree) -> jax.Array:
            """Give the projected function (k,), then the arguments of its non-polynomial terms."""
            center, modes, encoder, lifts = arrays
            reduced, known = variables[1 : 1 + rank], variables[1 + rank :]
            given = function.leaves(center + product(reduced, modes), known)
            for factor, at in _ranges(n_affine, self.factors, sizes).items():
                values, lift = variables[at.start : at.stop], lifts.get(factor.number)
                given[factor] = values if lift is None else product(values, lift)
            output, *reads = evaluate([function.output, *(node for node, _ in tracer.reads)], given)
            reads = [jnp.ravel(read)[chosen] for read, (_, chosen) in zip(reads, tracer.reads, strict=True)]
            live = jnp.ravel(output)[... if in_order else embedding.cells]
            return jnp.concatenate([product(encoder, live), *reads])

        center = embedding.background + embedding.spread(basis.center)
        lifts = {factor.number: each.lift for factor, each in interpolants.items()}
        arrays = center, embedding.spread(basis.modes), basis.encoder, lifts
        found = taylor_weights(projected, arrays, table, function.width)
        weights, reads = found[:rank].copy(), found[rank:, :n_affine].copy()
        if function.integrator is None:  # a state is encoded about the center, unlike a rate
            weights[:, 0] -= basis.encoder @ basis.center
        steps = tuple(tracer.steps)
        step = FastStep(weights, table, reads, tracer.constants, steps, outputs, function.integrator)
        degree = max(term.count(function.state) for term in self.terms)
        sampled = [size for each, size in sizes.items() if each.level == Level.STATE or is_interpolated(each)]
        upstream = set(ancestors(interpolants))
        taken = [leaf in upstream for leaf in function.forcing for _ in range(leaf.aval.size)]
        return Candidate(step, degree, sum(sampled), np.array(taken, bool) if interpolants else None)


def taylor_weights(
    fn: Callable[[jax.Array, PyTree], jax.Array], arrays: PyTree, table: np.ndarray, width: int
) -> np.ndarray:
    """Find the weights (M, F) of the polynomial ``fn(variables, arrays)`` (M,), from its derivatives at zero.

    The derivative along the variables (i, i, j) is 2! 1! times the weight of that monomial in `table` (D, F).
    `width` is the size of the largest array that `fn` computes.
    """
    n_variables, count = table.max() + 1, table.shape[1]

    def derivative(monomial: jax.Array, arrays: PyTree, point: jax.Array) -> jax.Array:
        """Differentiate `fn` at `point` once along each variable that `monomial` lists."""
        if not len(monomial):
            return fn(point, arrays)
        direction = jax.nn.one_hot(monomial[-1], n_variables)
        value, slope = jax.jvp(partial(derivative, monomial[:-1], arrays), (point,), (direction,))
        return jnp.where(monomial[-1] == 0, value, slope)  # variable 0 is padding

    at_zero = partial(derivative, point=jnp.zeros(n_variables))
    compiled = jit(jax.vmap(at_zero, (1, None), 1))
    size = int(np.clip(BLOCK_VALUES // width, 1, min(count, 256)))
    arrays = jax.device_put(arrays)
    parts = [compiled(table[:, rows], arrays) for rows in padded_blocks(count, size)]
    factorials = np.ones(count)
    for at, row in enumerate(table):
        repeats = np.sum(table[: at + 1] == row, axis=0)
        factorials *= np.where(row > 0, repeats, 1)
    return np.hstack(parts, dtype=float)[:, :count] / factorials


def _ranges(start: int, nodes: Sequence[Node], sizes: dict[Node, int]) -> dict[Node, range]:
    """Lay the nodes end to end from `start`, each at its own size unless `sizes` has another."""
    ends = accumulate((sizes.get(node, node.aval.size) for node in nodes), initial=start)
    return {node: range(*pair) for node, pair in zip(nodes, pairwise(ends), strict=True)}
