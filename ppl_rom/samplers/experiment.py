"""One experiment's data with its program, and the checks of that data that samplers share."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from ppl_rom.program.agreement import check_agreement
from ppl_rom.program.flat import Program
from ppl_rom.program.likelihood.missing import check_gaps
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.running import exclusive
from ppl_rom.program.sites import Site
from ppl_rom.program.statespace import StateSpace
from ppl_rom.transport.target import Target
from ppl_rom.types import Arrays, PyTree

_SLICE_BYTES = 2**26  # of the sites that are computed at a time


@dataclass(frozen=True)
class Experiment:
    """One experiment's data, with the program that gives its posterior."""

    program: Program
    data: Arrays  # what the program takes; padded along time if the program is shared
    arguments: Mapping[str, PyTree]  # what the model takes, as the user gave it
    shapes: dict[str, tuple[int, ...]]  # of each site's value at this experiment's own length
    where: str  # words that place a message, such as " in experiment 'b'"

    @cached_property
    def target(self) -> Target:
        """The joint density of the latents' coordinates and this experiment's data."""
        return self.program.target(self.data)

    @cached_property
    def observations(self) -> Arrays:
        """The observed values by site name, without padding. Those that depend on latents are left out."""
        return self.crop(self.program.observations(self.data))

    @exclusive
    def state_space(self) -> StateSpace:
        """Return the program as a state-space model, or raise NotMarkovError to say why it isn't one.

        The analysis is made once for all experiments that share the program.
        """
        space = self.program.derived.once("state space", self._chain_or_reason)
        if isinstance(space, str):
            raise NotMarkovError(space)
        return space

    def noisy_space(self) -> StateSpace:
        """Return the program as a state-space model with process noise, or raise NotMarkovError."""
        if not (space := self.state_space()).noise_dim:
            raise NotMarkovError("its steps draw no noise")
        return space

    def _chain_or_reason(self) -> StateSpace | str:
        """Build and check the program's state-space form, or return the reason why it has none."""
        try:
            space = StateSpace(self.program, self.data)
            if space.noise_dim:  # Samplers evaluate single steps only if those draw noise.
                check_agreement(self.program, space, self.data)
        except NotMarkovError as reason:
            return str(reason)
        return space

    def recentred(self) -> "Experiment":
        """Return the same experiment, with its program in the centred parametrisation of its latents."""
        return replace(self, program=self.program.recentred(self.data))

    def crop(self, values: Mapping[str, np.ndarray], leading: int = 0) -> Arrays:
        """Drop the padding from site values, or pointwise densities, that have `leading` extra axes."""
        cropped = {}
        for name, value in values.items():
            sizes = zip(self.shapes[name], self.program.shapes[name], strict=True)
            ends = [None] * leading + [own if own != padded else None for own, padded in sizes]
            cropped[name] = value[tuple(map(slice, ends[: value.ndim]))]
        return cropped


def idle_latents(experiments: list[Experiment]) -> set[str]:
    """Return the keys of the latents whose masked entries no other density depends on, as in a padded series.

    NumPyro leaves such entries flat, and the posterior without an integral.
    """
    keys = defaultdict(set)  # by whether their masked entries matter
    for experiment in experiments:
        for site in experiment.program.latents:
            if site.masked:
                keys[_masked_entries_matter(experiment, site)].add(site.key)
    return keys[False] - keys[True]


def _masked_entries_matter(experiment: Experiment, site: Site) -> bool | None:
    """Tell whether moving a latent's masked entries, near or far, changes any density. None if unclear."""
    program, rng = experiment.program, np.random.default_rng(0)
    indices, answer = program.split(np.arange(program.dim))[site.name], None

    def densities(z: np.ndarray) -> Arrays:
        outputs = program.inspect(z, experiment.data)
        return outputs["log_prior"] | outputs["log_likelihood"]

    for distance in 10.0 ** np.arange(8):
        z = rng.normal(0, 0.5, program.dim)
        before = densities(z)
        masked = before[site.name] == 0
        if masked.shape != indices.shape[: masked.ndim] or not masked.any():
            return None
        z[indices[masked]] += rng.normal(0, distance, indices[masked].shape)
        after = densities(z)
        if not all(np.array_equal(before[name], after[name], equal_nan=True) for name in before):
            return True
        if all(np.isfinite(terms).all() for terms in before.values()):
            answer = False
    return answer


