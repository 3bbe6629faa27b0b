import json

import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size

from ppl_rom.models import posteriors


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
