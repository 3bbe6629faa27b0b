"""Evaluate and invert a 10-D order-3 integrated-squared map, beside TransportMaps.

    python -m venv peer && peer/bin/pip install TransportMaps
    python benchmarks/maps_peer.py --peer peer/bin/python

Both maps have all terms of total order 3, with the identity's coefficients plus noise, in float64. Each job
runs twice on 10,000 points, and the faster run counts. Larger batches gain TransportMaps under 10%.
"""

import argparse
import json
import subprocess
import sys
import time

import numpy as np

DIM, ORDER, NOISE = 10, 3, 0.005
BATCH = 10_000


def best_of_two(job, points):
    """The result, and the seconds that a point takes."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        result = job(points)
        times.append(time.perf_counter() - start)
    return result, min(times) / len(points)


def measure(forward, inverse, terms, inverted=BATCH):
    x = np.random.default_rng(1).standard_normal((BATCH, DIM))
    z, evaluate = best_of_two(forward, x)
    back, invert = best_of_two(inverse, z[:inverted])
    error = float(np.abs(back - x[:inverted]).max())
    return {"terms": int(terms), "evaluate": evaluate, "invert": invert, "error": error}


def peer_map():
    from TransportMaps.Maps import assemble_IsotropicIntegratedSquaredTriangularTransportMap as assemble

    transport = assemble(DIM, ORDER, span="total")
    noise = NOISE * np.random.default_rng(0).standard_normal(transport.n_coeffs)
    transport.coeffs = transport.get_identity_coeffs() + noise
    return transport


def our_map():
    from ppl_rom.transport import Terms, TriangularMap

    terms = Terms.total_order(DIM, ORDER)
    noise = NOISE * np.random.default_rng(0).standard_normal(len(terms))
    return TriangularMap(terms, TriangularMap(terms).coefficients + noise)


def peer():
    transport = peer_map()
    # It inverts one point at a time, in seconds, so one tells its rate.
    return {"TransportMaps": measure(transport.evaluate, transport.inverse, transport.n_coeffs, 1)}


def ours():
    import jax
    import numpyro

    from ppl_rom.transport import TriangularMap

    numpyro.enable_x64()
    transport = our_map()
    terms = transport.terms

    def jitted(method):
        compiled = jax.jit(method)
        return lambda points: np.asarray(compiled(transport, points)[0])

    return {
        "ppl_rom, jit": measure(jitted(TriangularMap.forward), jitted(TriangularMap.inverse), len(terms)),
        "ppl_rom, NumPy": measure(transport, transport.inv, len(terms)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", default=sys.executable, help="the Python that has TransportMaps")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(peer()))
        sys.exit()
    reply = subprocess.run(
        [options.peer, __file__, "--as-peer"], check=True, stdout=subprocess.PIPE, text=True
    )
    results = json.loads(reply.stdout.splitlines()[-1]) | ours()
    theirs = results["TransportMaps"]
    print("| | terms | evaluate, µs a point | invert, µs a point | round-trip error |\n|---|---|---|---|---|")
    for name, row in results.items():
        times = [f"{1e6 * row[job]:,.2f} ({theirs[job] / row[job]:,.0f}x)" for job in ["evaluate", "invert"]]
        print(f"| {name} | {row['terms']} | {' | '.join(times)} | {row['error']:.0e} |")
