"""Settings for all tests, scores against exact answers, and two programs whose answers come from a grid."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import settings
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from scipy import special, stats

from ppl_rom.models import posteriors

matplotlib.use("Agg")
jax.config.update("jax_num_cpu_devices", 2)  # for chains that run in parallel
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def _with_precision(x64):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", x64)
    yield "float64" if x64 else "float32"
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def x64():
    yield from _with_precision(True)


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def precision(request):
    yield from _with_precision(request.param)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data in ../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def client():
    """Two one-thread worker processes. It isn't Dask's default client, so other tests don't use it."""
    from distributed import Client, LocalCluster

    # The scheduler serves HTTP even without a dashboard, on port 8787 unless it is given another.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_kwargs": http}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def _z_score(values, expected, reference_error=0.0):
    """The worst gap between means of (chain, draw, ...) values and `expected`, in Monte Carlo errors."""
    values = np.asarray(values, np.float64)
    ess = np.abs(effective_sample_size(values)).clip(max=values.shape[0] * values.shape[1])
    error = np.hypot(values.std(axis=(0, 1)) / np.sqrt(ess), reference_error)
    return np.max(np.abs(values.mean(axis=(0, 1)) - expected) / error)


@pytest.fixture(scope="session")
def z_score():
    return _z_score


@pytest.fixture(scope="session")
def misfit():
    def worst(draws, mean, sd, quantiles=(), kurtosis=0.0, reference_size=np.inf):
        """The worst z-score among the mean, the variance, and the shares below the {level: quantile}s."""
        draws, root = np.asarray(draws, np.float64), np.sqrt(reference_size)
        scores = [
            _z_score(draws, mean, sd / root),
            _z_score((draws - mean) ** 2, sd**2, sd**2 * np.sqrt(2 + kurtosis) / root),
        ]
        for level, quantile in dict(quantiles).items():
            scores.append(_z_score(draws < quantile, level, np.sqrt(level * (1 - level)) / root))
        return max(scores)

    return worst


@pytest.fixture(scope="session")
def posteriordb(shared_data, misfit):
    def load(name):
        """The model, its data, and a function from draws by site to their worst z-score."""
        folder = shared_data / "posteriordb" / name
        data, summary = (json.loads((folder / file).read_text()) for file in ("data.json", "summary.json"))
        model, arguments = {
            "lotka_volterra": lambda: (posteriors.lynx_hare, {"y": np.array([data["y_init"], *data["y"]])}),
            "garch11": lambda: (posteriors.garch, {"y": np.array(data["y"]), "sigma1": data["sigma1"]}),
            "eight_schools_noncentered": lambda: (
                posteriors.eight_schools,
                {key: np.array(data[key], float) for key in ("y", "sigma")},
            ),
        }[name]()

        def worst(draws):
            scores = []
            for label, reference in summary["parameters"].items():
                site, _, index = label.rstrip("]").partition("[")
                values = np.asarray(draws[site])[..., int(index) - 1] if index else draws[site]
                quantiles = {level: reference["quantiles"][str(level)] for level in (0.05, 0.95)}
                moments = reference["mean"], reference["sd"]
                scores.append(misfit(values, *moments, quantiles, reference["excess_kurtosis"], 9500))
            return max(scores)

        return model, arguments, worst

    return load


def moments(weights, grid):
    mean = weights @ grid
    return mean, np.sqrt(weights @ grid**2 - mean**2)


@pytest.fixture(scope="session")
def counts():
    """Nonlinear dynamics seen through small counts, with gaps: skewed at every step."""

    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(0.6 * x + 0.3 * jnp.sin(x), 0.6))
            numpyro.sample("y", dist.Poisson(jnp.exp(x)), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal()), y)

    y = np.array([0, 1, np.nan, 0, 3, 7, 2, np.nan, np.nan, 0, 0, 0, 1, 4, 0, 2, 0, 0, 1, 0])
    grid, width = np.linspace(-7, 6, 600, retstep=True)
    transition = width * stats.norm.pdf(grid, (0.6 * grid + 0.3 * np.sin(grid))[:, None], 0.6)
    likelihoods = np.nan_to_num(stats.poisson.pmf(y[:, None], np.exp(grid)), nan=1)
    ahead, behind = [width * stats.norm.pdf(grid)], [np.ones_like(grid)]
    for forward, backward in zip(likelihoods, likelihoods[::-1], strict=True):
        ahead.append(ahead[-1] @ transition * forward)
        behind.append(transition @ (backward * behind[-1]))
    filtered, smoothed = np.array(ahead[1:]), np.array(ahead[1:]) * behind[-2::-1]
    return SimpleNamespace(
        model=model,
        y=y,
        log_evidence=np.log(ahead[-1].sum()),
        filtered=moments(filtered / filtered.sum(axis=1, keepdims=True), grid),
        smoothed=moments(smoothed / smoothed.sum(axis=1, keepdims=True), grid),
    )


@pytest.fixture(scope="session")
def level():
    """A random walk in noise, both of unknown scale, with its shocks drawn before the scan."""

    def model(y):
        noise, drift = (numpyro.sample(name, dist.LogNormal(3, 1.5)) for name in ("noise", "drift"))
        shocks = numpyro.sample("shocks", dist.Normal().expand([len(y)]).to_event(1))

        def step(x, inputs):
            x = x + inputs[0]
            numpyro.sample("y", dist.Normal(x, noise), obs=inputs[1])
            return x, x

        _, path = scan(step, numpyro.sample("x0", dist.Normal(1000, 500)), (drift * shocks, y))
        numpyro.deterministic("x", path)

    rng = np.random.default_rng(0)
    y = 1100 + 60 * rng.normal(size=80).cumsum() + 100 * rng.normal(size=80)
    noise, drift = np.exp(np.mgrid[2:6:150j, 0:6:150j]).reshape(2, -1)
    log_joint = stats.norm.logpdf(np.log([noise, drift]), 3, 1.5).sum(axis=0) + np.log(4 * 6 / 149**2)
    mean, variance = 1000, 500**2
    for reading in y:  # a Kalman filter at each point of the grid
        variance = variance + drift**2
        log_joint += stats.norm.logpdf(reading, mean, np.sqrt(variance + noise**2))
        gain = variance / (variance + noise**2)
        mean, variance = mean + gain * (reading - mean), (1 - gain) * variance
    weights = special.softmax(log_joint)
    last, spread = moments(weights, mean)
    return SimpleNamespace(
        model=model,
        y=y,
        log_evidence=special.logsumexp(log_joint),
        noise=moments(weights, noise),
        drift=moments(weights, drift),
        last=(last, np.sqrt(spread**2 + weights @ variance)),
    )
