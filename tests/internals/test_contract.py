"""Other libraries' internals are used only in `ppl_rom/internals/`."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}  # public, despite the underscore


def refused_lines(source, path):
    """The lines that ruff's list of banned imports refuses, if `source` were the file `path`."""
    pytest.importorskip("ruff")
    options = ["--select=TID251", "--output-format=concise", "--no-cache", f"--stdin-filename={path}"]
    command = [sys.executable, "-m", "ruff", "check", *options]
    output = subprocess.run(command, input=source, cwd=ROOT, capture_output=True, text=True).stdout
    return [int(line.split(":")[1]) for line in output.splitlines() if "TID251" in line]


@pytest.mark.parametrize(
    ("home", "planted"),
    [
        ("of_jax", "from jax._src import core\nfrom jax.extend.core import Var\nimport jax; jax.core.Tracer"),
        ("of_jax", "from jax.interpreters.partial_eval import dce_jaxpr"),
        ("of_numpyro", "from numpyro.primitives import _PYRO_STACK\nfrom numpyro import util"),
        ("of_numpyro", "from numpyro.contrib.control_flow.scan import scan_wrapper"),
        ("of_xarray", "from xarray.core import indexing"),
    ],
)
def test_a_planted_import_is_refused_everywhere_but_at_home(home, planted):
    assert refused_lines(planted, "ppl_rom/samplers/new.py") == list(range(1, planted.count("\n") + 2))
    assert refused_lines(planted, f"ppl_rom/internals/{home}.py") == []


def foreign_private_attributes(sources):
    """The private attributes that some code reads, and that none of it defines."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    private = {node.attr for node in attributes if node.attr[0] == "_" and not node.attr.endswith("__")}
    return private - defined - OF_NAMED_TUPLES


def test_no_private_attribute_of_another_library_is_read():
    files = [*(ROOT / "ppl_rom").rglob("*.py"), *(ROOT / "models").rglob("*.py")]
    sources = [file.read_text(encoding="utf-8") for file in files if file.parent.name != "internals"]
    assert foreign_private_attributes(sources) == set()
    assert foreign_private_attributes(["variable._in_memory"]) == {"_in_memory"}
