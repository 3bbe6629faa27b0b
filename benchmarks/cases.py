"""The rows of `run.py`. A contender is a generator: it sets up, untimed, and yields a `Call` for each row.

Each contender has a process of its own, in an empty folder. Imports stay inside the functions, since some
cases time them, and a peer's environment has neither JAX nor ppl_rom.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

SERIES = Path(__file__).resolve().parents[2] / "shared" / "data" / "series"
MAIN = "`sample`"


class Call(NamedTuple):
    label: str  # a peer's call goes beside ours of the same label
    run: Callable  # takes 0 when cold, and 1 when warm
    note: Callable = lambda result: ""  # of the last result; None if that doesn't count
    setting: str = ""  # a peer may yield one label with several


class Case(NamedTuple):
    ours: Callable
    peer: Callable | None = None
    peer_name: str = ""
    environment: str = ""  # the name by which --peer gives the peer's Python, if it needs its own
    whole_process: bool = False  # whether cold times count from the start of the process


def importing():
    import numpyro  # noqa: F401

    yield "`import ppl_rom`, after NumPyro", lambda _: __import__("ppl_rom")


def ess_note(results):
    from samplers import worst_bulk_ess

    return f"ESS {worst_bulk_ess(results):,.0f}"


def nile(name, ours):
    import numpy as np
    import numpyro
    from samplers import CORES, contender

    from ppl_rom.models import local_level

    model, y = getattr(local_level, name), np.loadtxt(SERIES / "nile.csv", delimiter=",", skiprows=1)[:, 1]
    label, series = "`sample` and `build_rom`, imports counted", [y, y[::-1].copy()]
    if not ours:
        numpyro.set_host_device_count(CORES)
        nuts = contender("nuts diagonal", model, 1000 // CORES, derived=())
        yield label, lambda seed: nuts(seed, [{"y": series[seed]}]), ess_note
        return

    def both(seed):
        from ppl_rom import build_rom, sample

        idata = sample(model, {"y": series[seed]}, seed=seed, progress=False)
        build_rom(idata)
        return [{name: site.values for name, site in idata.posterior.items()}]

    yield label, both, ess_note


def sampling(problem, contenders, length=None):
    """`contenders` maps names in `samplers.py` to draws per chain. The first is the one that meets NUTS."""
    import arviz  # noqa: F401  (imports aren't timed)
    import fresh_models
    import jax
    import numpyro
    from samplers import CORES, contender, load

    numpyro.set_host_device_count(CORES)
    if length:
        model = getattr(fresh_models, problem)
        data = [[{"y": y}] for y in fresh_models.simulate(model, 0, length, experiments=2)]
        jax.clear_caches()
    else:
        model, simulate = load(problem)
        data = [simulate(0), simulate(1)]
    for index, (name, draws) in enumerate(contenders.items()):
        label = "`TransportKernel`" if name == "kernel" else f'`sample(method="{name}")`'
        run, peer = contender(name, model, draws), name.startswith("nuts ")
        label = MAIN if peer or not index else label
        setting = name.removeprefix("nuts ") if label == MAIN else ""
        yield label, lambda seed, run=run: run(seed, data[seed]), ess_note, setting


def beside_nuts(problem, ours, nuts, length=None):
    return Case(partial(sampling, problem, ours, length), partial(sampling, problem, nuts, length), "NUTS")


def lorenz_readings(length):
    import numpy as np
    from particles_peer import advance

    rng, x, y = np.random.default_rng(0), np.array([1.5, -1.5, 25.5]), np.full((length, 2), np.nan)
    for t in range(length):
        y[t], x = x[1:] + rng.normal(0, 2**0.5, 2) if t % 8 == 0 else np.nan, advance(np, x)
    return np.array([1.5, -1.5, 25.5]), y


def online(length):
    import arviz  # noqa: F401

    from ppl_rom import Assimilator
    from ppl_rom.models import lorenz

    model, (guess, y) = lorenz.lorenz63().model, lorenz_readings(length + 1)
    made = [Assimilator(model, {"guess": guess, "y0": y[0]}) for _ in range(2)]
    yield "`Assimilator.extend`", lambda seed: made[seed].extend(y=y[1:])
    for each in made:
        each.steps or each.extend(y=y[1:])
    yield "`update`", lambda seed: made[seed].update(y=y[1])
    for name in ("filtered", "smoothed", "diagnostics"):
        yield f"`{name}`", lambda seed, name=name: getattr(made[seed], name)()
    yield "`forecast`, 20 steps", lambda seed: made[seed].forecast(20)
    yield "`save` and `load`", lambda seed: (made[seed].save("a.nc"), Assimilator.load("a.nc", model))


def bootstrap(ours):
    from particles_peer import with_particles

    guess, y = lorenz_readings(1001)
    if ours:
        from particles_speed import lorenz_filters

        filters, theta = lorenz_filters({"guess": guess, "y0": y[0], "y": y[1:]})
    run = (lambda _: filters.run(theta, 10_000).log_evidence[0]) if ours else with_particles(guess, y, 10_000)
    yield "one bootstrap filter", run, lambda evidence: f"log evidence {evidence:.1f}"


def map_points(ours):
    import maps_peer
    import numpy as np

    transport = maps_peer.our_map() if ours else maps_peer.peer_map()
    x = np.random.default_rng(1).standard_normal((maps_peer.BATCH, maps_peer.DIM))
    yield "`forward`, 10,000 points", lambda _: (transport.forward if ours else transport.evaluate)(x)
    yield "`inverse`, 1 point", lambda _: transport.inverse(x[:1])
    if ours:
        from ppl_rom import formats  # noqa: F401  (imports aren't timed)
        from ppl_rom.transport import load_map

        yield "`inverse`, 10,000 points", lambda _: transport.inverse(x)
        yield "`save` and `load_map`", lambda _: (transport.save("map.nc"), load_map("map.nc"))


def map_fits(dim):
    import numpy as np

    from ppl_rom import transport

    target = transport.Target.of(lambda z: -(z[::2] ** 2 / 2 + 2 * (z[1::2] - z[::2] ** 2) ** 2).sum(), dim)
    x = np.random.default_rng(0).standard_normal((4000, dim))
    x[:, 1::2] = x[:, ::2] ** 2 + x[:, 1::2] / 2
    terms = transport.Terms.total_order(dim, 2, np.eye(dim, k=-1))
    points = transport.quasi_monte_carlo(dim, 64 * len(terms))

    def note(fit):
        return f"½ Var {fit.diagnostic:.1g}"

    yield "`fit_map`", lambda seed: transport.fit_map(target, seed=seed), note
    yield "`fit_terms`", lambda _: transport.fit_terms(target, terms, points), note
    yield "`fit_samples`, 4,000 samples", lambda _: transport.fit_samples(x)


def factorising(size, job, name):
    """Settings that miss the optimal error by over 1% don't count."""
    import rom_peers

    problem = rom_peers.Problem(size)
    optimum, error = problem.optimal_error(job), getattr(problem, f"{job}_error")
    for setting, fit, read in getattr(rom_peers, name)(problem, job):

        def note(model, read=read):
            excess = error(read(model)) / optimum - 1
            return f"error {excess:+.1%}" if excess < 0.01 else None

        yield f'`build_rom(method="{job}")`, rank 30', lambda _, fit=fit: fit(), note, setting


