"""Random programs, read flat, centred, as a Markov chain and by particles, against NumPyro's `log_density`.

NumPyro judges the same program with its scans written as Python loops and its gaps cut out, since only there
does it enforce supports. Set PPL_ROM_EXAMPLES for a longer search.
"""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace

N = 3  # steps, sub-steps and components alike, so that axes which get mixed up still fit
ROOT = np.array([[1.0, 0, 0], [0.5, 0.8, 0], [-0.3, 0.4, 0.7]])
SERIES = np.array([0.3, -0.2, 0.4])
KEPT = np.array([True, False, True])


class Bare(dist.Distribution):
    """A user's own: it declares neither a support nor its parameters."""

    def __init__(self, loc):
        self.loc = loc
        super().__init__(jnp.shape(loc))

    def log_prob(self, value):
        return -((value - self.loc) ** 4)


def shifted(base, m, s):
    return dist.TransformedDistribution(base.expand(jnp.shape(m)), AffineTransform(m - 1, s))


def mixture(m, s):
    parts = [dist.Uniform(m - s, m + s), dist.Uniform(m - 2 * s, m + 2 * s)]
    return dist.MixtureGeneral(dist.Categorical(np.array([0.3, 0.7])), parts, support=dist.constraints.real)


# Each takes a location, and a number that is valid only while positive.
LATENTS = {
    "normal": dist.Normal,
    "uniform": lambda m, s: dist.Uniform(m - 1, m + 1),
    "student": partial(dist.StudentT, 4.0),
    "laplace": dist.Laplace,
    "lognormal": lambda m, s: dist.LogNormal(m - 1, s),
    "gamma": lambda m, s: dist.Gamma(s, jnp.exp(m)),
    "beta": lambda m, s: dist.Beta(s, jnp.exp(m)),
    "above": lambda m, s: dist.TruncatedNormal(0.0, s, low=m - 1),
    "between": lambda m, s: dist.TruncatedNormal(m, s, low=-2.0, high=m + 1),
    "pareto": lambda m, s: dist.Pareto(0.3 * jnp.exp(m), 3 * s),
    "shifted": lambda m, s: shifted(dist.Exponential(s), m, 0.7),
    "moved box": lambda m, s: shifted(dist.Uniform(0.0, 1.0), m, 2.3),
}
VECTORS = {
    "root": lambda m, s: dist.MultivariateNormal(m, scale_tril=ROOT * jnp.exp(s - 1)),
    "covariance": lambda m, s: dist.MultivariateNormal(m, s * ROOT @ ROOT.T),
    "precision": lambda m, s: dist.MultivariateNormal(m, precision_matrix=s * ROOT @ ROOT.T),
    "low rank": lambda m, s: dist.LowRankMultivariateNormal(m, ROOT[:, :2], s * jnp.ones(N)),
}
COUNTS = {
    "poisson": lambda m, s: dist.Poisson(s * jnp.exp(m)),
    "bernoulli": lambda m, s: dist.Bernoulli(s * jax.nn.sigmoid(m) / 3),
    "inflated": lambda m, s: dist.ZeroInflatedPoisson(0.2, s * jnp.exp(m)),
}
ONLY_READ = {
    "ceiling": lambda m, s: dist.Uniform(0.0, m + 1),
    "mixture": mixture,
    "bare": lambda m, s: Bare(m),
}
FAMILIES = LATENTS | VECTORS | COUNTS | ONLY_READ


@dataclass(frozen=True)
class Recipe:
    loops: int  # how deep the scans nest
    grouping: str
    latent: str
    on_latent: str
    reading: str
    on_reading: str
    gaps: bool
    feeds: bool  # whether the next step uses the reading
    around: str
    risky: bool  # whether a parameter can leave its range
    rebuilt: bool  # whether distributions pass through `jax.tree.map`
    validation: bool
    seed: int


