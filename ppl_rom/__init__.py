"""Reduced-order models of unknown trajectories, from a NumPyro program and noisy records."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ppl_rom import plots as plots
    from ppl_rom.online.assimilator import Assimilator as Assimilator
    from ppl_rom.program.likelihood.missing import mask_missing as mask_missing
    from ppl_rom.program.rates import right_hand_side as right_hand_side
    from ppl_rom.rom import build_rom as build_rom
    from ppl_rom.rom import load_rom as load_rom
    from ppl_rom.samplers.auto import SamplingError as SamplingError
    from ppl_rom.samplers.kernel import TransportKernel as TransportKernel
    from ppl_rom.sampling.sample import sample as sample
    from ppl_rom.workflows.comparison.compare import compare_roms as compare_roms
    from ppl_rom.workflows.delayed_acceptance.sampler import delayed_acceptance as delayed_acceptance
    from ppl_rom.workflows.information import uninformed_directions as uninformed_directions
    from ppl_rom.workflows.predictive import posterior_predictive as posterior_predictive
    from ppl_rom.workflows.prior_learning.em import learn_prior as learn_prior
    from ppl_rom.workflows.stability import basis_stability as basis_stability

# Loaded on first use, so that importing the package costs nothing.
_HOMES = {
    "Assimilator": "ppl_rom.online.assimilator",
    "SamplingError": "ppl_rom.samplers.auto",
    "TransportKernel": "ppl_rom.samplers.kernel",
    "basis_stability": "ppl_rom.workflows.stability",
    "build_rom": "ppl_rom.rom",
    "compare_roms": "ppl_rom.workflows.comparison.compare",
    "delayed_acceptance": "ppl_rom.workflows.delayed_acceptance.sampler",
    "learn_prior": "ppl_rom.workflows.prior_learning.em",
    "load_rom": "ppl_rom.rom",
    "mask_missing": "ppl_rom.program.likelihood.missing",
    "posterior_predictive": "ppl_rom.workflows.predictive",
    "right_hand_side": "ppl_rom.program.rates",
    "sample": "ppl_rom.sampling.sample",
    "uninformed_directions": "ppl_rom.workflows.information",
}
__all__ = sorted([*_HOMES, "plots"])


def __getattr__(name: str) -> object:
    if name == "plots":
        return import_module("ppl_rom.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'ppl_rom' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
