"""Input checks that several layers share."""

from numbers import Integral


def check_counts(**counts: tuple[object, int]) -> None:
    """Raise ValueError unless each argument is a whole number. Call it as ``name=(value, minimum)``."""
    for name, (value, least) in counts.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name}= must be a whole number of at least {least}; got {value!r}.")
