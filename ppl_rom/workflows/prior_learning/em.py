"""`learn_prior`: empirical Bayes for a program's `numpyro.param` sites, by Monte Carlo EM.

Each round replaces the prior by one nearer to the average posterior, which is Héas and Herzet's step (7).
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from tqdm.auto import tqdm

from ppl_rom.checks import check_counts
from ppl_rom.data.records import Dims, Records, read_data
from ppl_rom.data.tables import AxisLabels
from ppl_rom.data.timeline import Timeline
from ppl_rom.results.layout import EXPERIMENT, LOG_EVIDENCE, RELIABLE, TIME
from ppl_rom.rom.validation.folds import FOLDS
from ppl_rom.sampling.binding import read_experiments
from ppl_rom.sampling.sample import sample, sample_prior
from ppl_rom.threads import one_blas_thread
from ppl_rom.types import InferenceData, Model, Seed
from ppl_rom.workflows.prior_learning.joint import LogJoint, Params, with_params
from ppl_rom.workflows.prior_learning.reweighting import Ascent, PooledRuns, typical_ess

_LEAST_GAIN = 0.1  # in held-out log evidence, for a round to count as progress
_PATIENCE = 3  # rounds without progress, while ESS still limits the steps
_REUSED_SHARE = 0.5  # of one run's draws: the ESS above which reweighting stands in for a new run


@dataclass(frozen=True, eq=False)
class LearntPrior:
    """The prior that `learn_prior` fitted to the experiments, with the history of its EM rounds.

    Attributes:
        params: the learnt values by site name, from the round that held-out evidence chose.
        model: the program with those values, for `sample`, `build_rom` or NumPyro itself.
        history: a row for each round; round 0 is the initial prior. ``held_out_gain`` is the round's rise in
            log evidence over all experiments, each scored by a prior learnt without it, and ``gain_se`` its
            standard error from their spread. ``ess`` is what reweighting left of the earlier draws, and
            ``sampled`` whether new ones were made. ``reliable`` is whether all draws passed their checks.
    """

    params: dict[str, np.ndarray]
    model: Model = field(repr=False)
    history: pd.DataFrame = field(repr=False)
    _data: Records = field(repr=False)
    _observed: frozenset[str] = field(repr=False)  # the arguments that hold observations
    _dims: Dims = field(repr=False)

    def draw(self, count: int = 1000, *, steps: int | None = None, seed: Seed = 0) -> InferenceData:
        """Draw about `count` trajectories from the learnt prior, for ``build_rom(..., source="prior")``.

        They are shared out over the experiments, whose arguments they use. `steps` is their length along
        ``time``, if that is to differ from the records'.
        """
        check_counts(count=(count, 1), steps=(1 if steps is None else steps, 1))
        data = self._data if steps is None else self._with_length(steps)
        each = -(-count // (data.size(EXPERIMENT) or 1))
        return sample_prior(self.model, data, draws=each, seed=seed, dims=self._dims)

    def _with_length(self, steps: int) -> Records:
        """Cut the data to `steps` time steps, or continue it with missing readings."""
        data = self._data
        timed = {name for name, array in data.arrays.items() if TIME in array.dims}
        if not timed:
            raise ValueError(f"steps= needs data with a dimension named {TIME!r}; name it with dims=.")
        shortest = data.arrays[min(timed)].sizes[TIME] if data.lengths is None else data.lengths.min()
        if steps > shortest and (inputs := sorted(timed - self._observed)):
            raise ValueError(
                f"{inputs} are known for only {shortest} steps. Extend them, with NaN for the observations, "
                "and call ppl_rom.sample(learnt.model, longer, prior_draws=...)."
            )
        known = np.arange(steps) < shortest
        positions = {TIME: np.minimum(np.arange(steps), shortest - 1)}
        arrays, templates = (
            {name: array.isel(positions, missing_dims="ignore") for name, array in part.items()}
            for part in (data.arrays, data.templates)
        )
        for name in timed & self._observed:
            if arrays[name].dtype.kind == "f":
                arrays[name] = arrays[name].where(xr.Variable(TIME, known))
        coords = data.coords.to_dataset().drop_dims(TIME, errors="ignore")
        if TIME in data.coords and (labels := _continued(data.coords[TIME], steps)) is not None:
            coords[TIME] = xr.Variable(TIME, labels, data.coords[TIME].attrs)
        return replace(data, arrays=arrays, templates=templates, coords=coords.coords, lengths=None)


def _continued(labels: xr.DataArray, steps: int) -> np.ndarray | None:
    """Cut or continue time labels to `steps` of them. Gives None if they have no regular step."""
    if steps <= len(labels):
        return labels.values[:steps]
    timeline = Timeline([labels.values], labels.attrs)
    later = timeline.following(labels.values[-1], steps - len(labels))
    return None if later is None else np.concatenate([labels.values, later])


def learn_prior(
    model: Model,
    data: object,
    *,
    params: str | Sequence[str] | None = None,
    rounds: int = 20,
    anchor: float = 1.0,
    draws: int = 100,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, AxisLabels] | None = None,
    progress: bool = True,
    **options: Any,
) -> LearntPrior:
    """Fit a program's `numpyro.param` sites to all experiments, by maximising their evidence.

    It uses Monte Carlo expectation maximisation. Each round moves the parameters as far as importance
    reweighting of the current draws stays reliable, and samples again if too few effective draws are left.
    Cross-validation picks the round to keep: five folds of experiments are each scored by a fit without them.

    Args:
        model: the program for one experiment. Params work best as arguments of distributions, as in
            ``Normal(0, scales)``; in ``scales * noise`` they move slowly.
        data: two or more experiments, in any form that `sample` takes; so are `dims` and `coords`.
        params: the sites to learn. By default, all.
        rounds: the most rounds to take.
        anchor: the strength of a heavy-tailed pull to the initial values. It holds the directions that the
            data can't see, and fades for those that it can. Zero gives type-II maximum likelihood.
        draws: per chain and experiment, in each run of `sample`.
        seed: a whole number.
        progress: whether to show a progress bar.
        options: passed on to `sample`, such as ``method=``, ``lengths=``, ``omit=`` or ``client=``.
    """
    _check_settings(rounds, anchor, seed, options)
    reading = {name: options.get(name) for name in ("lengths", "experiment_dim", "time_dim", "time_step")}
    given = read_data(model, data, dims or {}, coords or {}, **reading)
    if (count := given.size(EXPERIMENT) or 1) < 2:
        raise ValueError(
            "learn_prior needs two or more experiments, to hold some out. With one, make the unknowns "
            "sampled sites of the program."
        )
    experiments = read_experiments(model, given)
    free = Params(experiments[0], [params] if isinstance(params, str) else params)
    pool, rng = PooledRuns(LogJoint(experiments, free)), np.random.default_rng(seed)
    options |= {"draws": draws, "dims": dims, "coords": coords, "progress": False}

    passed: list[bool] = []  # for each run of `sample`

    def sample_at(u: np.ndarray) -> None:
        at_u = with_params(model, free.values(u))
        idata = sample(at_u, data, seed=int(rng.integers(2**31)), **options)
        passed.append(bool(idata["sample_stats"][RELIABLE].all()))
        evidence = idata["sample_stats"].get(LOG_EVIDENCE, np.nan)
        pool.add(u, xr.Dataset(idata["posterior"].data_vars), np.broadcast_to(evidence, count))

    with tqdm(desc="learning the prior", unit=" rounds", disable=not progress) as bar, one_blas_thread():
        sample_at(free.start)
        best, history = _take_rounds(pool, sample_at, free.start, anchor, rounds, bar)
    history[RELIABLE] = np.logical_and.accumulate(passed)[history["sampled"].cumsum() - 1]
    values = free.values(best)
    observed = {name for site in experiments[0].program.sites_of("observed") for name in site.arguments}
    return LearntPrior(values, with_params(model, values), history, given, frozenset(observed), dims or {})


def _take_rounds(
    pool: PooledRuns,
    sample_at: Callable[[np.ndarray], None],
    start: np.ndarray,
    anchor: float,
    rounds: int,
    bar: tqdm,
) -> tuple[np.ndarray, pd.DataFrame]:
    """Run EM until the held-out evidence stops rising, and return the best parameters and the history.

    The main fit uses all experiments. Beside it, one fit for each cross-validation fold leaves that fold out,
    and is scored on it. `sample_at` adds draws at new parameters to the `pool`, when reweighting the earlier
    ones leaves too small an effective sample size.
    """
    count, widths = len(pool.log_evidence(start)), pool.widths(start)
    fold = np.arange(count) * min(FOLDS, count) // count
    main, *others = (
        Ascent(start, widths, anchor, fold != left_out) for left_out in range(-1, fold.max() + 1)
    )

    def held_out(points: list[np.ndarray]) -> np.ndarray:
        return np.choose(fold, [pool.log_evidence(u) for u in points])

    path, totals, stalled = [start], [0.0], 0
    rows = [{"held_out_gain": 0.0, "gain_se": 0.0, "ess": np.nan, "sampled": True}]
    for _ in range(rounds):
        before = [fit.u for fit in others]
        main.step(pool)
        for fit in others:
            fit.follow(main, pool)
        ess = typical_ess(pool.log_weights(main.u))
        if sampled := ess < _REUSED_SHARE * pool.count:
            sample_at(main.u)
        gains = held_out([fit.u for fit in others]) - held_out(before)
        spread = gains.std(ddof=1) * np.sqrt(count)
        rows.append({"held_out_gain": gains.sum(), "gain_se": spread, "ess": ess, "sampled": sampled})
        total = totals[-1] + gains.sum()
        stalled = 0 if total > max(totals) + _LEAST_GAIN else stalled + 1
        path, totals = [*path, main.u], [*totals, total]
        bar.set_postfix_str(f"held-out gain {total:.1f}", refresh=False)
        bar.update()
        if stalled >= (1 if main.arrived else _PATIENCE):
            break
    else:
        if not stalled:
            warnings.warn(f"The held-out evidence was still rising after {rounds} round(s).", stacklevel=3)
    history = pd.DataFrame(rows).rename_axis("round")
    history.insert(2, "total_gain", totals)
    kept = _round_to_keep(history)
    history["kept"] = history.index == kept
    return path[kept], history


def _round_to_keep(history: pd.DataFrame) -> int:
    """Choose the EM round whose parameters are returned: the one with the most held-out evidence.

    If that round had to sample again, the next is taken instead, unless it is clearly worse. Such a round
    took its step on few effective draws, and held-out evidence can't see the noise that this leaves in
    directions to which the data is blind.
    """
    best = int(history["total_gain"].argmax())
    if 0 < best < len(history) - 1 and history["sampled"][best]:
        following = history.loc[best + 1]
        if following["held_out_gain"] > -2 * following["gain_se"]:
            return best + 1
    return best


def _check_settings(rounds: int, anchor: float, seed: int, options: Mapping[str, object]) -> None:
    check_counts(rounds=(rounds, 1), seed=(seed, 0))
    if not isinstance(anchor, Real) or not 0 <= anchor < np.inf:
        raise ValueError(f"anchor= must be zero or a positive number; got {anchor!r}.")
    if refused := [name for name in ("shared", "store") if options.get(name)]:
        raise ValueError(
            f"learn_prior can't take {refused[0]}=: it samples each experiment on its own, under several "
            "priors. Pass it to sample(learnt.model, ...) afterwards."
        )
