"""One peer's bootstrap filter on Lorenz-63. `particles_speed.py` runs this in the peer's own environment.

Arguments: the peer's name, a .npz file with `guess` and `y` (time, 2), the particles and the number of runs.
Prints JSON: each warm run's seconds and log evidence. Every peer resamples systematically at half the ESS.
"""

import json
import sys
import time

import numpy as np

DT, PROCESS_SD, NOISE_VARIANCE, FIRST_SD = 0.01, 0.1**0.5, 2.0, 2**0.5


def advance(xp, state):
    x, y, z = state[..., 0], state[..., 1], state[..., 2]
    return state + DT * xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=-1)


def log_likelihood(xp, state, reading):
    squares = (reading[0] - state[..., 1]) ** 2 + (reading[1] - state[..., 2]) ** 2
    return xp.where(
        xp.isnan(reading[0]), 0, -squares / (2 * NOISE_VARIANCE) - np.log(2 * np.pi * NOISE_VARIANCE)
    )


def with_particles(guess, y, count):
    """A Feynman-Kac model by hand, with NumPy's newer generator: faster than the library's distributions."""
    import particles

    rng = np.random.Generator(np.random.SFC64(0))

    class Lorenz(particles.FeynmanKac):
        def M0(self, N):
            return (guess + FIRST_SD * rng.standard_normal((N, 3))).astype(np.float32)

        def M(self, t, xp):
            return advance(np, xp) + PROCESS_SD * rng.standard_normal(xp.shape, np.float32)

        def logG(self, t, xp, x):
            return np.zeros(len(x)) if np.isnan(y[t, 0]) else log_likelihood(np, x.astype(float), y[t])

    def run(_):
        smc = particles.SMC(fk=Lorenz(len(y)), N=count, resampling="systematic", ESSrmin=0.5, collect="off")
        smc.run()
        return smc.logLt

    return run


def with_cuthbert(guess, y, count):
    import cuthbert
    import jax
    import jax.numpy as jnp
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import adaptive, systematic

    def first(key):
        return guess + FIRST_SD * jax.random.normal(key, (3,))

    def move(key, state, inputs):  # the first reading is of the first state
        noise = PROCESS_SD * jax.random.normal(key, (3,))
        return jax.lax.cond(inputs[0] == 0, lambda: state, lambda: advance(jnp, state) + noise)

    def weigh(_, state, inputs):
        return log_likelihood(jnp, state, inputs[1])

    bootstrap = build_filter(first, move, weigh, count, adaptive.ess_decorator(systematic.resampling, 0.5))

    @jax.jit
    def run(seed):
        key, other = jax.random.split(jax.random.key(seed))
        states = cuthbert.filter(
            bootstrap, (jnp.arange(len(y)), y), bootstrap.init_prepare(key=key), key=other
        )
        return states.log_normalizing_constant[-1]

    return run


def with_dynestyx(guess, y, count):
    import dynestyx
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from dynestyx.inference.filters import PFConfig

    class Reading(dist.Distribution):
        def __init__(self, state):
            self.state = state
            super().__init__((), (2,))

        def sample(self, key, sample_shape=()):
            return self.state[1:] + NOISE_VARIANCE**0.5 * jax.random.normal(key, (*sample_shape, 2))

        def log_prob(self, value):
            return log_likelihood(jnp, self.state, value)

    numpyro.enable_validation(False)
    dynamics = dynestyx.DynamicalModel(
        initial_condition=dist.Normal(guess, FIRST_SD).to_event(1),
        state_evolution=lambda x, u, t_now, t_next: dist.Normal(advance(jnp, x), PROCESS_SD).to_event(1),
        observation_model=lambda x, u, t: Reading(x),
    )

    @jax.jit
    def run(seed):
        config = PFConfig(
            n_particles=count, ess_threshold_ratio=0.5, crn_seed=jax.random.key(seed), warn=False
        )
        with dynestyx.Filter(filter_config=config):
            times = jnp.arange(len(y), dtype=float)
            return dynestyx.condition(
                "x", dynamics, obs_times=times, obs_values=jnp.asarray(y)
            ).marginal_loglik

    return run


def measure(run, runs):
    """Seconds and log evidence of each run, after one that warms up."""
    seconds, evidence = [], []
    for seed in range(runs + 1):
        start = time.perf_counter()
        evidence.append(float(run(seed)))
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[1:], "log_evidence": evidence[1:]}


PEERS = {"particles": with_particles, "cuthbert": with_cuthbert, "dynestyx": with_dynestyx}

if __name__ == "__main__":
    name, path, count, runs = sys.argv[1:]
    data = np.load(path)
    print(json.dumps(measure(PEERS[name](data["guess"], data["y"], int(count)), int(runs))))
