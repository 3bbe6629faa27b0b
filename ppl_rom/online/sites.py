"""Turn a filter's draws of states and noise into draws of the NumPyro program's own sites."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.online.compiled import compiled, random_keys
from ppl_rom.online.engine import Engine, Lost, RecentSteps
from ppl_rom.online.series import Rows, split_steps
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.particles.forward import Propagator
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.chain import Move
from ppl_rom.transport.sequential.inverse_step import newton_step, solve_damped
from ppl_rom.types import Array, Arrays, PyTree

_JACOBIANS = 2**24  # numbers in the Jacobians of the draws whose noise is solved for together


@dataclass(frozen=True)
class SiteSampler:
    """Draws a NumPyro program's sites from a filter, `engine`: smoothed, filtered or forecast.

    It runs one time step at a time, so nothing is compiled for a particular length of data. Methods that take
    a `space` use it for the sites outside the scan; see `TracedStep.over`.
    """

    engine: Engine
    shapes: dict[str, tuple[int, ...]]  # of one draw of each site that is wanted
    count: int  # of the draws
    rng: np.random.Generator
    affine: bool  # whether all draws share the step's Jacobian

    def smoothed(self, space: StateSpace, rows: Rows) -> Arrays:
        """Draw the sites of the last step, or of all steps, given all the data. `rows` holds their data."""
        return self._past(self.engine.path(len(split_steps(rows)), self.count, self.rng), space, rows)

    def history(self) -> Arrays:
        """Draw each step given the data up to it, and join the steps along a time axis."""
        paths = zip(self.engine.history(self.count, self.rng), self.engine.rows, strict=True)
        steps = [self._past(path, self.engine.space, row) for path, row in paths]
        joined = {}
        for name in list(steps[0]):
            stacked = np.stack([step.pop(name) for step in steps], axis=1)
            joined[name] = stacked.reshape(self.count, *self.shapes[name])
        return joined

    def forecast(self, space: StateSpace, rows: Rows) -> Arrays:
        """Draw the steps after the data, by the model's own transition. `rows` holds their inputs."""
        if not all(site.proper for site in space.sites if site.in_scan):
            raise Lost("a masked or scaled latent has no transition to draw from")
        path, ahead = self.engine.path(0, self.count, self.rng), compiled(self.engine.space, _step_ahead)

        def visit(_: int, before: Array, args: ChainArgs) -> PyTree:
            return ahead((path.theta, before, random_keys(self.rng, self.count)), args)

        return self._along(path, visit, space, rows)

    def _past(self, path: RecentSteps, space: StateSpace, rows: Rows) -> Arrays:
        """Evaluate the program's sites along `path`, a filter's draws of past states and noise.

        The noise is corrected by a Newton step, so a large state's draws go in blocks if each has a Jacobian
        of its own.
        """
        between = compiled(self.engine.space, _step_between)
        fitting = _JACOBIANS // max(space.state_dim, space.noise_dim, 1) ** 2 + 1
        block = 0 if self.affine or fitting >= self.count else fitting

        def visit(t: int, before: Array, args: ChainArgs) -> PyTree:
            after = path.states[t + 1]
            return after, between((path.theta, before, path.noise[t], after), args, block=block)

        return self._along(path, visit, space, rows)

    def _along(self, path: RecentSteps, visit: Callable, space: StateSpace, rows: Rows) -> Arrays:
        """Run the steps of `rows` from the first state of `path`, and evaluate the sites.

        ``visit(t, state, args)`` gives the next state, and the step's noise and outputs as `_outputs` packs
        them.
        """
        steps, state = split_steps(rows), path.states[0]

        def allocate(leaf: Array) -> np.ndarray:
            return np.empty((self.count, len(steps), *leaf.shape[1:]), leaf.dtype)

        for t, row in enumerate(steps):
            state, visited = visit(t, state, self.engine.space.args(row))
            if t == 0:
                stacked = jax.tree.map(allocate, visited)
            for whole, leaf in zip(jax.tree.leaves(stacked), jax.tree.leaves(visited), strict=True):
                whole[:, t] = leaf
        first = np.zeros((self.count, space.start_dim), space.dtype) if path.first is None else path.first
        draws = jax.device_get((path.theta, first, state, *stacked[:-1]))
        theta, first, last, noise, outputs = self._replace_failures(draws, stacked[-1].all(axis=1))
        inside, outputs["values"] = outputs["values"], {}
        if space is self.engine.space:  # the sites outside the scan are those of any one step's program
            rows = steps[-1]
            noise, outputs = jax.tree.map(lambda leaf: leaf[:, -1:], (noise, outputs))
        along = space.kernels.once("sites", lambda: jit(jax.vmap(space.sites_along, (0, 0, 0, 0, 0, None))))
        sites = along(theta, first, noise, last, outputs, space.args(rows))
        values = jax.tree.map(np.array, sites["values"]) | inside
        return {name: values[name] for name in values if name in self.shapes}

    def _replace_failures(self, draws: PyTree, finite: np.ndarray) -> PyTree:
        """Copy other draws over those that aren't `finite`. An approximate filter may give a few of them."""
        if finite.all():
            return draws
        if finite.mean() < 0.9:
            raise ValueError(
                f"The model isn't finite for {1 - finite.mean():.0%} of the draws. If a state must stay "
                "positive, let the scan carry its logarithm; or use `sample`."
            )
        others = self.rng.choice(np.flatnonzero(finite), self.count)
        picks = np.where(finite, np.arange(self.count), others)
        return jax.tree.map(lambda leaf: leaf[picks], draws)


def _step_between(mover: Propagator, before: jax.Array, noise: jax.Array, after: jax.Array) -> PyTree:
    """Run one step from the state `before`, with `noise` corrected by a Newton step to reach `after`.

    For additive noise, it reaches `after` exactly. Returns the step's `_outputs`.
    """
    with if_differentiable():
        change = newton_step(mover.transition, before, after, noise, solve_damped).change
        noise += jnp.where(jnp.isfinite(change), change, 0)
    return _outputs(noise, mover.transition(before, noise))


def _step_ahead(mover: Propagator, before: jax.Array, key: jax.Array) -> PyTree:
    """Run one step with noise from its prior. Returns the next state, and the step's `_outputs`."""
    noise = mover.draw(before, key)
    move = mover.transition(before, noise)
    return move.state, _outputs(noise, move)


def _outputs(noise: jax.Array, move: Move) -> PyTree:
    """Return a step's noise, its sites' values and the scan's outputs, and whether its state is finite."""
    kept = {"values": move.outputs["values"], "log_likelihood": {}, "stacks": move.outputs["stacks"]}
    return noise, kept, jnp.isfinite(move.state).all()
