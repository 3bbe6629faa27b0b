"""Times every public call, cold and warm, small and large, beside its peer, and writes docs/benchmarks.md.

    python benchmarks/run.py [case ...] [--call TEXT] [--peer NAME=PYTHON ...] [--list]

The cases are in `cases.py`. Naming some (by any part of the name), or giving --call, reruns just those rows
and keeps the others. A peer that needs an environment of its own runs only if --peer gives its Python.
"""

import time

STARTED = time.perf_counter()

import argparse  # noqa: E402
import json  # noqa: E402
import subprocess  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
from contextlib import chdir  # noqa: E402
from pathlib import Path  # noqa: E402

from cases import CASES, Call  # noqa: E402

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
HEADER = [
    "| case | call | cold, s | warm, s | note | peer | cold, s | warm, s | note | cold ratio | warm ratio |",
    "|---" * 11 + "|",
]
SLOW = 15  # seconds: a first call that takes longer isn't repeated


def measure(name, side, wanted):
    """Print a line of JSON for each of one contender's calls."""
    case = CASES[name]
    for call in (Call(*call) for call in getattr(case, side)()):
        if wanted not in call.label:
            continue
        seconds = []
        for seed in (0, 1):
            began = STARTED if case.whole_process and not seed else time.perf_counter()
            result = call.run(seed)
            seconds.append(time.perf_counter() - began)
            if seconds[0] > SLOW:
                break
        if (note := call.note(result)) is not None:
            print("timed", json.dumps([call.label, call.setting, seconds, note]), flush=True)


def timings(name, side, wanted, python):
    """By call: the best cold and warm seconds over the contender's settings, and the last best's note."""
    command = [python, __file__, name, "--call", wanted, "--measure", side]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    runs = {}
    for label, *run in (json.loads(line[6:]) for line in lines if line.startswith("timed ")):
        runs.setdefault(label, []).append(run)
    best = {}
    for label, own in runs.items():
        setting, _, note = min(own, key=lambda run: run[1][-1])
        seconds = [min((run[1][call] for run in own if call < len(run[1])), default=None) for call in (0, 1)]
        best[label] = seconds, ", ".join(filter(None, [setting, note]))
    return best


def figure(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{float(f'{value:.2g}'):g}"


def rows(name, wanted, pythons):
    case, theirs = CASES[name], {}
    python = pythons.get(case.environment) if case.environment else sys.executable
    ours = timings(name, "ours", wanted, sys.executable)
    if case.peer and python and ours:
        theirs = timings(name, "peer", wanted, python)
    for label, (seconds, note) in ours.items():
        other, remark = theirs.get(label, ([None, None], ""))
        other = [other[0], other[1] and min(other)]  # noise in a second run mustn't flatter us
        ratios = [a and b and b / a for a, b in zip(seconds, other, strict=True)]
        peer = case.peer_name if label in theirs else ""
        cells = name, label, *map(figure, seconds), note, peer, *map(figure, other), remark
        yield (name, label), "| " + " | ".join([*cells, *map(figure, ratios)]) + " |"


def update_page(new):
    """Put the `new` rows in the page's last table, in the order of the cases."""
    before, _, rest = PAGE.read_text().partition(HEADER[0])
    old = {tuple(line[2:].split(" | ")[:2]): line for line in rest.splitlines()[2:]}
    table = [line for name in CASES for key, line in (old | new).items() if key[0] == name]
    PAGE.write_text(before + "\n".join([*HEADER, *table]) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[""])
    parser.add_argument("--call", default="", help="only the calls whose label has this text")
    environments = ", ".join(sorted({case.environment for case in CASES.values() if case.environment}))
    parser.add_argument("--peer", action="append", default=[], help=f"NAME=PYTHON, for {environments}")
    parser.add_argument("--list", action="store_true", help="name the cases")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.cases)]
    if options.measure:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            return measure(options.cases[0], options.measure, options.call)
    if options.list or not names:
        return parser.exit(not names, "\n".join(["The cases are:", *CASES, ""]))
    pythons, failed = dict(peer.split("=", 1) for peer in options.peer), []
    for name in names:
        try:
            new = dict(rows(name, options.call, pythons))
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        print(*new.values(), sep="\n", flush=True)
        update_page(new)
    print(f"{time.perf_counter() - STARTED:.0f} s in all")
    return parser.exit(
        bool(failed), f"These cases failed, and keep their old rows: {failed}\n" * bool(failed)
    )


if __name__ == "__main__":
    main()
