"""The backtracking line search of every Newton-type method here. It runs in NumPy or under a JAX trace."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from ppl_rom.device import Condition, choose, loop
from ppl_rom.types import Array, Namespace

_Position = TypeVar("_Position")  # a pytree: a point, with whatever the caller needs to step on from there


class StepOutcome(NamedTuple, Generic[_Position]):
    """The result of one trial step of a line search: the point reached, and whether it is accepted."""

    point: _Position
    better: Condition
    next_length: Array | None = None  # if accepted; by default twice this one's, and at most 1


class LineSearch(NamedTuple, Generic[_Position]):
    """The state of a line search: the best point so far, and counts of the steps tried and accepted."""

    best: _Position
    length: Array  # the multiple of the best point's step that is to be tried next
    trials: int = 0
    accepted: int = 0


def line_search(
    xp: Namespace,
    attempt: Callable[[_Position, Array], StepOutcome[_Position]],
    start: _Position,
    unfinished: Callable[[LineSearch[_Position]], Condition],
    shrink: float = 0.5,
    blank_start: bool = False,
) -> LineSearch[_Position]:
    """Shorten a step until it is accepted, and go on from where it ends, for as long as `unfinished` says.

    Args:
        attempt: ``(point, length)`` tries `length` times the step from that point. The first length is 1.
        shrink: the factor on the length after a rejection.
        blank_start: True if `start` has a position and a zero step, but no value yet. The first trial is then
            always made and accepted. So a traced objective is compiled once, inside the loop.
    """

    def is_blank(search: LineSearch) -> Condition:
        return blank_start and search.trials == 0

    def step(search: LineSearch) -> LineSearch:
        """Try one step. Move there if it is accepted, and otherwise shorten the next trial."""
        point, better, length = attempt(search.best, search.length)
        better = better | is_blank(search)
        if length is None:
            length = xp.minimum(2 * search.length, 1)
        best, length = choose(better, (point, length), (search.best, shrink * search.length))
        return LineSearch(best, length, search.trials + 1, search.accepted + xp.int32(better))

    first = LineSearch(start, xp.ones(()))
    return loop(xp, lambda search: is_blank(search) | unfinished(search), step, first)
