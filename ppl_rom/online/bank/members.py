"""The members of a bank: filters that run side by side, each at its own θ."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from ppl_rom.online.engine import Lost

_NEIGHBOURED = 64  # failed points whose likelihood is guessed
_TRUNCATED = 0.02  # the share of the posterior that failures may hide


class Members(Protocol):
    """Beliefs are pytrees of arrays that start with the axis of members. Their field `failed` marks
    the members that were lost because the simulator wasn't finite.

    Draws come in batches. `chosen` is each draw's member, and a cursor says where the draw is in that member.
    """

    random: bool  # whether a member's belief and evidence carry Monte Carlo error
    approximate: bool  # whether they rest on an approximation, which `misfit` measures
    count: int  # how many to start with, if there are static parameters
    width: int  # about how many numbers a move holds for each member and particle

    def move(
        self, thetas: np.ndarray, beliefs: Any, args: Any, size: int, rng: np.random.Generator, linked: bool
    ) -> tuple[Any, np.ndarray]:
        """The next beliefs, of `size` particles, and each member's log evidence; -inf if it has failed.

        There are no beliefs before the first move. `back` needs `linked` ones.
        """

    def misfit(self, thetas: np.ndarray, before: Any, after: Any, args: Any, weights: np.ndarray) -> float:
        """By how much the move's approximations shift a probability. Raises `Lost` if by too much."""

    def draw(self, beliefs: Any, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A cursor."""

    def states(self, beliefs: Any, chosen: np.ndarray, cursor: np.ndarray) -> np.ndarray: ...

    def back(
        self,
        thetas: np.ndarray,
        before: Any,
        after: Any,
        args: Any,
        chosen: np.ndarray,
        cursor: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cursor in `before`, and the noise of the move from there."""


def check_failures(
    points: np.ndarray, log_prior: np.ndarray, log_likelihood: np.ndarray, failed: np.ndarray
) -> None:
    """Raise `Lost` if the posterior presses against the `points` where the simulator `failed`.

    Each of those is given the likelihood of the nearest point where it didn't.
    """
    if not failed.any() or not np.isfinite(
        kept := np.logaddexp.reduce((log_prior + log_likelihood)[~failed])
    ):
        return
    points = points / np.maximum(points.std(axis=0), 1e-30)
    stride = -(-failed.sum() // _NEIGHBOURED)
    some, others = np.flatnonzero(failed)[::stride], points[~failed]
    nearest = [np.square(others - point).sum(axis=1).argmin() for point in points[some]]
    hidden = np.logaddexp.reduce(log_prior[some] + log_likelihood[~failed][nearest]) + np.log(stride)
    if hidden - kept > np.log(_TRUNCATED):
        raise Lost("the posterior presses against a region where the simulator isn't finite")


def in_blocks(kernel: Callable[..., Any], block: int, rows: Any, *shared: Any) -> Any:
    """``kernel(rows, *shared)`` on `block` rows at a time, so that one compilation serves any number."""
    count = len(jax.tree.leaves(rows)[0])

    def part(start: int) -> Any:
        stop = start + block
        index = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
        return jax.tree.map(np.asarray, kernel(jax.tree.map(lambda leaf: leaf[index], rows), *shared))

    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *map(part, range(0, count, block)))