def invasion(cells, **options):
    """The model, two sets of records, and their posteriors."""
    import fresh_models

    from ppl_rom import sample

    model = fresh_models.invasion(cells)
    data = [fresh_models.records(model, seed) for seed in (0, 1)]
    return model, data, [sample(model, own, draws=25, progress=False, **options) for own in data]


def reduced(cells):
    import jax

    from ppl_rom import build_rom, load_rom

    model, _, idata = invasion(cells)
    builds = {
        "": {},
        ', method="pod"': {"method": "pod"},
        ', method="opinf", params=': {"method": "opinf", "params": "growth"},
        ", rank=8, refine=True": {"rank": 8, "refine": True},
        ", model=": {"model": model},
    }
    for text, options in builds.items():
        run = partial(lambda seed, options: build_rom(idata[seed], **options), options=options)
        yield f"`build_rom(idata{text})`", run, lambda rom: f"rank {rom.rank}"
    rom, draws = build_rom(idata[0], model=model, rank=12), idata[1].posterior.isel(experiment=0)
    x, params = draws.x.isel(time=0), {"growth": draws.growth}
    z, plain = rom.encode(x), {"growth": draws.growth.values}
    step = jax.jit(rom.step)
    yield "`encode`, 100 states", lambda _: rom.encode(x)
    yield "`decode`", lambda _: rom.decode(z)
    yield "`lift`", lambda _: jax.block_until_ready(rom.lift(z.values))
    yield "`project`", lambda _: rom.project(x)
    yield "`step`, under `jit`", lambda _: step(z.values, plain).block_until_ready()
    yield "`roll_out`, 50 steps", lambda _: jax.block_until_ready(rom.roll_out(z, 50, params=params))
    yield "`predict`, 50 steps", lambda _: rom.predict(x, 50, params=params)
    yield "`bands`, 10 steps", lambda _: rom.bands(x, 10, params=params)
    yield "`truncate`", lambda _: rom.truncate(4)
    yield "`summary`", lambda _: rom.summary()
    yield "`save` and `load_rom`", lambda _: (rom.save("rom.nc"), load_rom("rom.nc", model))


