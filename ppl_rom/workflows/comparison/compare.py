"""`compare_roms`: find which source of draws, ROM method and rank best forecast held-out data."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from math import ceil
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics.errors import relative_error
from ppl_rom.diagnostics.resampling import jackknife_error
from ppl_rom.results.layout import EXPERIMENT
from ppl_rom.results.read import Groups, for_draws, group_name, open_groups, read_draws
from ppl_rom.rom.build import build_rom
from ppl_rom.rom.model import ROM
from ppl_rom.rom.opinf.covariates import varying_arguments
from ppl_rom.rom.pod import resolve_rank
from ppl_rom.rom.subspace.geometry import InnerProduct
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.snapshots import experiment_lengths
from ppl_rom.rom.subspace.subspace import span
from ppl_rom.types import Model
from ppl_rom.workflows.comparison.held_out import HeldOutDraws, plan_windows, require_same_step, until

if TYPE_CHECKING:
    from ppl_rom.rom.galerkin.projection import Projection

_Recipes = dict[str, dict[str, object]]  # by label, the options of `build_rom`
_Methods = str | Sequence[str] | Mapping[str, Mapping[str, object]] | None

DEFAULT_RANKS = 5
_MOST_INPUTS = 32  # Forcing with at most this many numbers a step becomes a ROM's input by default.
_ABOUT_THE_DRAWS = ("constant_data", "observed_data", "sample_stats")
_NESTED = ("pod", "dmd", "galerkin")  # with no further option, their lower ranks are truncations
_DIMS = ("source", "rom_method", "rank")  # xarray's `sel` keeps the name "method" for itself


def compare_roms(
    idata: object,
    *,
    model: Model | None = None,
    on: object = None,
    sources: str | Sequence[str] | None = None,
    methods: str | Sequence[str] | Mapping[str, Mapping[str, object]] | None = None,
    ranks: int | Sequence[int] | None = None,
    horizon: int | None = None,
    folds: int = 5,
    sampling: Mapping[str, object] | None = None,
    progress: bool = True,
    var_names: str | Sequence[str] | None = None,
    time_dim: str | None = None,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: InnerProduct = None,
) -> xr.Dataset:
    """Score reduced models (ROMs) of every source of draws, method and rank, by held-out forecasts.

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
    if on is None:
        on = "trajectories" if model is None else "observations"
    held_out = on if isinstance(on, str) else None
    if held_out not in (None, "observations", "trajectories"):
        raise ValueError(f"on must be 'observations', 'trajectories' or labelled trajectories, not {on!r}.")
    on_readings = held_out == "observations"
    if on_readings and model is None:
        raise ValueError("on='observations' needs the program's observation model: pass it as model=.")
    check_counts(horizon=(1 if horizon is None else horizon, 1), folds=(folds, 2))
    recipes = _recipes(methods, model)
    used_methods = {recipe["method"] for recipe in recipes.values()}
    with ExitStack() as files:
        stored = files.enter_context(open_groups(idata, "posterior", time_dim, var_names))
        groups = tested = with_omitted(stored, model)
        project = partial(_project, model, time_dim=time_dim)
        projection = project(groups, var_names) if on_readings or "galerkin" in used_methods else None
        draws = projection.draws if projection else read_draws(groups, "posterior", var_names, time_dim)
        sources = _listed(["posterior", *{"prior"} & set(groups)] if sources is None else sources, "sources")
        used = [group_name(groups, "posterior" if each == "mean" else each) for each in sources]
        subspace = span(draws, center, scales, inner_product)
        if ranks is None:
            highest = resolve_rank(subspace, None)[1]
            ranks = [ceil(highest * at / DEFAULT_RANKS) for at in range(1, DEFAULT_RANKS + 1)]
        ranks = _checked_ranks(ranks)

        if not held_out:
            truth = _named(on, draws.names[0])
            tested = files.enter_context(open_groups(truth, "posterior", time_dim, draws.names))
        starts = read_draws(tested, "posterior", draws.names, time_dim)
        if not isinstance(methods, Mapping):
            _add_inputs(recipes, varying_arguments(groups, draws), tested)
        if not held_out and used_methods & {"dmd", "opinf"}:
            require_same_step(draws, starts)
        experiments = np.arange(starts.n_experiments)
        first = starts.lengths[0] // 2 if held_out and len(experiments) == 1 else 0
        windows = plan_windows(experiment_lengths(starts), first, horizon, gaps=on_readings)
        if on_readings and model and projection:
            from ppl_rom.workflows.comparison.readings import Readings  # only this needs the samplers

            readings = Readings(model, groups, projection)
            tested = readings.without(windows, sampling or {})
            starts = read_draws(tested, "posterior", draws.names, time_dim)
        project_tested = cache(partial(project, tested, draws.names))
        trials = HeldOutDraws(tested, starts, subspace.snapshots, project_tested)

        splits = [experiments]
        if held_out and len(experiments) == 1:
            # Later readings inform earlier states, so these ROMs too must come from draws that lack them.
            groups = until(tested, draws, first)
        elif held_out:
            groups = {name: groups[name] for name in groups if name in (*used, *_ABOUT_THE_DRAWS)}
            splits = np.array_split(experiments, min(folds, len(experiments)))
        build = partial(build_rom, model=model, var_names=draws.names, time_dim=time_dim, center=center)
        build = partial(build, scales=scales, inner_product=inner_product)

        scores, cases = [], list(product(sources, recipes.values()))
        with tqdm(total=len(splits) * len(cases), desc="building ROMs", disable=not progress) as bar:
            for fold in splits:
                training = _without(groups, fold, draws.group) if len(splits) > 1 else groups
                tree, roms = xr.DataTree.from_dict(training), []
                for source, recipe in cases:
                    roms += _at_ranks(partial(build, tree, source=source), recipe, ranks)
                    bar.update()
                for trial in (trials.of(each, windows[each]) for each in fold.tolist() if len(windows[each])):
                    score = readings.scorer(starts, trial) if on_readings else trials.scorer(trial)
                    forecasts = (trials.forecast(rom, trial) for rom in roms)
                    scores.append(np.stack([score(trial.targets), *map(score, forecasts)], axis=-1))
    result = _table(scores, dict(zip(_DIMS, (sources, list(recipes), ranks), strict=True)))
    result.attrs["scored_on"] = f"held-out {held_out}" if held_out else "true trajectories"
    result.attrs["horizon"] = max(each.shape[1] for each in windows) - 1
    return result if on_readings else result.drop_vars("program_error")


