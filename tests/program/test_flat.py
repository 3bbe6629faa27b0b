"""The flat density and the Markov pieces, against NumPyro's own log density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

from ppl_rom import mask_missing
from ppl_rom.program.flat import Program

Y = np.array([0.3, np.nan, -1.0])


def walk(y, reverse=False):
    scale = numpyro.sample("scale", dist.HalfNormal(2.0))

    def step(carry, y_t):
        with numpyro.plate("cell", 2):
            x = numpyro.sample("x", dist.Normal(carry["x"], scale))
        kick = numpyro.sample("kick", dist.StudentT(4.0, x[0], 0.5))
        numpyro.factor("tilt", -0.1 * kick**2)
        numpyro.sample("y", dist.Normal(x.sum(), 1.0), obs=y_t)
        return {"x": x + kick}, None

    return scan(step, {"x": jnp.zeros(2)}, y, reverse=reverse)[0]["x"]


def families(y):
    top = numpyro.sample("top", dist.LogNormal(0.0, 0.5))
    below = numpyro.sample("below", dist.Uniform(0.0, top))
    pair = numpyro.sample("pair", dist.MultivariateNormal(jnp.ones(2), jnp.array([[2.0, 1.0], [1.0, 1.0]])))
    numpyro.sample("rate", dist.Gamma(2.0, top))
    numpyro.sample("spread", dist.InverseGamma(3.0, 2.0))
    numpyro.sample("positive", dist.TruncatedNormal(1.0, 2.0, low=below))
    numpyro.sample("share", dist.Beta(2.0, 3.0), sample_shape=(2,))
    numpyro.sample("steps", dist.GaussianRandomWalk(top, 3))
    branch = cond(
        below > 0.5,
        lambda _: numpyro.sample("branch", dist.Normal(1.0, 2.0)),
        lambda _: numpyro.sample("branch", dist.Normal(-1.0, 0.5)),
        None,
    )
    numpyro.sample("y", dist.Normal(pair[0] + branch, 1.0), obs=y)


def ends_with_a_site(y):
    numpyro.sample("last", dist.Normal(walk(y)[0], 1.0), obs=0.5)


def two_scans(y):
    walk(y)
    scan(lambda x, _: (numpyro.sample("later", dist.Normal(x)), None), 0.0, None, length=2)


MARKOV = {
    "walk": walk,
    "conditioned": handlers.condition(walk, {"kick": jnp.array([0.125, 0.25, 0.5])}),
}
OTHERS = {
    "no scan": families,
    "site after": ends_with_a_site,
    "two scans": two_scans,
    "scaled": handlers.scale(walk, 0.5),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "centred"), [*((name, False) for name in MARKOV | OTHERS), ("walk", True)])
def test_density_is_numpyros_times_the_jacobian(name, centred):
    model = (MARKOV | OTHERS)[name]
    program = Program(model, {}, {"y": Y}, centred=centred)
    z = np.random.default_rng(0).normal(size=program.dim) / 2

    def latents(z):
        values = program.graph(z, {"y": Y})["values"]
        return {site.name: values[site.name] for site in program.latents}

    @jax.jit
    def expected(z):
        jacobian = jax.jacfwd(lambda z: jax.flatten_util.ravel_pytree(latents(z))[0])(z)
        return log_density(mask_missing(model), (Y,), {}, latents(z))[0] + jnp.linalg.slogdet(jacobian)[
            1
        ], latents(z)

    density, values = expected(z)
    np.testing.assert_allclose(program.target({"y": Y}).log_density(z[None]), density, rtol=1e-10)
    if name in ("walk", "no scan"):
        np.testing.assert_allclose(
            program.locate(np.zeros((1, program.dim)), values, {"y": Y})[0], z, atol=1e-9
        )


def test_a_reversed_scan_and_a_scoped_one_are_the_plain_one_relabelled():
    z = np.random.default_rng(0).normal(size=(1, 10))
    mirrored = np.concatenate([z[:, :1], z[:, 1:7].reshape(3, 2)[::-1].reshape(1, 6), z[:, :6:-1]], axis=1)

    def density(model, y, z):
        return Program(model, {}, {"y": y}).target({"y": y}).log_density(z)

    expected = density(walk, Y.copy(), z)
    np.testing.assert_allclose(
        density(lambda y: walk(y, reverse=True), Y[::-1], mirrored), expected, rtol=1e-5
    )
    np.testing.assert_allclose(density(handlers.scope(walk, "in"), Y.copy(), z), expected, rtol=1e-5)


def test_a_negative_scale_has_no_density():
    def model():
        numpyro.sample("x", dist.Normal(0, numpyro.sample("scale", dist.Normal())))

    density = Program(model, {}, {}).target({}).log_density(np.array([[1.0, 0.0], [-1.0, 0.0]]))
    assert np.isfinite(density).tolist() == [True, False]


def test_a_failed_solve_is_not_mistaken_for_a_gap():
    def model():
        numpyro.sample("residual", dist.Normal(), obs=jnp.sqrt(numpyro.sample("x", dist.Normal())))

    assert np.isfinite(Program(model, {}, {}).target({}).log_density(np.array([[1.0], [-1.0]]))).tolist() == [
        True,
        False,
    ]


def test_a_reparametrised_step_keeps_its_state():
    def model(y):
        @handlers.reparam(config={"x": LocScaleReparam(0)})
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x, 2.0))
            numpyro.sample("y", dist.Normal(x), obs=y_t)
            return x, None

        scan(step, 0.0, y)

    values = Program(model, {}, {"y": Y}).evaluate(np.ones((1, 3)), {"y": Y + 0})["values"]
    np.testing.assert_allclose(values["x"], [[2, 4, 6]])


def test_vector_data_under_a_scalar_step_is_not_paired_with_time():
    def model(y):
        def step(x, y_t):
            numpyro.sample("y", dist.Normal(x), obs=y_t)
            return x + 1, None

        scan(step, numpyro.sample("x0", dist.Normal()), y)

    y = np.array([[0.0, 0.0], [1.0, 1.0]])
    pointwise = Program(model, {}, {"y": y}).evaluate(np.zeros((1, 1)), {"y": y})["log_likelihood"]["y"]
    np.testing.assert_allclose(pointwise, -np.log(2 * np.pi) / 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("other", "count"),
    [
        (lambda a: numpyro.sample("y", dist.Normal(a), obs=np.ones(2)), 2),
        (lambda a: numpyro.sample("y", dist.Normal(0, jnp.exp(a)), obs=np.ones(2)), None),
        (lambda a: numpyro.sample("y", dist.Laplace(a), obs=np.ones(2)), None),
        (lambda a: (numpyro.sample("y", dist.Normal(a), obs=1.0), numpyro.factor("pull", a)), None),
        (lambda a: numpyro.sample("y", dist.Poisson(2.0), obs=1), None),
    ],
)
def test_a_density_has_residuals_only_if_it_is_least_squares(other, count):
    program = Program(lambda: other(numpyro.sample("a", dist.Normal())), {}, {})
    residuals = program.compiled.density.residuals
    assert (residuals and residuals(jnp.zeros(1), ({}, program.constants)).size) == count


def many_families(y):
    level = numpyro.sample("level", dist.MultivariateNormal(0, scale_tril=np.tri(2)))
    width = numpyro.sample("width", dist.Gamma(2.0))

    def step(x, y):
        x = numpyro.sample("x", dist.Uniform(x - width, x + width))
        numpyro.sample("y", dist.Laplace(x), obs=y)
        return x, None

    scan(step, level[0], y)


def heavy_tailed_readings(y):
    numpyro.sample("y", dist.StudentT(4.0, numpyro.sample("a", dist.Normal())), obs=y)


def test_the_digests_that_files_hold_stay_the_same():
    """If these change under the same JAX, users' stores and saved Assimilators pass for another model's."""
    kept = {"0.10.2": ["96664dd6e395", "cb9112e5d923"], "0.12.2": ["2b039c4c55a3", "cb9112e5d923"]}
    if jax.__version__ not in kept:
        pytest.skip("A digest names JAX's primitives, and none is recorded for this version.")
    data = {"y": np.array([0.5, np.nan, 1.0], np.float32)}
    found = [Program(model, {}, data).graph.digest()[:12] for model in (many_families, heavy_tailed_readings)]
    assert found == kept[jax.__version__]
