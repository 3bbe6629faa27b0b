"""Sites that `sample` was told to omit, as variables that are recomputed when they are read."""

from collections.abc import Callable
from typing import Any

from ppl_rom.results import layout
from ppl_rom.results.read import Groups


def with_omitted(groups: Groups, model: Callable[..., Any] | None) -> Groups:
    """`groups`, with the omitted sites back among the draws. Reading one needs the sampled `model`."""
    if layout.OMITTED not in groups:
        return groups
    from ppl_rom.results.omitted import restore  # other results don't wait for NumPyro to load

    restored = {name: restore(groups, name, model) for name in layout.DRAW_GROUPS if name in groups}
    return {name: group for name, group in {**groups, **restored}.items() if name != layout.OMITTED}
