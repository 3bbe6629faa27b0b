"""The transport and bootstrap filters that a user can ask for by `method=`.

They keep a record of each step for smoothing, and don't repair themselves if they become inaccurate.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from ppl_rom.checks import check_counts
from ppl_rom.device import jit
from ppl_rom.diagnostics.weights import weight_ess
from ppl_rom.online.bootstrap import particle_filter
from ppl_rom.online.compiled import random_keys
from ppl_rom.online.engine import START, Engine, RecentSteps, refusal
from ppl_rom.program.likelihood.imputation import UNOBSERVED
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.results import layout
from ppl_rom.transport.quality import Quality
from ppl_rom.transport.sequential.filtering import Filter, lag_one_filter, lag_one_filter_with_parameters
from ppl_rom.transport.sequential.lag_one import Recursion
from ppl_rom.transport.sequential.parameters import nodes_for
from ppl_rom.types import Arrays, PyTree

MAX_PARAMETERS = 12  # beyond it, fitting quadratics in the static parameters takes too many points
MAX_STATE = 1000
_SMALL_STATE = 3  # up to this state dimension, the maps' polynomial terms cost little
_LEAST_ESS = 5
_WORKING_COPIES = 16  # of a step's record, which its factorisations and derivatives hold at once


def transport_filter(
    space: StateSpace,
    args: ChainArgs,
    *,
    order: int | None = None,
    rank: int | None = None,
    data_rank: int | None = None,
    sparsity: np.ndarray | None = None,
) -> Filter:
    """Build the filter that fits a transport map to each pair of successive states (the lag-1 recursion).

    Raises ValueError for a program or options that it can't serve. The options are those of `Recursion`. By
    default the maps' polynomial `order` is 2 for small nonlinear models, and otherwise 1.
    """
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
    """Refuse static parameters that are passed along in the state, since no step would renew them."""
    if space.carried:
        raise ValueError(
            f"{space.carried} ride in the scan's carry unchanged, where a filter can't learn them. Take them "
            "out of the carry, and let the step use them directly."
        )


# Each takes (space, args, **options).
METHODS: dict[str, Callable[..., Filter]] = {"transport": transport_filter, "smc": particle_filter}


@dataclass
class NamedFilter(Engine):
    """Runs the transport filter or the bootstrap particle filter, whichever `method` names.

    Nothing that it compiles depends on the number of steps.
    """

    method: str
    options: Mapping[str, object]

    def __post_init__(self) -> None:
        key = json.dumps([self.method, self.options], sort_keys=True)
        self.filter, self._record_bytes = self.space.kernels.once(key, self._compile)

    def _compile(self) -> tuple[Filter, int]:
        """Put the filter's functions under `jit`, and find the size of a step's record without a run."""
        args, key = self.args(0), np.zeros(2, np.uint32)
        functions = METHODS[self.method](self.space, args, **self.options)
        update, _, *others = map(jit, functions)
        record = jax.eval_shape(update, jax.eval_shape(update, None, args, key).state, args, key).record
        compiled = Filter(update, jit(functions.draw, static_argnums=2), *others)
        return compiled, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(record))

    def advance(self, state: PyTree, t: int) -> tuple[PyTree, PyTree, float]:
        key = np.random.SeedSequence([self.seed, t - START]).generate_state(2)
        update = self.filter.update(state, self.args(t), key)
        if not np.isfinite(log_evidence := float(update.log_evidence)):
            raise refusal(t)
        if (ess := float(update.ess)) < _LEAST_ESS:
            advice = "Raise particles=, leave method= out, or pass NaN for a reading that is wrong."
            raise refusal(t, f"it collapses the particles to an ESS of {ess:.1f}. {advice}")
        return update.state, jax.tree.map(np.array, update.record), log_evidence

    def path(self, length: int, count: int, rng: np.random.Generator) -> RecentSteps:
        return self._path(self.records[-length - 1 :], 0 < length == len(self.rows), count, rng)

    def history(self, count: int, rng: np.random.Generator) -> Iterator[RecentSteps]:
        for t in range(len(self.rows)):
            yield self._path(self.records[t : t + 2], t == 0, count, rng)

    def figures(self, rng: np.random.Generator) -> Arrays:
        steps = (
            np.asarray(self.filter.log_weights(*self.records[t : t + 2], self.args(t), key))
            for t, key in enumerate(random_keys(rng, len(self.rows)))
        )
        if self.method == "smc":
            return {layout.WEIGHT_ESS: np.array([weight_ess(step) for step in steps])}
        return {layout.VARIANCE_DIAGNOSTIC: np.array([Quality.of(step).diagnostic for step in steps])}

    def bytes_for(self, steps: int) -> float:
        nodes_a_polynomial = 5 if self.space.parameter_dim else 1
        return (steps + _WORKING_COPIES * nodes_a_polynomial) * self._record_bytes

    def _path(self, records: list[PyTree], whole: bool, count: int, rng: np.random.Generator) -> RecentSteps:
        """Sample trajectories backwards through `records`, the filter's stored results for successive steps.

        If they are the `whole` run, the noise of the initial state is drawn too.
        """
        theta, position = self.filter.draw(records[-1], random_keys(rng), count)
        states, noise = [], []
        for back, record in enumerate(reversed(records), start=1):
            states.append(self.filter.states(record, theta, position))
            if whole or back < len(records):
                position, own = self.filter.back(record, theta, position, random_keys(rng))
                noise.append(own)
        first = noise.pop() if whole else None
        return RecentSteps(theta, first, states[::-1], noise[::-1])
