"""Run a task in a virtual environment of its own, which is made on first use. Needs only Python and pip.

python run.py quickstart       the main job, on a convection problem
python run.py test [ARGS]      the tests; ARGS go to pytest
python run.py python [ARGS]    the environment's Python, with the development tools installed
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

# Each task's extra in pyproject.toml, and its arguments to Python.
TASKS = {
    "quickstart": ("examples", ["examples/quickstart.py"]),
    "test": ("dev", ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4"]),
    "python": ("dev", []),
}


def install(extra: str) -> None:
    """Install the checkout, unless that was already done from this place and this pyproject.toml."""
    stamp = ENVIRONMENT / f"installed-{extra}"
    wanted = bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time, this takes a minute or two.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, clear=not PYTHON.exists(), symlinks=sys.platform != "win32")
    run("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".[{extra}]")
    stamp.write_bytes(wanted)


def run(*arguments: str) -> None:
    """Run the environment's Python in the checkout, and stop with its status if it fails."""
    status = subprocess.call([str(PYTHON), *arguments], cwd=ROOT)
    if status:
        sys.exit(status)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before pip can check
        sys.exit(f"ppl_rom needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, arguments = TASKS[sys.argv[1]]
    install(extra)
    run(*arguments, *sys.argv[2:])
