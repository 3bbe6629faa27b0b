"""`posterior_predictive`: simulate new observations from each posterior or prior draw."""

from collections.abc import Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.memory import require_memory
from ppl_rom.results import layout
from ppl_rom.results.layout import EXPERIMENT
from ppl_rom.results.read import Groups, for_draws, open_groups
from ppl_rom.results.replay import LOG_LIKELIHOOD
from ppl_rom.results.rerun import Rerun
from ppl_rom.results.write import as_inference_data, padded
from ppl_rom.sampling.plan import seed_sequence
from ppl_rom.types import FilePath, InferenceData, Model, Seed

_MOST_STRAYS = 0.005  # the share of an experiment's draws that may not be reproduced


def posterior_predictive(
    model: Model,
    idata: InferenceData | FilePath,
    *,
    var_names: str | Sequence[str] | None = None,
    source: str = "posterior",
    seed: Seed = 0,
) -> InferenceData:
    """Draw the observations anew for each draw, noise included, and at the missing points too.

    Args:
        model: the program that was sampled. An observed site returns the new value to it.
        idata: what `sample` returned, or its path. To predict from fewer draws, select them first.
        var_names: the observed sites to draw. By default, all in ``observed_data``.
        source: "posterior", or "prior" for the prior predictive.
        seed: an integer or a JAX key.

    Returns:
        InferenceData with the groups of `idata`, and ``posterior_predictive`` (or ``prior_predictive``) with
        dims ``(chain, draw, [experiment], ...)``. It is NaN only past the end of a shorter experiment.

    Raises:
        ValueError: if `model`, on the stored data, doesn't give the posterior draws their log-likelihood.
    """
    streams = seed_sequence(seed)
    with open_groups(idata, source) as groups:
        if source not in ("posterior", "prior") or not {source, "observed_data"} <= set(groups):
            raise ValueError(
                f"source={source!r} must be 'posterior' or 'prior', and the results need that group and "
                f"'observed_data'; they have {sorted(groups)}. For prior draws, sample with prior_draws=."
            )
        group, observed = groups[source], groups["observed_data"]
        names = [var_names] if isinstance(var_names, str) else list(var_names or map(str, observed))
        if not set(names) <= set(observed):
            raise ValueError(f"var_names={var_names!r} must be among the observed sites {list(observed)}.")
        rerun = Rerun(model, groups, group, names, replicate=True)
        split = {EXPERIMENT: group.sizes[EXPERIMENT]} if EXPERIMENT in group.dims else {}
        own = {name: observed[name].isel({EXPERIMENT: 0}, missing_dims="ignore").sizes for name in names}
        sizes = {name: {**split, **rerun.sizes, **own[name]} for name in names}
        require_memory(
            sum(prod(each.values()) for each in sizes.values()) * jnp.result_type(float).itemsize,
            f"Predictions of {names}",
            "Select fewer draws first, such as idata.isel(draw=slice(100)).",
        )
        _check_program(model, groups)
        stacks: dict[str, np.ndarray] = {}
        for experiment in range(split.get(EXPERIMENT, 1)):
            # The last entry parts these streams from those that sampled, should the seeds be equal.
            rng = np.random.default_rng([*streams, experiment, 1])
            for name, values in rerun.draws(experiment, {}, rng).items():
                shape = (len(values), *own[name].values())
                if name not in stacks:
                    dtype = np.result_type(values, np.float32) if any(rerun.padding) else values.dtype
                    stacks[name] = np.empty((split.get(EXPERIMENT, 1), *shape), dtype)
                stacks[name][experiment] = padded(values, shape)
        variables = {}
        for name, values in stacks.items():
            attrs = {
                k: v for k, v in observed[name].attrs.items() if k not in (layout.ARGUMENT, layout.STATIC)
            }
            variable = xr.Variable(tuple(sizes[name]), values.reshape(*sizes[name].values()), attrs)
            variables[name] = variable.transpose(*rerun.sizes, ...)
        dims = {dim for variable in variables.values() for dim in variable.dims}
        coords = {dim: each[dim] for each in (observed, group) for dim in dims if dim in each.coords}
        return as_inference_data(
            {**groups, f"{source}_predictive": xr.Dataset(variables, coords, group.attrs)}
        )


def _check_program(model: Model, groups: Groups) -> None:
    """Raise ValueError unless `model` gives the posterior draws the log-likelihood that was stored.

    Another program, other data or rounding under chaos would run without error, and predict something else.
    """
    stats, group = groups.get("sample_stats", xr.Dataset()), groups.get("posterior")
    if group is None or layout.TOTAL_LOG_LIKELIHOOD not in stats:
        return
    totals = for_draws(stats[layout.TOTAL_LOG_LIKELIHOOD], group)
    rerun = Rerun(model, groups, group, [LOG_LIKELIHOOD])
    if set(totals.dims) - {EXPERIMENT} != set(rerun.sizes):
        return
    for experiment in range(group.sizes.get(EXPERIMENT, 1)):
        stored = totals.isel({EXPERIMENT: experiment}, missing_dims="ignore").transpose(*rerun.sizes)
        found = rerun.draws(experiment, {})[LOG_LIKELIHOOD]
        # Sharp observations magnify rounding, so this asks only that a draw fits about as it did.
        strays = ~np.isclose(found, stored.values.ravel(), rtol=1e-3, atol=0.25)
        if strays.mean() > _MOST_STRAYS:
            raise ValueError(
                f"This model gives {strays.mean():.0%} of the draws of experiment number {experiment} "
                "another log-likelihood than they were sampled with. Pass the same program, with any "
                "arguments that aren't arrays, numbers or strings bound by functools.partial, and keep the "
                "results' data and time axis whole. If chaos amplifies rounding, sample the state itself at "
                "each step, not its noise, or use float64."
            )
