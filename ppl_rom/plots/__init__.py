"""Pictures of results and reduced models. Each draws on the matplotlib axes `ax`, or on new ones, and
returns them."""

from ppl_rom.plots.fields import modes
from ppl_rom.plots.maps import pull_back
from ppl_rom.plots.ranks import eigenvalues, errors, information, spectrum, stability
from ppl_rom.plots.series import filter_health, trajectory

__all__ = [
    "eigenvalues",
    "errors",
    "filter_health",
    "information",
    "modes",
    "pull_back",
    "spectrum",
    "stability",
    "trajectory",
]
