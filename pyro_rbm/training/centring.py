"""The coordinates in which an RBM is optimised."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.machine import Machine
from ..core.weights import Dense
from ..layers import Layer

OFFSET_RATE = 0.01


@dataclass(frozen=True)
class Moments:
    """Of the visible statistic over the data, leaving out what is missing."""

    mean: Tensor
    variance: Tensor
    rows: float  # their effective number, if they are weighted
    missing: bool


class Centred:
    r"""The parameters of the centred energy.

    $$e(v) + e(h) - \tilde b^\top t(v) - \tilde c^\top t(h) - (t(v) - \mu)^\top W (t(h) - \lambda)$$

    With $\mu$ and $\lambda$ at the units' means, a step in $W$ does not move the means, and training is the
    same if every bit is inverted (Melchior, Fischer and Wiskott 2016). The visible layer $e(v)$ is anchored at
    the data's mean, so that every coordinate is free of the data's units and offset.

    Attributes:
        tensors: What the optimiser changes: `"weight"`, the fields `"visible"` and `"hidden"`, and any
            further parameters of the layers, such as `"visible_log_scale"`.
        hidden_offset: $\lambda$.
    """

    def __init__(
        self,
        machine: Machine,
        moments: Moments,
        centring: bool,
        hidden_observed: bool = False,
        activity: float | None = None,
    ) -> None:
        self.centring = centring
        visible, hidden, weight = machine.visible, machine.hidden, machine.weight
        untrained = not (visible.bias.any() or hidden.bias.any())
        self._anchors = {
            "visible": visible.matching(
                moments.mean, moments.variance if untrained else None, 2 / (moments.rows + 2)
            ),
            "hidden": hidden.with_natural(torch.zeros_like(hidden.bias)),
        }
        self.learned = {
            side: [name for name in layer.parameters if name != "bias" and name not in layer.fixed]
            for side, layer in self._anchors.items()
        }
        if not hidden_observed:  # the scale of an unseen Gaussian unit has no effect on p(v)
            self.learned["hidden"] = [name for name in self.learned["hidden"] if "log_scale" not in name]
        self._zero = torch.zeros_like(visible.bias)
        self._fixed_offset = self._anchors["visible"].mean(self._zero) * centring
        if untrained:  # it starts as independent units that match the data
            if activity is not None:
                hidden = hidden.matching(torch.full_like(hidden.bias, activity))
            visible = self._anchors["visible"].tilted(-weight @ hidden.mean(torch.zeros_like(hidden.bias)))
            hidden = hidden.tilted(-self._anchors["visible"].mean(self._zero) @ weight)
        self.hidden_offset = hidden.mean(self._fixed_offset @ weight) * centring
        self.tensors = {
            "weight": weight.clone(memory_format=torch.contiguous_format),
            "visible": visible.natural - self._anchors["visible"].natural + weight @ self.hidden_offset,
            "hidden": hidden.natural + self._fixed_offset @ weight,
            **{
                f"{side}_{name}": self._anchors[side].parameters[name].clone()
                for side, names in self.learned.items()
                for name in names
            },
        }

    def anchor(self, side: str, tensors: dict[str, Tensor]) -> Layer:
        return self._anchors[side].replace(**{name: tensors[f"{side}_{name}"] for name in self.learned[side]})

    def visible_offset(self, tensors: dict[str, Tensor]) -> Tensor:
        """mu, which for a Gaussian unit is the data's mean over the current scale."""
        moves = self.centring and self.learned["visible"]
        return self.anchor("visible", tensors).mean(self._zero) if moves else self._fixed_offset

    def machine(self, tensors: dict[str, Tensor] | None = None) -> Machine:
        """The same model in the plain convention."""
        tensors = tensors or self.tensors
        weight = tensors["weight"]
        visible = torch.addmv(tensors["visible"], weight, self.hidden_offset, alpha=-1)
        hidden = torch.addmv(tensors["hidden"], weight.T, self.visible_offset(tensors), alpha=-1)
        return Machine(
            self.anchor("visible", tensors).tilted(visible),
            self.anchor("hidden", tensors).tilted(hidden),
            Dense(weight),
        )

    def follow(self, hidden_mean: Tensor) -> None:
        """Move lambda towards the hidden units' mean, without changing the model."""
        if self.centring:
            shift = OFFSET_RATE * (hidden_mean - self.hidden_offset)
            self.tensors["visible"].addmv_(self.tensors["weight"], shift)
            self.hidden_offset += shift

    def layer_gradients(self, side: str, values: Tensor, field: Tensor, signs: Tensor) -> dict[str, Tensor]:
        """The gradient of the signed sum of energies, for a layer's parameters other than its bias.

        `field` is the whole centred field on each row of `values`.
        """
        leaves = {
            f"{side}_{name}": self.tensors[f"{side}_{name}"].detach().requires_grad_()
            for name in self.learned[side]
        }
        with torch.enable_grad():
            layer = self.anchor(side, leaves)
            statistic = layer.statistic(values) - (self.visible_offset(leaves) if side == "visible" else 0)
            energy = layer.energy(values) - (statistic * field).sum(-1)
            return dict(
                zip(leaves, torch.autograd.grad(energy, list(leaves.values()), signs, materialize_grads=True))
            )
