"""The memory and cores that Linux's control groups leave this process, as in a container or a SLURM job.

A limit may sit on the process's own group or on any above it, in cgroup v1 or v2. The tightest one holds.
"""

import math
from contextlib import suppress
from pathlib import Path

PROCESS = Path("/proc/self")

# For v2, then v1: the files of the limit and of the use, and the entries of memory.stat for the file cache.
_MEMORY = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
# For v2, then v1: the files that hold the quota and its period.
_CPU = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def memory_left() -> float:
    """The bytes that the control groups still allow, or infinity if there is no limit.

    Cached files count as free, since the kernel drops them first.
    """
    left = math.inf
    for folder in _folders("memory"):
        for limit_file, use_file, cache_entries in _MEMORY:
            with suppress(ValueError):  # there is no such file, or the limit is "max"
                limit, use = map(int, _words(folder, limit_file, use_file))
                words = _words(folder, "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=False))
                cache = sum(int(stats.get(entry, 0)) for entry in cache_entries)
                left = min(left, max(limit - use + cache, 0))
    return left


def limit_cores(cores: int) -> int:
    """Lower `cores` to the control groups' CPU quota, rounded up to whole cores."""
    for folder in _folders("cpu"):
        for files in _CPU:
            with suppress(ValueError):  # there is no such file, or the quota is "max"
                quota, period = map(int, _words(folder, *files))
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def _folders(controller: str) -> list[Path]:
    """List the folders of this process's control groups and their ancestors, for "memory" or "cpu"."""
    groups = {}  # by the file system's type
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    folders = []
    for line in _text(PROCESS / "mountinfo").splitlines():
        fields = line.split()
        root, mount, kind, options = fields[3], Path(fields[4]), fields[fields.index("-") + 1], fields[-1]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount starts at its own group, which may go by another name inside it.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            folders += [mount / group for group in (below, *below.parents)]
    return folders


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(folder / name).split()]


def _text(path: Path) -> str:
    """Read a file, or give an empty string if it can't be read, as on any system but Linux."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
