"""`build_rom`: from draws to a reduced model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.results.quality import experiment_figures
from ppl_rom.results.read import Groups, Trajectories, open_groups, read_draws
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.methods import Dmd, Fit, Galerkin, Learnt, Pod
from ppl_rom.rom.model import ROM
from ppl_rom.rom.opinf.covariates import varying_arguments
from ppl_rom.rom.pod import choose_rank
from ppl_rom.rom.subspace.geometry import measure
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.snapshots import Snapshots, mean_trajectories
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.summary import Summary
from ppl_rom.rom.validation.bands import ErrorModel
from ppl_rom.rom.validation.folds import step_folds
from ppl_rom.rom.validation.rank import default_rank, highest_candidate
from ppl_rom.rom.validation.trials import Trials
from ppl_rom.threads import one_blas_thread

METHODS = ("dmd", "galerkin", "opinf", "pod")
SMALL_DRAWS = 2**21  # values, below which BLAS's threads gain nothing, and crawl on a busy machine
LONGEST_TRIAL = 200  # steps of the held-out roll-outs behind the bands
_BELONGS_TO = {
    "cutoff": ("dmd",),
    "params": ("dmd", "opinf"),
    "inputs": ("dmd", "opinf"),
    "stable": ("dmd", "opinf"),
    "refine": ("dmd", "galerkin", "opinf"),
}


def build_rom(
    idata: Any,
    *,
    rank: int | None = None,
    energy: float | None = None,
    method: str | None = None,
    model: Callable | None = None,
    var_names: str | Sequence[str] | None = None,
    source: str = "posterior",
    time_dim: str | None = None,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: Any = None,
    cutoff: float | None = None,
    params: str | Sequence[str] = (),
    inputs: str | Sequence[str] | None = None,
    stable: bool | None = None,
    refine: bool = False,
    client: Any = None,
) -> ROM:
    """Fit a reduced model to weighted trajectories, with every experiment counting equally.

    Args:
        idata: InferenceData, a DataTree, or a netCDF or Zarr path; or a DataArray or Dataset of trajectories,
            in which the dims "chain", "draw" and "experiment" count trajectories.
        rank: The number of modes. Above the draws' numerical rank it is cut to that, with a warning.
        energy: Instead of `rank`, the share of the variance to capture. With neither, the rank is the least
            whose held-out error is under 0.1% of the variance, or within 5% of the best rank's.
        method: "dmd" (the default), "galerkin" (the default with `model`), "opinf" (linear and quadratic
            operators, learnt from the draws) or "pod" (the basis alone).
        model: The NumPyro program that was sampled. Galerkin projects the step of its scan, and any method
            recomputes with it the trajectories that `sample` was told to omit.
        var_names: The variables that make up the state. By default, the one that is the trajectory.
        source: A group's name, or "mean" for each experiment's posterior mean.
        time_dim: The time dimension, if it has another name than "time" and holds no dates.
        center: Whether to reduce the departures from the mean snapshot.
        scales: Each variable's typical size. Of several variables, one left out gets its standard deviation.
        inner_product: Cell weights such as areas, or a (sparse) mass matrix; or a dict of them by variable.
        cutoff: DMD ignores singular values of the snapshots below this share of the largest. By default it is
            chosen on held-out experiments. Zero gives the paper's closed form.
        params: For "dmd" and "opinf", the sites or per-experiment arguments that the dynamics depend on.
        inputs: For "dmd" and "opinf", the variables along time that drive them. Left out, it warns if
            the program has arguments that vary along time; `[]` says that none drives the state.
        stable: For "dmd" and "opinf", whether to constrain roll-outs to stay bounded. By default DMD is
            free, and "opinf" goes by held-out error.
        refine: Whether to go on from the closed form by gradients of the roll-out error. The result is kept
            only if held-out error falls.
        client: A `dask.distributed.Client`, whose workers then read and reduce the chunks.
    """
    method = method or ("dmd" if model is None else "galerkin")
    unasked = inputs is None and method in _BELONGS_TO["inputs"]
    params, inputs = (
        [names] if isinstance(names, str) else list(names)
        for names in (params, () if inputs is None else inputs)
    )
    given = {"cutoff": cutoff, "params": params or None, "inputs": inputs or None, "stable": stable}
    _check_method(method, model, given | {"refine": refine or None})
    _check_size(rank, energy)
    with client.as_current() if client else nullcontext(), open_groups(idata, source) as stored:
        groups = with_omitted(stored, model)
        selection = (groups, "posterior" if source == "mean" else source, var_names, time_dim)
        make: Callable[[Subspace], Pod] = partial(Dmd, cutoff=cutoff) if method == "dmd" else Pod
        if method == "galerkin" and model is not None:
            # POD and DMD don't wait for NumPyro to load.
            from ppl_rom.rom.galerkin.projection import Projection

            projection = Projection(model, *selection)
            draws, make = projection.draws, partial(Galerkin, projection=projection)
        else:
            draws = read_draws(*selection)
        clock = Clock.of_draws(draws)
        _check_times(draws, clock, method)
        if unasked:
            _warn_of_ignored_inputs(groups, draws, method)
        if method == "opinf" or params or inputs or stable:
            from ppl_rom.rom.opinf.learning import Learning

            options: dict = {"params": params, "inputs": inputs, "stable": stable, "cutoff": cutoff}
            learning = Learning(
                groups, draws, quadratic=method == "opinf", of_means=source == "mean", **options
            )
            make = partial(Learnt, learning=learning)

        quality = experiment_figures(groups, draws, posterior=source in ("posterior", "particles", "mean"))
        draws = mean_trajectories(draws, client) if source == "mean" else draws
        builder = make(span(draws, center, scales, inner_product, client))
        small = prod(builder.subspace.snapshots.shape) < SMALL_DRAWS
        with one_blas_thread() if small else nullcontext():
            fit = builder.fit(_settle_rank(builder, rank, energy), refine)
            errors, held_out = _calibrate(builder, fit)
    figures = xr.Dataset(fit.figures | held_out | quality, attrs={"method": method, "source": source})
    return ROM(builder.subspace.snapshots.layout, fit.basis, fit.dynamics, clock, Summary(figures), errors)


def span(
    draws: Trajectories,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: Any = None,
    client: Any = None,
) -> Subspace:
    """The draws' subspace, not yet grown, under `build_rom`'s options of the same names."""
    snapshots = Snapshots(draws, client=client)
    snapshots.geometry = measure(snapshots, center, scales, inner_product)
    return Subspace(snapshots)


def _settle_rank(builder: Pod, rank: int | None, energy: float | None) -> int:
    subspace = builder.subspace
    if rank is None and energy is None and _can_hold_out(subspace):
        highest = choose_rank(subspace, builder.most_rank(highest_candidate(subspace)), None)
        share = partial(builder.held_out_share, highest=highest)
        rank = default_rank(subspace, builder.basis_share, share, highest)
    return choose_rank(subspace, rank, energy)


def _calibrate(builder: Pod, fit: Fit) -> tuple[ErrorModel | None, dict]:
    if not fit.held_out or not _can_hold_out(builder.subspace):
        return None, {}
    trials = Trials(builder.subspace, builder.forcing, LONGEST_TRIAL)
    outcome = trials.run(fit.held_out)
    figures = {"held_out_error": np.sqrt(trials.error_share(outcome)), "held_out_steps": trials.steps}
    return ErrorModel.calibrate(trials, outcome), figures


def _can_hold_out(subspace: Subspace) -> bool:
    draws = subspace.snapshots.draws
    return draws.lengths.max() > 1 and step_folds(draws).max() > 0


def _check_method(method: str, model: Callable | None, options: Mapping[str, Any]) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
    if method == "galerkin" and model is None:
        raise ValueError("method='galerkin' projects the program's own step: pass the program as model=.")
    for name, methods in _BELONGS_TO.items():
        if options[name] is not None and method not in methods:
            raise ValueError(f"{name} belongs to method={' or '.join(map(repr, methods))}, not {method!r}.")
    cutoff = options["cutoff"]
    if cutoff is not None and not (isinstance(cutoff, Real) and 0 <= float(cutoff) < 1):
        raise ValueError(f"cutoff is relative to the largest singular value, so in [0, 1); not {cutoff!r}.")


def _check_size(rank: int | None, energy: float | None) -> None:
    if rank is not None and energy is not None:
        raise ValueError("Give rank or energy, not both.")
    if rank is not None and (not isinstance(rank, Integral) or rank < 1):
        raise ValueError(
            f"rank must be a positive integer, not {rank!r}. For a share of variance, use energy=."
        )
    if energy is not None and not (isinstance(energy, Real) and 0 < energy <= 1):
        raise ValueError(f"energy is a share of the variance, so in (0, 1]; not {energy!r}.")


def _warn_of_ignored_inputs(groups: Groups, draws: Trajectories, method: str) -> None:
    if names := list(varying_arguments(groups, draws)):
        warnings.warn(
            f"The program's arguments {names} vary along time, and method={method!r} ignores them. If they "
            f"drive the state, its forecasts will be wrong: pass inputs={names}. If not, pass inputs=[].",
            stacklevel=3,
        )


def _check_times(draws: Trajectories, clock: Clock, method: str) -> None:
    if method in ("dmd", "opinf"):
        if draws.lengths.max() < 2:
            raise ValueError(
                f"method={method!r} needs two or more times, and {clock.dim!r} has one. Use method='pod'."
            )
        clock.require_even_steps(draws.clocks)
    elif method == "galerkin":
        for labels in draws.clocks:
            clock.require_order(labels, "the draws")
