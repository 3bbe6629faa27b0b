"""Running a plan's tasks: on this machine's cores, or on a Dask cluster."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from threading import Event, Lock
from typing import Any

import jax

from ppl_rom.results.store import agree
from ppl_rom.results.write import ExperimentResults
from ppl_rom.samplers.experiment import read_experiments
from ppl_rom.sampling.identity import MODEL, model_digests
from ppl_rom.sampling.plan import Plan
from ppl_rom.threads import one_blas_thread, thread_map

Keep = Callable[
    [int, ExperimentResults], None
]  # takes an experiment's number and its record, as soon as it is finished
Advance = Callable[[float], None]  # reports a share of one task as done

_UNPACKING = Lock()  # a worker's threads share one plan, and so its compilations


def run_here(plan: Plan, tasks: Sequence[int], keep: Keep, advance: Advance) -> dict[int, Exception]:
    """Run `tasks` in threads. Returns the errors of those that failed."""
    stopped, errors = Event(), {}

    def advance_or_stop(share: float) -> None:
        if stopped.is_set():
            raise InterruptedError
        advance(share)

    def run(task: int) -> None:
        try:
            records = plan.run(task, advance_or_stop)
        except Exception as error:
            errors[task] = error
            return
        for index, record in records.items():
            keep(index, record)

    try:
        with one_blas_thread():
            thread_map(run, tasks)
    finally:
        stopped.set()
    return errors


def run_on_cluster(
    client: Any, plan: Plan, tasks: Sequence[int], keep: Keep, advance: Advance
) -> dict[int, Exception]:
    """The same on a cluster. Dask reruns the tasks of a worker that dies."""
    import cloudpickle
    from distributed import as_completed

    request = replace(plan.request, data=replace(plan.request.data, templates={}))
    try:
        packed = cloudpickle.dumps((request, model_digests(plan.experiments)))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"client= sends the model to the workers, but it can't be pickled: {error}"
        ) from error
    # As the result of a task it goes to each worker once, and the scheduler can restore it if they all die.
    parcel = client.submit(bytes, packed, pure=False)
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    pending = {client.submit(_run_on_worker, parcel, x64, task, pure=False): task for task in tasks}
    errors = {}
    try:
        for future in as_completed(pending, loop=client.loop):
            task = pending.pop(future)
            try:
                records = future.result()
            except Exception as error:
                errors[task] = error
                continue
            finally:
                future.release()
            while records:
                keep(*records.popitem())
            advance(1)
    finally:
        client.cancel([*pending, parcel])
    return errors


def _run_on_worker(packed: bytes, x64: bool, task: int) -> dict[int, ExperimentResults]:
    with jax.enable_x64(x64), one_blas_thread():
        with _UNPACKING:
            plan = _unpack(packed, x64)
        return plan.run(task, lambda _: None)


@lru_cache(maxsize=2)
def _unpack(packed: bytes, x64: bool) -> Plan:
    request, expected = pickle.loads(packed)
    experiments = read_experiments(request.model, request.data)
    if not all(map(agree, model_digests(experiments), expected)):
        raise ValueError(
            f"A worker differs from the caller in its {MODEL}. Workers import the model afresh: give them "
            "the same code and packages, and pass what you change at run time as data."
        )
    return Plan(request, experiments)
