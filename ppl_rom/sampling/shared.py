"""Parameters that all experiments have in common: the experiments are sampled as one program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppl_rom.program.flat import Program
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.results import layout
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Draws
from ppl_rom.transport.gaussian import standard_normal_log_density


class Joint:
    """p(shared) Πᵢ p(ownᵢ, yᵢ | shared), over the shared coordinates followed by each experiment's own."""

    def __init__(self, experiments: list[Experiment], names: Sequence[str], split: Sequence[str]) -> None:
        """`split` names the arguments that differ between experiments."""
        self.parts, self.names, self.program = experiments, list(names), experiments[0].program
        self._check()
        is_shared = self.program.by_coordinate(lambda site: site.name in names)
        common, own = is_shared.sum(), (~is_shared).sum()
        self.index = np.empty(
            (len(experiments), self.program.dim), int
        )  # of each experiment's z in the whole
        self.index[:, is_shared] = np.arange(common)
        self.index[:, ~is_shared] = common + np.arange(len(experiments) * own).reshape(len(experiments), own)
        self.dim = common + len(experiments) * own
        self.split = set(split)
        data = {
            name: np.stack([part.data[name] for part in experiments]) if name in split else value
            for name, value in experiments[0].data.items()
        }
        # Residuals can't rule out a negative scale, which a latent that depends on others may get.
        independent = not any(site.dependent for site in self.program.latents)
        self.residuals = self.program.compiled.density.residuals if independent else None
        data = {f"_{name}": value for name, value in data.items()}  # or N_STEPS would be taken out
        program = Program(self._model, {}, data)
        self.experiment = Experiment(program, data, data, program.shapes, "")

    def _model(self, **data: Any) -> None:
        data = {name.removeprefix("_"): value for name, value in data.items()}
        z = numpyro.sample("z", dist.Normal().expand([self.dim]).to_event(1))
        axes = ({name: 0 if name in self.split else None for name in data}, None)

        def each(fn: Callable[..., Any]) -> Any:
            return jax.vmap(fn, in_axes=(0, axes))(z[self.index], (data, self.program.constants))

        if self.residuals:  # in this form the fit can be Gauss-Newton's
            misfit = each(self.residuals)
            numpyro.sample("data", dist.Normal(misfit), obs=np.zeros(misfit.shape))
            return
        outputs = each(self.program.compiled.part("terms", "prior_terms"))
        repeated = sum(outputs["prior_terms"][name][1:].sum() for name in self.names)
        numpyro.factor("data", jnp.append(outputs["terms"], -repeated - standard_normal_log_density(z)))

    def part(self, draws: Draws) -> list[Draws]:
        """Each experiment's share of the joint draws. Only their joint evidence is known."""
        sites = partial(draws.evaluate, self.experiment)
        z = sites(draws.z)["values"]["z"].astype(np.float64)
        weighted = None if draws.particles is None else sites(draws.particles)["values"]["z"]
        stats = dict(draws.stats)
        stats[layout.JOINT_EVIDENCE] = stats.pop(layout.LOG_EVIDENCE) + self._normaliser(z[:1])
        stats[layout.JOINT_EVIDENCE_ERROR] = stats.pop(layout.LOG_EVIDENCE_ERROR)
        return [
            Draws(
                z[:, index],
                stats,
                draws.draw_stats,
                None if weighted is None else weighted[:, index],
                draws.log_weights,
            )
            for index in self.index
        ]

    def _normaliser(self, z: np.ndarray) -> float:
        """The constant that writing the likelihood as residuals leaves out."""
        if not self.residuals:
            return 0.0
        likelihood = sum(
            part.target.log_density(z[:, index]) - standard_normal_log_density(z[:, index])
            for part, index in zip(self.parts, self.index, strict=True)
        )
        return (likelihood + standard_normal_log_density(z) - self.experiment.target.log_density(z)).item()

    def _check(self) -> None:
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
        z = np.random.default_rng(0).uniform(-0.5, 0.5, (2, program.dim))
        z[1] = np.where(program.by_coordinate(lambda site: site.name in self.names), z[0], z[1])
        first, *others = [
            program.inspect(z[min(index, 1)], part.data)
            for index, part in enumerate([*self.parts[:1], *self.parts])
        ]
        for name in self.names:
            if not all(
                np.allclose(first[key][name], other[key][name], atol=0)
                for other in others
                for key in ("values", "prior_terms")
            ):
                raise ValueError(
                    f"The prior of {name!r} depends on a latent that isn't shared, or on data that differs "
                    "between experiments. Share that latent too, or give the prior fixed values."
                )
