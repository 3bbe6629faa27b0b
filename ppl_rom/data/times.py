"""The old names of what is now in `dates`, `steps` and `timeline`. Delete it once nothing imports it."""

from typing import Any

from ppl_rom.data.dates import *  # noqa: F403
from ppl_rom.data.steps import ROW
from ppl_rom.data.timeline import STEP, Timeline


def step_of(clocks: Any, attrs: Any, stated: Any = None) -> Any:
    from ppl_rom.data.steps import step_name

    return Timeline(clocks, attrs, step_name(stated)).step


def is_stated(attrs: Any) -> bool:
    return attrs.get(STEP, ROW) != ROW


def whole_counts(step: Any, times: Any, stated: bool = False) -> Any:
    timeline = Timeline([times], {}, 1 if stated else None)
    vars(timeline)["step"] = step
    return timeline.counts(times)


def following(times: Any, attrs: Any, last: Any, count: int) -> Any:
    return Timeline([times], attrs).following(last, count)
