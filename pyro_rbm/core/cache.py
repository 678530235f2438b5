"""Remember costly results for the last few sets of parameter values."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from .._util.modes import ordinary_torch
from .machine import Machine

Result = TypeVar("Result")
_KEPT = 8


def once_per_machine(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function of a machine, and of further options that do not change its result."""
    results: dict[str, Result] = {}

    @wraps(function)
    @ordinary_torch()  # the result outlives the caller's modes
    def cached(machine: Machine, *options: object) -> Result:
        key = machine.fingerprint()
        result = results.pop(key) if key in results else function(machine, *options)
        results[key] = result
        if len(results) > _KEPT:
            del results[next(iter(results))]
        return result

    return cached