def check_observations(experiment: Experiment) -> None:
    """Refuse infinite readings, and partly missing vectors whose distribution can't be marginalised."""
    for site in experiment.program.sites_of("observed"):
        if (value := experiment.observations.get(site.name)) is None:
            continue
        if np.isinf(value).any():
            raise ValueError(
                f"Site {site.name!r} is given infinite data{experiment.where}, first at index "
                f"{tuple(np.argwhere(np.isinf(value))[0].tolist())}. Mark missing readings with NaN."
            )
        check_gaps(site.name, site.indivisible, value)


def spoiling_argument(experiment: Experiment, candidates: Arrays) -> str | None:
    """Name the model argument whose NaN entries make the likelihood NaN, or return None if none does.

    One of the `candidates` is blamed if, with the NaN of all the others filled in, the likelihood is NaN at
    each of 16 random points, and filling in its own NaN mends that.
    """
    filled = {}
    for name, value in candidates.items():
        if (gaps := np.isnan(value)).any():
            typical = 1 if gaps.all() else np.nanmean(value)
            filled[name] = np.where(gaps, typical, value)

    def spoiled(replaced: Arrays) -> bool:
        z = np.random.default_rng(0).standard_normal((16, experiment.program.dim))
        terms = experiment.program.evaluate(z, experiment.data | replaced)["log_likelihood"]
        by_point = (each.reshape(len(z), -1) for each in terms.values())
        return any(np.isnan(each).any(axis=1).all() for each in by_point)

    if not filled or not spoiled({}) or spoiled(filled):
        return None
    return next((name for name in filled if spoiled(filled | {name: candidates[name]})), None)


def zero_density_error(experiment: Experiment, tried: np.ndarray) -> ValueError:
    """Return an error that says which site rules out the points `tried`, all of which have zero density."""
    terms = experiment.program.evaluate(tried[:16], experiment.data)["log_likelihood"]
    sites = [name for name, values in terms.items() if not np.isfinite(values).all()]
    cause = f"The likelihood of {', '.join(map(repr, sites))}" if sites else "The prior density"
    problem = f"{cause} is zero or NaN at all {len(tried)} points tried{experiment.where}."
    if suspect := spoiling_argument(experiment, experiment.data):
        return ValueError(
            f"{problem} {suspect!r} holds NaN, which means 'missing' only in obs= data without a latent "
            "mixed in. To use a reading that has gaps, use the value that numpyro.sample returns for it."
        )
    advice = (
        "Check that the data lies in its distribution's support, that scales are positive, and that the "
        "simulator stays finite; or give a feasible start with init=."
    )
    if experiment.program.dtype == np.float32:
        advice += " If a matrix is nearly singular, as with a tiny jitter, call numpyro.enable_x64() first."
    return ValueError(f"{problem} {advice}")


def bytes_per_draw(experiment: Experiment, omit: Collection[str] = ()) -> int:
    """Return the size of one draw's sites, less those to `omit`, with its pointwise log-likelihood."""
    sites = [site for site in experiment.program.sites_of("latent", "deterministic") if site.name not in omit]
    pointwise = experiment.program.graph.shapes["log_likelihood"].values()
    return sum(prod(item.shape) * item.dtype.itemsize for item in (*sites, *pointwise))


def draws_per_slice(experiment: Experiment) -> int:
    """Return how many draws' site values to compute at a time, so that they take about 64 MB at most.

    It is a power of two, like the batch sizes that are compiled, and at least 8.
    """
    return 2 ** int(np.log2(max(_SLICE_BYTES / bytes_per_draw(experiment), 8)))
