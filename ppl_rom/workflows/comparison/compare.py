"""`compare_roms`: which source, method and rank forecast best what they weren't built from."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics.errors import relative_error
from ppl_rom.diagnostics.resampling import jackknife_error
from ppl_rom.results.layout import EXPERIMENT
from ppl_rom.results.read import Groups, Trajectories, group_name, open_groups, read_draws
from ppl_rom.rom.build import build_rom, span
from ppl_rom.rom.model import ROM
from ppl_rom.rom.opinf.covariates import varying_arguments
from ppl_rom.rom.pod import choose_rank
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.snapshots import Snapshots
from ppl_rom.workflows.comparison.held_out import (
    HeldOutDraws,
    HeldOutExperiment,
    States,
    experiment_lengths,
    plan_windows,
    require_same_step,
    until,
)

if TYPE_CHECKING:
    from ppl_rom.rom.galerkin.projection import Projection

DEFAULT_RANKS = 5
_MOST_INPUTS = 32  # numbers a step, up to which forcing is used unasked
_ABOUT_THE_DRAWS = ("constant_data", "observed_data", "sample_stats")
_NESTED = ("pod", "dmd", "galerkin")  # with no further option, their lower ranks are truncations
_DIMS = ("source", "rom_method", "rank")  # xarray's `sel` keeps the name "method" for itself


def compare_roms(
    idata: Any,
    *,
    model: Callable | None = None,
    on: Any = None,
    sources: str | Sequence[str] | None = None,
    methods: str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
    ranks: int | Sequence[int] | None = None,
    horizon: int | None = None,
    folds: int = 5,
    sampling: Mapping[str, Any] | None = None,
    progress: bool = True,
    var_names: str | Sequence[str] | None = None,
    time_dim: str | None = None,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: Any = None,
) -> xr.Dataset:
    """Score every source, method and rank on forecasts of what its ROM wasn't built from.

    ROMs are built without a fold of whole experiments; with one experiment, without its second half. They
    then forecast windows of `horizon` steps of what was left out.

    Args:
        idata: As in `build_rom`, like the arguments from `var_names` on.
        model: The program that was sampled.
        on: "observations", the default with `model`: the program is sampled again without the windows'
            readings, forecasts start from those draws, and their mean is compared with the readings through
            the program's observation model. "trajectories": each posterior draw is forecast from itself.
            Or true trajectories, with their parameters and inputs; ROMs are then built from everything.
        sources: By default "posterior", and "prior" if there are such draws.
        methods: Names, or by label the options of `build_rom`, as in ``{"with nu": {"method": "dmd",
            "params": "nu"}}``. By default "dmd", and "galerkin" if there is a `model`. Given by name, "dmd"
            and "opinf" take as inputs the program's arguments that vary along time.
        ranks: By default five, up to the one that misses 0.1% of the variance.
        horizon: By default at most 10 steps.
        folds: Into how many groups the experiments are cut.
        sampling: Keywords for `sample`, such as ``method=`` or ``seed=``, when it is run again.
        progress: Whether to show a progress bar.

    Returns:
        A Dataset over (source, rom_method, rank). ``error`` is the root-mean-square error, relative to the
        norm of what was forecast, and infinite if the ROM blew up. ``excess`` is what it adds to the least
        error. ``error_se`` and ``excess_se`` come from the scatter between experiments, or with one
        experiment between windows. On observations, ``program_error`` is that of the program's own draws.
        It bounds the others only if the program is right.
    """
    on = ("trajectories" if model is None else "observations") if on is None else on
    _check(on, model, horizon, folds)
    recipes, held_out = _recipes(methods, model), on if isinstance(on, str) else None
    with ExitStack() as files:
        groups = with_omitted(files.enter_context(open_groups(idata)), model)
        project = partial(_project, model, time_dim=time_dim)
        needs_carry = held_out == "observations" or any(r["method"] == "galerkin" for r in recipes.values())
        projection = project(groups, var_names) if needs_carry else None
        draws = projection.draws if projection else read_draws(groups, "posterior", var_names, time_dim)
        sources = _listed(["posterior", *{"prior"} & set(groups)] if sources is None else sources, "sources")
        used = [group_name(groups, "posterior" if each == "mean" else each) for each in sources]
        subspace = span(draws, center, scales, inner_product)
        ranks = _ranks(ranks, partial(choose_rank, subspace, None, None))

        named = on.rename(draws.names[0]) if isinstance(on, xr.DataArray) else on
        tested = groups if held_out else files.enter_context(open_groups(named))
        starts = read_draws(tested, "posterior", draws.names, time_dim)
        if not isinstance(methods, Mapping):
            recipes = _with_inputs(recipes, varying_arguments(groups, draws), tested)
        if not held_out and any(recipe["method"] in ("dmd", "opinf") for recipe in recipes.values()):
            require_same_step(draws, starts)
        first = starts.lengths[0] // 2 if held_out and starts.n_experiments == 1 else 0
        windows = plan_windows(experiment_lengths(starts), first, horizon, gaps=held_out == "observations")
        scorer: Callable = partial(_state_scorer, subspace.snapshots)
        if held_out == "observations" and model and projection:
            from ppl_rom.workflows.comparison.readings import Readings  # only this needs the samplers

            readings = Readings(model, groups, projection)
            tested, scorer = readings.without(windows, sampling or {}), readings.scorer
            starts = read_draws(tested, "posterior", draws.names, time_dim)
        layout = subspace.snapshots.layout
        trials = HeldOutDraws(tested, starts, layout, windows, partial(project, var_names=draws.names))

        splits: list[tuple[Groups, np.ndarray]] = [(groups, np.arange(starts.n_experiments))]
        if held_out and starts.n_experiments == 1:
            # Later readings inform earlier states, so these ROMs too must come from draws that lack them.
            splits = [(until(tested, draws, first), np.arange(1))]
        elif held_out:
            needed = {name: groups[name] for name in groups if name in (*used, *_ABOUT_THE_DRAWS)}
            splits = [(needed, fold) for fold in np.array_split(splits[0][1], min(folds, len(windows)))]
        build = partial(build_rom, model=model, var_names=draws.names, time_dim=time_dim, center=center)
        build = partial(build, scales=scales, inner_product=inner_product)

        scores, cases = [], list(product(sources, recipes.values()))
        with tqdm(total=len(splits) * len(cases), desc="building ROMs", disable=not progress) as bar:
            for training, fold in splits:
                tree, roms = _tree(training, without=fold if len(splits) > 1 else None), []
                for source, recipe in cases:
                    roms += _at_ranks(partial(build, tree, source=source), recipe, ranks)
                    bar.update()
                for trial in (trials.of(experiment) for experiment in fold if len(windows[experiment])):
                    score, forecasts = scorer(starts, trial), (trials.forecast(rom, trial) for rom in roms)
                    scores.append(np.stack([score(trial.targets), *map(score, forecasts)], axis=-1))
    result = _table(scores, dict(zip(_DIMS, (sources, list(recipes), ranks), strict=True)))
    return (result if held_out == "observations" else result.drop_vars("program_error")).assign_attrs(
        scored_on=f"held-out {held_out}" if held_out else "true trajectories",
        horizon=max(each.shape[1] for each in windows) - 1,
    )


def _check(on: Any, model: Callable | None, horizon: int | None, folds: int) -> None:
    if isinstance(on, str) and on not in ("observations", "trajectories"):
        raise ValueError(f"on must be 'observations', 'trajectories' or labelled trajectories, not {on!r}.")
    if isinstance(on, str) and on == "observations" and model is None:
        raise ValueError("on='observations' needs the program's observation model: pass it as model=.")
    check_counts(horizon=(1 if horizon is None else horizon, 1), folds=(folds, 2))


def _listed(values: Any, name: str) -> list:
    listed = list(dict.fromkeys([values] if isinstance(values, str) or np.ndim(values) == 0 else values))
    if not listed:
        raise ValueError(f"{name}= is empty, so there is nothing to compare.")
    return listed


def _recipes(methods: Any, model: Callable | None) -> dict[str, dict[str, Any]]:
    """By label, the options of `build_rom`."""
    if not isinstance(methods, Mapping):
        default = ["dmd"] if model is None else ["galerkin", "dmd"]
        methods = {
            name: {"method": name} for name in _listed(default if methods is None else methods, "methods")
        }
    recipes = {
        label: {"method": "dmd" if model is None else "galerkin", **methods[label]} for label in methods
    }
    for label in _listed(list(recipes), "methods"):
        if fixed := set(recipes[label]) & {"rank", "energy", "source", "var_names", "time_dim"}:
            raise ValueError(f"The method {label!r} can't set {sorted(fixed)}: all ROMs share the call's.")
        if recipes[label]["method"] == "galerkin" and model is None:
            raise ValueError("method='galerkin' projects the program's own step: pass the program as model=.")
    return recipes


def _with_inputs(recipes: dict[str, dict], sizes: Mapping[str, int], tested: Groups) -> dict[str, dict]:
    """Learnt models get the known forcing, as Galerkin does. Where they can't, `build_rom` warns."""
    at_hand = all(any(name in group for group in tested.values()) for name in sizes)
    if not at_hand or not 0 < sum(sizes.values()) <= _MOST_INPUTS:
        return recipes
    return {
        label: recipe | {"inputs": list(sizes)} if recipe["method"] in ("dmd", "opinf") else recipe
        for label, recipe in recipes.items()
    }


