"""Learn static parameters online, by importance sampling with one filter for each draw of them."""

from collections.abc import Iterator

import numpy as np

from ppl_rom.diagnostics.weights import normalise, weight_ess
from ppl_rom.online.bank.bank import HOPELESS, Bank, BankState
from ppl_rom.online.bank.members import check_failures
from ppl_rom.online.bank.particles import ROW
from ppl_rom.online.bank.proposal import Mixture, flattened
from ppl_rom.online.engine import START, Lost, RecentSteps, refusal
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.types import Array

_ROUNDS = 12  # of refitting, before the filters grow whether or not the proposal is still moving
_LARGEST = 16  # the most by which the number of filters may be multiplied
# A step fits poorly if its Gaussian approximation is off by more than this probability, as after a vague
# start. The next line gives the shares of such steps that draws of paths, and of parameters, may rest on.
_MISFIT = 0.05
_IN_PATHS, _IN_PARAMETERS = 0.1, 0.25


class ParameterBank(Bank):
    """Learns static parameters by importance sampling, with one filter for each draw of them.

    When the weights grow uneven, the proposal is refitted, the parameters are drawn anew, and all the data is
    filtered again. The posterior narrows as 1/√t with the number of steps t, so these refits come at times
    that grow geometrically, and the mean cost of a step stays the same. Without parameters there is one
    filter, which must then be Gaussian.

    A refit draws twice the usual number, since half come from the prior. Those weigh nothing until later data
    favours a mode that the others have left, which no ESS of theirs would show.
    """

    def path(self, length: int, count: int, rng: np.random.Generator) -> RecentSteps:
        # The last state alone needs only the last step to fit, since its check holds all earlier errors.
        self._check_fit(self.records[-1:], 0)
        if length > 1 or self.space.parameter_dim:
            self._check_fit(self.records, _IN_PATHS if length > 1 else _IN_PARAMETERS)
        return super().path(length, count, rng)

    def last_states(self, count: int, rng: np.random.Generator) -> Array:
        return super().path(0, count, rng).states[0]

    def history(self, count: int, rng: np.random.Generator) -> Iterator[RecentSteps]:
        self._check_fit(self.records, _IN_PATHS)
        return super().history(count, rng)

    def _check_fit(self, records: list[np.ndarray], share: float) -> None:
        """Raise `Lost` if the Gaussian approximation is poor in more than `share` of the steps `records`."""
        if self.members.approximate and np.mean([misfit > _MISFIT for _, misfit in records]) > share:
            raise Lost("the state isn't near enough to Gaussian")

    def _advance(self, state: BankState | None, t: int) -> tuple[BankState, float]:
        if state is None:
            state = self._draw(Mixture.around_prior(self.space.parameter_dim), self.members.count, ROW, 0, t)
        else:
            state = self._run(state, state.now, t)
        if not self.space.parameter_dim:
            if not _ess(state):
                raise Lost("the program isn't finite around its forecast")
            return state, np.inf
        if _ess(state) < self.members.count / 4:
            state = self._refit(state, t)
        check_failures(state.thetas, state.log_shares, state.now.log_evidence, state.now.beliefs.failed)
        return state, _ess(state)

    def _refit(self, state: BankState, t: int) -> BankState:
        """Even out the parameters' weights by adaptive importance sampling on the data through step `t`.

        If a new proposal doesn't help, use more filters, and more particles in each if they have any. Raises
        `Lost` once that is too costly.
        """
        usual, reason = self.members.count, "the parameters' weights stay uneven"
        count, size = usual, int(state.sizes[0, 1])
        proposal, rounds, failures = Mixture.around_prior(self.space.parameter_dim), 0, 0
        while (ess := _ess(state)) < 0.35 * usual:
            moving = False
            if ess:
                rng = np.random.default_rng([self.seed, int(state.attempt), 0, 1])
                log_weights = flattened(state.log_weights, usual / 5)
                proposal = Mixture.fit(state.thetas.astype(float), log_weights, rng)
                old = standard_normal_log_density(state.thetas) - state.log_shares
                moving = normalise(log_weights) @ (proposal.log_density(state.thetas) - old) > 0.3
            elif (failures := failures + 1) > HOPELESS:
                raise refusal(t)
            if rounds >= _ROUNDS or (rounds and not moving):
                rounds = 0
                size, count = (2 * size, count + 64) if self.members.random else (size, 2 * count)
                if count > _LARGEST * usual:
                    raise Lost(reason)
                self._check_affordable(count, np.array([[START, size]]), t + 1, reason)
            state = self._draw(proposal, 2 * count, size, state.attempt + 1, t)
            rounds += 1
        return state

    def _draw(self, proposal: Mixture, count: int, size: int, attempt: int, t: int) -> BankState:
        """Draw `count` parameter vectors from `proposal`, and run a filter at each through step `t`."""
        self._check_memory(count, size)
        rng = np.random.default_rng([self.seed, int(attempt), 0, 2])
        thetas = proposal.draw(rng, count).astype(self.space.dtype)
        log_shares = standard_normal_log_density(thetas.astype(float)) - proposal.log_density(thetas)
        return self._start(thetas, log_shares, size, attempt, t)


def _ess(state: BankState) -> float:
    """The effective sample size of the filters' importance weights, or zero if all have failed."""
    return float(weight_ess(state.log_weights)) if np.isfinite(state.log_weights).any() else 0.0
