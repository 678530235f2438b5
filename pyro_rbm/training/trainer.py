"""One update of an RBM. The plain loop, the CUDA graph and the distributed run all call `Trainer.step`."""

from functools import cached_property

import torch
from torch import Tensor

from .. import backends
from .._util.distributed import Ranks
from ..core.machine import Machine
from ..sampling.completion import completed
from .batches import Batch
from .centring import Centred, Moments
from .compiled import CompiledStep, is_compiled
from .options import FitOptions

_PROPER = 0.99  # the largest coupling that a Gaussian-Gaussian model is allowed


class Trainer:
    """All the state of a run, which `step` changes in place. `options` are completed ones."""

    def __init__(
        self, machine: Machine, moments: Moments, chains: int, options: FitOptions, ranks: Ranks
    ) -> None:
        assert options.method is not None
        self.options, self.method, self.ranks, self.missing = options, options.method, ranks, moments.missing
        self.gaussian = bool(machine.visible.continuous_rows)
        self.parameters = Centred(
            machine, moments, options.centring, options.hidden is not None, options.sparsity
        )
        self.floors = machine.visible.matching(moments.mean, moments.variance).floors()
        self.may_be_improper = machine.gaussian_coupling() is not None
        self.chains = self.method.begin(self.parameters.machine(), chains)
        self.backend = backends.choose(machine)

        on_gpu, tensors = machine.weight.is_cuda, list(self.parameters.tensors.values())
        self.capturable = (
            on_gpu
            and self.backend.name == "triton"
            and self.method.capturable
            and options.optimizer is None
            and ranks.size == 1
            and not self.may_be_improper
        )
        rows = max(chains, len(self.chains.get("v", ())))
        self.compiled = (
            self.backend.name == "numba" and ranks.size == 1 and is_compiled(machine, options, rows)
        )
        if options.optimizer is None:
            fused = machine.weight.device.type in ("cpu", "cuda")
            rate = torch.zeros((), dtype=torch.float32, device=machine.weight.device) if on_gpu else 0.0
            self.optimizer: torch.optim.Optimizer = torch.optim.Adam(
                tensors, rate, fused=fused, capturable=on_gpu
            )
        else:
            self.optimizer = options.optimizer(tensors)
        self.rate = self.optimizer.defaults["lr"] if options.learning_rate is None else options.learning_rate

    def step(self, batch: Batch) -> None:
        """Follow the likelihood's gradient, which is a data average minus a model average:

        d log p / dW = <t(v) t(h)'>_data - <t(v) t(h)'>_model
        """
        if self.compiled:
            self._compiled_step(batch[0], self.chains)
        else:
            self._textbook_step(*batch)
        self._constrain()

    @cached_property
    def _compiled_step(self) -> CompiledStep:
        return CompiledStep(self.parameters, self.optimizer, self.options, self.missing)

    def _textbook_step(self, data: Tensor, observed: Tensor | None) -> None:
        machine = self.parameters.machine()
        if self.missing:
            data = self._completed(machine, data, observed)
        data_field = self.backend.accelerated(machine).hidden_field(data)
        fantasy, fantasy_field = self.method.sample(machine, data, self.chains)

        v, field = torch.cat([data, fantasy]), torch.cat([data_field, fantasy_field])
        h = machine.hidden.mean(field)
        if observed is not None:
            known = machine.hidden.per_row(~observed.isnan())
            h[: len(data)] = torch.where(known, machine.hidden.statistic(observed), h[: len(data)])
        activity = h[: len(data)].mean(0)
        if self.options.sparsity is not None:
            h[: len(data)] += self.options.sparsity_cost * (self.options.sparsity - activity)
        signs = v.new_full((len(v),), -1 / len(fantasy))
        signs[: len(data)] = 1 / len(data)

        gradients = self._gradients(machine, v, h, signs)
        gradients |= self._layer_gradients(machine, v, h, field, observed, signs)
        self.ranks.average([*gradients.values(), activity])
        for name, gradient in gradients.items():
            self.parameters.tensors[name].grad = gradient
        self.optimizer.step()
        self.parameters.follow(activity)

    def _gradients(self, machine: Machine, v: Tensor, h: Tensor, signs: Tensor) -> dict[str, Tensor]:
        """Of the loss, which is minus the log-likelihood plus the weight decay."""
        statistic = machine.visible.statistic(v)
        offset = self.parameters.visible_offset(self.parameters.tensors)
        signed = (self.parameters.hidden_offset - h).mul_(signs[:, None])
        hidden = signed.sum(0)
        if self.gaussian:  # a large offset would cost the product its precision
            statistic = statistic - offset
        weight = self.backend.accelerated(machine).weights.gradient(statistic, signed)
        if self.options.centring and not self.gaussian:  # subtracting it first would make sparse rows dense
            weight.addcmul_(offset[:, None], hidden, value=-1)
        if self.options.weight_decay:
            weight.add_(machine.weight, alpha=self.options.weight_decay)
        return {"weight": weight, "visible": (signs @ statistic).neg_(), "hidden": hidden}

    def _layer_gradients(
        self, machine: Machine, v: Tensor, h: Tensor, field: Tensor, observed: Tensor | None, signs: Tensor
    ) -> dict[str, Tensor]:
        """For scales and the like."""
        parameters = self.parameters
        gradients: dict[str, Tensor] = {}
        if parameters.learned["visible"]:
            downward = torch.addmm(
                parameters.tensors["visible"], h - parameters.hidden_offset, machine.weight.T
            )
            gradients |= parameters.layer_gradients("visible", v, downward, signs)
        if parameters.learned["hidden"]:
            values = machine.hidden.draw(field)
            if observed is not None:
                values[: len(observed)] = torch.where(observed.isnan(), values[: len(observed)], observed)
            gradients |= parameters.layer_gradients("hidden", values, field + machine.hidden.natural, signs)
        return gradients

    def _completed(self, machine: Machine, data: Tensor, observed: Tensor | None) -> Tensor:
        return completed(machine, data, observed, self.parameters.anchor("visible", self.parameters.tensors))

    def _constrain(self) -> None:
        tensors = self.parameters.tensors
        for name in self.floors.keys() & set(self.parameters.learned["visible"]):
            tensors[f"visible_{name}"].clamp_(min=self.floors[name])
        if self.may_be_improper and tensors["weight"].isfinite().all():
            tensors["weight"] *= (_PROPER / self.parameters.machine().gaussian_coupling()).clamp(max=1)  # type: ignore[operator, union-attr]

    def renew(self, update: int, rows: Tensor) -> None:
        """The negative phase's work between updates, which stays outside a captured graph."""
        machine = self.parameters.machine
        self.method.renew(
            machine,
            lambda: self._completed(machine(), rows, None) if self.missing else rows,
            self.chains,
            update,
        )

    def set_rate(self, spent: float) -> None:
        rate = self.rate * self.options.rate_factor(spent)
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)  # a captured graph reads it from there
            else:
                group["lr"] = rate
