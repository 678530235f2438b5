"""The textbook sweep in plain torch. It runs any layer on any device, and defines what the others do."""

import torch
from torch import Tensor

from ..layers import Layer
from ..machine import Machine
from .base import NO_CLAMP, Base, Chains, Clamp, Record


class ReferenceChains(Chains):
    name = "reference"

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None = None,
        clamp: Clamp = NO_CLAMP,
        base: Base | None = None,
    ) -> None:
        super().__init__(machine, v, h, clamp, base)
        self.v = v.clone()
        self.h = v.new_zeros(len(v), machine.hidden.size) if h is None else h.clone()

    def sweep(self, beta: Tensor | None) -> None:
        """Draw h given v, then v given h."""
        machine, (base_v, base_h) = self.machine, self.base or (None, None)
        self.h = _redraw(
            machine.hidden, machine.hidden_field(self.v), beta, base_h, self.clamp.hidden, self.h
        )
        self.v = _redraw(
            machine.visible, machine.visible_field(self.h), beta, base_v, self.clamp.visible, self.v
        )

    def run(
        self, sweeps: int, betas: Tensor | None = None, record: Record | None = None
    ) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = {}
        for step in range(sweeps):
            self.sweep(None if betas is None else betas[step % len(betas), :, None])
            if record and (step + 1) % record.every == 0:
                for name, value in observe(self.machine, self.v, self.h, self.base, record).items():
                    if name not in kept:
                        kept[name] = value.new_empty(self.count, sweeps // record.every, *value.shape[1:])
                    kept[name][:, step // record.every] = value
        return kept

    def state(self) -> tuple[Tensor, Tensor]:
        return self.v, self.h


def _redraw(
    layer: Layer, field: Tensor, beta: Tensor | None, base: Tensor | None, clamp: Tensor | None, old: Tensor
) -> Tensor:
    if beta is not None:
        field = beta * field if base is None else beta * field + (1 - beta) * base
    new = layer.draw(field)
    return new if clamp is None else torch.where(clamp, old, new)


def observe(machine: Machine, v: Tensor, h: Tensor, base: Base | None, record: Record) -> dict[str, Tensor]:
    """What `record` asks for, at states of shape (..., chains, units)."""
    visible, hidden = machine.visible, machine.hidden
    seen = {}
    if record.visible:
        seen["visible"] = v.to(visible.storage or v.dtype)
    if record.hidden:
        seen["hidden"] = h.to(hidden.storage or h.dtype)
    if not (record.energies or record.slope or record.probes):
        return seen
    t_v, t_h = visible.statistic(v), hidden.statistic(h)
    if record.energies or record.slope:
        field = t_v @ machine.weight
        coupling = (field * t_h).sum(-1)
    if record.energies:
        own = visible.energy(v)
        seen["energy"] = own + hidden.energy(h) - coupling
        seen["free_energy"] = own - hidden.log_normalizer(field)
    if record.slope:
        seen["slope"] = coupling - ((base.visible * t_v).sum(-1) + (base.hidden * t_h).sum(-1) if base else 0)
    if record.probes:
        seen["probes"] = torch.cat([t_v @ record.probes[0].T, t_h @ record.probes[1].T], -1)
    return seen
