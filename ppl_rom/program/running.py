"""The one way to run a NumPyro program under effect handlers, and the lock that keeps threads apart."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import RLock
from typing import Generic, NamedTuple, ParamSpec, TypeVar

from numpyro import handlers

from ppl_rom.device import current_traces
from ppl_rom.internals.of_numpyro import Message, Messenger, Trace

P = ParamSpec("P")
T = TypeVar("T")

_LOCK = RLock()  # NumPyro's handler stack is global, so one thread at a time may run a program


class ModelRun(NamedTuple, Generic[T]):
    """What a program returned, and the messages of its sites by name."""

    result: T
    trace: Trace


def exclusive(fn: Callable[P, T]) -> Callable[P, T]:
    """Return `fn`, made to wait until no other thread is running a program.

    Put this on a function that traces a program and keeps the result, so that threads do the work once. A
    lock of its own could deadlock against the one that `run_model` takes.
    """

    @wraps(fn)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _LOCK:
            return fn(*args, **kwargs)

    return locked


@exclusive
def run_model(model: Callable[[], T], *stack: Messenger) -> ModelRun[T]:
    """Run ``model()`` under the handlers `stack`, outermost first, and record its sites. Traceable.

    The run is hidden from other threads and from handlers that are already active, and reuses none of JAX's
    outdated traces.
    """
    with handlers.block(), current_traces(), handlers.trace() as trace, ExitStack() as entered:
        for handler in stack:
            entered.enter_context(handler)
        return ModelRun(model(), trace)


class intercept(Messenger):
    """A handler that calls ``process(message)`` on each message as it goes out. `process` may edit it."""

    def __init__(self, process: Callable[[Message], None]) -> None:
        super().__init__()
        self.process_message = process
