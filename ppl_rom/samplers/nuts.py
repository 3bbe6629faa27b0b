"""NumPyro's NUTS on the program as the user wrote it, with the evidence by bridge sampling."""

from dataclasses import replace

from ppl_rom.samplers.checks.precision import check_resolution_above
from ppl_rom.samplers.evidence import evidence_from_draws
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.chains import run_chains
from ppl_rom.samplers.mcmc.transitions import transition
from ppl_rom.samplers.modes import find_starts


def sample_nuts(job: Job) -> Draws:
    experiment = job.experiment.recentred()
    job, target, program = replace(job, experiment=experiment), experiment.target, experiment.program
    if not target.differentiable:
        raise ValueError("NUTS needs gradients, and JAX can't differentiate this model. Use method='smc'.")
    nuts = transition(program, program.compiled.outputs, "nuts", job.settings.warmup, record=False)
    starts = find_starts(job, target, job.settings.chains)
    check_resolution_above(experiment, starts[0])
    draws = run_chains(job, nuts, starts, target.args)
    draws.stats |= evidence_from_draws(job, target, draws.z)
    draws.sites = lambda z: program.evaluate(z, experiment.data)
    return draws
