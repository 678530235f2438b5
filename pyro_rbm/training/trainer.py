"""Stochastic gradient ascent on the likelihood of an RBM."""

import numpy as np
import torch
from torch import Tensor

from .. import backends
from .._util.distributed import Ranks
from ..core.machine import Machine
from ..models.rbm import RBM
from .base import RBMTrainer, TrainingData, group, prefixed
from .batches import Batch
from .centring import Centred
from .gradient import averages, likelihood_gradient
from .negative import NegativePhase
from .options import FitOptions
from .positive import PositivePhase, RowsWithGaps, Samples


class Trainer(RBMTrainer):
    """Follows `likelihood_gradient` with a torch optimiser, in centred coordinates, from `machine`.

    Attributes:
        chains: The negative phase's state.
        fantasies: Its visible samples at the last `step`.
        capturable: Whether `step` can be replayed from a CUDA graph.
    """

    def __init__(
        self, rbm: RBM, machine: Machine, data: TrainingData, options: FitOptions, ranks: Ranks
    ) -> None:
        super().__init__(rbm, data, options, ranks)
        if not isinstance(options.method, NegativePhase):
            raise ValueError(
                "Only fit can use Equilibrium. Leave method out, or pass CD(k), PCD(k) or Redrawn(k)."
            )
        self.positive = RowsWithGaps(data.moments.independent) if data.moments.missing else PositivePhase()
        self.negative, self.chains = options.method, options.method.begin(machine, data.batches.size)
        self.parameters = Centred(rbm, machine, data.moments, options.centring, options.hidden is not None)
        self.backend = backends.choose(machine)

        # An optimiser refuses an empty list, which a model that is frozen all over would give it.
        device, tensors = machine.weight.device, list(self.parameters.tensors.values()) or [torch.zeros(1)]
        on_gpu = device.type == "cuda"
        if options.optimizer is None:
            rate = torch.zeros((), dtype=torch.float32, device=device) if on_gpu else 0.0
            self.optimizer: torch.optim.Optimizer = torch.optim.Adam(
                tensors, rate, fused=device.type in ("cpu", "cuda"), capturable=on_gpu
            )
        else:
            self.optimizer = options.optimizer(tensors)
        self.rate = self.optimizer.defaults["lr"] if options.learning_rate is None else options.learning_rate
        self.capturable = (
            on_gpu
            and self.backend.name == "triton"
            and self.negative.capturable
            and options.optimizer is None
            and ranks.size == 1
            and self.parameters.largest_coupling is None
            and not self.parameters.restricted
        )

    def machine(self) -> Machine:
        return self.parameters.machine()

    def update(self, batch: Batch, done: int) -> None:
        self.prepare(done, self.data.sample)
        self.step(batch)

    def prepare(self, done: int, rows: Tensor) -> None:
        """The part of an update that a CUDA graph cannot hold: the schedule, and any renewal of the chains."""
        rate = self.rate * self.options.rate_factor(done / self.updates)
        for settings in self.optimizer.param_groups:
            if isinstance(settings["lr"], Tensor):
                settings["lr"].fill_(rate)  # a captured graph reads it from there
            else:
                settings["lr"] = rate
        self.negative.renew(
            self.machine, lambda: self.positive.complete(self.machine(), rows), self.chains, done
        )

    def step(self, batch: Batch) -> None:
        """One step along the gradient."""
        parameters, options = self.parameters, self.options
        coordinates = parameters.coordinates()
        machine, offsets = (
            self.backend.accelerated(parameters.machine(coordinates)),
            parameters.offsets(coordinates),
        )
        ascent, data, model = likelihood_gradient(
            machine, batch, self.positive, self.negative, self.chains, offsets
        )

        activity = data.h.mean(0)
        if options.sparsity is not None:  # the data's hidden means are shifted towards the target
            pull = options.sparsity_cost * (options.sparsity - activity)
            extra = averages(machine, Samples(data.v, pull.expand_as(data.h)), (offsets[0], 0.0))
            ascent["weight"] += extra["weight"]
            ascent["hidden"] += pull
            data = Samples(data.v, data.h + pull)

        gradients = parameters.loss_gradients(ascent, coordinates, options.weight_decay or 0)
        gradients |= parameters.layer_gradients(machine, coordinates, data, model, batch[1])
        self.ranks.average([*gradients.values(), activity])
        if parameters.tensors:
            parameters.set_gradients(gradients)
            before = parameters.constrained_weight()
            self.optimizer.step()
            parameters.keep_proper(before)
        parameters.follow(activity)
        self.fantasies = model.v

    def state(self) -> dict[str, Tensor]:
        state = prefixed("parameters", self.parameters.state()) | prefixed("chains", self.chains)
        for number, entries in self.optimizer.state_dict()["state"].items():
            for name, value in entries.items():
                if isinstance(value, Tensor):
                    state[f"optimizer/{number}/{name}"] = value
                elif value is not None:
                    state[f"numbers/{number}/{name}"] = torch.as_tensor(np.asarray(value))
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.parameters.restore(group("parameters", state))
        for name, value in group("chains", state).items():
            self.chains[name] = value.to(self.chains[name].device)
        flat = group("optimizer", state) | {name: x.tolist() for name, x in group("numbers", state).items()}
        entries = {number: group(str(number), flat) for number in range(len(self.parameters.tensors))}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": entries})