@st.composite
def recipes(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    loops, grouping = pick(1, 2, 1, 0), pick("plate", "event", "scalar")
    vectors = VECTORS if grouping == "event" else {}
    latent, reading = pick(*LATENTS, *vectors), pick(*LATENTS, *ONLY_READ, *COUNTS, *vectors, *vectors)
    on_latent = pick("", "factor", "mask", "scale", "scope", "cond", "reparam")
    on_latent = "" if on_latent == "reparam" and latent not in ("normal", "laplace") else on_latent
    drawable = reading in LATENTS
    on_reading = pick("", "mask", "scale", *["obs_mask"] * drawable)
    around = pick("", "seed", "substitute", "condition", "do", "scale", "mask", "scope")
    gaps = on_reading != "obs_mask" and pick(True, False)
    unmasked = "mask" not in (on_latent, on_reading, around)
    feeds, risky = (drawable or not gaps) and pick(True, False), unmasked and pick(False, True)
    flags = pick(False, True), pick(True, False), draw(st.integers(0, 99))
    return Recipe(loops, grouping, latent, on_latent, reading, on_reading, gaps, feeds, around, risky, *flags)


def make_data(recipe):
    rng = np.random.default_rng(recipe.seed)
    shape = (N,) if recipe.grouping == "scalar" else (N, N)
    y = rng.integers(2, size=shape) * 1.0 if recipe.reading in COUNTS else rng.uniform(0.45, 0.9, shape)
    seen = rng.uniform(size=shape) < 0.6
    seen.flat[0], seen.flat[-2] = True, False
    whole = seen[:, 0] if recipe.grouping == "event" else seen
    return {"y": np.where(seen, y, np.nan) if recipe.gaps else y, "seen": whole}


def observe_without_gaps(fn, y, feeds):
    """What a gap means, in NumPyro's own terms."""
    seen = ~np.isnan(y)
    if isinstance(fn, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        if seen.any():
            part = dist.MultivariateNormal(fn.loc[seen], fn.covariance_matrix[np.ix_(seen, seen)])
            numpyro.sample("y", part, obs=y[seen])
        return y
    cells = fn.base_dist if fn.event_dim else fn
    numpyro.sample("y", cells.mask(np.asarray(seen)).to_event(fn.event_dim), obs=jnp.nan_to_num(y))
    if not feeds:
        return y
    unseen = np.asarray(~seen.any() if fn.event_dim else ~seen)
    return jnp.where(seen, y, numpyro.sample("y_unobserved", fn.mask(unseen)))


def write(recipe, unrolled):
    """The program; if `unrolled`, with the step t of a site "x" named "t:x"."""
    shape = () if recipe.grouping == "scalar" else (N,)

    def loop(step, carry, xs, inner=False):
        if not unrolled:
            return scan(step, carry, xs, length=N)[0]
        for t in range(N):
            with ExitStack() as stack:
                stack.enter_context(handlers.scope(prefix=str(t), divider=":"))
                if not inner and recipe.around == "mask":
                    stack.enter_context(handlers.mask(mask=KEPT[t]))
                if not inner and recipe.around == "condition":
                    stack.enter_context(handlers.condition(data={"drift": SERIES[t]}))
                carry, _ = step(carry, jax.tree.map(lambda leaf, t=t: leaf[t], xs))
        return carry

    def law(family, m, s):
        fn = FAMILIES[family](m, s)
        if unrolled and family == "bare":  # NumPyro can't mask it otherwise
            fn._support = dist.constraints.real
        fn = fn.to_event(1) if recipe.grouping == "event" and family not in VECTORS else fn
        return (
            jax.tree.map(lambda leaf: leaf, fn)
            if recipe.rebuilt and not unrolled and family != "bare"
            else fn
        )

    def context(kind, mask):
        choices = {
            "mask": lambda: handlers.mask(mask=mask),
            "scale": lambda: handlers.scale(scale=0.7),
            "scope": lambda: handlers.scope(prefix="part"),
            "reparam": lambda: handlers.reparam(config={"x": LocScaleReparam(0)}),
        }
        return choices.get(kind, nullcontext)()

    def plate():
        return numpyro.plate("cells", N) if recipe.grouping == "plate" else nullcontext()

    def move(s, seen, x, _):
        def draw(sign, _=None):
            with plate(), context(recipe.on_latent, seen):
                fn = law(recipe.latent, sign * 0.4 * jnp.tanh(x), s)
                new = numpyro.sample("x", fn.mask(False) if recipe.on_latent == "factor" else fn)
                if recipe.on_latent == "factor":
                    numpyro.factor("pull", -((new - x) ** 2).sum(-1 if fn.event_dim else ()))
                return new

        if recipe.on_latent != "cond":
            return draw(1.0), None
        if unrolled:
            return draw(1.0 if x.sum() > 0 else -1.0), None
        return cond(x.sum() > 0, partial(draw, 1.0), partial(draw, -1.0), None), None

    def step(s, x, row):
        y, seen = row
        x += numpyro.sample("drift", dist.Normal(0, 0.3))
        advance = partial(move, s, seen)
        x = loop(advance, x, None, inner=True) if recipe.loops == 2 else advance(x, None)[0]
        with plate(), context(recipe.on_reading, seen):
            fn = law(recipe.reading, 0.4 * jnp.tanh(x), s)
            if unrolled and recipe.gaps:
                y = observe_without_gaps(fn, y, recipe.feeds and recipe.loops)
            else:
                y = numpyro.sample("y", fn, obs=y, obs_mask=seen if recipe.on_reading == "obs_mask" else None)
        return x - y if recipe.feeds else x, None

    def model(y, seen):
        a = numpyro.sample("a", dist.Normal())
        s = 0.7 + 0.8 * jnp.tanh(a) if recipe.risky else 1 + 0.3 * jnp.tanh(a)
        x = numpyro.sample("first", dist.Laplace(a, 0.5).expand(shape).to_event())
        if not recipe.loops:
            step(s, x, (y[0], seen[0]))
        elif recipe.around == "mask" and not unrolled and recipe.grouping != "plate" and recipe.loops == 1:
            with handlers.mask(mask=KEPT):
                loop(partial(step, s), x, (y, seen))
        elif recipe.around == "mask" and not unrolled:  # its sites have different axes, so each step masks
            loop(lambda x, row: handlers.mask(partial(step, s), row[0])(x, row[1]), x, (KEPT, (y, seen)))
        else:
            loop(partial(step, s), x, (y, seen))

    return {
        "seed": lambda: handlers.seed(model, 0),
        "substitute": lambda: handlers.substitute(model, {"a": 0.2}),
        "condition": lambda: handlers.condition(model, {"drift": SERIES if recipe.loops else 0.1}),
        "do": lambda: handlers.do(model, {"first": jnp.full(shape, 0.1)}),
        "scale": lambda: handlers.scale(model, 0.6),
        "scope": lambda: handlers.scope(model, "all"),
    }.get(recipe.around, lambda: model)()


def unmasked(fn):
    if isinstance(fn, dist.Independent):
        return unmasked(fn.base_dist).to_event(fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.ExpandedDistribution):
        return unmasked(fn.base_dist).expand(fn.batch_shape)
    return unmasked(fn.base_dist) if isinstance(fn, dist.MaskedDistribution) else fn


def numpyros(recipe, data, program, values):
    """The log density at the latents `values`, and that of each one's own distribution there."""
    given = {}
    for site in program.latents:
        name = site.name.removeprefix("all/")
        depth = len(site.steps)
        for index in np.ndindex(site.shape[:depth]):
            steps = "".join(f"{t}:" for t in index)
            given[site.name.removesuffix(name) + steps + name] = (
                site.name,
                jnp.asarray(values[site.name][index]),
            )
    if not all(np.isfinite(value).all() for _, value in given.values()):
        return -np.inf, {}
    try:
        total, trace = log_density(write(recipe, True), (), data, {name: v for name, (_, v) in given.items()})
    except ValueError as error:
        assert "got invalid" in str(error)
        return -np.inf, {}
    own = dict.fromkeys((site.name for site in program.latents), 0.0)
    for name, (stacked, value) in given.items():
        whole = unmasked(trace[name]["fn"]).log_prob(value).sum()
        own[stacked] += whole
        if name.endswith("_unobserved"):  # NumPyro leaves its unused entries flat, with no integral
            total += whole - trace[name]["fn"].log_prob(value).sum()
    return total, own


def read_flat(program, data, z):
    def latents(z):
        values = program.graph(z, data)["values"]
        return {site.name: values[site.name] for site in program.latents}

    jacobian = jax.jacfwd(lambda z: ravel_pytree(latents(z))[0])(z)
    return program.graph(z, data)["terms"].sum(), latents(z), jacobian


def read_by_steps(space, data, theta, key):
    """A path drawn as a particle draws it: its density in the chain's coordinates, its weight, its sites."""
    args, (first_key, key) = space.args(data), jax.random.split(key)
    chain, first = space.chain(theta, args), space.draw_first(theta, first_key, args)
    start = chain.start(jnp.zeros(0), first)

    def step(state, t):
        noise = chain.draw_noise(t, state, jax.random.fold_in(key, t))
        move = chain.step(t, state, noise)
        return move.state, (noise, move.log_weight, move.outputs)

    last, (noise, weights, outputs) = jax.lax.scan(step, start.state, jnp.arange(chain.length))
    weight = start.log_weight + weights.sum()
    drawn = start.outputs["log_drawn"] | outputs["log_drawn"]
    drawn = sum(terms.sum() for name, terms in drawn.items() if name not in space.parameters)
    density = weight + sum(dist.Normal().log_prob(u).sum() for u in (theta, first, noise))
    values = space.sites_along(theta, first, noise, last, outputs, args)["values"]
    return density, weight - drawn, values


def assert_same(found, expected):
    found, expected = (np.nan_to_num(float(x), nan=-np.inf, neginf=-np.inf) for x in (found, expected))
    event("inside" if np.isfinite(expected) else "outside")
    assert found == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.filterwarnings("ignore:Out-of-support")
@settings(
    max_examples=int(os.environ.get("PPL_ROM_EXAMPLES", 8)), suppress_health_check=["function_scoped_fixture"]
)
@given(recipes())
def test_every_reading_has_numpyros_density(recipe):
    check(recipe)


def check(recipe, points=4):
    data, rng = make_data(recipe), np.random.default_rng(recipe.seed)
    with numpyro.validation_enabled(recipe.validation):
        program = Program(write(recipe, False), {}, data)
        centred = program.recentred(data)
        space = StateSpace(program, data) if recipe.loops else None
        z = rng.normal(size=(points, program.dim)) * np.linspace(0.2, 1.5, points)[:, None]

        def read(z, key):
            flat = [read_flat(form, data, z) for form in (program, centred)]
            if space is None:
                return flat, None
            by_steps = read_by_steps(space, data, z[: space.parameter_dim], key)
            latents = {site.name: by_steps[2][site.name] for site in program.latents}
            same = program.traceable_locate(z[None], latents, data)[0]
            return flat, (*by_steps, program.graph(same, data)["terms"].sum())

        read = jax.jit(read, compiler_options={"xla_backend_optimization_level": 0})
        readings = [jax.device_get(read(point, jax.random.key(at))) for at, point in enumerate(z)]
    for point, (flat, by_steps) in zip(z, readings, strict=True):
        for found, values, jacobian in flat:
            assert_same(found, numpyros(recipe, data, program, values)[0] + np.linalg.slogdet(jacobian)[1])
        if by_steps:
            density, weight, values, flat_density = by_steps
            assert_same(density, flat_density)
            expected, own = numpyros(recipe, data, program, values)
            proposal = sum(term for name, term in own.items() if name not in space.parameters)
            reference = dist.Normal().log_prob(point[: space.parameter_dim]).sum()
            assert_same(weight, expected - proposal - reference)
