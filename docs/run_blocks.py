"""Run the manual's Python blocks: each page in a process and an empty folder of its own, top to bottom.

python docs/run_blocks.py [PAGE ...]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script(page: Path) -> str:
    """The page's blocks, on the lines that they have in the page."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def passes(page: Path) -> bool:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", script(page)]
        environment = os.environ | {"MPLBACKEND": "Agg"}
        run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    verdict = f"FAILED\n{run.stderr[-3000:]}" if run.returncode else "ok"
    print(f"{page.name} ({time.perf_counter() - started:.0f} s): {verdict}", flush=True)
    return not run.returncode


if __name__ == "__main__":
    pages = [Path(name) for name in sys.argv[1:]] or [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(passes, filter(script, pages)))))
