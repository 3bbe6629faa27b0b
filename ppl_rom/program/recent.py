"""The names by which `flat` still calls `cache`."""

from typing import Any

from ppl_rom.program import cache

forget_other_precision = cache.refresh_constants


def compiled_once(build: Any, graph: Any, fingerprint: str, *args: Any) -> Any:
    return cache.compiled_once(build, graph, *args)
