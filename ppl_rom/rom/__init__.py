"""Reduced-order models (ROMs), fitted to weighted trajectories such as posterior draws."""

from ppl_rom.rom.build import build_rom
from ppl_rom.rom.model import ROM, load_rom

__all__ = ["ROM", "build_rom", "load_rom"]
