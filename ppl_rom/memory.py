"""Refusing work that can't fit in memory, before it starts."""

import psutil

from ppl_rom import cgroups

_SURELY_FITS = 2**24  # asking the system would cost small jobs more than their own work


def require_memory(size: float, what: str, advice: str) -> None:
    """Raise MemoryError, naming `what` and its `size` in bytes, unless that much memory is available."""
    if size <= _SURELY_FITS:
        return
    on_machine, in_group = psutil.virtual_memory().available, cgroups.memory_left()
    if size > (available := min(on_machine, in_group)):
        limit = " under this container's or job's limit" if in_group < on_machine else ""
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is available{limit}. "
            f"{advice}"
        )
