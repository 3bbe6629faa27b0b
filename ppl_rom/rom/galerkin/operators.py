"""A program's reduced operators, by differentiating its own step or right-hand side."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.jaxpr.degrees import Monomials, expand, is_interpolated
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.unrolled import Level, Node, Unrolled, Unsupported, ancestors, evaluate, rounding
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.galerkin import deim
from ppl_rom.rom.galerkin.analysis.integrator import Embedding, RungeKutta, recover_integrator
from ppl_rom.rom.galerkin.analysis.pointwise import CellTracer
from ppl_rom.rom.galerkin.fast import FastStep
from ppl_rom.rom.galerkin.polynomial import (
    BLOCK_VALUES,
    Block,
    count_monomials,
    monomial_table,
    padded_blocks,
    taylor_weights,
)

DEGREES = (4, 3, 2)  # tried in turn; higher powers of the state are interpolated
CELLS_PER_MODE = (2, 4)  # of an interpolated term, tried in turn
MOST_WEIGHTS = 2**22
MOST_NODES = 3000  # in the function that is differentiated, which bounds the time to compile it
_CHEAP_WEIGHTS = 2**16  # up to so many are kept even if the full model is quicker
_MOST_WORK = 2**30  # monomials times cells, which bounds the time to build
_MOST_SAMPLED = 2**28  # numbers in an interpolated term's samples


class TrainingPoints(NamedTuple):
    reduced: np.ndarray  # (N, k)
    known: np.ndarray  # (N, K): the parameters and inputs, flat


class Candidate(NamedTuple):
    step: FastStep
    degree: int  # in the state, of the polynomial part
    cells: int  # at which nonlinear terms are evaluated
    shaping: (
        np.ndarray | None
    )  # (K,): the known values that interpolated terms take; None if there are no terms


@dataclass(frozen=True, eq=False)
class Projected:
    """What is projected: a marked right-hand side with its `integrator`, or else the whole step."""

    output: Node
    state: Node
    forcing: Sequence[Node]
    embedding: Embedding
    integrator: RungeKutta | None

    @classmethod
    def of(cls, graph: Graph, marked: bool) -> "Projected":
        step = Unrolled(graph, cut=marked)
        if marked:
            integrator, embedding = recover_integrator(step)
            return cls(step.rates[0], step.marked, step.forcing, embedding, integrator)
        size = step.state.aval.size
        return cls(step.output, step.state, step.forcing, Embedding(np.arange(size), np.zeros(size)), None)

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([self.output])

    @cached_property
    def rounding(self) -> float:
        return rounding(self.nodes)

    @cached_property
    def width(self) -> int:
        return max(node.aval.size for node in [self.state, *self.nodes] if node.level)

    def __call__(self, states: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Flat states (B, n) to (B, n)."""
        return self._on_rows(self.output)(states, known)[:, self.embedding.cells]

    def sample(self, node: Node, basis: Basis, points: TrainingPoints) -> np.ndarray:
        """(N, size): the node's values at the points where it is finite."""
        count = len(points.reduced)
        if count * node.aval.size > _MOST_SAMPLED:
            raise Unsupported("the samples of its nonlinear part would take over 2 GB")
        values, compute = np.empty((count, node.aval.size)), self._on_rows(node)
        for rows in padded_blocks(count, int(np.clip(4 * BLOCK_VALUES // self.width, 1, 64))):
            values[rows] = compute(basis.decode(points.reduced[rows]), points.known[rows])
        values[~np.isfinite(values).all(axis=1)] = 0
        return values

    def leaves(self, state: Any, known: Any) -> dict[Node, Callable[[], Any]]:
        values = [state, *(known[each.start : each.stop] for each in _ranges(0, self.forcing).values())]
        return {leaf: value.copy for leaf, value in zip([self.state, *self.forcing], values, strict=True)}

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        def values(node: Node, state: Any, known: Any) -> Any:
            return jnp.ravel(next(evaluate([node], self.leaves(state, known))))

        return jit(lambda node, *rows: jax.vmap(partial(values, node))(*rows), static_argnums=0)

    def _on_rows(self, node: Node) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        def compute(states: np.ndarray, known: np.ndarray) -> np.ndarray:
            given = self.embedding.spread(states) + self.embedding.background
            return np.asarray(self._compiled(node, given, known), np.float64)

        return compute


def candidates(
    function: Projected, basis: Basis, training: Callable[[int], TrainingPoints]
) -> Iterator[Candidate]:
    """Fast steps, the cheapest first. There are several only if a term is interpolated."""
    if len(function.nodes) > MOST_NODES:
        raise Unsupported(f"it takes over {MOST_NODES:,} operations")
    rank = len(basis.modes)
    form = _affordable_form(function, rank)
    if any(factor.is_a(jnp.complexfloating) for factor in form.factors):
        raise Unsupported("its nonlinear part takes complex numbers")
    terms = list(filter(is_interpolated, form.factors))
    trial = CellTracer(form.monomials)  # refuse early what can't be sampled
    for factor in form.factors:
        trial.at(factor, np.array([factor.aval.size // 2]))
    points, modes = training(max(256, 6 * rank)), {}
    for term in terms:
        samples = function.sample(term, basis, points)
        modes[term] = deim.leading_modes(samples, CELLS_PER_MODE[-1] * rank, function.rounding)
        if not len(modes[term]):
            raise Unsupported(
                "a nonlinear term is zero or not finite on all draws, so they can't show its form"
            )
    for cells in (each * rank for each in CELLS_PER_MODE):
        yield form.project(basis, {term: deim.interpolate(modes[term][:cells]) for term in terms})
        if all(len(each) <= cells for each in modes.values()):
            return


def _affordable_form(function: Projected, rank: int) -> "_Form":
    size = function.state.aval.size
    full_cost = sum(
        node.aval.size * node.params.get("length", 1) for node in function.nodes if node.level == Level.STATE
    )
    full_cost += 2 * size * rank // (function.integrator.calls if function.integrator else 1)
    # A product in a matrix multiplication costs a fraction of one in an array operation.
    most = min(max(_CHEAP_WEIGHTS, 4 * full_cost), MOST_WEIGHTS, rank * _MOST_WORK // size)
    for degree in DEGREES:
        form = _Form(function, expand([function.output], function.state, degree))
        sizes = {each: CELLS_PER_MODE[-1] * rank for each in form.factors if is_interpolated(each)}
        if (count := rank * count_monomials(form.blocks(rank, sizes))) <= most:
            return form
    raise Unsupported(f"at rank {rank} its operators would hold {count:,} numbers, and the limit is {most:,}")


@dataclass(frozen=True)
class _Form:
    """A function as a polynomial in the variables (1, z, known, e) of `FastStep`."""

    function: Projected
    monomials: dict[Node, Monomials]

    @cached_property
    def factors(self) -> list[Node]:
        """The nodes that make up e."""
        found = {
            factor for each in self.monomials[self.function.output] for factor in each if factor.primitive
        }
        return sorted(found, key=lambda factor: factor.number)

    def blocks(self, rank: int, sizes: dict[Node, int]) -> list[Block]:
        """The first holds the affine terms. The state is center + z modes, so its range takes in the 1."""
        ranges = _ranges(1 + rank, [*self.function.forcing, *self.factors], sizes)
        affine = range(1 + rank + sum(leaf.aval.size for leaf in self.function.forcing))
        ranges[self.function.state] = range(1 + rank)
        return [
            [affine],
            *([ranges[factor] for factor in each] for each in self.monomials[self.function.output]),
        ]

    def project(self, basis: Basis, interpolants: dict[Node, deim.Interpolant]) -> Candidate:
        function, rank, sampler = self.function, len(basis.modes), CellTracer(self.monomials)
        cells = {
            factor: interpolants[factor].cells if factor in interpolants else np.arange(factor.aval.size)
            for factor in self.factors
        }
        outputs = tuple((sampler.at(factor, chosen), len(chosen)) for factor, chosen in cells.items())
        sizes = {factor: len(chosen) for factor, chosen in cells.items()}
        blocks = self.blocks(rank, sizes)
        table, n_affine = monomial_table(blocks), len(blocks[0][0])
        ranges = _ranges(n_affine, self.factors, sizes)

        def projected(variables: Any, arrays: tuple) -> Any:
            center, modes, encoder, lifts = arrays
            given = function.leaves(center + product(variables[1 : 1 + rank], modes), variables[1 + rank :])
            for factor, at in ranges.items():
                values = variables[at.start : at.stop]
                given[factor] = (
                    partial(product, values, lifts[factor.number]) if factor in interpolants else values.copy
                )
            output, *reads = evaluate([function.output, *(node for node, _ in sampler.reads)], given)
            reads = [jnp.ravel(read)[chosen] for read, (_, chosen) in zip(reads, sampler.reads, strict=True)]
            return jnp.concatenate(
                [product(encoder, jnp.ravel(output)[embedding.cells if moved else ...]), *reads]
            )

        embedding = function.embedding
        moved = not np.array_equal(embedding.cells, np.arange(len(embedding.background)))
        center = embedding.background + embedding.spread(basis.center)
        lifts = {factor.number: each.lift for factor, each in interpolants.items()}
        arrays = center, embedding.spread(basis.modes), basis.encoder, lifts
        found = taylor_weights(projected, arrays, table, function.width)
        weights, reads = found[:rank].copy(), found[rank:, :n_affine].copy()
        if function.integrator is None:
            weights[:, 0] -= basis.encoder @ basis.center
        step = FastStep(
            weights, table, reads, sampler.constants, tuple(sampler.steps), outputs, function.integrator
        )
        degree = max(each.count(function.state) for each in self.monomials[function.output])
        sampled = [size for each, size in sizes.items() if each.level == Level.STATE or is_interpolated(each)]
        behind = set(ancestors(interpolants))
        shaping = [leaf in behind for leaf in function.forcing for _ in range(leaf.aval.size)]
        return Candidate(step, degree, sum(sampled), np.array(shaping, bool) if interpolants else None)


def _ranges(start: int, nodes: Sequence[Node], sizes: dict[Node, int] | None = None) -> dict[Node, range]:
    """The nodes laid end to end, each at its own size unless `sizes` has another."""
    ends = accumulate(((sizes or {}).get(node, node.aval.size) for node in nodes), initial=start)
    return {node: range(*pair) for node, pair in zip(nodes, pairwise(ends), strict=True)}
