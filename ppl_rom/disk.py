"""Writing that survives a full disk or a power cut."""

import errno
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ppl_rom.types import FilePath

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_LARGEST_HELD = 2**24  # bytes; HDF5 reads back only its own small records, never an array that it wrote


@contextmanager
def replacing(path: Path) -> Iterator[io.FileIO]:
    """Open a file that will replace `path` whole or not at all, and keep its permissions."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        with _DeferringFile(draft, "r+") as file:
            if path.exists():
                _copy_permissions(path, draft)
            try:
                yield file
            finally:
                if file.error:
                    raise file.error
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Bring the folder's list of names to the disk, so that a new or renamed file outlives a power cut."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and elsewhere one may be write-only
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # some file systems can't do it
            raise
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: FilePath, outcome: str) -> Iterator[None]:
    """Make the system's errors name the user's `path` and the `outcome`, and not a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror} ({outcome})", os.fspath(path)) from error


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the group, owner, mode and any access list, as far as this user and file system allow."""
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError, AttributeError):
            os.chown(target, owner, group)
    with suppress(OSError):
        shutil.copystat(source, target)  # the times that it copies too are renewed by writing


class _DeferringFile(io.FileIO):
    """A file whose writes seem to succeed. The first failure waits in `error`, until the writer is done.

    HDF5 can't close a file once a write has failed, and crashes the process later. So from the failure on,
    small writes are held in memory, where it can read them back, and large ones are dropped.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.error: BaseException | None = None
        self._held: list[tuple[int, bytes]] = []  # each with its offset

    def write(self, data: "ReadableBuffer") -> int:
        view, start = memoryview(data).cast("B"), self.tell()
        try:
            while not self.error and (done := self.tell() - start) < len(view):
                super().write(view[done:])
        except BaseException as error:  # Ctrl-C too
            self.error = error
        if self.error and len(view) <= _LARGEST_HELD:
            self._held.append((start, bytes(view)))
        self.seek(start + len(view))
        return len(view)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        count = super().readinto(view) or 0
        if not self.error:
            return count
        view[count:] = bytes(len(view) - count)
        for offset, data in self._held:
            low, high = max(start, offset), min(start + len(view), offset + len(data))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        return self.seek(start + len(view)) - start

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.error = self.error or error
        return size or 0
