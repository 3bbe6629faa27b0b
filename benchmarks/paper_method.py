"""The sampler of Héas and Herzet, exactly as they describe it, for comparison with ours.

It is sequential importance sampling with the proposal of their footnote 7. That proposal uses y₁, and the
weights then use y₁ again without dividing by the proposal, so the draws are not from the posterior.
"""

import numpy as np
import xarray as xr

from ppl_rom.models.rayleigh_benard import Convection

PARTICLES = 40


def sample(
    problem: Convection, records: xr.Dataset, seed: int = 0, particles: int = PARTICLES
) -> xr.DataTree:
    """Weighted trajectories, in the groups that `build_rom` reads."""
    rng = np.random.default_rng(seed)
    noise = float(records.noise) if problem.noisy else 0.0
    modes = problem.modes.reshape(len(problem.modes), -1)
    cells = np.eye(modes.shape[1]).reshape(-1, *problem.modes.shape[1:])
    h = problem.observe(cells).reshape(len(cells), -1).T
    h_inverse, modes_inverse = np.linalg.pinv(h, rtol=1e-10), np.linalg.pinv(modes)

    experiments = []
    for y in records.y.values:
        drawn = problem.draw_parameters(rng, particles)
        first = problem.first_state(drawn["amplitudes"], drawn.get("stray")).reshape(particles, -1)
        # Footnote 7: (I - h†h) x₁ + h†(y₁ + w), projected on the span of the modes.
        perturbed = y[0].ravel() + noise * rng.standard_normal((particles, len(h)))
        drawn["amplitudes"] = (first + (perturbed - first @ h.T) @ h_inverse.T) @ modes_inverse
        if problem.in_slice:
            drawn["stray"][:] = 0
        drawn["x"] = problem.solve(problem.first_state(drawn["amplitudes"]), drawn.get("nu"))

        misfit = np.square(problem.observe(drawn["x"]) - y).reshape(particles, -1).sum(axis=1)
        # As the noise goes to zero, all the weight goes to the best particle.
        log_weights = -misfit / (2 * noise**2) if noise else np.where(misfit == misfit.min(), 0.0, -np.inf)
        sites = {name: (("draw", *records[name].dims[1:]), values) for name, values in drawn.items()}
        experiments.append(xr.Dataset({**sites, "log_weights": ("draw", log_weights)}))

    draws = xr.concat(experiments, "experiment").assign_coords(records.x.coords)
    return xr.DataTree.from_dict(
        {"particles": draws, "observed_data": records[["y"]], "constant_data": records[["noise"]]}
    )
