"""Chains that call the textbook sweep. They run any layer on any device, and define what the others do."""

import torch
from torch import Tensor

from ..core.block_gibbs import Base, sweep
from ..core.machine import Machine
from .base import Chains, Record


class ReferenceChains(Chains):
    name = "reference"

    def _place(self, v: Tensor, h: Tensor | None) -> None:
        self.v = v.clone()
        self.h = v.new_zeros(len(v), self.machine.hidden.size) if h is None else h.clone()

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = {}
        for step in range(sweeps):
            beta = None if betas is None else betas[step % len(betas), :, None]
            self.v, self.h = sweep(self.machine, self.v, self.h, self.clamp, beta, self.base)
            if record and (step + 1) % record.every == 0:
                for name, value in observe(self.machine, self.v, self.h, self.base, record).items():
                    if name not in kept:
                        kept[name] = value.new_empty(self.count, sweeps // record.every, *value.shape[1:])
                    kept[name][:, step // record.every] = value
        return kept

    def state(self) -> tuple[Tensor, Tensor]:
        return self.v, self.h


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
        field = machine.weights.upward(t_v)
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
