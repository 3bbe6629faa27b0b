"""The members of a bank: filters that run side by side, each at its own θ."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np


class Members(Protocol):
    """Beliefs are pytrees of arrays that start with the axis of members.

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


def in_blocks(kernel: Callable[..., Any], block: int, rows: Any, *shared: Any) -> Any:
    """``kernel(rows, *shared)`` on `block` rows at a time, so that one compilation serves any number."""
    count = len(jax.tree.leaves(rows)[0])

    def part(start: int) -> Any:
        stop = start + block
        index = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
        return jax.tree.map(np.asarray, kernel(jax.tree.map(lambda leaf: leaf[index], rows), *shared))

    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *map(part, range(0, count, block)))
