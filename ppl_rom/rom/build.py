"""`build_rom`: from draws to a reduced model."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.results.quality import experiment_figures
from ppl_rom.results.read import Draws, open_groups, read_draws
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.clock import Clock, require_even_steps
from ppl_rom.rom.cutoff import settle_cutoff
from ppl_rom.rom.dmd import fit_dmd
from ppl_rom.rom.geometry import measure
from ppl_rom.rom.linear import LinearDynamics
from ppl_rom.rom.model import ROM, Dynamics
from ppl_rom.rom.pod import choose_rank
from ppl_rom.rom.snapshots import Snapshots, mean_trajectories
from ppl_rom.rom.subspace import Subspace
from ppl_rom.rom.summary import Summary

METHODS = ("dmd", "galerkin", "pod")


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
) -> ROM:
    """Fit a reduced model to weighted trajectories, with every experiment counting equally.

    Args:
        idata: InferenceData, a DataTree or a netCDF path; or a DataArray or Dataset of trajectories, in which
            the dims "chain", "draw" and "experiment" count trajectories.
        rank: The number of modes. Above the draws' numerical rank it is cut to that, with a warning.
        energy: Instead of `rank`, the share of the variance to capture. With neither, the rank is the least
            that misses under 0.1% of the variance about the mean, up to 200.
        method: "dmd" (the default), "galerkin" (the default with `model`) or "pod" (the basis alone).
        model: The NumPyro program that was sampled; Galerkin projects the step of its scan.
        var_names: The variables that make up the state. By default, the one that is the trajectory.
        source: A group's name, or "mean" for each experiment's posterior mean.
        time_dim: The time dimension, if it has another name than "time" and holds no dates.
        center: Whether to reduce the departures from the mean snapshot.
        scales: Each variable's typical size. Of several variables, one left out gets its standard deviation.
        inner_product: Cell weights such as areas, or a (sparse) mass matrix; or a dict of them by variable.
        cutoff: DMD ignores singular values of the snapshots below this share of the largest. By default it is
            chosen on held-out experiments. Zero gives the paper's closed form.
    """
    method = _checked_method(method, model, cutoff)
    _check_size(rank, energy)
    with open_groups(idata) as groups:
        selection = (groups, "posterior" if source == "mean" else source, var_names, time_dim)
        projection = None
        if method == "galerkin" and model is not None:
            from ppl_rom.rom.projection import Projection  # POD and DMD don't wait for NumPyro to load

            projection = Projection(model, *selection)
        draws = projection.draws if projection else read_draws(*selection)
        quality = experiment_figures(groups, draws, posterior=source in ("posterior", "particles", "mean"))
        clock = Clock.of(draws.group[draws.time_dim][: draws.lengths.max()])
        if method == "dmd":
            _check_times(draws)
        if source == "mean":
            draws = mean_trajectories(draws)
        snapshots = Snapshots(draws)
        snapshots.geometry = measure(snapshots, center, scales, inner_product)
        subspace = Subspace(snapshots)
        rank = choose_rank(subspace, rank, energy)

        dynamics: Dynamics | None = None
        fit = fit_dmd(subspace, rank, settle_cutoff(subspace, rank, cutoff)) if method == "dmd" else None
        axes = fit.basis if fit else np.eye(rank, subspace.size)
        basis, assessment = Basis.spanning(subspace, axes), Assessment(subspace, axes)
        figures = assessment.basis_figures() | quality
        if fit:
            dynamics = LinearDynamics(basis, snapshots.geometry.functionals(subspace.lift(fit.reader)))
            figures |= assessment.dmd_figures(fit)
        if projection:
            dynamics, rollout = projection.finish(basis, assessment)
            figures |= rollout
    summary = Summary(xr.Dataset(figures, attrs={"method": method, "source": source}))
    return ROM(snapshots.layout, basis, dynamics, clock, summary)


def _checked_method(method: str | None, model: Callable | None, cutoff: float | None) -> str:
    method = method or ("dmd" if model is None else "galerkin")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
    if method == "galerkin" and model is None:
        raise ValueError("method='galerkin' projects the program's own step: pass the program as model=.")
    if cutoff is not None and method != "dmd":
        raise ValueError(f"cutoff belongs to method='dmd', not {method!r}.")
    if cutoff is not None and not (isinstance(cutoff, Real) and 0 <= cutoff < 1):
        raise ValueError(f"cutoff is relative to the largest singular value, so in [0, 1); not {cutoff!r}.")
    return method


def _check_size(rank: int | None, energy: float | None) -> None:
    if rank is not None and energy is not None:
        raise ValueError("Give rank or energy, not both.")
    if rank is not None and (not isinstance(rank, Integral) or rank < 1):
        raise ValueError(
            f"rank must be a positive integer, not {rank!r}. For a share of variance, use energy=."
        )
    if energy is not None and not (isinstance(energy, Real) and 0 < energy <= 1):
        raise ValueError(f"energy is a share of the variance, so in (0, 1]; not {energy!r}.")


def _check_times(draws: Draws) -> None:
    if draws.lengths.max() < 2:
        raise ValueError(f"DMD needs two or more times, and {draws.time_dim!r} has one. Use method='pod'.")
    require_even_steps(draws.time_dim, draws.clocks)
