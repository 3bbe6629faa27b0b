"""Refusing work that can't fit in memory, before it starts."""

import psutil


def require_memory(size: float, what: str, advice: str) -> None:
    """Raise MemoryError, naming `what` and its `size` in bytes, unless that much memory is available."""
    available = psutil.virtual_memory().available
    if size > available:
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is available. {advice}"
        )
