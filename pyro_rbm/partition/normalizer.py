"""Choose between enumeration and annealing."""

from typing import Literal, TypeAlias

from ..core.machine import Machine
from ..data.rows import Rows
from ..sampling.completion import filled
from .ais import AIS, explore
from .estimate import Estimate
from .exact import exact_log_partition, is_small, require_enumerable

PartitionMethod: TypeAlias = Literal["auto", "exact", "ais"] | AIS
_GUIDING_ROWS = 2048


def estimate_log_partition(
    machine: Machine, method: PartitionMethod, data: Rows | None, progress: bool
) -> Estimate:
    """log Z of one detached, unbatched machine. `data` guides annealing, and is not read otherwise."""
    if not isinstance(method, AIS) and method not in ("auto", "exact", "ais"):
        raise ValueError(f"method must be 'auto', 'exact', 'ais' or an AIS(...), not {method!r}.")
    if method == "exact" or (method == "auto" and is_small(machine)):
        require_enumerable(machine, "Use method='ais'.")
        return Estimate.exactly(float(exact_log_partition(machine, progress)))
    effort = method if isinstance(method, AIS) else AIS()
    rows = None if data is None else filled(machine, data.pick(_GUIDING_ROWS))
    return explore(machine, rows, effort, progress).estimate
