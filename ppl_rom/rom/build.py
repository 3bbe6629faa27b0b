"""`build_rom`, which fits a reduced model to draws."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral, Real
from typing import TYPE_CHECKING

import xarray as xr

from ppl_rom.data.names import BATCH_DIMS, as_list, means_experiment
from ppl_rom.results.quality import experiment_figures
from ppl_rom.results.read import Groups, Trajectories, open_groups, read_draws
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.fitting import MethodOptions, fit_rom
from ppl_rom.rom.methods import ROM_METHODS, check_options, make_method
from ppl_rom.rom.model import ROM
from ppl_rom.rom.opinf.covariates import varying_arguments
from ppl_rom.rom.subspace.geometry import InnerProduct
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.snapshots import mean_trajectories
from ppl_rom.rom.subspace.subspace import span
from ppl_rom.rom.summary import Summary
from ppl_rom.types import Model

if TYPE_CHECKING:
    from dask.distributed import Client


def build_rom(
    idata: object,
    *,
    rank: int | None = None,
    energy: float | None = None,
    method: str | None = None,
    model: Model | None = None,
    var_names: str | Sequence[str] | None = None,
    source: str = "posterior",
    time_dim: str | None = None,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: InnerProduct = None,
    cutoff: float | None = None,
    params: str | Sequence[str] = (),
    inputs: str | Sequence[str] | None = None,
    stable: bool | None = None,
    refine: bool = False,
    client: "Client | None" = None,
) -> ROM:
    """Fit a reduced model to weighted trajectories, with every experiment counting equally.

    Args:
        idata: InferenceData, a DataTree, or a netCDF or Zarr path; or a DataArray, Dataset or table of
            trajectories, in which the dims "chain", "draw" and "experiment" (or "run") count trajectories;
            or a list of those, with one for each experiment. Experiments may differ in length.
        rank: The number of modes. Above the draws' numerical rank it is cut to that, with a warning.
        energy: Instead of `rank`, the share of the variance to capture. With neither, the rank is the least
            whose held-out error is under 0.1% of the variance, or within 5% of the best rank's.
        method: "dmd" (the default), "galerkin" (the default with `model`), "opinf" (linear and quadratic
            operators, learnt from the draws) or "pod" (the basis alone).
        model: The NumPyro program that was sampled. Galerkin projects the step of its scan, and any method
            recomputes with it the trajectories that `sample` was told to omit.
        var_names: The variables that make up the state. By default, the one that is the trajectory.
        source: The group of draws to fit, such as "prior"; or "mean" for each experiment's posterior mean.
        time_dim: The time dimension, if it has another name than "time" and holds no dates.
        center: Whether to reduce the departures from the mean snapshot.
        scales: Each variable's typical size. Of several variables, one left out gets its standard deviation.
        inner_product: Cell weights such as areas, or a (sparse) mass matrix; or a dict of them by variable.
        cutoff: DMD ignores singular values of the snapshots below this share of the largest. By default it is
            chosen on held-out experiments. Zero gives the exact optimum of low-rank DMD (Héas and Herzet).
        params: For "dmd" and "opinf", the sites or per-experiment arguments that the dynamics depend on.
        inputs: For "dmd" and "opinf", the variables along time that drive them. Left out, it warns if
            the program has arguments that vary along time; `[]` says that none drives the state.
        stable: For "dmd" and "opinf", whether to constrain roll-outs to stay bounded. By default DMD is
            free, and "opinf" goes by held-out error.
        refine: Whether to tune the fitted operators further, by gradients of the multi-step forecast error.
            The result is kept only if held-out error falls.
        client: A `dask.distributed.Client`, whose workers then read and reduce the chunks.
    """
    method = method or ("dmd" if model is None else "galerkin")
    needs = as_list(params), as_list(() if inputs is None else inputs)
    options = MethodOptions(method, model, cutoff, *needs, stable, refine, of_means=source == "mean")
    check_options(options)
    _check_size(rank, energy)
    on_cluster = client.as_current() if client else nullcontext()
    with on_cluster, open_groups(idata, source, time_dim, var_names) as stored:
        groups = with_omitted(stored, model)
        selection = (groups, "posterior" if source == "mean" else source, var_names, time_dim)
        projection = None
        if method == "galerkin" and model is not None:
            # POD and DMD don't wait for NumPyro to load.
            from ppl_rom.rom.galerkin.projection import Projection

            projection = Projection(model, *selection)
        draws = projection.draws if projection else read_draws(*selection)
        clock = Clock.of_draws(draws)
        _check_times(draws, clock, method)
        if inputs is None and "inputs" in ROM_METHODS[method].options:
            _warn_of_ignored_inputs(groups, draws, method)
        chosen = make_method(options, groups, draws, projection)

        quality = experiment_figures(groups, draws, posterior=source in ("posterior", "particles", "mean"))
        draws = mean_trajectories(draws, client) if source == "mean" else draws
        subspace = span(draws, center, scales, inner_product, client)
        fit = fit_rom(chosen, subspace, rank, energy)
    figures = xr.Dataset(fit.figures | quality, attrs={"method": method, "source": source})
    return ROM(subspace.snapshots.layout, fit.basis, fit.dynamics, clock, Summary(figures), fit.errors)


def _check_size(rank: int | None, energy: float | None) -> None:
    """Raise ValueError unless at most one of `rank` and `energy` is given, and it is in range."""
    if rank is not None and energy is not None:
        raise ValueError("Give rank or energy, not both.")
    if rank is not None and (not isinstance(rank, Integral) or rank < 1):
        raise ValueError(
            f"rank must be a positive integer, not {rank!r}. For a share of variance, use energy=."
        )
    if energy is not None and not (isinstance(energy, Real) and 0 < energy <= 1):
        raise ValueError(f"energy is a share of the variance, so in (0, 1]; not {energy!r}.")


def _warn_of_ignored_inputs(groups: Groups, draws: Trajectories, method: str) -> None:
    """Warn if the program has arguments that vary in time, which the fitted dynamics won't depend on."""
    if names := list(varying_arguments(groups, draws)):
        warnings.warn(
            f"The program's arguments {names} vary along time, and method={method!r} ignores them. If they "
            f"drive the state, its forecasts will be wrong: pass inputs={names}. If not, pass inputs=[].",
            stacklevel=3,
        )


def _check_times(draws: Trajectories, clock: Clock, method: str) -> None:
    """Raise ValueError unless the times suit the method: even to learn dynamics, in order for Galerkin."""
    if method == "pod":
        return
    levels = list(draws.group.get_index(draws.time_dim).names)
    if len(levels) > 1 and any(name in BATCH_DIMS or means_experiment(name) for name in levels):
        raise ValueError(
            f"{clock.dim!r} stacks {levels}, so it runs from one trajectory into the next. Use "
            f".unstack({clock.dim!r})."
        )
    if method == "galerkin":
        for labels in draws.clocks:
            clock.require_order(labels, "the draws")
    elif draws.lengths.max() < 2:
        raise ValueError(
            f"method={method!r} needs two or more times, and {clock.dim!r} has one. Use method='pod'."
        )
    else:
        clock.require_even_steps(draws.clocks)
