"""Fingerprints that are the same in every process: a store, or a worker, knows a call by them."""

from typing import Any

from ppl_rom.program.digest import digests
from ppl_rom.program.jaxpr.fingerprint import exact
from ppl_rom.results.labels import Labels
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.sampling.plan import Plan

MODEL = "model (its code, its constants or the version of JAX)"


def identities(plan: Plan, labels: Labels) -> list[dict[str, Any]]:
    """For each experiment, what its results depend on. The keys name them in messages."""
    request, settings = plan.request, plan.request.settings
    common = {
        "precision": str(plan.experiments[0].program.dtype),
        "method=": request.method if isinstance(request.method, str) else plan.method,
        **{f"{name}=": int(getattr(settings, name)) for name in ("chains", "draws", "warmup", "particles")},
        "seed=": request.streams,
        "shared=": sorted(request.shared),
        "omit=": sorted(request.omit),
        "prior_draws=": int(request.prior_draws),
        "starting values": exact(settings.init),
        "data's size": exact([len(plan.experiments), labels.lengths]),
    }
    coords = {name: [coord.dims, coord.values, coord.attrs] for name, coord in labels.coords.items()}
    described = {"dims, coords or attrs": exact([labels.dims, labels.attrs, coords])}
    plain = {name: value for name, value in request.data.others.items() if isinstance(value, int | str)}
    data = [exact([plain, request.data.experiment(index)]) for index in range(len(plan.experiments))]
    if request.shared:  # each experiment's draws then depend on the data of all
        data = [exact(data)] * len(data)
    return [
        common | {"data": own, MODEL: model} | described
        for own, model in zip(data, model_digests(plan.experiments), strict=True)
    ]


def model_digests(experiments: list[Experiment]) -> list[dict[str, str]]:
    """What each experiment's program computes. See `digests`."""
    return digests([(experiment.program, experiment.data) for experiment in experiments])
