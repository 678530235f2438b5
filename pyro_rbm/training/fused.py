"""`Trainer`'s update, made by one kernel of a back end that has one. It is 1.2 to 5 times as fast."""

from typing import Any

import torch

from .. import backends
from .._util.distributed import Ranks
from ..core.machine import Machine
from ..models.rbm import RBM
from .batches import Batch
from .centring import OFFSET_RATE, restricted
from .negative import CD, PCD, Redrawn
from .options import FitOptions
from .trainer import Trainer


class FusedTrainer(Trainer):
    """The kernel works on `Trainer`'s own tensors and Adam state, so the two share their checkpoints."""

    _kernel: Any = None

    @staticmethod
    def covers(rbm: RBM, machine: Machine, rows: int, options: FitOptions, ranks: Ranks) -> bool:
        """Whether the kernel makes the update that these options ask for, on batches of this many rows."""
        kernel: Any = backends.choose(machine).fused_update()
        fixed = {f"visible_{name}" for name in machine.visible.fixed}
        return (
            kernel is not None
            and kernel.covers(machine, max(rows, getattr(options.method, "chains", None) or 0))
            and type(options.method) in (CD, PCD, Redrawn)
            and (options.centring or not machine.visible.continuous_rows)
            and options.optimizer is None
            and options.hidden is None
            and ranks.size == 1
            and restricted(rbm) <= fixed
        )

    def step(self, batch: Batch) -> None:
        negative, options = self.negative, self.options
        data = self.positive.complete(self.machine(), batch[0]) if self.data.moments.missing else batch[0]
        starts = negative.starts(data, self.chains) if isinstance(negative, PCD) else data
        if self._kernel is None or max(data.shape[0], starts.shape[0]) > self._kernel.most:
            self._make_kernel(max(len(data), len(starts)))
        steps = float(self._counts[0]) + 1
        for count in self._counts:
            count.fill(steps)
        self._kernel.update(
            data,
            starts,
            negative.k,
            rate=float(self.optimizer.param_groups[0]["lr"]),
            adam_steps=steps,
            weight_decay=float(options.weight_decay or 0),
            sparsity=float(options.sparsity or 0),
            sparsity_cost=float(options.sparsity_cost if options.sparsity else 0),
            offset_rate=OFFSET_RATE * options.centring,
        )
        if "v" in self.chains:
            self.chains["v"] = self._kernel.visible()
        self.parameters.apply_floors()

    def _make_kernel(self, rows: int) -> None:
        parameters, tensors, states = self.parameters, self.parameters.tensors, self.optimizer.state
        for x in tensors.values():  # what Adam's first step would make
            fresh = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
            states[x] = states[x] or {"step": torch.zeros(()).float(), **fresh}
        self._counts = [state["step"].numpy() for state in states.values()]
        visible, hidden = (parameters.anchor(side, tensors) for side in ("visible", "hidden"))
        kernel: Any = self.backend.fused_update()
        self._kernel = kernel(
            Machine(visible, hidden, self.machine().weights),
            {name: (x, states[x]["exp_avg"], states[x]["exp_avg_sq"]) for name, x in tensors.items()},
            (parameters.visible_offset(tensors), parameters.hidden_offset),
            rows,
        )
