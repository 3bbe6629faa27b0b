"""The interface of filters that run side by side in a bank, each at its own static parameters."""

from typing import NamedTuple, Protocol

import numpy as np

from ppl_rom.online.engine import Lost
from ppl_rom.program.statespace import ChainArgs
from ppl_rom.types import PyTree

_NEIGHBOURED = 64  # failed points whose likelihood is guessed
_TRUNCATED = 0.02  # the share of the posterior that failures may hide


class BankMove(NamedTuple):
    """The inputs of one time step, or of the draw of the initial state, for filters that run side by side."""

    thetas: np.ndarray  # (members, parameter_dim)
    before: PyTree  # the filtering distributions before the step; None for the initial state
    args: ChainArgs  # the model's arguments, which hold the step's data
    rng: np.random.Generator

    @property
    def later(self) -> bool:
        """True for a time step, and False for the draw of the initial state."""
        return self.before is not None


class Picks(NamedTuple):
    """Identifies draws from many side-by-side filters: which filter each is from, and where it lies in it."""

    members: np.ndarray  # (draws,)
    positions: np.ndarray  # within that filter: a standard normal point, or the index of a particle


class Members(Protocol):
    """A kind of filter, Gaussian or particle, of which many copies (the members) run side by side.

    Their filtering distributions, called *beliefs*, are one pytree of arrays that start with the axis of
    filters. Its field `failed` marks the filters that were lost because the simulator wasn't finite.
    """

    random: bool  # whether a filter's distribution and evidence carry Monte Carlo error
    approximate: bool  # whether they rest on an approximation, which `misfit` measures
    count: int  # how many to start with, if there are static parameters
    width: int  # about how many numbers a step holds for each filter and particle

    def advance(self, move: BankMove, size: int, linked: bool) -> tuple[PyTree, np.ndarray]:
        """Take one time step, and return the new filtering distributions and each filter's log evidence.

        That is -inf for a filter that failed. Particle filters get `size` particles each. If `linked`, the
        distributions also keep what `back` needs for backward sampling.
        """

    def misfit(self, move: BankMove, after: PyTree, weights: np.ndarray) -> float:
        """Estimate the error in a probability that the filters' approximation makes at this step.

        `after` holds their filtering distributions, and `weights` their normalised weights. Raises `Lost` if
        the error is too large.
        """

    def draw(self, beliefs: PyTree, members: np.ndarray, rng: np.random.Generator) -> Picks:
        """Draw once from the filtering distribution of each filter whose index is in `members`."""

    def states(self, beliefs: PyTree, picks: Picks) -> np.ndarray:
        """Return the states ``(draws, state_dim)`` of the draws `picks` from the filtering distributions."""

    def back(self, move: BankMove, after: PyTree, picks: Picks) -> tuple[Picks, np.ndarray]:
        """Take one step of backward sampling from the draws `picks` of the filtering distributions `after`.

        Returns draws of the state before the time step `move`, and the noise that leads from there.
        """


def check_failures(points: np.ndarray, log_prior: np.ndarray, terms: np.ndarray, failed: np.ndarray) -> None:
    """Raise `Lost` if over 2% of the posterior may lie at the points where the simulator `failed`.

    `points` is ``(N, dim)``, `log_prior` holds their log weights before the data, and `terms` their
    log-likelihoods. A failed point is given the likelihood of the nearest one that didn't fail.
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
