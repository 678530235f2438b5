"""The few numbers that are recorded along a chain, chosen to expose its slow modes."""

import torch
from torch import Tensor

from .._util.randomness import seeded
from ..backends import NO_CLAMP, Clamp, Record
from ..core.machine import Machine
from ..layers import Layer

PROJECTIONS = 3
_SPARE = 5  # further vectors in the iteration, which speed up the leading ones
_ITERATIONS = 4


def singular_vectors(matrix: Tensor, count: int) -> Tensor:
    """Up to `count` leading left singular vectors, as rows. They do not depend on the caller's random numbers."""
    work = matrix if matrix.dtype == torch.float64 else matrix.float()
    with seeded(0, matrix.device):
        vectors = torch.svd_lowrank(work, min(count + _SPARE, *matrix.shape), _ITERATIONS)[0][:, :count].T
    return (vectors * torch.where(vectors.sum(1, keepdim=True) < 0, -1, 1)).to(matrix)


def _activity(layer: Layer, like: Tensor) -> Tensor:
    """The probe for a layer's mean. A one-hot vector's mean is constant, so categories count by number."""
    weights: list[int] = []
    for part in layer.parts:
        categorical = part.levels and part.width == sum(part.levels)
        weights += [k for n in part.levels or () for k in range(n)] if categorical else [1] * part.width
    return like.new_tensor(weights)[None] / layer.size


class MonitoredSeries:
    """The series of one machine: what to ask a back end for, and the names of what comes back.

    A series that clamping makes constant is left out. So is the free energy once a hidden unit is clamped,
    since it is then not the log density of v.
    """

    def __init__(self, machine: Machine, clamp: Clamp = NO_CLAMP) -> None:
        weight, visible = machine.weights.matrix(), machine.visible
        moves_v, moves_h = (mask is None or not mask.all() for mask in clamp)
        if clamp.visible is not None:
            weight = weight * visible.per_row(~clamp.visible.reshape(-1, visible.size).all(0))[:, None]
        vectors = singular_vectors(weight, PROJECTIONS)
        self.probes = torch.cat([_activity(visible, weight), vectors]), _activity(machine.hidden, weight)
        self.energies = ["energy"]
        if moves_v and (clamp.hidden is None or not clamp.hidden.any()):
            self.energies.insert(0, "free_energy")
        of_v = ["visible_mean", *(f"projection_{k + 1}" for k in range(len(vectors)))]
        self.columns = {name: k for k, name in enumerate(of_v) if moves_v}
        if moves_h:
            self.columns["hidden_mean"] = len(of_v)

    def record(self, every: int, visible: bool = False, hidden: bool = False) -> Record:
        return Record(every, visible, hidden, energies=True, probes=self.probes)

    def series(self, recorded: dict[str, Tensor]) -> dict[str, Tensor]:
        """The named series, each of shape (chain, draw), in what a back end recorded."""
        probes = {name: recorded["probes"][..., column] for name, column in self.columns.items()}
        return {name: recorded[name] for name in self.energies} | probes
