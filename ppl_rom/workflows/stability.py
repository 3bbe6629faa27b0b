"""`basis_stability`: a bootstrap of how much a POD basis would change with other draws or experiments."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics.resampling import bootstrap_weights, draw_batches
from ppl_rom.memory import require_memory
from ppl_rom.results.read import Trajectories, open_groups, read_draws
from ppl_rom.rom.pod import resolve_rank
from ppl_rom.rom.subspace.geometry import InnerProduct
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.subspace import Subspace, span
from ppl_rom.types import FilePath, InferenceData, Model

DRAW_BATCHES, TIME_BLOCKS = 20, 10
MOST_RANKS = 30  # that are reported, since each costs an eigenproblem in every replicate
_SPARE = 20  # directions beyond twice the rank, into which a basis may turn


def basis_stability(
    idata: InferenceData | FilePath,
    rank: int | None = None,
    *,
    replicates: int = 200,
    seed: int = 0,
    source: str = "posterior",
    model: Model | None = None,
    var_names: str | Sequence[str] | None = None,
    time_dim: str | None = None,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: InnerProduct = None,
) -> xr.Dataset:
    """Measure by bootstrap how much the POD basis would change with other draws or other data.

    It reports the ranks 1 to `rank`, or 30 evenly spaced ones if there are more.

    The arguments from `source` on are `build_rom`'s.

    The dimension ``resampled`` says what is drawn again: "draws", in batches within each experiment, which
    more sampling would mend; and "experiments" (with one, "times", in blocks), which takes more data.

    Returns:
        A Dataset over (resampled, rank). ``angle`` is the root mean square, over the replicates, of the
        largest principal angle between a replicate's basis and the whole data's, in degrees. ``lost`` is the
        mean rise in the projection error, as a share of that error. ``angle_se`` and ``lost_se`` are their
        standard errors from the finite number of replicates.
    """
    check_counts(rank=(1 if rank is None else rank, 1), replicates=(replicates, 2))
    with open_groups(idata, source, time_dim, var_names) as groups:
        draws = read_draws(with_omitted(groups, model), source, var_names, time_dim)
        schemes = dict(_schemes(draws))
        if not schemes:
            raise ValueError("There is nothing to resample: one draw of one experiment, at one time.")
        subspace, kept = resolve_rank(span(draws, center, scales, inner_product), rank)
        subspace = subspace.resolve(lambda _: 2 * kept + _SPARE, kept)
        ranks = np.linspace(1, kept, min(kept, MOST_RANKS)).round().astype(int)
        discarded = subspace.discarded()[ranks] + subspace.noise_floor**2

    size = min(subspace.numerical_rank, 2 * kept + _SPARE)
    require_memory(
        8 * (replicates + 64) * size**2, f"{replicates:,} replicates", "Ask for fewer, or less rank."
    )
    rng, tables = np.random.default_rng(seed), []
    for strata, units in schemes.values():
        moments = _resampled_moments(rng, subspace, size, strata, units, replicates)
        moves = [_move(each, subspace.singular_values[:size] ** 2, ranks, center) for each in moments]
        angles, losses = np.swapaxes(moves, 0, 1)
        tables.append(_figures(np.degrees(angles), np.sqrt(1 + losses / discarded) - 1))
    result = xr.concat(tables, xr.DataArray(list(schemes), dims="resampled"))
    return result.assign_coords(rank=ranks)


def _schemes(draws: Trajectories) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Yield the name of each bootstrap that applies, with a stratum and a unit label for each snapshot.

    Units are resampled whole, within their stratum. They are batches of draws within an experiment, whole
    experiments, or blocks of time if there is only one experiment.
    """
    count, length = len(draws.weights), draws.lengths.max()
    experiment = draws.experiment.repeat(draws.n_times)
    if count > draws.n_experiments:
        yield "draws", (experiment, draw_batches(draws.experiment, DRAW_BATCHES).repeat(draws.n_times))
    if draws.n_experiments > 1:
        yield "experiments", (0 * experiment, experiment)
    elif length > 1:
        yield "times", (experiment, np.tile(np.arange(draws.n_times) * TIME_BLOCKS // length, count))


def _resampled_moments(
    rng: np.random.Generator,
    subspace: Subspace,
    size: int,
    strata: np.ndarray,
    units: np.ndarray,
    replicates: int,
) -> np.ndarray:
    """Compute the snapshots' weighted moments in each bootstrap replicate, (replicates, size + 1, size + 1).

    They are Σ w (z, 1)ᵀ (z, 1), where z is a snapshot's leading `size` POD coordinates and w its weight in
    the replicate. Snapshots with the same label in `units` are resampled together, within their `strata`.
    """

    def moments_of(rows: np.ndarray) -> np.ndarray:
        extended = np.hstack([subspace.coordinates[rows, :size], np.ones((len(rows), 1))])
        return (extended.T * subspace.weights[rows]) @ extended

    total = np.zeros((replicates, size + 1, size + 1))
    for stratum in _grouped(np.arange(len(strata)), strata):
        members = _grouped(stratum, units[stratum])
        factors = bootstrap_weights(rng, np.array([subspace.weights[m].sum() for m in members]), replicates)
        for first in range(0, len(members), 64):
            some = slice(first, first + 64)
            moments = np.array([moments_of(rows) for rows in members[some]])
            weighted = np.tensordot(factors[:, some], moments, 1)
            total += weighted
    return total


def _grouped(items: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Split `items` into one array for each value of `labels`, in increasing order."""
    order = np.argsort(labels, kind="stable")
    return np.split(items[order], np.flatnonzero(np.diff(labels[order])) + 1)


def _move(moments: np.ndarray, energies: np.ndarray, ranks: np.ndarray, center: bool) -> np.ndarray:
    """Compare one bootstrap replicate's POD basis with the whole data's, at each of the `ranks`.

    The two rows returned are the largest principal angle between the bases, and the energy of the whole data
    that the replicate's basis loses. The replicate's `moments` are in the whole data's POD coordinates, so
    that basis is the leading unit vectors, and `energies` are its squared singular values.
    """
    gram, sums, weight = moments[:-1, :-1], moments[-1, :-1], moments[-1, -1]
    modes = np.linalg.eigh(gram - np.outer(sums, sums) / weight if center else gram)[1][:, ::-1]
    move = np.zeros((2, len(ranks)))
    for at, k in enumerate(ranks[ranks < len(energies)]):
        strayed, abandoned = modes[k:, :k], modes[:k, k:]
        squared_sine = float(np.linalg.eigvalsh(strayed.T @ strayed)[-1])
        move[0, at] = np.arcsin(min(np.sqrt(squared_sine), 1))
        move[1, at] = max(energies[:k] @ (abandoned**2).sum(1) - energies[k:] @ (strayed**2).sum(1), 0)
    return move


def _figures(angles: np.ndarray, losses: np.ndarray) -> xr.Dataset:
    """Summarise the bootstrap's principal angles and rises in projection error, both (replicate, rank).

    The result has the angles' root mean square and the rises' mean, each with its standard error.
    """
    root, angle = np.sqrt(len(angles)), np.sqrt(np.mean(angles**2, axis=0))
    angle_se = np.std(angles**2, axis=0, ddof=1) / root / np.where(angle > 0, 2 * angle, 1)
    return xr.Dataset(
        {
            "angle": ("rank", angle, {"units": "degree"}),
            "angle_se": ("rank", angle_se, {"units": "degree"}),
            "lost": ("rank", losses.mean(axis=0)),
            "lost_se": ("rank", losses.std(axis=0, ddof=1) / root),
        }
    )
