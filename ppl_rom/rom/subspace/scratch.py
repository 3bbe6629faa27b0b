"""Long vectors that live in a temporary file, of which only the columns in use take up memory."""

import mmap
import os
import shutil
import tempfile
from contextlib import suppress

import numpy as np

from ppl_rom import disk


def zeros_on_disk(count: int, length: int) -> np.ndarray:
    """Make a float64 array (count, length) in a temporary file, which is deleted along with the array.

    It is in column order, so each range of columns is one piece of the file.
    """
    size, folder = 8 * count * length, tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{count:,} directions of {length:,} cells need {size / 1e9:,.1f} GB of scratch space, and "
            f"{folder} has {free / 1e9:,.1f} GB. Set TMPDIR to a larger disk, or ask for a lower rank."
        )
    with (
        disk.naming(folder, "for scratch space; set TMPDIR to a larger disk"),
        tempfile.TemporaryFile() as file,
    ):
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a page that finds no room later would kill the process
            os.posix_fallocate(file.fileno(), 0, size)
        pages = mmap.mmap(file.fileno(), size)
    with suppress(AttributeError, OSError):  # where the system has large pages, mapping is ten times as fast
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray((count, length), np.float64, pages, order="F")


def release(*arrays: object) -> None:
    """Free the memory of those arrays that live in a temporary file. Their values stay in the file."""
    for owner in arrays:
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap) and hasattr(owner, "madvise"):
            owner.madvise(mmap.MADV_DONTNEED)
