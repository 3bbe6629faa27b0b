"""Input checks that several layers share."""

from numbers import Integral
from typing import Any


def check_counts(**counts: tuple[Any, int]) -> None:
    """Each keyword is an argument's name, with its value and the least that it may be."""
    for name, (value, least) in counts.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name}= must be a whole number of at least {least}; got {value!r}.")
