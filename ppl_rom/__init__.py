"""Reduced-order models of unknown trajectories, from a NumPyro program and noisy records."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_rom.infer.assimilator import Assimilator
    from ppl_rom.infer.auto import SamplingError
    from ppl_rom.infer.kernel import TransportKernel
    from ppl_rom.infer.sampling import sample
    from ppl_rom.program.missing import mask_missing
    from ppl_rom.rom import build_rom, load_rom

__all__ = [
    "Assimilator",
    "SamplingError",
    "TransportKernel",
    "build_rom",
    "load_rom",
    "mask_missing",
    "sample",
]

# Loaded on first use, so that importing the package costs nothing.
_HOMES = {
    "Assimilator": "ppl_rom.infer.assimilator",
    "SamplingError": "ppl_rom.infer.auto",
    "TransportKernel": "ppl_rom.infer.kernel",
    "build_rom": "ppl_rom.rom",
    "load_rom": "ppl_rom.rom",
    "mask_missing": "ppl_rom.program.missing",
    "sample": "ppl_rom.infer.sampling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ppl_rom' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
