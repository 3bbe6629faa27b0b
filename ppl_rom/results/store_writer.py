"""A Zarr store while `sample` fills it, one experiment at a time.

Draws go straight to their place, in chunks that never span experiments. The rest of a record waits in
``<number>.npz``, and ``<number>.json``, written last, says that the experiment is finished, and by what call.
Only the caller writes, under a lock, and each step can be repeated: it may be killed at any moment.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import locket
import numpy as np
import xarray as xr
import zarr
from zarr.storage import LocalStore

from ppl_rom import cf, disk
from ppl_rom.files import require_format
from ppl_rom.results import store, write
from ppl_rom.results.labels import Labels, variable_name
from ppl_rom.results.layout import CHAIN, DRAW, DRAW_GROUPS, EXPERIMENT, UNRELIABLE
from ppl_rom.results.write import ExperimentResults

_WAITING = ("log_likelihood", "observations", "stats", "omitted")  # the parts of a record in its .npz


class _Durable(LocalStore):
    """What is written has reached the disk, so that a note never outlives its draws when a node goes down."""

    async def set(self, key: str, value: Any) -> None:
        await super().set(key, value)
        with (self.root / key).open("r+b") as file:
            os.fsync(file.fileno())


class StoreWriter:
    """The store at `path`, for one call. As a context, it claims the store, or refuses it untouched.

    Args:
        identities: for each experiment, all that decides its results, as JSON. See `store.agree` on dicts.
        shapes: of each experiment's sites.
        shared: the sites that have no experiment dimension.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        identities: Sequence[Mapping[str, Any]],
        labels: Labels,
        shapes: Sequence[Mapping[str, tuple[int, ...]]],
        shared: Sequence[str],
    ) -> None:
        self.path, self.identities = Path(path).expanduser().resolve(), identities
        self._naming = partial(disk.naming, path, "finished experiments are kept, and the same call resumes")
        self.labels, self.shapes, self.shared = labels, shapes, shared
        self._folder, self._notes = self.path / store.NOTES, dict[int, Any]()
        self._arrays: dict[tuple[str, str], zarr.Array] = {}
        self._mutex, self._lock = Lock(), None

    @property
    def failed_checks(self) -> dict[int, list[str]]:
        """By finished experiment."""
        return {index: note["doubts"] for index, note in self._notes.items()}

    def __enter__(self) -> "StoreWriter":
        if (
            self.path.exists()
            and (self.path.is_file() or any(self.path.iterdir()))
            and not self._folder.is_dir()
        ):
            raise FileExistsError(f"{self.path} exists, and `sample` didn't make it. Choose another store=.")
        if not store.is_finished(self.path):  # or else it is only read, which any number of callers may do
            lock = locket.lock_file(self._folder / "lock", timeout=0)
            try:
                with self._naming():
                    made = [folder for folder in self._folder.parents if not folder.exists()]
                    self._folder.mkdir(parents=True, exist_ok=True)
                    for folder in made:
                        disk.sync_folder(folder.parent)
                    lock.acquire()
            except locket.LockError:
                raise BlockingIOError(
                    f"Another call to `sample` is writing to {self.path}. Wait, or choose another store=."
                ) from None
            self._lock = lock
        try:
            self._read_notes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        with self._mutex:
            if self._lock:
                self._lock.release()
            self._lock = None

    def _read_notes(self) -> None:
        finished = store.is_finished(self.path)
        notes = store.read_notes(self.path)
        for index, note in notes.items():
            require_format(self.path, note["format"], store.STORE_FORMAT)
            wanted = self.identities[min(index, len(self.identities) - 1)]
            if note["format"] == 1:  # its model is left to `adopt`
                wanted = {key: value for key, value in wanted.items() if not isinstance(value, Mapping)}
            if changed := _first_difference(note["identity"], wanted):
                raise ValueError(
                    f"{self.path} was made by another call: experiment number {index} differs in its "
                    f"{changed}. It was left as it is. Choose another store=, or delete this one."
                )
        if finished and len(notes) < len(self.identities):
            raise ValueError(f"{self._folder} has lost some of its notes. Choose another store=.")
        if not notes:  # what a call left before it finished anything
            for group in DRAW_GROUPS:
                shutil.rmtree(self.path / group, ignore_errors=True)
        self._notes = notes

    def adopt(self, difference: Callable[[dict[int, dict[str, xr.Dataset]]], str | None]) -> None:
        """Take over the experiments of format 1, unless `difference` finds another model in their groups."""
        if not (earlier := [index for index, note in self._notes.items() if note["format"] == 1]):
            return
        finished = store.is_finished(self.path)
        groups, stored = self.finish({}) if finished else self.datasets({}), {}
        for index in earlier:
            own = {EXPERIMENT: sorted(self._notes).index(index)}
            stored[index] = {name: group.isel(own, missing_dims="ignore") for name, group in groups.items()}
        if found := difference(stored):
            raise ValueError(
                f"{self.path} was made with another model, or sampled wrongly by an earlier ppl_rom: "
                f"{found}. It was left as it is. Choose another store=, or delete this one."
            )
        for index in [] if finished else earlier:
            with self._naming():
                self._write_note(index, self._notes[index])

    def save(self, index: int, record: ExperimentResults) -> None:
        """Write one experiment. Any thread may call it."""
        with self._mutex, self._naming():
            if self._lock is None:  # an interrupted call's last threads: the store may be another's by now
                raise InterruptedError
            for group in DRAW_GROUPS:
                for name, values in getattr(record, group).items():
                    self._write_draws(group, name, index, values)
            arrays = {self.path / group / variable_name(name) for group, name in self._arrays}
            for folder in {*arrays, *(array.parent for array in arrays), self.path}:
                disk.sync_folder(folder)
            parts = {part: getattr(record, part) for part in _WAITING}
            with disk.replacing(self._folder / f"{index}.npz") as file:
                np.savez(file, **{f"{part}/{k}": v for part in parts for k, v in parts[part].items()})
            note = {
                "doubts": record.failed_checks,
                "names": {part: list(getattr(record, part)) for part in (*DRAW_GROUPS, *_WAITING)},
                "points": {name: (v.shape, v.dtype.str) for name, v in record.log_likelihood.items()},
            }
            self._write_note(index, note)

    def _write_note(self, index: int, contents: dict[str, Any]) -> None:
        note = contents | {"format": store.STORE_FORMAT, "identity": self.identities[index]}
        with disk.replacing(self._folder / f"{index}.json") as file:
            file.write(json.dumps(note).encode())
        self._notes[index] = note

    def _write_draws(self, group: str, name: str, index: int, values: np.ndarray) -> None:
        split = self._is_split(name)
        if (group, name) not in self._arrays:
            self._arrays[group, name] = self._array_for(group, name, values)
        array = self._arrays[group, name]
        shape = (*array.shape[:2], *array.shape[2 + split :])
        array[(slice(None), slice(None), index)[: 2 + split]] = write.padded(values, shape)

    def _is_split(self, name: str) -> bool:
        return self.labels.split and name not in self.shared

    def _array_for(self, group: str, name: str, values: np.ndarray) -> zarr.Array:
        """Each array is a store of its own until the end, so that it has no group for a reader to open."""
        folder = self.path / group / variable_name(name)
        if not (folder / ".zarray").exists():
            shapes = [own.get(name) for own in self.shapes] if name in self.labels.sites else [()]
            shape, dtype = write.common_form(shapes, values.dtype)
            experiments = {EXPERIMENT: len(self.shapes)} if self._is_split(name) else {}
            own = {f"axis {at}": size for at, size in enumerate(shape)}
            sizes = {CHAIN: values.shape[0], DRAW: values.shape[1], **experiments, **own}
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
        return self._open(group, name).with_config({"write_empty_chunks": True})

    def _open(self, group: str, name: str) -> zarr.Array:
        return zarr.open_array(_Durable(self.path / group / variable_name(name)), zarr_format=2, mode="r+")

    def datasets(self, attrs: Mapping[str, Any]) -> dict[str, xr.Dataset]:
        """The groups for the experiments that are finished, with the draws as Dask arrays."""
        import dask.array

        kept = sorted(self._notes)
        stacked: dict[str, write.Arrays] = {group: {} for group in DRAW_GROUPS}
        for group, arrays in stacked.items():
            for name in dict.fromkeys(name for i in kept for name in self._notes[i]["names"][group]):
                array = dask.array.from_zarr(self._open(group, name))
                if self.labels.split:  # the layout's writer takes this axis off a shared site again
                    array = array[:, :, kept] if self._is_split(name) else array[:, :, None]
                arrays[name] = array
        return write.to_datasets({i: self._record(i) for i in kept}, self.labels, attrs, self.shared, stacked)

    def _record(self, index: int) -> ExperimentResults:
        """All but the draws. The pointwise log-likelihood, which can be as large, is read lazily."""
        import dask.array

        file, note = self._folder / f"{index}.npz", self._notes[index]
        with np.load(file) as saved:
            parts = {part: {k: saved[f"{part}/{k}"] for k in note["names"][part]} for part in _WAITING[1:]}
        points = {
            name: dask.array.from_delayed(
                dask.delayed(_load)(file, f"log_likelihood/{name}"), tuple(shape), dtype
            )
            for name, (shape, dtype) in note["points"].items()
        }
        return ExperimentResults(
            posterior={}, particles={}, prior={}, log_likelihood=points, failed_checks=note["doubts"], **parts
        )

    def finish(self, attrs: Mapping[str, Any]) -> dict[str, xr.Dataset]:
        """Make the store InferenceData, once every experiment is in it, and give its lazy groups."""
        if not store.is_finished(self.path):
            with self._naming():
                self._write_groups(attrs)
        return {name: node.to_dataset() for name, node in store.open_store(self.path).children.items()}

    def _write_groups(self, attrs: Mapping[str, Any]) -> None:
        groups = self.datasets(attrs)
        for name, group in groups.items():
            self._write_group(name, group)
        for litter in list(self.path.rglob("*.partial")):  # of writes that were killed
            litter.unlink()
        for folder, _, _ in os.walk(self.path):
            disk.sync_folder(Path(folder))
        order = {name: list(group) for name, group in groups.items()}
        root: dict[str, Any] = {store.FORMAT: store.STORE_FORMAT, store.ORDER: order}
        root |= {UNRELIABLE: attrs[UNRELIABLE]} if UNRELIABLE in attrs else {}
        zarr.open_group(_Durable(self.path), mode="a", zarr_format=2).attrs.put(root)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f"Object at {store.NOTES} is not recognized")
            zarr.consolidate_metadata(_Durable(self.path), zarr_format=2)
        disk.sync_folder(self.path)
        for file in self._folder.glob("*.npz"):
            file.unlink()

    def _write_group(self, name: str, group: xr.Dataset) -> None:
        folder, in_place = self.path / name, [str(key) for key in group if name in DRAW_GROUPS]
        group = cf.inert(group)
        for key in in_place:
            labels = {key: np.asarray(value).tolist() for key, value in group[key].attrs.items()}
            self._open(name, key).attrs.put(labels | {"_ARRAY_DIMENSIONS": list(map(str, group[key].dims))})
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
        here = {"scheduler": "synchronous"}  # a cluster's workers may not see this folder
        rest.to_zarr(_Durable(folder), mode="a", zarr_format=2, consolidated=False, compute=False).compute(
            **here
        )


def _first_difference(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """In words. An entry that ends in "=" is one of the call's keywords."""
    for key, value in wanted.items():
        found = stored.get(key)
        if not (store.agree(found, value) if isinstance(value, Mapping) else found == value):
            return f"{key}{found!r}, which is now {value!r}" if key.endswith("=") else key
    return None


def _load(file: Path, key: str) -> np.ndarray:
    with np.load(file) as saved:
        return saved[key]
