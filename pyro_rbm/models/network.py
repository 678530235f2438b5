"""The feed-forward network that a deep belief net starts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._util.memory import require_memory
from ..core.machine import Machine
from ..layers import BernoulliLayer, Layer, SpinLayer


class Statistic(nn.Module):
    """Values as the weights see them: categories one-hot, and Gaussian units centred and scaled."""

    origin: Tensor

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        layer: Layer = machine.visible
        self._layer, self.in_features = layer.map(Tensor.clone), layer.size
        for name, value in self._layer.parameters.items():
            self.register_buffer(f"layer_{name}", value)
        # Far from zero, a Gaussian unit would make every step in its weights a large step in the next bias.
        origin, real = torch.zeros_like(layer.bias), layer.continuous_rows
        origin[real] = layer.natural[real]
        self.register_buffer("origin", origin)

    def forward(self, x: Tensor) -> Tensor:
        current = {name: self.get_buffer(f"layer_{name}") for name in self._layer.parameters}
        return self._layer.replace(**current).statistic(x) - self.origin

    def extra_repr(self) -> str:
        return repr(self._layer)


@torch.no_grad()
def network(machines: Sequence[Machine], classes: int, dropout: float, input_dropout: float) -> nn.Sequential:
    """Copies of these machines' upward passes, and a new linear layer that gives the logits."""
    for name, rate in (("dropout", dropout), ("input_dropout", input_dropout)):
        if not 0 <= rate < 1:
            raise ValueError(f"{name} is the share of units to drop, from 0 to below 1, not {rate!r}.")
    like, net = machines[0].weight, nn.Sequential()
    size = classes * machines[-1].hidden.size * like.element_size()
    require_memory(size, like.device, f"A layer of {classes:,} logits", "Use fewer classes.")
    origin = torch.zeros_like(machines[0].visible.bias)
    if type(machines[0].visible) not in (BernoulliLayer, SpinLayer):
        net.append(statistic := Statistic(machines[0]))
        origin = statistic.origin
    if input_dropout:
        net.append(nn.Dropout(input_dropout))
    for machine in machines:
        linear = nn.Linear(machine.visible.width, machine.hidden.size, device=like.device, dtype=like.dtype)
        linear.weight.copy_(machine.weights.matrix().T)
        linear.bias.copy_(machine.hidden.bias + machine.weights.upward(origin))
        net.extend([linear, nn.Sigmoid(), *([nn.Dropout(dropout)] if dropout else [])])
        origin = torch.zeros_like(linear.bias)
    return net.append(nn.Linear(len(origin), classes, device=like.device, dtype=like.dtype)).eval()
