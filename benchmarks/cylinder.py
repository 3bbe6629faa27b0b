"""Operator inference on the wake of a cylinder at Re = 100, beside the `opinf` package.

    python -m venv peers && peers/bin/pip install opinf
    python benchmarks/cylinder.py [--peers peers/bin/python] [--quick]

Models learn from t < 200, start from the data at t = 50, and are compared with the data's limit cycle over
t = 250 to 300. Times are warm, and include the search for the penalties. It takes about 35 s with the peer.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import opinf_peer
import xarray as xr

import ppl_rom

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "cylinder_galerkin" / "vonKarman_a.dat"
CASES = {"coefficients 1, 2 and 9": [0, 1, 8], "all nine coefficients": list(range(9))}
TRAINING, START, SETTLED = 2000, 500, 500  # in steps of 0.1: the last is the length of the comparison


def limit_cycle(states, step):
    """The amplitude and angular frequency of the first two coefficients, over the last steps."""
    pair = states[-SETTLED:, 0] + 1j * states[-SETTLED:, 1]
    return np.array([np.abs(pair).mean(), np.abs(np.diff(np.unwrap(np.angle(pair))).mean()) / step])


def compare(times, states, peers):
    step, steps = times[1] - times[0], len(times) - START - 1
    draws = xr.DataArray(states[:TRAINING], {"time": times[:TRAINING]}, ("time", "coefficient"))
    runs = []
    for options in ({}, {"rank": states.shape[1]}):
        rom, seconds = opinf_peer.timed(partial(ppl_rom.build_rom, draws, method="opinf", **options))
        label = f"ours, {'rank' if options else 'default rank'} {rom.rank}"
        runs.append((label, seconds, rom.predict(states[START], steps).values))
    if peers:
        theirs = opinf_peer.run(peers, "cylinder", times[:TRAINING], states[:TRAINING], states[START], steps)
        runs += [(f"opinf, {label}", *rest) for label, *rest in theirs]
    for label, seconds, path in runs:
        with np.errstate(all="ignore"):
            amplitude, frequency = limit_cycle(path, step) / limit_cycle(states, step) - 1
            error = np.linalg.norm(path - states[START + 1 :]) / np.linalg.norm(states[START + 1 :])
        figures = f"amplitude {amplitude:+7.2%}, frequency {frequency:+7.2%}, path error {error:.3f}"
        print(f"  {label:36}{seconds:6.2f} s  {figures if np.isfinite(error) else 'blows up'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", help="the Python that has the opinf package")
    parser.add_argument("--quick", action="store_true", help="three coefficients only")
    options = parser.parse_args()
    if not DATA.exists():
        raise SystemExit(f"Skipped: the outside data {DATA} is absent.")
    table = np.loadtxt(DATA)
    for name, columns in list(CASES.items())[: 1 if options.quick else None]:
        print(name)
        compare(table[:, 0], table[:, 1:][:, columns], options.peers)
