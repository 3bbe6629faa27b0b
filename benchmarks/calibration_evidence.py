"""The log evidence of calibration.py's cases by quadrature, for data sets y ``(sets, ...)``."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from ppl_rom.models import growth


def _levels(count):
    return (np.arange(count) + 0.5) / count


def _filter(grid, first, transition, likelihoods):
    """A forward filter on an even grid. `likelihoods` yields ``(sets, grid)`` for each step."""
    spacing, log_evidence = grid[1] - grid[0], 0
    belief = first * spacing
    for likelihood in likelihoods:
        belief = belief @ transition * spacing * likelihood
        total = belief.sum(axis=-1, keepdims=True) + 1e-300
        belief, log_evidence = belief / total, log_evidence + np.log(total[..., 0])
    return log_evidence


def _mean(log_values, axis=0):
    return logsumexp(log_values, axis=axis) - np.log(np.shape(log_values)[axis])


def observed_square(y):
    x = np.linspace(-6, 6, 6000)[:, None]
    log_density = stats.norm(0.4).logpdf(x) + stats.norm(x[..., None] ** 2, 0.1).logpdf(y).sum(-1)
    return _mean(log_density) + np.log(12 * 6000 / 5999)


def heavy_tails(y):
    """The centre's grid is dense near the readings: it is the quantiles of a Cauchy law at their median."""
    scale, found = np.exp(0.5 * stats.norm.ppf(_levels(200)))[:, None], []
    for readings in y:
        near = stats.cauchy(np.median(readings), 2)
        centre = near.ppf(_levels(1500))
        squares = np.square((readings[:, None, None] - centre) / scale)
        log_likelihood = -np.log(np.pi * scale * (1 + squares)).sum(axis=0)
        found.append(_mean((log_likelihood + stats.t(3, 0, 3).logpdf(centre) - near.logpdf(centre)).ravel()))
    return np.array(found)


def hierarchy(y):
    spread = (12 * _levels(1200))[:, None]
    log_likelihood = stats.norm(0, np.hypot(1, spread[..., None])).logpdf(y).sum(-1)
    return _mean(log_likelihood + stats.halfnorm(0, 2).logpdf(spread)) + np.log(12)


def counts(y):
    grid = np.linspace(-8, 8, 161)  # the middle point is the first state
    first = (grid == grid[80]) / (grid[1] - grid[0])
    likelihoods = stats.poisson.pmf(y.T[..., None], np.exp(0.5 + grid))
    nodes, weights = np.polynomial.legendre.leggauss(32)
    transitions = (stats.norm.pdf(grid, memory * grid[:, None], 0.5) for memory in 0.95 * (nodes + 1) / 2)
    given = [_filter(grid, first, transition, likelihoods) for transition in transitions]
    return logsumexp(given, axis=0, b=weights[:, None] / 2)


def nonlinear_growth(y):
    grid, log_evidence = np.linspace(-45, 45, 1801), 0
    belief = stats.norm.pdf(grid, 0, growth.FIRST_SD) * 0.05
    for time, readings in enumerate(y.T, 1):
        ahead = growth.drift(grid[:, None], 8 * np.cos(1.2 * time))
        belief = belief @ stats.norm.pdf(grid, ahead, growth.PROCESS_SD) * 0.05
        belief = belief * stats.norm.pdf(readings[:, None], grid**2 / 20)
        log_evidence += np.log(belief.sum(axis=1))
        belief /= belief.sum(axis=1, keepdims=True)
    return log_evidence


def chaos(y):
    rate, x = stats.qmc.Sobol(2, seed=0).random_base2(20).T
    path = np.array([x := (3.7 + 0.3 * rate) * x * (1 - x) for _ in range(y.shape[1])])
    lengths, normaliser = np.square(path).sum(axis=0), y.shape[1] * stats.norm(0, 0.1).logpdf(0)
    return np.array([_mean((2 * each @ path - lengths - each @ each) / 0.02) for each in y]) + normaliser


def unknown_ceiling(y):
    """∫ p(h) h⁻ⁿ dh from the largest reading up, which is a normal tail in log h."""
    count = y.shape[1]
    return count**2 / 2 - count + stats.norm.logsf(np.log(y.max(axis=1)), 1 - count)


def rounded_walk(y):
    """Each step's grid spans just the states that its reading allows."""
    offsets = _levels(200) - 0.5
    belief, log_evidence = stats.norm.pdf(y[:, :1] + offsets, 0, np.hypot(1, 0.3)) / 200, 0
    for gap in np.diff(y).T:
        log_evidence += np.log(belief.sum(axis=1))
        transition = stats.norm.pdf(gap[:, None, None] + offsets, offsets[:, None], 0.3) / 200
        belief = np.einsum("si,sij->sj", belief / belief.sum(axis=1, keepdims=True), transition)
    return log_evidence + np.log(belief.sum(axis=1))


def ten_levels(y):
    """Given the two scales, each level's readings are jointly Gaussian."""
    time = np.arange(1, y.shape[1] + 1)
    eigenvalues, axes = np.linalg.eigh(np.minimum.outer(time, time))
    energy = np.square(np.einsum("stk,tu->suk", y, axes)).sum(axis=-1)
    z = np.linspace(-6, 6, 241)
    drift, noise = (np.exp(part.ravel())[:, None] for part in np.meshgrid(-1 + 0.7 * z, -0.5 + 0.5 * z))
    variances = drift**2 * eigenvalues + noise**2
    log_likelihood = (
        -(energy @ (1 / variances).T + y.shape[2] * np.log(2 * np.pi * variances).sum(axis=1)) / 2
    )
    log_prior = np.add.outer(stats.norm.logpdf(z), stats.norm.logpdf(z)).ravel() + 2 * np.log(z[1] - z[0])
    return logsumexp(log_likelihood + log_prior, axis=1)
