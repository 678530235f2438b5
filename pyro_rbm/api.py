"""The functions that users call on a model."""

from typing import Any, Literal

import torch
from torch import Tensor

from . import backends
from .backends import Clamp, use_backend
from .data.arrays import ANYTHING, SOFT, STRICT, as_values
from .data.rows import Rows
from .distribution import RBMDistribution
from .layers.base import positive_count
from .machine import Machine
from .memory import require_memory
from .models.rbm import RBM
from .partition.ais import AIS, annealed_log_partition
from .partition.estimate import Estimate
from .partition.exact import exact_draws, exact_log_partition, is_small, require_enumerable
from .sampling.draws import gibbs_draws

Method = Literal["auto", "exact", "ais"] | AIS


def machine_of(model: RBM | RBMDistribution) -> Machine:
    """The checked, detached machine of one RBM."""
    if isinstance(model, RBM):
        return model.machine()
    if not isinstance(model, RBMDistribution):
        raise TypeError(f"Expected an RBM or an RBMDistribution, not {type(model).__name__}.")
    model.machine.check_values()
    return model.machine.detach()


def rows_of(model: RBM | RBMDistribution, data: Any, allow: Any = STRICT) -> Rows:
    return model.rows(data, allow) if isinstance(model, RBM) else Rows(data, model.visible, allow)


def gibbs(
    model: RBM | RBMDistribution, v: Any, sweeps: int = 1, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    machine = machine_of(model)
    v = model.encode(v, SOFT, "v") if isinstance(model, RBM) else as_values(v, machine.visible, SOFT, "v")
    with use_backend(backend):
        chains = backends.start(machine, v)
    chains.run(positive_count(sweeps, "sweeps"))
    return chains.state()


def sample(
    model: RBM | RBMDistribution, count: int, *, sweeps: int | None = None, progress: bool = True
) -> Any:
    machine = machine_of(model)
    if sweeps is None and is_small(machine):
        return exact_draws(machine, count)
    return gibbs_draws(machine, count, sweeps, progress)


def log_partition(
    model: RBM | RBMDistribution, method: Method = "auto", *, data: Any = None, progress: bool = True
) -> Estimate:
    machine = machine_of(model)
    if method == "exact" or (method == "auto" and is_small(machine)):
        require_enumerable(machine, "Use method='ais'.")
        return Estimate.exactly(float(exact_log_partition(machine)))
    rows = None if data is None else rows_of(model, data, SOFT).pick(2048)
    return annealed_log_partition(machine, rows, method if isinstance(method, AIS) else AIS(), progress)


def log_likelihood(
    model: RBM | RBMDistribution, data: Any, method: Method = "auto", *, progress: bool = True
) -> Estimate:
    machine, rows = machine_of(model).map(Tensor.double), rows_of(model, data)
    score = -sum(float(machine.free_energy(chunk.double()).sum()) for chunk in rows.chunks()) / len(rows)
    return score - log_partition(model, method, data=data, progress=progress)


def fit(model: Any, data: Any, **options: Any) -> Any:
    from .training.loop import fit_rbm
    from .training.options import FitOptions

    if isinstance(model, RBM):
        return fit_rbm(model, data, FitOptions.of(options))
    from .training.layerwise import fit_dbn

    return fit_dbn(model, data, **options)