def _listed(values: str | int | Sequence, name: str) -> list:
    """List the distinct values of the argument `name`, which may be a single one."""
    listed = list(dict.fromkeys(np.ravel(np.array(values, object))))
    if not listed:
        raise ValueError(f"{name}= is empty, so there is nothing to compare.")
    return listed


def _recipes(methods: _Methods, model: Model | None) -> _Recipes:
    """Check the argument `methods`, and give the options of `build_rom` for each of its labels."""
    defaults = ["dmd"] if model is None else ["galerkin", "dmd"]
    if not isinstance(methods, Mapping):
        names = _listed(defaults if methods is None else methods, "methods")
        methods = {name: {"method": name} for name in names}
    labels = _listed(list(methods), "methods")
    recipes = {label: {"method": defaults[0], **methods[label]} for label in labels}
    for label, recipe in recipes.items():
        if fixed := set(recipe) & {"rank", "energy", "source", "var_names", "time_dim"}:
            raise ValueError(f"The method {label!r} can't set {sorted(fixed)}: all ROMs share the call's.")
        if recipe["method"] == "galerkin" and model is None:
            raise ValueError("method='galerkin' projects the program's own step: pass the program as model=.")
    return recipes


def _add_inputs(recipes: _Recipes, sizes: Mapping[str, int], tested: Groups) -> None:
    """Add the program's time-varying arguments as ``inputs`` to the options of each DMD and OpInf method.

    Galerkin models have that forcing already. `sizes` gives each argument's size at one step. Nothing is
    added if they are too large, or missing from the `tested` data, and `build_rom` then warns.
    """
    at_hand = all(any(name in group for group in tested.values()) for name in sizes)
    for recipe in recipes.values():
        if recipe["method"] in ("dmd", "opinf") and at_hand and 0 < sum(sizes.values()) <= _MOST_INPUTS:
            recipe["inputs"] = list(sizes)


def _checked_ranks(ranks: int | Sequence[int]) -> list[int]:
    listed = _listed(ranks, "ranks")
    if not all(isinstance(rank, Integral) and int(rank) > 0 for rank in listed):
        raise ValueError(f"ranks must be positive integers, not {ranks!r}.")
    return sorted(map(int, listed))


def _project(
    model: Model | None, groups: Groups, var_names: str | Sequence[str] | None, time_dim: str | None
) -> "Projection":
    """Match the program's scan to the posterior draws in `groups`, so that its step can run on them."""
    from ppl_rom.rom.galerkin.projection import Projection  # POD and DMD don't wait for NumPyro to load

    assert model is not None  # `compare_roms` has checked it
    try:
        return Projection(model, groups, "posterior", var_names, time_dim)
    except ValueError as error:
        error.add_note("Galerkin models and on='observations' both need the state to be the scan's carry.")
        raise


def _named(truth: object, name: str) -> object:
    """Give a lone array of true trajectories, or each one in a list, the `name` of the draws' state."""
    if isinstance(truth, list | tuple):
        return [_named(each, name) for each in truth]
    return truth.rename(name) if isinstance(truth, xr.DataArray) else truth


def _without(groups: Groups, fold: np.ndarray, posterior: xr.Dataset) -> Groups:
    """Return the groups without the experiments at the positions `fold` of the `posterior`.

    The posterior may be reordered, or hold only some of the experiments that other groups have.
    """
    kept = dict(groups)
    for name, group in groups.items():
        if EXPERIMENT in group.dims:
            numbers = group[EXPERIMENT].copy(data=np.arange(group.sizes[EXPERIMENT]))
            kept[name] = group.isel({EXPERIMENT: np.delete(for_draws(numbers, posterior).values, fold)})
    return kept


def _at_ranks(build: Callable[..., ROM], recipe: dict[str, object], ranks: list[int]) -> list[ROM]:
    """Build a ROM at each of the `ranks`, with the `build_rom` options in `recipe`.

    Where the method allows it, the largest is built once and truncated. A rank above the draws' numerical
    rank is lowered to that.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rank=.* is above")
        if len(recipe) > 1 or recipe["method"] not in _NESTED:
            return [build(rank=rank, **recipe) for rank in ranks]
        widest = build(rank=ranks[-1], **recipe)
    return [widest.truncate(min(rank, widest.rank)) for rank in ranks]


def _table(scores: list[np.ndarray], coords: Mapping[str, list]) -> xr.Dataset:
    """Make the result of `compare_roms` from each experiment's squared errors and norms, (2, W, 1 + M).

    W counts the experiment's forecast windows. Along the last axis, the score of the program's own draws
    comes first, and then those of each of the M ROMs.
    """
    units = scores[0]  # independent ones: the windows of a single experiment, or else whole experiments
    if len(scores) > 1:
        units = np.stack([each.sum(axis=1) for each in scores], axis=1)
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
