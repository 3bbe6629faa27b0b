"""Fit a transport map to an unnormalised density: with given terms, or by greedily composing small maps.

A map is judged by the variance diagnostic: half the variance of its log importance weights, which is zero if
it is exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl_rom.transport.fitting.coverage import TailPoints
from ppl_rom.transport.fitting.growth import grow
from ppl_rom.transport.fitting.solver import Limits, Problem, minimise
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.lazy import PullBack, Section, Spectrum, separating_rotation
from ppl_rom.transport.maps import AffineMap, ComposedMap, GaussianMap, LazyMap, Map
from ppl_rom.transport.modes.laplace import laplace_fits
from ppl_rom.transport.points import Points, RandomSource
from ppl_rom.transport.quality import Counted, HostDensity, Quality, log_weights
from ppl_rom.transport.target import Target
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap

MAX_RANK = 128  # the most variables or directions that one automatic layer acts on
_WIDE_LAYER = 16  # see `max_evaluations`
_PROBES = 256  # gradients, from which the directions of a layer are chosen
_LAYER_GAIN = 0.2  # the share by which a layer must lower the diagnostic, to be worth evaluating ever after
_FAIR = 0.25  # if a layer's first round gets the diagnostic below this, no other axes are tried


class MapFit(NamedTuple):
    """A map that was fitted to a density, with figures of its quality and its cost."""

    map: Map  # takes N(0, I) to about the target
    diagnostic: float  # ½ Var of the log weights, at held-out points where the target has density
    outside: float  # the share of those points where it has none
    evaluations: int  # of the target, not counting the Laplace fit


@dataclass
class _LayerSearch:
    """The state of a fit that greedily composes small maps, called layers, to approximate a density.

    It holds the settings, the evaluation budget, and the held-out points on which whole maps are compared.
    """

    target: Counted
    rng: np.random.Generator
    tolerance: float
    max_order: int
    budget: float  # of evaluations, less the work on wide layers so far
    check: np.ndarray

    @property
    def exhausted(self) -> bool:
        return self.target.count >= self.budget

    def assess(self, transport: Map) -> tuple[Map, Quality]:
        """Pair a map with its quality on the held-out points."""
        return transport, Quality.of(log_weights(transport, self.target, self.check))

    def add_layer(self, base: Map) -> tuple[Map, Quality] | None:
        """Fit one more polynomial map to the error that `base` leaves. Give their composition and quality.

        Each candidate set of axes gets one round of adding terms, until one does fairly well, and the best
        then gets further rounds. Returns None if the error is spread over more directions than one such map
        can act on.
        """
        entries = []
        for basis, section in _layer_axes(PullBack(self.target, base), self.rng, self.tolerance):
            rounds = self._rounds(base, basis, section)
            first, quality = self.assess(next(rounds))
            entries.append((first, quality, rounds))
            if quality.diagnostic < max(_FAIR, self.tolerance) or self.exhausted:
                break
        if not entries:
            return None
        first, quality, rounds = max(entries, key=lambda entry: entry[1].elbo)
        last = first
        while not self.exhausted and (grown := next(rounds, None)):
            last = grown
        if last is not first and (later := self.assess(last))[1].beats(quality):
            return later
        return first, quality

    def _rounds(self, base: Map, basis: np.ndarray | None, section: HostDensity) -> Iterator[Map]:
        """Add terms in rounds to a map along `basis`, and after each yield the best composed with `base`.

        `section` is the target, pulled back through `base` and restricted to those directions.
        """
        before, best, whole = self.target.count, None, base
        for grown in grow(section, self.rng, self.tolerance, self.max_order):
            self.budget -= (self.target.count - before) * max(section.dim / _WIDE_LAYER - 1, 0)
            if grown is not best:
                best, whole = grown, ComposedMap([grown if basis is None else LazyMap(basis, grown), base])
            yield whole
            before = self.target.count


def fit_map(
    target: Target,
    start: Gaussian | None = None,
    *,
    seed: RandomSource = 0,
    tolerance: float = 0.05,
    max_order: int = 5,
    max_layers: int = 4,
    max_evaluations: int = 200_000,
) -> MapFit:
    """Fit a transport map from N(0, I) to the target: a Gaussian, composed with polynomial maps (layers).

    Each layer is fitted to the error that the earlier ones leave. It is kept only if it does better on
    held-out points, so the result is never worse than `start` there. Only the target's own functions are
    compiled.

    Args:
        start: by default, the Laplace fit at the mode above the origin.
        tolerance: fitting stops once half the variance of the log importance weights is below this.
        max_evaluations: no round of new terms starts after this many evaluations of the target. In a
            layer of r > 16 directions, where the map's own algebra is the cost, each counts r / 16 times.
    """
    if not tolerance > 0 or max_order < 1:
        raise ValueError(f"need tolerance > 0 and max_order ≥ 1, not {tolerance} and {max_order}")
    start, rng = _checked_start(target, start), np.random.default_rng(seed)
    counted = Counted(target.near(start.mean))
    search = _LayerSearch(counted, rng, tolerance, max_order, max_evaluations, _check_points(target.dim, rng))
    gaussian = best, quality = search.assess(_gaussian_map(start))
    if not quality.loss < target.dim:
        # A mode can lie far from the mass, as in a funnel's neck. The reference is then a better start.
        reference = search.assess(_gaussian_map(Gaussian.standard(np.zeros(target.dim))))
        best, quality = max(gaussian, reference, key=lambda pair: pair[1].elbo)

    for _ in range(max_layers):
        if quality.diagnostic < tolerance or search.exhausted or not (added := search.add_layer(best)):
            break
        if not added[1].beats(quality, 0 if added[1].diagnostic < tolerance else _LAYER_GAIN):
            break
        best, quality = added
    if gaussian[1].loss <= quality.loss:
        best, quality = gaussian
    return MapFit(best, quality.diagnostic, quality.outside, counted.count)


def fit_terms(
    target: Target, terms: Terms, points: Points, start: Gaussian | None = None, *, seed: RandomSource = 0
) -> MapFit:
    """Fit the triangular map with these terms that minimises KL(map ‖ target), as estimated on `points`.

    The map is followed by the Cholesky factor of `start`, which is by default the Laplace fit.
    """
    if not target.dim == terms.dim == points.x.shape[1]:
        raise ValueError(
            f"the target, terms and points must have one dimension, not {target.dim}, {terms.dim} and "
            f"{points.x.shape[1]}"
        )
    start = _checked_start(target, start)
    counted = Counted(target.near(start.mean))
    base = AffineMap(start.mean, start.cholesky())
    problem = Problem(PullBack(counted, base), points, TailPoints.none(target.dim))
    trial = minimise(TriangularMap(terms), problem, Limits(tolerance=1e-8, max_steps=200, precision=1e-6))
    transport = ComposedMap([trial.map, base])
    # A stream of its own, since `points` may come from the same seed.
    check = _check_points(target.dim, np.random.default_rng(seed).spawn(1)[0])
    quality = Quality.of(log_weights(transport, counted, check))
    return MapFit(transport, quality.diagnostic, quality.outside, counted.count)


def _check_points(dim: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((2048 if dim <= 256 else 512, dim))


def _checked_start(target: Target, start: Gaussian | None) -> Gaussian:
    """Check the Gaussian that a fit starts from. If none is given, make the Laplace fit."""
    if start is None:
        if fits := laplace_fits(target, np.zeros((1, target.dim))):
            return fits[0].gaussian
        raise ValueError(
            "the target has no finite density and gradient at the origin: "
            "give `start`, a Gaussian near its mass (see `laplace_fits`)"
        )
    if start.dim != target.dim:
        raise ValueError(f"start has {start.dim} dimensions, and the target {target.dim}")
    return start


def _gaussian_map(start: Gaussian) -> Map:
    """Make the affine map from N(0, I) to a Gaussian.

    In few dimensions it uses the Cholesky factor, so that no variable depends on later ones.
    """
    return AffineMap(start.mean, start.cholesky()) if start.dim <= MAX_RANK else GaussianMap(start)


def _layer_axes(
    pull_back: PullBack, rng: np.random.Generator, tolerance: float
) -> Iterator[tuple[np.ndarray | None, HostDensity]]:
    """Propose axes on which to fit the next polynomial map, the most promising first.

    Each is an orthonormal basis, or None for all the variables as they are, with the density restricted to
    it.
    """
    dim = pull_back.dim
    anchors = rng.standard_normal((_PROBES, dim))
    spectrum = Spectrum.of(pull_back, anchors)
    rank = max(spectrum.rank(tolerance / 10), 1)
    if isinstance(pull_back.map, AffineMap) and (dim <= 16 or rank > dim / 4):
        yield None, pull_back  # the variables as they come: programs name causes before their effects

    basis = spectrum.directions(min(rank, MAX_RANK))
    if rank <= MAX_RANK or _held_share(pull_back, basis, rng) > 0.5:
        basis = basis @ separating_rotation(Section(pull_back, basis, np.zeros_like(anchors)), rng)
        yield basis, Section(pull_back, basis, anchors)

    # The least Gaussian variables first, if `MAX_RANK` of them hold most of the departure from N(0, I).
    ranked = np.argsort(-spectrum.diagonal)[:MAX_RANK]
    if spectrum.diagonal[ranked].sum() > spectrum.bounds[0]:
        basis = (np.arange(dim)[:, None] == ranked).astype(float)
        yield basis, Section(pull_back, basis, anchors)


def _held_share(pull_back: PullBack, basis: np.ndarray, rng: np.random.Generator) -> float:
    """Estimate the share of a density's departure from N(0, I) that lies along `basis`.

    The departure is the mean squared gradient of their log ratio. It is taken at fresh points, since those
    that chose the basis would overstate the share.
    """
    factor = Spectrum.of(pull_back, rng.standard_normal((_PROBES // 4, pull_back.dim))).factor
    return float(np.square(factor @ basis).sum() / np.square(factor).sum())
