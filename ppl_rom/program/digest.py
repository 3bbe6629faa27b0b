"""Hashes by which another process recognises a program: a store, a Dask worker or a saved `Assimilator`."""

from collections.abc import Sequence

import jax
import numpy as np

from ppl_rom.program.flat import Program
from ppl_rom.program.jaxpr.closures import sha
from ppl_rom.program.jaxpr.fingerprint import chirp, exact, rounded
from ppl_rom.types import Arrays


def digests(runs: Sequence[tuple[Program, Arrays]]) -> list[dict[str, str]]:
    """Give two hashes for each program with its real data. Programs are the same if either hash matches.

    "exact" covers every bit of the constants. "rounded" allows for a BLAS on more or fewer threads, so it
    misses a change in entries that are tiny beside their array's largest. To make up for that, it also covers
    the sites' values and the log density at one point. If the program has callbacks, which may read files,
    both hashes cover those values.
    """
    by_program, found = {}, []
    for program, data in runs:
        own = answers(program, data)  # first, so that a solver's working state is what this call leaves
        if program not in by_program:
            by_program[program] = [program.graph.digest(array) for array in (exact, rounded)]
        bits, digits = by_program[program]
        of_callbacks = own if program.graph.hasher.callbacks else ""
        found.append({"exact": sha(bits, of_callbacks), "rounded": sha(digits, own)})
    return found


def answers(program: Program, data: Arrays) -> str:
    """Hash the program's sites and density on `data`, with its latents near the centre of their prior."""
    try:
        outputs = program.inspect(chirp(program.dim) / 2, data)
    except (jax.errors.JaxRuntimeError, ValueError):  # sampling reports it, and finishes other experiments
        return "a callback fails"
    return sha(*(rounded(np.asarray(leaf)) for leaf in jax.tree.leaves(outputs)))
