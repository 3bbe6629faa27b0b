"""Find where each of `build_rom`'s trajectories starts and ends, if it has been padded with NaN."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data.names import EXPERIMENT, LENGTH
from ppl_rom.internals.of_xarray import in_memory

logger = logging.getLogger(__name__)

_RUNAWAY = 100  # a last state that is this many times larger than the others is taken for a blow-up


def has_blank_ends(state: xr.Variable, time: Hashable) -> bool:
    """Return True if some experiment is NaN at the first or last time, in one cell that isn't masked.

    Values that are stored in chunks aren't looked at, since reading one cell could cost a pass over the disk.
    """
    if not in_memory(state) and (state.chunks or state.encoding.get("preferred_chunks")):
        return False
    ends = state.isel({time: slice(None, None, max(state.sizes[time] - 1, 1))})
    first = ends.isel({EXPERIMENT: 0, time: 0})
    cell = np.unravel_index(pd.isna(first.values.ravel()).argmin(), first.shape)
    values = ends.isel(dict(zip(first.dims, cell, strict=True))).values
    return bool(pd.isna(values).any())


def unpadded_rows(states: Sequence[xr.Variable], time: Hashable) -> list[slice]:
    """Give the rows of each experiment's state, from its first to its last snapshot that isn't all NaN."""
    states = [state.transpose(time, ...) for state in states]
    spans = []
    for number, state in enumerate(states):
        if (start := _leading_blanks(state)) == len(state):
            raise ValueError(f"Experiment number {number} is empty: all of its snapshots are NaN. Drop it.")
        spans.append(slice(start, len(state) - _leading_blanks(state[::-1])))
    if any(span.stop < len(state) for state, span in zip(states, spans, strict=True)):
        _refuse_blow_up(states, spans)
        logger.info("Taking NaN for padding: the experiments end at rows %s.", [span.stop for span in spans])
    return spans


def _leading_blanks(state: xr.Variable) -> int:
    """Count the first snapshots that are all NaN. Blocks double in size, so little else is read from disk."""
    start = 0
    while start < len(state):
        block = state[start : 2 * start + 1]
        if len(present := np.flatnonzero(block.notnull().any(block.dims[1:]))):
            return start + int(present[0])
        start += len(block)
    return start


def _refuse_blow_up(states: Sequence[xr.Variable], spans: Sequence[slice]) -> None:
    """Raise ValueError if an experiment ran away just before it turned NaN, as a failing simulation does.

    Its last state is compared with the states halfway through all experiments, and with the last states of
    those that don't turn NaN.
    """
    usual, before_nan = [], {}
    for number, (state, span) in enumerate(zip(states, spans, strict=True)):
        halfway = (span.start + span.stop - 1) // 2
        usual.append(float(abs(state[halfway]).max()))
        last = float(abs(state[span.stop - 1]).max())
        if span.stop < len(state):
            before_nan[number] = last
        else:
            usual.append(last)
    for number, size in before_nan.items():
        if size > _RUNAWAY * max(usual):
            raise ValueError(
                f"Experiment number {number} reaches {size:.3g}, where others reach {max(usual):.3g}, and is "
                f"NaN from snapshot number {spans[number].stop}. Did the simulator blow up? If so, drop the "
                f"experiment. If it had ended, give the experiments' lengths in a variable {LENGTH!r}, or "
                "pass a list of them without the NaN."
            )
