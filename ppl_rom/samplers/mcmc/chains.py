"""Runs a transition's chains side by side, compiled once for all of them and for all experiments."""

from threading import Lock
from typing import Any

import jax
import numpy as np

from ppl_rom.device import jit, on_accelerator, signature
from ppl_rom.diagnostics.chains import worst_ess, worst_r_hat
from ppl_rom.results import layout
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.transitions import ChainState, MarkovKernel
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.threads import thread_map

_CHUNK = 50  # steps per compiled call, between reports of progress
_lock = Lock()


def run_chains(
    job: Job,
    transition: MarkovKernel,
    starts: np.ndarray,
    args: Any,
    proposal: Proposal | None = None,
    thin: int = 1,
) -> Draws:
    """Chains from `starts` ``(chains, dim)``, keeping each `thin`-th step after the transition's warm-up."""
    settings, starts = job.settings, starts.astype(job.experiment.program.dtype)
    keys = job.rng.integers(2**32, size=(settings.chains, 2), dtype=np.uint32)
    args, proposal = jax.device_put((args, proposal))
    # A CPU runs each chain in a thread of its own; an accelerator runs them all as one batch.
    groups: list[Any] = [slice(None)] if on_accelerator() else list(range(settings.chains))
    start, advance = _compiled(transition, starts[groups[0]], keys[groups[0]], args, proposal)
    total = transition.warmup + settings.draws * thin

    def run_group(group: Any) -> dict[str, np.ndarray]:
        chain, kept = start(starts[group], keys[group], args), []
        for done in range(0, total, _CHUNK):
            steps = np.arange(done, min(done + _CHUNK, total)) - transition.warmup
            chain, fields = advance(chain, np.int32(len(steps)), args, proposal)
            wanted = np.flatnonzero((steps >= 0) & (steps % thin == 0))
            kept.append({name: rows[wanted] for name, rows in jax.device_get(fields).items()})
            job.advance(len(steps) / total / len(groups))
        rows = {name: np.concatenate([chunk[name] for chunk in kept]) for name in kept[0]}
        return (
            {name: np.concatenate(own.swapaxes(0, 1)) for name, own in rows.items()}
            if on_accelerator()
            else rows
        )

    chains = thread_map(run_group, groups)
    fields = {name: np.concatenate([chain[name] for chain in chains]) for name in chains[0]}
    z = fields.pop("x").astype(np.float64)
    stats = {layout.ESS: worst_ess(z, settings.chains), layout.ACCEPTANCE: fields.pop("accept_prob").mean()}
    failed_checks = []
    if (r_hat := worst_r_hat(z, settings.chains)) > 1.2:
        failed_checks.append(
            f"the chains disagree (R-hat {r_hat:.2f}); raise warmup= and draws=, or try method='smc'"
        )
    if (diverged := np.mean(fields.get(layout.DIVERGING, 0))) > 0.01:
        failed_checks.append(
            f"{diverged:.0%} of transitions diverged; reparametrise the model, or try method='smc'"
        )
    return Draws(z, stats, fields, failed_checks=failed_checks)


def _fields(transition: MarkovKernel, chain: ChainState) -> dict[str, jax.Array]:
    fields = {"x": chain.point.x, "accept_prob": chain.accept_prob}
    if transition.move == "nuts":
        nuts = chain.adaptation
        fields |= {layout.DIVERGING: nuts.diverging, "n_leapfrogs": nuts.num_steps, "energy": nuts.energy}
    return fields


def _compiled(
    transition: MarkovKernel, x: np.ndarray, key: np.ndarray, args: Any, proposal: Any
) -> tuple[Any, Any]:
    def advance(chain: ChainState, steps: jax.Array, args: Any, proposal: Any) -> Any:
        def step(index: jax.Array, carry: Any) -> Any:
            chain = transition.step(carry[0], args, proposal)
            return chain, jax.tree.map(
                lambda rows, row: rows.at[index].set(row), carry[1], _fields(transition, chain)
            )

        empty = jax.tree.map(lambda row: jax.lax.broadcast(row, (_CHUNK,)), _fields(transition, chain))
        return jax.lax.fori_loop(0, steps, step, (chain, empty))

    functions: Any = transition.start, advance
    if x.ndim > 1:
        functions = jax.vmap(transition.start, (0, 0, None)), jax.vmap(advance, (0, None, None, None), (0, 1))

    def build() -> tuple[Any, Any]:
        start = jit(functions[0]).lower(x, key, args).compile()
        chain = jax.device_get(start(x, key, args))
        return start, jit(functions[1]).lower(chain, np.int32(0), args, proposal).compile()

    with _lock:  # or each thread would compile for itself
        return transition.compiled.once(signature((x, args, proposal)), build)
