"""Limits of containers and batch jobs, read from folders that are laid out as Linux lays out its cgroups."""

import math

import numpy as np
import pytest
import xarray as xr

from ppl_rom import build_rom, cgroups

MB = 10**6
JOB, STEP = "slurm/job_7", "slurm/job_7/step_0"
V2 = {
    f"unified/{JOB}/memory.max": 900 * MB,
    f"unified/{JOB}/memory.current": 800 * MB,
    f"unified/{JOB}/memory.stat": f"anon {600 * MB}\nactive_file {50 * MB}\ninactive_file {150 * MB}",
    f"unified/{JOB}/cpu.max": "250000 100000",
    f"unified/{STEP}/memory.max": "max",
    f"unified/{STEP}/memory.current": 10 * MB,
    f"unified/{STEP}/cpu.max": "max 100000",
}
V1 = {
    f"memory/{JOB}/memory.limit_in_bytes": 900 * MB,
    f"memory/{JOB}/memory.usage_in_bytes": 800 * MB,
    f"memory/{JOB}/memory.stat": f"inactive_file 0\ntotal_inactive_file {200 * MB}",
    f"memory/{STEP}/memory.limit_in_bytes": 2**63 - 4096,
    f"memory/{STEP}/memory.usage_in_bytes": 10 * MB,
    f"cpu,cpuacct/{JOB}/cpu.cfs_quota_us": 250000,
    f"cpu,cpuacct/{JOB}/cpu.cfs_period_us": 100000,
    f"cpu,cpuacct/{STEP}/cpu.cfs_quota_us": -1,
    f"cpu,cpuacct/{STEP}/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(files, group, root="/"):
        """Join `group`, where the mounts show the hierarchies from `root` down."""
        controllers = ("memory", "cpu,cpuacct") if files is V1 else ()
        mounts = [f"9 1 0:9 {root} {tmp_path / name} rw - cgroup cgroup rw,{name}" for name in controllers]
        mounts += [f"8 1 0:8 {root} {tmp_path / 'unified'} rw shared:4 - cgroup2 cgroup2 rw"]
        memberships = [f"3:{name}:{group}" for name in (*controllers, "")]
        process = {"mountinfo": "\n".join(mounts), "cgroup": "\n".join(memberships)}
        for name, content in (files | process).items():
            path = tmp_path / (name if root == "/" and group != "/" else name.replace(f"{JOB}/", ""))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    return enter


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("group", "root"),
    [(f"/{STEP}", "/"), (f"/{STEP}", f"/{JOB}"), ("/", "/")],
    ids=["a job's step", "a container", "a container with its own namespace"],
)
def test_the_tightest_limit_holds(enter, files, group, root):
    enter(files, group, root)
    assert (cgroups.memory_left(), cgroups.limit_cores(64), cgroups.limit_cores(2)) == (300 * MB, 3, 2)


def test_another_groups_limits_or_none_at_all_change_nothing(enter):
    assert (cgroups.memory_left(), cgroups.limit_cores(64)) == (math.inf, 64)
    enter(V2, "/slurm/job_8")
    assert (cgroups.memory_left(), cgroups.limit_cores(64)) == (math.inf, 64)


def test_work_over_the_limit_is_refused(enter):
    x = xr.DataArray(np.ones((3, 1000)) * [[4], [2], [1]], dims=("time", "cell"))
    rom = build_rom(x, rank=1)
    enter(V2, f"/{STEP}")
    with pytest.raises(MemoryError, match=r"0\.4 GB, and 0\.3 GB is available under this container's"):
        rom.predict(x[0], 50_000)
