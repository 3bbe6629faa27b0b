"""``method="nuts"``: NumPyro's No-U-Turn Sampler, on the program as the user parametrised it."""

from dataclasses import replace

from ppl_rom.samplers.checks.precision import check_resolution_above
from ppl_rom.samplers.evidence import evidence_from_draws
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.chains import run_chains
from ppl_rom.samplers.mcmc.transitions import MarkovKernel
from ppl_rom.samplers.modes import find_starts


def sample_nuts(job: Job) -> Draws:
    """Run NUTS chains from prior draws or the user's `init`, and estimate the evidence by bridge sampling."""
    experiment = job.experiment.recentred()
    job, target, program = replace(job, experiment=experiment), experiment.target, experiment.program
    if not target.differentiable:
        raise ValueError("NUTS needs gradients, and JAX can't differentiate this model. Use method='smc'.")
    nuts = MarkovKernel(program.compiled.outputs, "nuts", job.settings.warmup)
    starts = find_starts(job, target, job.settings.chains)
    check_resolution_above(experiment, starts[0])
    draws = run_chains(job, nuts, starts, target.args)
    draws.stats |= evidence_from_draws(job, draws.z)
    return replace(draws, sites=lambda z: program.evaluate(z, experiment.data))
