"""Writing a Zarr store while `sample` runs, one experiment at a time. `store` opens a finished one.

Draws go straight to their place, in chunks that never span experiments. The rest of an experiment's results
waits in ``<number>.npz``. Its note, ``<number>.json``, is written last, and says by which call it was made.
Only the calling process writes, under a lock, and each step can be repeated: it may be killed at any moment.
"""

import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Lock

import dask.array
import locket
import numpy as np
import xarray as xr
import zarr
from zarr.abc.buffer import Buffer
from zarr.storage import LocalStore

from ppl_rom import cf, disk
from ppl_rom.formats import STORE_FORMAT, require_format
from ppl_rom.results import store, write
from ppl_rom.results.labels import Labels, variable_name
from ppl_rom.results.layout import CHAIN, DRAW, DRAW_GROUPS, EXPERIMENT, UNRELIABLE
from ppl_rom.results.write import ExperimentResults
from ppl_rom.types import FilePath

_WAITING = ("log_likelihood", "observations", "stats", "omitted")  # kept in an .npz until the store is whole


class _Durable(LocalStore):
    """A Zarr folder that syncs each write to the disk.

    So after a crash, no experiment is marked as finished whose draws were lost.
    """

    async def set(self, key: str, value: Buffer) -> None:
        await super().set(key, value)
        with (self.root / key).open("r+b") as file:
            os.fsync(file.fileno())


