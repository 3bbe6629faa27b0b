"""Transport maps from N(0, I) to a target distribution, and their fitting.

This subpackage works on log densities and arrays, and knows nothing of probabilistic programs.
"""

from ppl_rom.transport.fitting.density import MapFit, fit_map, fit_terms
from ppl_rom.transport.fitting.samples import SampleFit, fit_samples
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.lazy import PullBack, Spectrum
from ppl_rom.transport.loading import load_map
from ppl_rom.transport.maps import AffineMap, ComposedMap, GaussianMap, InverseMap, LazyMap, Map
from ppl_rom.transport.modes.laplace import laplace_fits
from ppl_rom.transport.points import Points, gauss_hermite, monte_carlo, quasi_monte_carlo
from ppl_rom.transport.quality import log_weights
from ppl_rom.transport.target import Target
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap

__all__ = [
    "AffineMap",
    "ComposedMap",
    "Gaussian",
    "GaussianMap",
    "InverseMap",
    "LazyMap",
    "Map",
    "MapFit",
    "Points",
    "PullBack",
    "SampleFit",
    "Spectrum",
    "Target",
    "Terms",
    "TriangularMap",
    "fit_map",
    "fit_samples",
    "fit_terms",
    "gauss_hermite",
    "laplace_fits",
    "load_map",
    "log_weights",
    "monte_carlo",
    "quasi_monte_carlo",
]