def _ranks(ranks: Any, highest: Callable[[], int]) -> list[int]:
    if ranks is None:
        ranks = np.ceil(highest() * np.arange(1, DEFAULT_RANKS + 1) / DEFAULT_RANKS).astype(int)
    listed = _listed(ranks, "ranks")
    if not all(isinstance(rank, Integral) and int(rank) > 0 for rank in listed):
        raise ValueError(f"ranks must be positive integers, not {ranks!r}.")
    return sorted(map(int, listed))


def _project(model: Any, groups: Groups, var_names: Any, time_dim: str | None) -> "Projection":
    from ppl_rom.rom.galerkin.projection import Projection  # POD and DMD don't wait for NumPyro to load

    try:
        return Projection(model, groups, "posterior", var_names, time_dim)
    except ValueError as error:
        error.add_note("Galerkin models and on='observations' both need the state to be the scan's carry.")
        raise


def _tree(groups: Groups, without: np.ndarray | None) -> xr.DataTree:
    """The groups as `build_rom` takes them, without the experiments of these numbers."""

    def kept(group: xr.Dataset) -> xr.Dataset:
        return (
            group
            if without is None or EXPERIMENT not in group.dims
            else group.drop_isel({EXPERIMENT: without})
        )

    return xr.DataTree.from_dict({name: kept(group) for name, group in groups.items()})