def workflows(cells):
    import jax
    import matplotlib.pyplot as plt
    from numpyro.infer.util import log_density

    import ppl_rom
    from ppl_rom import plots

    model, data, idata = invasion(cells, prior_draws=100)
    rom, quiet = ppl_rom.build_rom(idata[0], model=model, rank=12), {"draws": 25, "progress": False}
    point = {name: idata[0].posterior[name].values[0, 0, 0] for name in ("amplitudes", "growth")}
    masked = jax.jit(lambda y: log_density(ppl_rom.mask_missing(model), (y,), {}, point)[0])
    yield "`mask_missing`, one density", lambda seed: float(masked(data[seed].y.values[0]))
    yield "`sample(store=)`", lambda seed: ppl_rom.sample(model, data[seed], store=f"{seed}.zarr", **quiet)
    yield "`posterior_predictive`", lambda seed: ppl_rom.posterior_predictive(model, idata[seed])
    yield "`learn_prior`", lambda seed: ppl_rom.learn_prior(model, data[seed], **quiet)
    yield "`delayed_acceptance`", lambda seed: ppl_rom.delayed_acceptance(model, data[seed], rom=rom, **quiet)
    yield "`compare_roms`", lambda seed: ppl_rom.compare_roms(idata[seed], progress=False)
    yield "`basis_stability`", lambda seed: ppl_rom.basis_stability(idata[seed])
    yield "`uninformed_directions`", lambda seed: ppl_rom.uninformed_directions(idata[seed])
    plt.switch_backend("Agg")
    yield "`plots.spectrum`, drawn", lambda _: plots.spectrum(rom).figure.canvas.draw()


def _both(contender, *arguments):
    return partial(contender, *arguments, ours=True), partial(contender, *arguments, ours=False)


def _factorising(size, job, peer, peer_name):
    return Case(*(partial(factorising, size, job, name) for name in ("ours", peer)), peer_name, "rom")


CASES = {
    "import": Case(importing),
    "Nile": Case(*_both(nile, "model"), "NUTS alone", whole_process=True),
    "Nile, unknown variances": Case(
        *_both(nile, "model_with_unknown_noise"), "NUTS alone", whole_process=True
    ),
    "epidemic, 60 days": beside_nuts(
        "epidemic",
        {"auto": 600, "transport": 600, "nuts": 600, "sis": 600, "kernel": 600},
        {"nuts diagonal": 1500, "nuts dense": 600},
        length=60,
    ),
    "pendulum, 50 steps": beside_nuts("pendulum", {"auto": 500, "smc": 500}, {"nuts diagonal": 500}, 50),
    "pendulum, 2,000 steps": beside_nuts("pendulum", {"auto": 500}, {"nuts diagonal": 500}, 2000),
    "eight schools": beside_nuts("eight_schools", {"transport": 3500}, {"nuts diagonal": 3500}),
    "lynx-hare": beside_nuts("lynx_hare", {"transport": 3700}, {"nuts dense": 2500}),
    "Cox process, 4,096 cells": beside_nuts("cox", {"transport": 3300}, {"nuts diagonal": 1600}),
    "convection, setup iv": beside_nuts("convection", {"smc": 175}, {"nuts diagonal 100 6": 130}),
    "Lorenz-63 online, 20 steps": Case(partial(online, 20)),
    "Lorenz-63 online, 1,000 steps": Case(partial(online, 1000)),
    "Lorenz-63, 10,000 particles": Case(*_both(bootstrap), "particles", "particles"),
    "10-D map of order 3": Case(*_both(map_points), "TransportMaps", "maps"),
    "2-D banana": Case(partial(map_fits, 2)),
    "20-D banana": Case(partial(map_fits, 20)),
    "POD of 1,024 x 10,000": _factorising("wide", "pod", "sklearn", "scikit-learn"),
    "POD of 50,000 x 2,000": _factorising("tall", "pod", "sklearn", "scikit-learn"),
    "DMD of 1,024 x 10,000": _factorising("wide", "dmd", "pydmd", "PyDMD"),
    "DMD of 50,000 x 2,000": Case(partial(factorising, "tall", "dmd", "ours")),
    "invasion ROM, 64 cells": Case(partial(reduced, 64)),
    "invasion ROM, 8,192 cells": Case(partial(reduced, 8192)),
    "invasion workflows, 64 cells": Case(partial(workflows, 64)),
    "invasion workflows, 2,048 cells": Case(partial(workflows, 2048)),
}
