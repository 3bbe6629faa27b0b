"""Fingerprints of a call to `sample`, by which a store or a worker in another process recognises it."""

from ppl_rom.program.digest import digests
from ppl_rom.program.jaxpr.fingerprint import exact
from ppl_rom.results.labels import Labels
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.sampling.plan import Plan

MODEL = "model (its code, its constants or the version of JAX)"


def identities(plan: Plan, labels: Labels) -> list[dict[str, object]]:
    """Describe, for each experiment, all that its results depend on: settings, seed, data and model.

    A store compares these to tell whether a call may resume it. The keys are worded for its error messages.
    """
    common = {
        "precision": str(plan.experiments[0].program.dtype),
        "method=": plan.method if isinstance(plan.method, str) else plan.first_method,
        **{f"{k}=": int(getattr(plan.settings, k)) for k in ("chains", "draws", "warmup", "particles")},
        "seed=": plan.streams,
        "shared=": sorted(plan.shared),
        "omit=": sorted(plan.omit),
        "prior_draws=": int(plan.prior_draws),
        "starting values": exact(plan.settings.init),
        "data's size": exact([len(plan.experiments), labels.lengths]),
    }
    coords = {name: [coord.dims, coord.values, coord.attrs] for name, coord in labels.coords.items()}
    described = {"dims, coords or attrs": exact([labels.dims, labels.attrs, coords])}
    plain = {name: value for name, value in plan.data.others.items() if isinstance(value, int | str)}
    data = [exact([plain, plan.data.experiment(index)]) for index in range(len(plan.experiments))]
    if plan.shared:  # each experiment's draws then depend on the data of all
        data = [exact(data)] * len(data)
    pairs = zip(data, model_digests(plan.experiments), strict=True)
    return [common | {"data": own, MODEL: model} | described for own, model in pairs]


def model_digests(experiments: list[Experiment]) -> list[dict[str, str]]:
    """Give the fingerprints of what each experiment's program computes."""
    return digests([(experiment.program, experiment.data) for experiment in experiments])