def _at_ranks(build: Callable[..., ROM], recipe: dict[str, Any], ranks: list[int]) -> list[ROM]:
    """One ROM for each rank. Above the draws' numerical rank, it has that rank."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rank=.* is above")
        if len(recipe) > 1 or recipe["method"] not in _NESTED:
            return [build(rank=rank, **recipe) for rank in ranks]
        widest = build(rank=ranks[-1], **recipe)
    return [widest.truncate(min(rank, widest.rank)) for rank in ranks]


def _state_scorer(
    snapshots: Snapshots, draws: Trajectories, trial: HeldOutExperiment
) -> Callable[[States], np.ndarray]:
    """From forecasts to (2, W): their squared error and the draws' squared norm, as `snapshots` measures."""
    geometry = snapshots.geometry
    center = 0 if geometry.center is None else geometry.center
    stretch = 1 if geometry.stretch is None else geometry.stretch

    def working(states: States) -> np.ndarray:
        parts = [field.gather(states[name]) for name, field in snapshots.layout.fields.items()]
        vectors = np.concatenate(parts, axis=1, dtype=np.float64)
        return (vectors - center) * stretch

    def by_window(vectors: np.ndarray) -> np.ndarray:
        squares = geometry.squared_norms(vectors)
        return trial.weights @ squares.reshape(len(trial.weights), len(trial.windows), -1).sum(axis=2)

    if not np.isfinite(targets := working(trial.targets)).all():
        raise ValueError(f"The trajectories of experiment number {trial.experiment} hold NaN or infinity.")

    def score(forecast: States) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.stack([by_window(working(forecast) - targets), by_window(targets)])

    return score


def _table(scores: list[np.ndarray], coords: Mapping[str, list]) -> xr.Dataset:
    """From each experiment's squared errors and norms, (2, W, 1 + M): the draws' own, and then each ROM's."""
    units = np.stack([each.sum(axis=1) for each in scores], axis=1) if len(scores) > 1 else scores[0]
    squared, norms = units[:, units[1, :, 0] > 0]
    if not len(squared):
        raise ValueError("The windows hold no readings, or only zeros. Give a longer horizon=.")
    squared, norms = np.nan_to_num(squared, nan=np.inf, posinf=np.inf), norms[:, 0]
    errors, standard_errors = relative_error(squared, norms, np.ones(len(norms)), np.arange(len(norms)))
    best = 1 + np.argmin(errors[1:])
    with np.errstate(invalid="ignore"):
        left_out = np.sqrt((squared.sum(axis=0) - squared) / (norms.sum() - norms)[:, None])
        figures = {
            "error": errors,
            "error_se": np.where(np.isfinite(errors), standard_errors, np.nan),
            "excess": errors - errors[best],
            "excess_se": jackknife_error(left_out - left_out[:, [best]]),
        }
    shape = [len(labels) for labels in coords.values()]
    table = {name: (_DIMS, values[1:].reshape(shape)) for name, values in figures.items()}
    return xr.Dataset(table, coords).assign(program_error=errors[0])
