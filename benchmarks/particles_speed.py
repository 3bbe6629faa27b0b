"""Particle filters on Lorenz-63 over 1,000 steps: warm time, and the variance of the log evidence.

    python benchmarks/particles_speed.py peers [--runs 5] [particles=PYTHON cuthbert=PYTHON dynestyx=PYTHON]
    python benchmarks/particles_speed.py twisted [--runs 40]

Each PYTHON is the interpreter of an environment that has that peer.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from particles_peer import measure

from ppl_rom.models import lorenz
from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles.runs import Filters
from ppl_rom.samplers.particles.twisting import fit_twists


def report(name: str, result: dict) -> None:
    seconds, evidence = np.median(result["seconds"]), np.array(result["log_evidence"])
    variance = evidence.var(ddof=1)
    print(
        f"{name:18} {seconds:6.3f} s   log evidence {evidence.mean():.3f}   variance {variance:.2g}"
        f"   variance x time {variance * seconds:.2g}",
        flush=True,
    )


def lorenz_filters(data: dict) -> tuple[Filters, np.ndarray]:
    """The filters, and the empty θ of one run."""
    data = {name: values.astype(np.float32) for name, values in data.items()}
    space = StateSpace(Program(lorenz.lorenz63().model, {}, data), data)
    return Filters(space, jax.device_put(space.args(data)), np.random.default_rng(0)), np.zeros((1, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["peers", "twisted"])
    parser.add_argument("peers", nargs="*")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--particles", type=int, default=10_000)
    options = parser.parse_intermixed_args()
    runs, count = options.runs or {"peers": 5, "twisted": 40}[options.what], options.particles

    data = {name: lorenz.lorenz63().simulate()[name].values for name in ("guess", "y0", "y")}
    filters, theta = lorenz_filters(data)
    report("bootstrap", measure(lambda _: filters.run(theta, count).log_evidence[0], runs))

    def twisted(_: int) -> float:
        """Fitting counts in every run."""
        return filters.run(theta, count, twists=fit_twists(filters.space, filters.args)).log_evidence[0]

    if options.what == "twisted":
        report("twisted", measure(twisted, runs))
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder) / "data.npz", Path(__file__).with_name("particles_peer.py")
        np.savez(path, guess=data["guess"], y=np.vstack([data["y0"], data["y"]]))
        for name, _, python in (peer.partition("=") for peer in options.peers):
            command = [python, script, name, path, str(count), str(runs)]
            report(name, json.loads(subprocess.check_output(command).splitlines()[-1]))


if __name__ == "__main__":
    main()
