"""Print the lower bounds that pyproject.toml declares for users, as pip's constraints."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["scale"]):
    bound = re.fullmatch(r"([\w-]+)(?:\[.*\])?>=([\d.]+)(?:,.*)?", requirement)
    if bound is None:
        raise SystemExit(f"{requirement!r} needs a lower bound, written first.")
    print(f"{bound[1]}=={bound[2]}")
