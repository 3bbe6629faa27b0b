"""Saving on a disk that fills up, which a limit on the size of files stands in for; permissions; syncing."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

from ppl_rom import load_rom, sample
from ppl_rom.rom.subspace.scratch import zeros_on_disk

resource = pytest.importorskip("resource")
ROM = Path(__file__).parent / "files" / "dmd_format_2.nc"

SAVE_WITH_LESS_AND_LESS_ROOM = """
import gc, os, resource, sys
import ppl_rom

rom, limits = ppl_rom.load_rom(sys.argv[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
rom.save("rom.nc")
size = os.path.getsize("rom.nc")
for room in (size - 1, size * 9 // 10, size // 2, size // 10, 0):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        rom.save("rom.nc")
    except OSError as error:
        print(error.errno, error.filename)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()
    assert ppl_rom.load_rom("rom.nc").rank == rom.rank
rom.save("rom.nc")
"""


def test_a_full_disk_raises_and_the_process_lives_to_save_again(tmp_path):
    command = [sys.executable, "-c", SAVE_WITH_LESS_AND_LESS_ROOM, ROM]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.splitlines() == [f"{errno.EFBIG} rom.nc"] * 5
    assert [path.name for path in tmp_path.iterdir()] == ["rom.nc"]


def test_scratch_space_is_claimed_before_it_is_used(monkeypatch):
    """Or else the first page that finds no room would kill the process."""

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.raises(OSError, match=r"No space.*TMPDIR"):
        zeros_on_disk(2, 2)


def offset(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)


def test_a_store_that_fills_the_disk_is_named_and_resumes(tmp_path, monkeypatch):
    """A file system may report the lack of room at any sync."""
    data, sync, allowed = xr.Dataset({"y": ("experiment", [2.0, -2.0])}), os.fsync, [0]

    def sync_while_there_is_room(descriptor):
        allowed[0] -= 1
        if allowed[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_while_there_is_room)
    for allowed[0] in (0, 3, 8, 14, 40):
        with pytest.raises(OSError, match=r"No space.*resumes") as error:
            sample(offset, data, store=tmp_path / "store", progress=False)
        assert error.value.filename == str(tmp_path / "store")
    monkeypatch.undo()
    x = sample(offset, data, store=tmp_path / "store", progress=False)["posterior"]["x"]
    np.testing.assert_allclose(x.mean(["chain", "draw"]), [1, -1], atol=4 * np.sqrt(0.5 / 1000))


def test_saving_keeps_permissions_and_links_and_follows_the_umask(tmp_path):
    rom, path, link = load_rom(ROM), tmp_path / "rom.nc", tmp_path / "latest.nc"
    link.symlink_to(path)
    before = os.umask(0o027)
    try:
        rom.save(link)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    for mode in (0o600, 0o664, 0o444):
        path.chmod(mode)
        os.utime(path, (0, 0))
        rom.save(link)
        assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (mode, True)
        assert path.stat().st_mtime > 0


def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="Name a file"):
            load_rom(ROM).save(path)


def test_the_file_is_synced_before_it_is_renamed_and_its_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "rom.nc", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists())))
    load_rom(ROM).save(path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
