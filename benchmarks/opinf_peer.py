"""The `opinf` package's side of cylinder.py and simulator_free.py, which run it in its own environment."""

import pickle
import subprocess
import sys
import time
import warnings
from itertools import product

import numpy as np


def run(python, job, *arguments):
    """For each of the peer's settings: a description, the seconds to build, and the predictions."""
    done = subprocess.run(
        [python, __file__], input=pickle.dumps((job, arguments)), stdout=subprocess.PIPE, check=True
    )
    return pickle.loads(done.stdout)


def timed(build):
    """Its result, and the least time of up to three runs."""
    seconds = []
    while len(seconds) < 3 and sum(seconds) < 1.5:
        start = time.perf_counter()
        result = build()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def cylinder(times, states, first, steps):
    """Discrete and continuous models, with one or two penalties, which the package's own search picks."""
    import opinf

    step, size = times[1] - times[0], states.shape[1]
    ahead = step * np.arange(steps + 1)
    for discrete, terms, penalties in product((True, False), ("cAH", "AH"), (1, 2)):
        sizes = [size + ("c" in terms), size * (size + 1) // 2]
        grid = np.logspace(-4, 1, 11) if penalties == 1 else np.logspace(-4, 1, 6)
        search = {
            "candidates": list(product(grid, repeat=penalties)),
            "states": [states.T],
            "regularizer_factory": lambda values, sizes=sizes: np.repeat(np.resize(values, 2), sizes),
            "gridsearch_only": True,
        }

        def build(discrete=discrete, terms=terms, search=search):
            solver = opinf.lstsq.TikhonovSolver()
            if discrete:
                rom = opinf.ROM(opinf.models.DiscreteModel(terms, solver))
                return rom.fit_regselect_discrete(**search, num_test_iters=1000)
            rates = opinf.ddt.UniformFiniteDifferencer(times, "ord6")
            rom = opinf.ROM(opinf.models.ContinuousModel(terms, solver), ddt_estimator=rates)
            return rom.fit_regselect_continuous(**search, train_time_domains=times, test_time_length=100)

        label = f"{'discrete' if discrete else 'continuous'} {terms}, {penalties} penalties"
        try:
            rom, seconds = timed(build)
        except RuntimeError:  # no candidate stayed bounded
            yield label, np.nan, np.full((steps, size), np.nan)
            continue
        path = (rom.predict(first, steps + 1) if discrete else rom.predict(first, ahead, rtol=1e-6)).T[1:]
        yield label, seconds, np.pad(path, [(0, steps - len(path)), (0, 0)], constant_values=np.nan)


def convection(states, nu, rank, firsts, new_nu, steps):
    """A discrete model whose linear operator is affine in ν. Its search for penalties is timed too."""
    import opinf

    def standard(values):
        return (values - nu.mean()) / nu.std()

    def coefficients(value):
        return np.array([1.0, float(np.squeeze(value))])

    sizes = [2 * rank, rank * (rank + 1) // 2]
    grids = {"one penalty": [np.logspace(0, 5, 6)], "two penalties": [[1e-2, 1], [1e2, 1e3, 1e4]]}
    for label, grid in grids.items():

        def build(grid=grid):
            linear = opinf.operators.AffineLinearOperator(coefficients, nterms=2)
            terms = [linear, opinf.operators.QuadraticOperator()]
            model = opinf.models.ParametricDiscreteModel(terms, opinf.lstsq.TikhonovSolver())
            basis = opinf.basis.PODBasis(num_vectors=rank, svdsolver="randomized", max_vectors=rank)
            return opinf.ParametricROM(model, basis=basis).fit_regselect_discrete(
                list(product(*grid)),
                standard(nu),
                [each.T for each in states],
                regularizer_factory=lambda values: np.repeat(np.resize(values, 2), sizes),
                gridsearch_only=True,
            )

        rom, seconds = timed(build)
        paths = [
            rom.predict(p, first, steps + 1).T for p, first in zip(standard(new_nu), firsts, strict=True)
        ]
        yield label, seconds, np.array(paths)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(list(globals()[job](*arguments)), sys.stdout.buffer)
