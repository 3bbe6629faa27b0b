"""Check that two runs of a filter agree: a user's method and the default, or a saved run and its replay."""

from dataclasses import replace
from itertools import chain, repeat

import jax
import numpy as np

from ppl_rom.online.checkpoint import SavedEngine, identity
from ppl_rom.online.compiled import compiled
from ppl_rom.online.engine import Engine, Lost
from ppl_rom.online.ladder import Ladder
from ppl_rom.results import layout
from ppl_rom.results.store import agree
from ppl_rom.samplers.particles.forward import Propagator
from ppl_rom.threads import one_blas_thread
from ppl_rom.types import Array, PyTree

_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_LARGEST_GAP = 0.15  # between two CDFs, beyond Monte Carlo error: a shift of about 0.4 standard deviations
_REPLAYED = 20  # steps with readings that are redone: enough for the dynamics to show
_DRAWS = 1000


def differ(first: Array, second: Array) -> bool:
    """True if two sets of draws ``(count, ...)`` have different distributions in some entry.

    CDFs are compared, since heavy tails have no moments. Ties and rounding count in the draws' favour.
    """
    allowed = _LARGEST_GAP + 2 / np.sqrt(min(len(first), len(second)))
    own, quantiles = np.asarray(first), np.quantile(np.asarray(second, float), _LEVELS, axis=0)
    for level, quantile in zip(_LEVELS, quantiles, strict=True):
        rounding = 1e-5 * abs(quantile) + 1e-30
        below = (own < quantile - rounding).mean(axis=0)
        above = (own > quantile + rounding).mean(axis=0)
        if (below > level + allowed).any() or (above > 1 - level + allowed).any():
            return True
    return False


@one_blas_thread()
def resume(ladder: Ladder, saved: SavedEngine) -> Engine | None:
    """Rebuild a saved filter so that it can go on, or return None if it was saved for another model.

    Hashes of the two programs decide that, if the same library versions made them. Otherwise the first steps
    are replayed, and must come out the same. The replay also gives the pytree structure of the saved arrays.
    """
    stepper, rows = ladder.stepper, ladder.memory.rows
    own = identity(stepper) if saved.identity else {}
    proved = bool(own) and saved.identity["versions"] == own["versions"]
    if saved.name not in ladder.rungs or (proved and not agree(saved.identity["digests"], own["digests"])):
        return None
    length = 1
    if not proved:
        readings = np.cumsum([stepper.observes(row) for row in rows])
        length += int(readings.searchsorted(_REPLAYED))
    try:
        replayed = replace(ladder.make(saved.name), rows=rows[:length])
        replayed.follow()
    except Lost:
        return None

    def shapes(records: list[PyTree]) -> list[list[tuple[int, ...]]]:
        return [[leaf.shape for leaf in jax.tree.leaves(record)] for record in records[:2]]

    state, first, step = map(jax.tree.structure, [replayed.state, *replayed.records[:2]])
    fits = len(saved.state) == len(jax.tree.leaves(replayed.state))
    if not fits or shapes(saved.records) != shapes(replayed.records):
        return None
    engine = replace(replayed, rows=rows, log_evidence=saved.log_evidence)
    engine.state = jax.tree.unflatten(state, saved.state)
    engine.records = list(map(jax.tree.unflatten, chain([first], repeat(step)), saved.records))
    return engine if proved or _behaves_alike(engine, replayed) else None


def _behaves_alike(saved: Engine, replayed: Engine) -> bool:
    """True if a `saved` filter's results for its first steps match those of a fresh run, `replayed`.

    Rounding differs between machines, and once it has changed a resampling, particles agree only on average.
    That is so from the start if some latent isn't normal, since its sampler differs between versions.
    """
    moves, rng = len(replayed.records), np.random.default_rng
    old, new = np.array(saved.log_evidence[:moves]), np.array(replayed.log_evidence)
    ess = replayed.figures(rng(0)).get(layout.WEIGHT_ESS, np.inf)
    normal = all(site.normal for site in saved.space.sites if site.kind == "latent")
    late = (abs(old[1:]) > 1e-2).cumsum() > (2 if normal else -1)
    tolerance = 1e-3 * (1 + abs(old)) + np.append(0, late * (1e-2 + 8 / np.sqrt(ess)))
    if (abs(old - new) > tolerance).any():
        return False
    if saved.name == "smc":
        return _moves_alike(replace(replayed, records=saved.records[:moves]))
    if len(saved.records) > moves:
        return True
    # The evidence may not show the last transition, since no later reading follows it. So compare the states.
    return not differ(*(engine.last_states(_DRAWS, rng(0)) for engine in (saved, replayed)))


def _moves_alike(saved: Engine) -> bool:
    """True if the model, given the saved particles' noise, takes them to their saved states."""
    path = saved.path(len(saved.rows), _DRAWS, np.random.default_rng(0))
    for t, noise in enumerate(path.noise):
        after = np.asarray(path.states[t + 1])
        reached = compiled(saved.space, _next_state)((path.theta, path.states[t], noise), saved.args(t))
        missed = abs(np.asarray(reached) - after) > 1e-2 * after.std(axis=0) + 1e-4 * abs(after)
        if missed.any(axis=1).mean() > 0.1:
            return False
    return True


def _next_state(mover: Propagator, before: jax.Array, noise: jax.Array) -> jax.Array:
    return mover.transition(before, noise).state
