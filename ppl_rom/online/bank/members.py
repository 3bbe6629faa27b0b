"""What a bank asks of its members, which are filters that run side by side, each at its own parameters θ."""

from typing import NamedTuple, Protocol

import numpy as np

from ppl_rom.online.engine import Lost
from ppl_rom.program.statespace import ChainArgs
from ppl_rom.types import PyTree

_NEIGHBOURED = 64  # failed points whose likelihood is guessed
_TRUNCATED = 0.02  # the share of the posterior that failures may hide


class BankMove(NamedTuple):
    """One move of the chain, as all the members take it."""

    thetas: np.ndarray  # (members, parameter_dim)
    before: PyTree  # the members' beliefs; None for the chain's first move
    args: ChainArgs  # the chain's arguments, which hold the step's data
    rng: np.random.Generator

    @property
    def later(self) -> bool:
        """True for a step, and False for the first move."""
        return self.before is not None


class Picks(NamedTuple):
    """Where each of several draws lies in a bank's beliefs."""

    members: np.ndarray  # (draws,)
    positions: np.ndarray  # within the member: a standard normal point, or the index of a particle


class Members(Protocol):
    """A kind of filter. Its *beliefs* hold every member's filtering distribution.

    They are a pytree of arrays that start with the axis of members. Their field `failed` marks the members
    that were lost because the simulator wasn't finite.
    """

    random: bool  # whether a member's belief and evidence carry Monte Carlo error
    approximate: bool  # whether they rest on an approximation, which `misfit` measures
    count: int  # how many to start with, if there are static parameters
    width: int  # about how many numbers a move holds for each member and particle

    def advance(self, move: BankMove, size: int, linked: bool) -> tuple[PyTree, np.ndarray]:
        """The beliefs after `move`, of `size` particles, and each member's log evidence; -inf if it failed.

        Beliefs that are `linked` also keep what `back` needs.
        """

    def misfit(self, move: BankMove, after: PyTree, weights: np.ndarray) -> float:
        """By how much the move's approximations shift a probability. Raises `Lost` if by too much."""

    def draw(self, beliefs: PyTree, members: np.ndarray, rng: np.random.Generator) -> Picks:
        """Draw once from the belief of each of `members`."""

    def states(self, beliefs: PyTree, picks: Picks) -> np.ndarray:
        """The states ``(draws, state_dim)`` at `picks`."""

    def back(self, move: BankMove, after: PyTree, picks: Picks) -> tuple[Picks, np.ndarray]:
        """Draw where `picks` were before `move`, and the noise that took them from there."""


def check_failures(points: np.ndarray, log_prior: np.ndarray, terms: np.ndarray, failed: np.ndarray) -> None:
    """Raise `Lost` if the posterior presses against the `points` ``(N, dim)`` where the simulator `failed`.

    `terms` are the points' log-likelihoods. A failed point is given that of the nearest one that didn't fail.
    """
    if not failed.any():
        return
    kept = np.logaddexp.reduce((log_prior + terms)[~failed])
    if not np.isfinite(kept):
        return
    points = points / np.maximum(points.std(axis=0), 1e-30)
    stride = -(-failed.sum() // _NEIGHBOURED)
    some, others = np.flatnonzero(failed)[::stride], points[~failed]
    nearest = [np.square(others - point).sum(axis=1).argmin() for point in points[some]]
    hidden = np.logaddexp.reduce(log_prior[some] + terms[~failed][nearest]) + np.log(stride)
    if hidden - kept > np.log(_TRUNCATED):
        raise Lost("the posterior presses against a region where the simulator isn't finite")
