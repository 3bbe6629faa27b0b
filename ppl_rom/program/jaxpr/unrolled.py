"""Moved to `ppl_rom.rom.galerkin.analysis.unrolled`. This file goes when its last caller has moved."""

from ppl_rom.program.jaxpr.nodes import *  # noqa: F403
from ppl_rom.rom.galerkin.analysis.unrolled import *  # noqa: F403
