"""Checks of the arguments that many calls share."""

from numbers import Integral
from typing import Any


def positive_count(value: Any, name: str, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