class StoreWriter:
    """Writes the results of one call to `sample` to the Zarr store at `path`, an experiment at a time.

    Args:
        identities: for each experiment, all that decides its results, as JSON. Only a call with the same
            ones may resume the store. Entries that are dicts of hashes are compared by `store.agree`.
        shapes: the shapes of each experiment's sites.

    Attributes:
        notes: the contents of the JSON file that marks each finished experiment, by its number.
    """

    def __init__(
        self,
        path: FilePath,
        identities: Sequence[Mapping[str, object]],
        labels: Labels,
        shapes: Sequence[Mapping[str, tuple[int, ...]]],
    ) -> None:
        self.path = Path(path).expanduser().resolve()
        self.identities, self.labels, self.shapes = identities, labels, shapes
        self.notes: dict[int, dict] = {}
        self.naming = partial(disk.naming, path, "finished experiments are kept, and the same call resumes")
        self._folder = self.path / store.NOTES
        self._mutex, self._closed = Lock(), False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the store for writing, and read which experiments are finished.

        A store that a different call to `sample` made is refused, and left as it is. A finished one is only
        read, so isn't locked.
        """
        occupied = self.path.exists() and (self.path.is_file() or any(self.path.iterdir()))
        if occupied and not self._folder.is_dir():
            raise FileExistsError(f"{self.path} exists, and `sample` didn't make it. Choose another store=.")
        with ExitStack() as stack:
            if not store.is_finished(self.path):  # or else it is only read, as any number of callers may
                self._lock(stack)
            self._read_notes()
            try:
                yield
            finally:
                with self._mutex:
                    self._closed = True

    def _lock(self, stack: ExitStack) -> None:
        """Make the store's bookkeeping folder, and hold the lock file in it until `stack` closes."""
        with self.naming():
            made = [folder for folder in self._folder.parents if not folder.exists()]
            self._folder.mkdir(parents=True, exist_ok=True)
            for folder in made:
                disk.sync_folder(folder.parent)
            try:
                stack.enter_context(locket.lock_file(self._folder / "lock", timeout=0))
            except locket.LockError:
                raise BlockingIOError(
                    f"Another call to `sample` is writing to {self.path}. Wait, or choose another store=."
                ) from None

    def _read_notes(self) -> None:
        """Read which experiments are finished, and check that this same call made them."""
        finished = store.is_finished(self.path)
        self.notes = store.read_notes(self.path)
        for index, note in self.notes.items():
            require_format(self.path, note["format"], STORE_FORMAT)
            wanted = self.identities[min(index, len(self.identities) - 1)]
            if note["format"] == 1:  # its model is left to `sampling.migration`
                wanted = {key: value for key, value in wanted.items() if not isinstance(value, Mapping)}
            if changed := _first_difference(note["identity"], wanted):
                raise self.refusal(f"by another call: experiment number {index} differs in its {changed}")
        if finished and len(self.notes) < len(self.identities):
            raise ValueError(f"{self._folder} has lost some of its notes. Choose another store=.")
        if not self.notes:  # what a call left before it finished anything
            for group in DRAW_GROUPS:
                shutil.rmtree(self.path / group, ignore_errors=True)
        elif self.labels.split and not finished and (self.path / "prior").exists():
            for name in self.labels.shared:  # their prior draws need the axes (chain, draw, experiment)
                if self._open("prior", name).ndim < 3 + len(self.labels.dims[name]):
                    raise self.refusal(f"by an earlier ppl_rom, which overwrote the prior draws of {name!r}")

    def refusal(self, how: str) -> ValueError:
        """Make the error that refuses to resume this store. `how` completes "The store was made …"."""
        advice = "It was left as it is. Choose another store=, or delete this one."
        return ValueError(f"{self.path} was made {how}. {advice}")

    def save(self, index: int, record: ExperimentResults) -> None:
        """Write one experiment's results. Any thread may call it."""
        parts = {part: getattr(record, part) for part in (*DRAW_GROUPS, *_WAITING)}
        with self._mutex, self.naming():
            if self._closed:  # an interrupted call's last threads: the store may be another's by now
                raise InterruptedError
            for group in filter(parts.get, DRAW_GROUPS):
                for name, values in parts[group].items():
                    self._write_draws(group, name, index, values)
                disk.sync_folder(self.path / group)
            disk.sync_folder(self.path)
            waiting = {f"{part}/{name}": parts[part][name] for part in _WAITING for name in parts[part]}
            with disk.replacing(self._folder / f"{index}.npz") as file:
                np.savez(file, **waiting)
            names = {part: list(values) for part, values in parts.items()}
            points = {name: (v.shape, v.dtype.str) for name, v in record.log_likelihood.items()}
            self.write_note(index, {"doubts": record.failed_checks, "names": names, "points": points})

    def write_note(self, index: int, contents: dict) -> None:
        """Write the JSON file that marks an experiment as finished by this call, in the current format."""
        note = contents | {"format": STORE_FORMAT.version, "identity": self.identities[index]}
        with disk.replacing(self._folder / f"{index}.json") as file:
            file.write(json.dumps(note).encode())
        self.notes[index] = note

    def _write_draws(self, group: str, name: str, index: int, values: np.ndarray) -> None:
        """Write one experiment's draws of one site.

        Each array is a store of its own until the end, so that there is no group for a reader to open.
        """
        folder, varies = self.path / group / variable_name(name), self.labels.varies(group, name)
        shapes = [own.get(name) for own in self.shapes] if name in self.labels.sites else [()]
        shape, dtype = write.common_form(shapes, values.dtype)
        if not (folder / ".zarray").exists():
            experiments = {EXPERIMENT: len(self.shapes)} if varies else {}
            sizes: dict = {CHAIN: len(values), DRAW: values.shape[1]} | experiments | dict(enumerate(shape))
            zarr.create_array(
                _Durable(folder),
                shape=tuple(sizes.values()),
                chunks=write.chunk_shape(sizes, dtype),
                dtype=dtype,
                fill_value=np.nan if dtype.kind == "f" else None,
                compressors=None,  # draws are noise to a compressor
                zarr_format=2,
                overwrite=True,
            )
        array = self._open(group, name).with_config({"write_empty_chunks": True})
        place = np.s_[:, :, index] if varies else ...
        array[place] = write.padded(values, values.shape[:2] + shape)
        disk.sync_folder(folder)

    def _open(self, group: str, name: str) -> zarr.Array:
        return zarr.open_array(_Durable(self.path / group / variable_name(name)), zarr_format=2, mode="r+")

    def datasets(self, attrs: Mapping[str, str]) -> dict[str, xr.Dataset]:
        """Give the groups of the experiments that are finished so far. The draws stay on disk."""
        if store.is_finished(self.path):
            return {name: node.to_dataset() for name, node in store.open_store(self.path).children.items()}
        kept, stored = sorted(self.notes), {}
        for group in DRAW_GROUPS:
            names = dict.fromkeys(name for index in kept for name in self.notes[index]["names"][group])
            stored[group] = {name: self._lazy_draws(group, name, kept) for name in names}
        return write.to_datasets({index: self._record(index) for index in kept}, self.labels, attrs, stored)

    def _lazy_draws(self, group: str, name: str, kept: list[int]) -> np.ndarray:
        """Give one site's draws as a Dask array (experiment, chain, draw, ...)."""
        array = dask.array.from_zarr(self._open(group, name))
        if self.labels.varies(group, name):
            return np.moveaxis(array[:, :, kept], 2, 0)
        return array[None]

    def _record(self, index: int) -> ExperimentResults:
        """Read back one experiment's results, without its draws.

        The pointwise log-likelihood is as large as the draws, so it is loaded lazily.
        """
        file, note = self._folder / f"{index}.npz", self.notes[index]
        record = ExperimentResults(failed_checks=note["doubts"])
        with np.load(file) as saved:
            for part in _WAITING[1:]:
                for name in note["names"][part]:
                    getattr(record, part)[name] = saved[f"{part}/{name}"]
        for name, (shape, dtype) in note["points"].items():
            points = dask.delayed(_load)(file, f"log_likelihood/{name}")
            record.log_likelihood[name] = dask.array.from_delayed(points, tuple(shape), dtype)
        return record

    def finish(self, attrs: Mapping[str, str]) -> None:
        """Write the remaining groups and the root, which makes the store readable as InferenceData.

        Call this once every experiment has been saved.
        """
        if store.is_finished(self.path):
            return
        with self.naming():
            groups = self.datasets(attrs)
            for name, group in groups.items():
                self._write_group(name, cf.inert(group))
            for litter in list(self.path.rglob("*.partial")):  # of writes that were killed
                litter.unlink()
            for folder, _, _ in os.walk(self.path):
                disk.sync_folder(Path(folder))
            root: dict = {store.FORMAT: STORE_FORMAT.version}
            root[store.ORDER] = {name: list(group) for name, group in groups.items()}
            if UNRELIABLE in attrs:
                root[UNRELIABLE] = attrs[UNRELIABLE]
            zarr.open_group(_Durable(self.path), mode="a", zarr_format=2).attrs.put(root)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", f"Object at {store.NOTES} is not recognized")
                zarr.consolidate_metadata(_Durable(self.path), zarr_format=2)
            disk.sync_folder(self.path)
            for file in self._folder.glob("*.npz"):
                file.unlink()

    def _write_group(self, name: str, group: xr.Dataset) -> None:
        """Label the draws, which are in place already, and write the group's other variables."""
        folder, in_place = self.path / name, [str(key) for key in group if name in DRAW_GROUPS]
        for key in in_place:
            attrs = {attr: np.asarray(value).tolist() for attr, value in group[key].attrs.items()}
            attrs["_ARRAY_DIMENSIONS"] = list(map(str, group[key].dims))
            self._open(name, key).attrs.put(attrs)
        rest = group.drop_vars(in_place)
        for other, variable in rest.variables.items():
            shutil.rmtree(folder / str(other), ignore_errors=True)  # a killed call may have begun it
            if other in rest.data_vars and variable.size:
                chunks = write.chunk_shape(variable.sizes, variable.dtype)
                if variable.chunks:  # the points of all experiments, which come in one at a time
                    points = max(variable.chunks[-1])
                    chunks = write.chunk_shape(variable[..., :points].sizes, variable.dtype)
                    variable.data = variable.data.rechunk(chunks)
                variable.encoding = {"chunks": chunks, "compressors": None}
        writing = rest.to_zarr(_Durable(folder), mode="a", zarr_format=2, consolidated=False, compute=False)
        writing.compute(scheduler="synchronous")  # a cluster's workers may not see this folder


def _first_difference(stored: Mapping[str, object], wanted: Mapping[str, object]) -> str | None:
    """Name the first entry in which two descriptions of a call to `sample` differ, or return None.

    A key that ends in "=" is a keyword of the call, and is reported with both its values.
    """
    for key, value in wanted.items():
        found = stored.get(key)
        if not (store.agree(found, value) if isinstance(value, Mapping) else found == value):
            return f"{key}{found!r}, which is now {value!r}" if key.endswith("=") else key
    return None


def _load(file: Path, key: str) -> np.ndarray:
    with np.load(file) as saved:
        return saved[key]
