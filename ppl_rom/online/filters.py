"""The filters that `method=` names, as engines. They keep a record of each step, and repair nothing."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from ppl_rom.checks import check_counts
from ppl_rom.device import jit
from ppl_rom.diagnostics.weights import weight_ess
from ppl_rom.online.bootstrap import particle_filter
from ppl_rom.online.engine import START, FilterStep, RecentSteps, Track, place, zero_density_error
from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.online.stretches import keys
from ppl_rom.program.likelihood.imputation import UNOBSERVED
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.transport.quality import Quality
from ppl_rom.transport.sequential.filtering import Filter, lag_one_filter, lag_one_filter_with_parameters
from ppl_rom.transport.sequential.lag_one import Recursion
from ppl_rom.transport.sequential.parameters import nodes_for

MAX_PARAMETERS = 12  # beyond it, the quadratics in θ need too many nodes
MAX_STATE = 1000
_SMALL_STATE = 3  # up to here, polynomial terms cost little
_LEAST_ESS = 5
_WORKING_COPIES = 16  # of a step's record, which its factorisations and derivatives hold at once


def transport_filter(
    space: StateSpace,
    args: Any,
    *,
    order: int | None = None,
    rank: int | None = None,
    data_rank: int | None = None,
    sparsity: Any = None,
) -> Filter:
    """The lag-1 recursion; see `Recursion`. By default the order is 2 for small nonlinear chains, else 1."""
    refuse_discrete(space.sites)
    if names := space.uniform_readings:
        raise ValueError(
            f"The readings {names} are bounded, which maps can't follow. Use method='smc', or none."
        )
    size = space.state_dim
    sizes = {"order": order, "rank": rank, "data_rank": data_rank}
    check_counts(**{name: (value, 1) for name, value in sizes.items() if value is not None})
    if space.parameter_dim > MAX_PARAMETERS or size + space.noise_dim > 2 * MAX_STATE:
        raise ValueError(
            f"The program has {space.parameter_dim} static parameters, {size} states and {space.noise_dim} "
            f"noise components a step; the limits are {MAX_PARAMETERS} parameters and {2 * MAX_STATE:,} of "
            "the others together. Use `sample`."
        )
    if sparsity is not None and (np.shape(sparsity) != (size, size) or rank is not None):
        raise ValueError(f"sparsity= must have the shape {(size, size)}, and can't be combined with rank=.")
    if rank is not None and space.parameter_dim:
        raise ValueError("rank= can't be used with static parameters, since its subspaces jump as they vary.")
    if space.carried and not space.is_linear_gaussian(args):
        refuse_carried(space)
    if order is None:
        wanted = rank is not None or sparsity is not None
        pinned = any(site.name.endswith(UNOBSERVED) for site in space.sites)  # a reading leaves no density
        small = 0 < size == space.noise_dim <= _SMALL_STATE and not pinned
        order = 2 if wanted or (small and not space.is_linear_gaussian(args)) else 1
    if order > 1 and size != space.noise_dim:
        raise ValueError(
            f"Orders above 1 need a transition density, but the step draws {space.noise_dim} noise "
            f"components for {size} states. Use order=1."
        )
    recursion = Recursion(size, order, rank, data_rank, sparsity)
    if space.parameter_dim:
        nodes = nodes_for(space.parameter_dim, 6 if space.parameter_dim <= 2 else 4)
        return lag_one_filter_with_parameters(space.chain, recursion, nodes)
    return lag_one_filter(space.chain, recursion)


def refuse_carried(space: StateSpace) -> None:
    if space.carried:
        raise ValueError(
            f"{space.carried} ride in the scan's carry unchanged, where a filter can't learn them. Take them "
            "out of the carry, and let the step use them directly."
        )


# Each takes (space, args, **options).
METHODS: dict[str, Callable[..., Filter]] = {"transport": transport_filter, "smc": particle_filter}


class Named:
    """An `Engine` for one of `METHODS`. Nothing that it compiles depends on the number of steps."""

    def __init__(self, stepper: TracedStep, seed: int, method: str, options: Mapping[str, Any]) -> None:
        self.space, self.seed, self.method = stepper.space, seed, method
        args, key = self.space.args(stepper.example), json.dumps([method, options], sort_keys=True)
        self.filter, self._record_bytes = self.space.kernels.once(
            key, lambda: _compiled(METHODS[method](self.space, args, **options), args)
        )

    def advance(self, state: Any, rows: Sequence[Rows], t: int) -> FilterStep:
        key = np.random.SeedSequence([self.seed, t - START]).generate_state(2)
        if t == START:
            update = self.filter.start(self.space.args(rows[0]), key)
        else:
            update = self.filter.update(state, self.space.args(rows[t]), 0, key)
        if not np.isfinite(log_evidence := float(update.log_evidence)):
            raise zero_density_error(t)
        if (ess := float(update.ess)) < _LEAST_ESS:
            raise ValueError(
                f"The data of {place(t)} was refused, since it collapses the particles to an ESS of "
                f"{ess:.1f}. Raise particles=, leave method= out, or pass NaN for a reading that is wrong."
            )
        return FilterStep(update.state, jax.tree.map(np.array, update.record), log_evidence)

    def path(
        self, track: Track, rows: Sequence[Rows], length: int, count: int, rng: np.random.Generator
    ) -> RecentSteps:
        return self._path(track.records[-length - 1 :], 0 < length == len(rows), count, rng)

    def history(
        self, track: Track, rows: Sequence[Rows], count: int, rng: np.random.Generator
    ) -> Iterator[RecentSteps]:
        return (self._path(track.records[t : t + 2], t == 0, count, rng) for t in range(len(rows)))

    def figures(self, track: Track, rows: Sequence[Rows], rng: np.random.Generator) -> Mapping[str, Any]:
        each = (
            np.asarray(self.filter.log_weights(*track.records[t : t + 2], self.space.args(row), key))
            for t, (row, key) in enumerate(zip(rows, keys(rng, len(rows)), strict=True))
        )
        if self.method == "smc":
            return {layout.WEIGHT_ESS: [weight_ess(log_weights) for log_weights in each]}
        return {layout.VARIANCE_DIAGNOSTIC: [Quality.of(log_weights).diagnostic for log_weights in each]}

    def bytes_for(self, steps: int) -> float:
        nodes_a_polynomial = 5 if self.space.parameter_dim else 1
        return (steps + _WORKING_COPIES * nodes_a_polynomial) * self._record_bytes

    def _path(self, records: Sequence[Any], whole: bool, count: int, rng: np.random.Generator) -> RecentSteps:
        """The steps between `records`, and if they are the `whole` record, the first move too."""
        theta, cursor = self.filter.draw(records[-1], keys(rng), count)
        states, noise = [self.filter.states(records[-1], theta, cursor)], []
        for back in range(1, len(records)):
            cursor, own = self.filter.back(records[-back], theta, cursor, keys(rng))
            states.append(self.filter.states(records[-back - 1], theta, cursor))
            noise.append(own)
        first = self.filter.back(records[0], theta, cursor, keys(rng))[1] if whole else None
        return RecentSteps(theta, first, states[::-1], noise[::-1])


def _compiled(functions: Filter, args: Any) -> tuple[SimpleNamespace, int]:
    """The functions under `jit`, and the size of a step's record, for which nothing is computed."""
    compiled = SimpleNamespace(**{name: jit(function) for name, function in functions._asdict().items()})
    compiled.draw, key = jit(functions.draw, static_argnums=2), np.zeros(2, np.uint32)
    state = compiled.start.eval_shape(args, key).state
    record = compiled.update.eval_shape(state, args, 0, key).record
    return compiled, sum(prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(record))
