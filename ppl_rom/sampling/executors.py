"""Running a plan's tasks, on this machine's cores or on a Dask cluster, with a progress bar."""

import pickle
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, partial
from threading import Event, Lock
from typing import TYPE_CHECKING

import jax
from tqdm.auto import tqdm

from ppl_rom.results.store import agree
from ppl_rom.results.write import ExperimentResults
from ppl_rom.sampling.binding import read_experiments
from ppl_rom.sampling.identity import MODEL, model_digests
from ppl_rom.sampling.plan import Plan
from ppl_rom.threads import one_blas_thread, thread_map

if TYPE_CHECKING:
    from distributed import Client

_BAR = "{l_bar}{bar}| {n:.1f}/{total} experiments [{elapsed}<{remaining}]"
_UNPACKING = Lock()  # a worker's threads share one plan, and so its compilations
_Outcome = dict[int, ExperimentResults]  # the results of one task, by experiment number


def run_plan(
    plan: Plan,
    client: "Client | None",
    progress: bool,
    wanted: Collection[int],
    keep: Callable[[int, ExperimentResults], None],
) -> dict[int, Exception]:
    """Sample the `wanted` experiments. Returns the errors of the tasks that failed, by task.

    `keep` is given each experiment's number and results as soon as they are ready, on any thread.
    """
    tasks = [task for task, members in enumerate(plan.tasks) if any(index in wanted for index in members)]
    total, stopped, errors = len(plan.tasks), Event(), {}

    def advance(share: float) -> None:
        if stopped.is_set():  # the caller was interrupted, and its threads must end
            raise InterruptedError
        bar.update(min(share, total - bar.n))

    def collect(task: int, outcome: Callable[[], _Outcome]) -> None:
        try:
            records = outcome()
        except Exception as error:
            errors[task] = error
            return
        for index in list(records):
            keep(index, records.pop(index))

    done = total - len(tasks)
    bar = tqdm(total=total, initial=done, desc=plan.first_method, disable=not progress, bar_format=_BAR)
    try:
        if client is None:
            with one_blas_thread():
                thread_map(lambda task: collect(task, partial(plan.run, task, advance)), tasks)
        else:
            _run_on_cluster(client, plan, tasks, collect, advance)
    finally:
        stopped.set()
        bar.close()
    return errors


def _run_on_cluster(
    client: "Client",
    plan: Plan,
    tasks: list[int],
    collect: Callable[[int, Callable[[], _Outcome]], None],
    advance: Callable[[float], None],
) -> None:
    """Have a cluster's workers run the tasks. Dask reruns those of a worker that dies."""
    import cloudpickle
    from distributed import as_completed

    untraced = replace(plan, experiments=[], data=replace(plan.data, templates={}))
    try:
        packed = cloudpickle.dumps((untraced, model_digests(plan.experiments)))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"client= sends the model to the workers, but it can't be pickled: {error}"
        ) from error
    # As the result of a task it goes to each worker once, and the scheduler can restore it if they all die.
    parcel = client.submit(bytes, packed, pure=False)
    x64 = jax.config.read("jax_enable_x64")
    pending = {client.submit(_run_on_worker, parcel, x64, task, pure=False): task for task in tasks}
    try:
        for future in as_completed(pending, loop=client.loop):
            collect(pending[future], future.result)
            del pending[future]
            future.release()
            advance(1)
    finally:
        client.cancel([*pending, parcel])


def _run_on_worker(packed: bytes, x64: bool, task: int) -> _Outcome:
    """Run one task of a pickled sampling plan on a Dask worker, in the caller's precision."""
    with jax.enable_x64(x64), one_blas_thread():
        with _UNPACKING:
            plan = _unpack(packed, x64)
        return plan.run(task, lambda _: None)


@lru_cache(maxsize=2)
def _unpack(packed: bytes, x64: bool) -> Plan:
    """Rebuild the plan on a worker, once for each precision, and check that the model is the same."""
    plan, expected = pickle.loads(packed)
    plan.experiments = read_experiments(plan.model, plan.data)
    if not all(map(agree, model_digests(plan.experiments), expected)):
        raise ValueError(
            f"A worker differs from the caller in its {MODEL}. Workers import the model afresh: give them "
            "the same code and packages, and pass what you change at run time as data."
        )
    plan.prepare()
    return plan
