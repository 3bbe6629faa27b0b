"""The names of the experiment and time axes, and the other names by which users' data knows them."""

import re
from collections.abc import Sequence

EXPERIMENT, TIME = "experiment", "time"  # what the two axes are called, once they are found
# Dimensions that count trajectories. ArviZ's `extract` stacks chain and draw as "sample".
BATCH_DIMS = ("chain", "draw", "sample", EXPERIMENT)
STEP_TIMES = "step_times"  # a coordinate (experiment, time), where experiments run on different clocks
LENGTH = "n_steps"  # a variable (experiment): the number of steps that count, where lengths differ
STATIC = "static"  # an attribute: 1 where an argument is a plain Python number or string

_EXPERIMENT = re.compile(r"(experiment|exp|run|trial|member|reali[sz]ation|case|shot)s?(_id)?", re.IGNORECASE)
_TIME = re.compile(r"\s*(times?|date|datetime|timestamp)\s*", re.IGNORECASE)
_LIKELY_TIME = re.compile(  # with a unit, as in "time_s" or "t (min)"
    r"(t|time|elapsed|(time_?)?steps?|seconds?|minutes?|hours?|days?|weeks?|months?|years?)"
    r"(_(ms|s|sec|min|h|d)| ?[(\[].*)?",
    re.IGNORECASE,
)


def as_list(given: str | Sequence[str]) -> list[str]:
    """List the names in an option that takes one name or several."""
    return [given] if isinstance(given, str) else list(given)


def means_experiment(name: object) -> bool:
    """Return True for a name such as "run", "trial" or "member", which usually counts experiments."""
    return bool(_EXPERIMENT.fullmatch(str(name)))


def may_mean_part(name: object) -> bool:
    """Return True for "member" or "case", which may name an axis of the state and not count experiments."""
    return str(name).lower().startswith(("member", "case"))


def means_time(name: object) -> bool:
    """Return True for a name such as "time" or "date", which can mean nothing but time."""
    return bool(_TIME.fullmatch(str(name)))


def may_mean_time(name: object) -> bool:
    """Return True for a name that may mean time: "time" or "date", but also "t" or "month".

    A capital "T" is left out, since it is more often a temperature.
    """
    return means_time(name) or (name != "T" and bool(_LIKELY_TIME.fullmatch(str(name))))
