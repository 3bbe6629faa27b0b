"""Write docs/api.md from the docstrings. With --check, fail if it is out of date instead.

python docs/make_reference.py [--check]
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ppl_rom
import ppl_rom.transport
from ppl_rom.rom import ROM
from ppl_rom.rom.summary import Summary
from ppl_rom.workflows.prior_learning.em import LearntPrior

PAGE = Path(__file__).with_name("api.md")
HEAD = "# API reference\n\nBuilt from the docstrings by `python docs/make_reference.py`."


def exported(module: Any) -> list[Any]:
    members = (getattr(module, name) for name in module.__all__)
    return [member for member in members if not inspect.ismodule(member)]


def prose(docstring: str) -> str:
    """A docstring as Markdown: the entries under `Args:` and the like become a list."""

    def section(match: re.Match) -> str:
        body = textwrap.dedent(match[2]).strip()
        entries = re.sub(r"^([\w*, ]+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{match[1]}**\n\n{entries}\n"

    text = re.sub(
        r"^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", section, docstring, flags=re.MULTILINE
    )
    return text.replace("``", "`").strip()


def signature(node: ast.FunctionDef, name: str) -> str:
    """From the source, and without annotations, so that it reads the same under every Python."""
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return name
    for names in (node.args.posonlyargs, node.args.args):
        names[:] = [each for each in names if each.arg not in ("self", "cls")]
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return textwrap.fill(f"{name}({ast.unparse(node.args)})", 110, subsequent_indent="    ")


def entry(member: Any) -> Iterator[str]:
    node, name = ast.parse(inspect.getsource(member)).body[0], member.__name__
    yield f"### `{name}`"
    methods = [each for each in getattr(node, "body", []) if isinstance(each, ast.FunctionDef)]
    call = (
        node
        if isinstance(node, ast.FunctionDef)
        else next((m for m in methods if m.name == "__init__"), None)
    )
    if call:
        yield f"```text\n{signature(call, name)}\n```"
    yield prose(ast.get_docstring(node) or "")
    for method in methods if isinstance(node, ast.ClassDef) else ():
        if not method.name.startswith("_") and (docstring := ast.get_docstring(method)):
            yield f"```text\n{signature(method, f'{name}.{method.name}')}\n```"
            yield prose(docstring)


def reference() -> str:
    sections = {
        "`ppl_rom`": exported(ppl_rom),
        "What the calls return": [ROM, Summary, LearntPrior],
        "`ppl_rom.plots`": exported(ppl_rom.plots),
        "`ppl_rom.transport`": exported(ppl_rom.transport),
    }
    parts = [HEAD]
    for title, members in sections.items():
        parts += [f"## {title}", *(part for member in members for part in entry(member))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(reference(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != reference():
        sys.exit("docs/api.md is out of date: run python docs/make_reference.py.")
