"""NumPyro's NUTS, compiled once for all experiments and chains."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import hmc

from ppl_rom.diagnostics.chains import worst_ess, worst_r_hat
from ppl_rom.infer.bridge import bridge_evidence
from ppl_rom.infer.job import Draws, Job, thread_map
from ppl_rom.infer.proposal import find_starts
from ppl_rom.results import layout
from ppl_rom.transport.target import Density

_CHUNK = 50  # iterations per compiled call, between reports of progress
_lock = Lock()


def sample_nuts(job: Job) -> Draws:
    settings, target = job.settings, job.experiment.target
    if not target.differentiable:
        raise ValueError("NUTS needs gradients, and JAX can't differentiate this model. Use method='smc'.")
    starts = find_starts(job, target, settings.chains).astype(job.experiment.program.dtype)
    keys = job.rng.integers(2**32, size=(settings.chains, 2), dtype=np.uint32)
    args = jax.device_put(target.args)
    with _lock:
        kernels = job.experiment.program.compiled.kernels
        if ("nuts", settings.warmup) not in kernels:
            kernels["nuts", settings.warmup] = _compile(
                target.density, settings.warmup, starts[0], keys[0], args
            )
    start, advance = kernels["nuts", settings.warmup]
    total = settings.warmup + settings.draws

    def run_chain(chain: int) -> dict[str, np.ndarray]:
        state, kept = start(starts[chain], keys[chain], args), []
        for done in range(0, total, _CHUNK):
            steps = min(_CHUNK, total - done)
            state, fields = jax.device_get(advance(state, np.int32(steps), args))
            kept.append(
                {name: rows[max(settings.warmup - done, 0) : steps].copy() for name, rows in fields.items()}
            )
            job.advance(steps / total / settings.chains)
        return {name: np.concatenate([chunk[name] for chunk in kept]) for name in kept[0]}

    chains = thread_map(run_chain, range(settings.chains))
    fields = {name: np.concatenate([chain[name] for chain in chains]) for name in chains[0]}
    z, gradients = fields.pop("z").astype(np.float64), -fields.pop("z_grad").astype(np.float64)
    log_evidence, error = bridge_evidence(target, z, gradients, settings.chains, job.rng)
    stats = {
        layout.LOG_EVIDENCE: log_evidence,
        layout.LOG_EVIDENCE_ERROR: np.hypot(
            error, 4 * np.finfo(starts.dtype).eps * (abs(log_evidence) + target.dim)
        ),
        layout.ESS: worst_ess(z, settings.chains),
        layout.ACCEPTANCE: fields.pop("accept_prob").mean(),
    }
    doubts = []
    if (r_hat := worst_r_hat(z, settings.chains)) > 1.2:
        doubts.append(
            f"the chains disagree (R-hat {r_hat:.2f}); raise warmup= and draws=, or try method='smc'"
        )
    if (diverged := fields[layout.DIVERGING].mean()) > 0.01:
        doubts.append(f"{diverged:.0%} of transitions diverged; reparametrise the model, or try method='smc'")
    fields["n_leapfrogs"] = fields.pop("num_steps")
    return Draws(z, stats, fields, doubts=doubts)


def _compile(density: Density, warmup: int, z: np.ndarray, key: np.ndarray, args: Any) -> tuple[Any, Any]:
    """``start(z, key, args) -> state`` and ``advance(state, steps, args) -> state, fields``."""

    def potential(args: Any) -> Callable[[jax.Array], jax.Array]:
        return lambda z: -density.log_terms(z, args).sum()

    init_kernel, sample_kernel = hmc(potential_fn_gen=potential, algo="NUTS")
    names = ("z", "z_grad", "accept_prob", "diverging", "num_steps", "energy")

    def start(z: jax.Array, key: jax.Array, args: Any) -> Any:
        return init_kernel(z, warmup, model_args=(args,), rng_key=key)._replace(trajectory_length=None)

    def advance(state: Any, steps: jax.Array, args: Any) -> Any:
        def step(index: jax.Array, carry: Any) -> Any:
            state = sample_kernel(carry[0], model_args=(args,))
            return state, {name: rows.at[index].set(getattr(state, name)) for name, rows in carry[1].items()}

        empty = {name: jax.lax.broadcast(getattr(state, name), (_CHUNK,)) for name in names}
        return jax.lax.fori_loop(0, steps, step, (state, empty))

    compiled_start = jax.jit(start).lower(z, key, args).compile()
    state = jax.device_get(compiled_start(z, key, args))
    compiled_advance = jax.jit(advance).lower(state, np.int32(0), args).compile()
    return lambda *inputs: jax.device_get(compiled_start(*inputs)), compiled_advance
