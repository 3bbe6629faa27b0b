"""Run Markov chains side by side, compiled once for all chains and all experiments."""

from collections.abc import Callable
from functools import partial
from threading import Lock

import jax
import numpy as np

from ppl_rom.device import batch_size, jit, signature
from ppl_rom.diagnostics.chains import worst_ess, worst_r_hat
from ppl_rom.results import layout
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.transitions import ChainState, MarkovKernel
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.threads import thread_map
from ppl_rom.types import Array, Arrays, PyTree

MAX_R_HAT = 1.2
_CHUNK = 50  # steps in one compiled call, between reports of progress
_compiling = Lock()  # Without it, each thread would compile the chains for itself.


def run_chains(
    job: Job,
    kernel: MarkovKernel,
    starts: Array,
    args: PyTree,
    proposal: Proposal | None = None,
    thin: int = 1,
) -> Draws:
    """Run a chain from each of `starts` (chains, dim), and keep every `thin`-th step after the warm-up.

    The draws fail their checks if the chains disagree, or if over 1% of their transitions diverged.

    `args` are the arguments of the kernel's density. With a `proposal`, each step begins with an independence
    Metropolis step from it.
    """
    chains, program = job.settings.chains, job.experiment.program
    kernel = kernel.kept_in(program.compiled.kernels)
    starts = starts.astype(program.dtype)
    keys = job.rng.integers(2**32, size=(chains, 2), dtype=np.uint32)
    args, proposal = jax.device_put((args, proposal))
    batched = batch_size(chains) > 1  # A CPU runs each chain in a thread, and an accelerator all as a batch.
    groups: list[tuple[Array, Array]] = [(starts, keys)] if batched else list(zip(starts, keys, strict=True))
    with _compiling:
        inputs = *groups[0], args, proposal
        start, advance = kernel.compiled.once(signature(inputs), partial(_compile, kernel, *inputs))
    total = kernel.warmup + job.settings.draws * thin
    time_axis = int(batched)

    def run_group(group: tuple[Array, Array]) -> Arrays:
        chain, kept = start(*group, args), []
        for done in range(0, total, _CHUNK):
            steps = np.arange(done, min(done + _CHUNK, total)) - kernel.warmup
            chain, fields = advance(chain, np.int32(len(steps)), args, proposal)
            wanted = np.flatnonzero((steps >= 0) & (steps % thin == 0))
            kept.append({name: rows.take(wanted, time_axis) for name, rows in jax.device_get(fields).items()})
            job.advance(len(steps) / total / len(groups))
        return jax.tree.map(lambda *chunks: np.concatenate(chunks, time_axis), *kept)

    fields = jax.tree.map(lambda *parts: np.ravel(parts), *thread_map(run_group, groups))
    z = fields.pop("x").reshape(-1, starts.shape[1]).astype(np.float64)
    stats = {layout.ESS: worst_ess(z, chains), layout.ACCEPTANCE: fields.pop("accept_prob").mean()}
    draws = Draws(z, stats, fields)
    if (r_hat := worst_r_hat(z, chains)) > MAX_R_HAT:
        draws.fail(f"the chains disagree (R-hat {r_hat:.2f}); raise warmup= and draws=, or try method='smc'")
    if (diverged := np.mean(fields.get(layout.DIVERGING, 0))) > 0.01:
        draws.fail(f"{diverged:.0%} of transitions diverged; reparametrise the model, or try method='smc'")
    return draws


def _compile(
    kernel: MarkovKernel, x: Array, key: Array, args: PyTree, proposal: Proposal | None
) -> tuple[Callable, Callable]:
    """Compile one function that starts a Markov chain at x, and one that takes up to `_CHUNK` steps.

    If x has shape (chains, dim), both run a batch of chains. The second returns the chain's new state, and
    each step's point and diagnostics in arrays of `_CHUNK` rows.
    """

    def record(chain: ChainState) -> dict[str, Array]:
        fields = {"x": chain.x, "accept_prob": chain.accept_prob}
        if kernel.move == "nuts":
            nuts = chain.adaptation
            fields |= {layout.DIVERGING: nuts.diverging, "n_leapfrogs": nuts.num_steps, "energy": nuts.energy}
        return fields

    def advance(chain: ChainState, steps: Array, args: PyTree, proposal: Proposal | None) -> PyTree:
        def step(index: Array, carry: PyTree) -> PyTree:
            chain = kernel.step(carry[0], args, proposal)
            return chain, jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[1], record(chain))

        empty = jax.tree.map(lambda row: jax.lax.broadcast(row, (_CHUNK,)), record(chain))
        return jax.lax.fori_loop(0, steps, step, (chain, empty))

    start, run = kernel.start, advance
    if x.ndim > 1:
        start = jax.vmap(start, (0, 0, None))
        run = jax.vmap(run, (0, None, None, None))
    start = jit(start).lower(x, key, args).compile()
    chain = jax.device_get(start(x, key, args))
    return start, jit(run).lower(chain, np.int32(0), args, proposal).compile()
