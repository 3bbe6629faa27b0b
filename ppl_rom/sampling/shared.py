"""Parameters that all experiments have in common: the experiments are sampled as one program."""

from collections.abc import Callable, Sequence
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppl_rom.data.records import Records
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.results import layout
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Draws
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.types import PyTree


class Joint:
    """All experiments as one larger inference problem, for when they share parameters.

    Its posterior is proportional to p(shared) Πᵢ p(ownᵢ, yᵢ

    shared), where experiment i has the latents ownᵢ and the observations yᵢ.

    Attributes:
        index: (experiments, dim): where each experiment's coordinates are among the joint ones, which are the
            shared coordinates followed by each experiment's own.
        experiment: what a sampler is given.
    """

    def __init__(self, experiments: list[Experiment], names: Sequence[str], records: Records) -> None:
        self.parts, self.names, self.program = experiments, names, experiments[0].program
        is_shared = self.program.by_coordinate(lambda site: site.name in names)
        self._check(is_shared)
        count, common, own = len(experiments), is_shared.sum(), (~is_shared).sum()
        self.index = np.empty((count, self.program.dim), int)
        self.index[:, is_shared] = np.arange(common)
        self.index[:, ~is_shared] = common + np.arange(count * own).reshape(count, own)
        self.dim = common + count * own
        varying = {layout.EXPERIMENT} if records.lengths is None else {layout.EXPERIMENT, layout.TIME}
        self.split = {name for name, each in records.arrays.items() if varying & set(each.dims)}
        self.split.add(N_STEPS)
        data = {}
        for name, value in experiments[0].data.items():
            if name in self.split:
                value = np.stack([part.data[name] for part in experiments])
            data[f"_{name}"] = value  # the prefix keeps N_STEPS an ordinary argument
        # Residuals can't rule out a negative scale, which a latent that depends on others may get.
        independent = not any(site.dependent for site in self.program.latents)
        self.residuals = self.program.compiled.density.residuals if independent else None
        program = Program(self._model, {}, data)
        self.experiment = Experiment(program, data, data, program.shapes, "")

    def _model(self, **data: jax.Array) -> None:
        """Run the user's program on all experiments under `vmap`, as one NumPyro model.

        Its one latent is a flat vector of the shared coordinates, followed by each experiment's own.
        """
        data = {name.removeprefix("_"): value for name, value in data.items()}
        z = numpyro.sample("z", dist.Normal().expand([self.dim]).to_event(1))
        axes = ({name: 0 if name in self.split else None for name in data}, None)

        def each(fn: Callable[..., PyTree]) -> PyTree:
            return jax.vmap(fn, in_axes=(0, axes))(z[self.index], (data, self.program.constants))

        if self.residuals:  # as Gaussian residuals, the mode can be found by Gauss-Newton
            misfit = each(self.residuals)
            numpyro.sample("data", dist.Normal(misfit), obs=np.zeros(misfit.shape))
            return
        outputs = each(self.program.compiled.part("terms", "prior_terms"))
        repeated = sum(outputs["prior_terms"][name][1:].sum() for name in self.names)
        numpyro.factor("data", jnp.append(outputs["terms"], -repeated - standard_normal_log_density(z)))

    def part(self, draws: Draws) -> list[Draws]:
        """Split the joint draws into each experiment's own. The evidence is known only for all together."""
        z = draws.evaluate(self.experiment, draws.z)["values"]["z"].astype(np.float64)
        stats = dict(draws.stats)
        stats[layout.JOINT_EVIDENCE] = stats.pop(layout.LOG_EVIDENCE) + self._normaliser(z[:1])
        stats[layout.JOINT_EVIDENCE_ERROR] = stats.pop(layout.LOG_EVIDENCE_ERROR)
        parts = [Draws(z[:, index], stats, draws.draw_stats) for index in self.index]
        if draws.particles is not None:
            weighted = draws.evaluate(self.experiment, draws.particles)["values"]["z"]
            for part, index in zip(parts, self.index, strict=True):
                part.particles, part.log_weights = weighted[:, index], draws.log_weights
        return parts

    def _normaliser(self, z: np.ndarray) -> float:
        """Return the constant that the joint log evidence lacks when the likelihood is written as residuals.

        It is measured at one joint point `z`, (1, dim), against the experiments' own log densities.
        """
        if not self.residuals:
            return 0.0
        gap = standard_normal_log_density(z) - self.experiment.target.log_density(z)
        for part, index in zip(self.parts, self.index, strict=True):
            own = z[:, index]
            gap += part.target.log_density(own) - standard_normal_log_density(own)
        return gap.item()

    def _check(self, is_shared: np.ndarray) -> None:
        """Refuse to share anything but parameters whose prior is the same in every experiment."""
        program = self.program
        refuse_discrete(program.latents)
        parameters = [site.name for site in program.latents if not site.in_scan]
        if unknown := [name for name in self.names if name not in parameters]:
            raise ValueError(f"shared= names {unknown}, but the latents outside the scan are {parameters}.")
        if any(part.program is not program for part in self.parts):
            raise ValueError(
                "shared= needs one program for all experiments, but this model looks at its data's values or "
                "length. Pad the data with NaN, and use jax.numpy on it."
            )
        z, moved = np.random.default_rng(0).uniform(-0.5, 0.5, (2, program.dim))
        first = program.inspect(z, self.parts[0].data)
        others = [program.inspect(np.where(is_shared, z, moved), part.data) for part in self.parts]
        for name, key in product(self.names, ("values", "prior_terms")):
            expected = first[key][name]
            if not all(np.allclose(expected, other[key][name], atol=0) for other in others):
                raise ValueError(
                    f"The prior of {name!r} depends on a latent that isn't shared, or on data that differs "
                    "between experiments. Share that latent too, or give the prior fixed values."
                )
