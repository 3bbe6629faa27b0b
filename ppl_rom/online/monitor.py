"""An `Assimilator`'s health at each step, and whether two sets of draws agree."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.device import jit
from ppl_rom.online.checkpoint import Memory
from ppl_rom.online.engine import Engine, Track
from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.results import layout
from ppl_rom.threads import one_blas_thread

_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_LARGEST_GAP = 0.15  # between two CDFs, beyond Monte Carlo error: a shift of about 0.4 standard deviations
_REPLAYED = 20  # steps with readings that are redone, to check that a file's model is the same
_DRAWS = 1000


def step_diagnostics(
    stepper: TracedStep, engine: Engine, track: Track, memory: Memory, seed: int
) -> xr.Dataset:
    with one_blas_thread():
        figures = engine.figures(track, memory.rows, np.random.default_rng(seed))
    observed = [stepper.observes(row) for row in memory.rows]
    variables = {"observed": observed, layout.LOG_EVIDENCE: track.log_evidence[1:], **figures}
    return xr.Dataset(
        {key: (layout.TIME, np.array(values)) for key, values in variables.items()},
        {layout.TIME: np.array(memory.times)},
    )


def differing(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> list[str]:
    """The names whose draws ``(count, ...)`` have another distribution in some entry.

    CDFs are compared, since heavy tails have no moments. Ties and rounding count in the draws' favour.
    """
    names = []
    for name in first:
        own, other = (each[name].reshape(len(each[name]), -1) for each in (first, second))
        allowed = _LARGEST_GAP + 2 / np.sqrt(min(len(own), len(other)))
        for level, quantile in zip(_LEVELS, np.quantile(other.astype(float), _LEVELS, axis=0), strict=True):
            rounding = 1e-5 * abs(quantile) + 1e-30
            below, above = (own < quantile - rounding).mean(axis=0), (own > quantile + rounding).mean(axis=0)
            if (below > level + allowed).any() or (above > 1 - level + allowed).any():
                names.append(name)
                break
    return names


def steps_to_replay(stepper: TracedStep, rows: Sequence[Rows]) -> int:
    """Enough for the dynamics to show."""
    observed = (t for t, row in enumerate(rows) if stepper.observes(row))
    return next((t + 1 for count, t in enumerate(observed, 1) if count == _REPLAYED), len(rows))


def behaves_alike(
    stepper: TracedStep, engine: Engine, saved: Track, replayed: Track, rows: Sequence[Rows]
) -> bool:
    """Whether the `saved` track began as the one `replayed` on its first `rows` does.

    Rounding differs between machines, and once it has changed a resampling, particles agree only on average.
    So do they from the start if some latent isn't normal, since its sampler differs between versions.
    """
    old, new = np.array(saved.log_evidence[: len(rows) + 1]), np.array(replayed.log_evidence)
    ess = engine.figures(replayed, rows, np.random.default_rng(0)).get(layout.WEIGHT_ESS, np.inf)
    normal = all(site.normal for site in stepper.program.latents)
    late = (abs(old[1:]) > 1e-2).cumsum() > (2 if normal else -1)
    tolerance = 1e-3 * (1 + abs(old)) + np.append(0, late * (1e-2 + 8 / np.sqrt(ess)))
    if (abs(old - new) > tolerance).any():
        return False
    if saved.engine == "smc":
        return _moves_alike(stepper, engine, saved._replace(records=saved.records[: len(rows) + 1]), rows)
    if len(saved.records) > len(replayed.records):
        return True
    # No reading has seen the last move yet.
    paths = (engine.path(track, rows, 0, _DRAWS, np.random.default_rng(0)) for track in (saved, replayed))
    return not differing(*({"state": np.asarray(path.states[0])} for path in paths))


def _moves_alike(stepper: TracedStep, engine: Engine, saved: Track, rows: Sequence[Rows]) -> bool:
    """Whether the saved particles' noise takes them to their saved states."""
    space, path = stepper.space, engine.path(saved, rows, len(rows), _DRAWS, np.random.default_rng(0))

    def move(theta: jax.Array, before: jax.Array, noise: jax.Array, args: Any) -> jax.Array:
        return space.chain(theta, args).step(0, before, noise).state

    moves = space.kernels.once("moves", lambda: jit(jax.vmap(move, (0, 0, 0, None))))
    for t, row in enumerate(rows):
        after = np.asarray(path.states[t + 1])
        reached = np.asarray(moves(path.theta, path.states[t], path.noise[t], space.args(row)))
        if (abs(reached - after) > 1e-2 * after.std(axis=0) + 1e-4 * abs(after)).any(axis=1).mean() > 0.1:
            return False
    return True
