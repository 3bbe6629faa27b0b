"""The Metropolis step, the tempering loop and Student's t, against exact answers."""

import numpy as np
from scipy import stats

from ppl_rom.samplers.mcmc.metropolis import crank_nicolson, metropolis
from ppl_rom.samplers.mcmc.tempering import Population, temper
from ppl_rom.samplers.proposal import StudentT


def test_proposals_are_accepted_at_their_odds_and_nan_is_rejected():
    count, odds = 4000, np.array([np.nan, 1e-300, 0.3, 1, np.inf])
    log_odds = np.repeat(np.log(odds), count)
    exponential = np.random.default_rng(0).standard_exponential(len(log_odds))
    proposed = {"z": np.ones((len(log_odds), 2))}
    state, accepted = metropolis(log_odds, exponential, proposed, {"z": 0 * proposed["z"]})
    np.testing.assert_array_equal(state["z"].T, [accepted, accepted])
    rates = accepted.reshape(-1, count).mean(axis=1)
    np.testing.assert_array_equal(rates[[0, 1, 3, 4]], [0, 0, 1, 1])
    assert abs(rates[2] - 0.3) < 4 * np.sqrt(0.3 * 0.7 / count)


def test_tempering_reaches_a_narrow_target_and_its_integral():
    rng, target = np.random.default_rng(0), stats.norm(2, 0.2)

    def at(z):
        return Population(z, target.logpdf(z[:, 0]) + 3, stats.norm.logpdf(z[:, 0]))

    def move(walk):
        for _ in range(40):
            current = walk.population
            proposed = at(crank_nicolson(current.z, 0.4, rng.standard_normal(current.z.shape)))
            walk = walk.accept(rng, proposed, current.log_proposal - proposed.log_proposal)
        return walk

    steps = []
    tempered = temper(rng, at(rng.standard_normal((1000, 1))), move, steps.append)
    assert tempered.walk.beta == 1 and tempered.stages == len(steps) > 1
    assert tempered.error < 0.1 and abs(tempered.log_evidence - 3) < 4 * tempered.error
    assert stats.kstest(tempered.walk.population.z[:, 0], target.cdf).pvalue > 1e-3


def test_the_evidence_survives_moves_that_round_beta_as_an_accelerator_does():
    def log_evidence(constant):
        rng, target = np.random.default_rng(0), stats.norm(0, 0.01)

        def at(z):
            return Population(z, target.logpdf(z[:, 0]) + constant, stats.norm.logpdf(z[:, 0]))

        def draw_exactly(walk):
            scale = (1 - walk.beta + walk.beta / target.var()) ** -0.5
            population = at(scale * rng.standard_normal((1000, 1)))
            return walk._replace(population=population, beta=np.float64(np.float32(walk.beta)))

        return temper(rng, at(rng.standard_normal((1000, 1))), draw_exactly, lambda _: None).log_evidence

    assert abs(log_evidence(-1e8) + 1e8 - log_evidence(0)) < 1e-3


def test_student_t_has_scipys_density_and_draws():
    rng, student = np.random.default_rng(0), StudentT(dim=3, degrees=5)
    x = student.scales(rng, 2000) * rng.standard_normal((2000, 3))
    np.testing.assert_allclose(student.log_prob(x), stats.multivariate_t(np.zeros(3), df=5).logpdf(x))
    assert stats.kstest(np.square(x).mean(axis=1), stats.f(3, 5).cdf).pvalue > 1e-3
