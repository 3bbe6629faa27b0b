"""A bank that learns static parameters, by importance sampling over filters."""

from collections.abc import Iterator, Sequence

import numpy as np

from ppl_rom.diagnostics.weights import normalise, weight_ess
from ppl_rom.memory import require_memory
from ppl_rom.online.bank.bank import HOPELESS, Bank, BankState, origin_of
from ppl_rom.online.bank.members import check_failures
from ppl_rom.online.bank.particles import ROW
from ppl_rom.online.bank.proposal import Mixture, flattened
from ppl_rom.online.engine import START, Lost, RecentSteps, Track, zero_density_error
from ppl_rom.online.series import Rows
from ppl_rom.transport.gaussian import standard_normal_log_density


class ParameterBank(Bank):
    """Members at draws of θ. When their weights grow uneven, θ is drawn anew and the record is run again.

    The posterior narrows as 1/√t, so these refits come at times that grow geometrically, and the mean cost of
    a step stays the same. Without parameters there is one member, which must then be Gaussian.

    A refit draws twice its count, since half come from the prior. Those weigh nothing until later data
    favours a mode that the others have left, which no ESS of theirs would show.
    """

    _ROUNDS = 12  # of refitting, before the bank grows whether or not the proposal is still moving
    _LARGEST = 16  # times its first count
    _MISFIT = 0.05  # a worse step, as after a vague start, may take up these shares of the record:
    _IN_PATHS, _IN_PARAMETERS = 0.1, 0.25

    def path(
        self, track: Track, rows: Sequence[Rows], length: int, count: int, rng: np.random.Generator
    ) -> RecentSteps:
        """The last state alone needs only the last step to fit, since its check holds all earlier errors."""
        self._check_fit(track.records[-1:], 0)
        if length > 1 or self.space.parameter_dim:
            self._check_fit(track.records, self._IN_PATHS if length > 1 else self._IN_PARAMETERS)
        return super().path(track, rows, length, count, rng)

    def history(
        self, track: Track, rows: Sequence[Rows], count: int, rng: np.random.Generator
    ) -> Iterator[RecentSteps]:
        self._check_fit(track.records, self._IN_PATHS)
        return super().history(track, rows, count, rng)

    def _check_fit(self, records: Sequence[np.ndarray], share: float) -> None:
        if self.members.approximate and np.mean([misfit > self._MISFIT for _, misfit in records]) > share:
            raise Lost("the state isn't near enough to Gaussian")

    def _advance(self, state: BankState | None, rows: Sequence[Rows], t: int) -> tuple[BankState, float]:
        if state is None:
            proposal = Mixture.around_prior(self.space.parameter_dim)
            state = self._drawn(proposal, self.members.count, ROW, 0, rows, t)
        else:
            state = self._run(state, state.now, rows, t)
        if not self.space.parameter_dim:
            if not _ess(state):
                raise Lost("the program isn't finite around its forecast")
            return state, np.inf
        if _ess(state) < self.members.count / 4:
            state = self._refit(state, rows, t)
        check_failures(state.thetas, state.log_shares, state.now.log_evidence, state.now.beliefs.failed)
        return state, _ess(state)

    def _refit(self, state: BankState, rows: Sequence[Rows], t: int) -> BankState:
        """Adaptive importance sampling. If a better proposal doesn't help, the bank grows."""
        wanted, reason = 0.35 * self.members.count, "the parameters' weights stay uneven"
        count, size = self.members.count, int(state.sizes[0, 1])
        proposal, rounds, failures = None, 0, 0
        while _ess(state) < wanted:
            rng = np.random.default_rng([self.seed, int(state.attempt), 0, 1])
            moving = False
            if _ess(state):
                log_weights = flattened(self._log_weights(state), self.members.count / 5)
                proposal = Mixture.fit(state.thetas.astype(float), log_weights, rng)
                old = standard_normal_log_density(state.thetas) - state.log_shares
                moving = normalise(log_weights) @ (proposal.log_density(state.thetas) - old) > 0.3
            elif (failures := failures + 1) > HOPELESS:
                raise zero_density_error(t)
            if rounds >= self._ROUNDS or (rounds and not moving):
                rounds = 0
                size, count = (2 * size, count + 64) if self.members.random else (size, 2 * count)
                if count > self._LARGEST * self.members.count:
                    raise Lost(reason)
                self._check_affordable(count, np.array([[START, size]]), t + 1, reason)
            proposal = proposal or Mixture.around_prior(self.space.parameter_dim)
            state, rounds = self._drawn(proposal, 2 * count, size, state.attempt + 1, rows, t), rounds + 1
        return state

    def _drawn(
        self, proposal: Mixture, count: int, size: int, attempt: int, rows: Sequence[Rows], t: int
    ) -> BankState:
        require_memory(self._bytes(count, size), f"A bank of {count:,} filters", "Use `sample`.")
        thetas = proposal.draw(np.random.default_rng([self.seed, int(attempt), 0, 2]), count)
        thetas, origin = thetas.astype(self.space.dtype), origin_of(count)
        log_shares = standard_normal_log_density(thetas.astype(float)) - proposal.log_density(thetas)
        state = BankState(thetas, log_shares, np.array([[START, size]]), attempt, origin, origin)
        return self._run(state, origin, rows, t)


def _ess(state: BankState) -> float:
    log_weights = state.log_shares + state.now.log_evidence
    return float(weight_ess(log_weights)) if np.isfinite(log_weights).any() else 0.0
