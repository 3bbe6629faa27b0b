"""Sites that `sample` was told to omit, as variables that are recomputed when they are read."""

from ppl_rom.results import layout
from ppl_rom.results.read import Groups
from ppl_rom.types import Model


def with_omitted(groups: Groups, model: Model | None) -> Groups:
    """Put the sites that `sample` omitted back among the draws. Reading one runs the sampled `model`."""
    if layout.OMITTED not in groups:
        return groups
    from ppl_rom.results.omitted import restore  # other results don't wait for NumPyro to load

    restored = {name: restore(groups, name, model) for name in layout.DRAW_GROUPS if name in groups}
    return {name: group for name, group in {**groups, **restored}.items() if name != layout.OMITTED}
