"""Two layers and a weight: energies, fields and conditionals on plain tensors, with no Pyro state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .._util.hashing import digest
from ..layers import Layer
from .weights import Weights


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Visible states from every mode that training found, and a digest of the parameters that it ended with.

    Samplers use them as starts, so they save a search, and cannot change the law that is sampled.
    """

    v: Tensor
    key: str

    @staticmethod
    def key_of(machine: "Machine") -> str:
        """The same on any device, and in float32 and float64."""
        return digest(machine.map(Tensor.float).tensors())


@dataclass(frozen=True, eq=False)
class Machine:
    r"""An RBM at temperature one, $p(v, h) \propto \exp\big(-e(v) - e(h) + t(v)^\top W t(h)\big)$.

    Everything below the Pyro models works on this. Its methods trust their input.
    """

    visible: Layer
    hidden: Layer
    weights: Weights
    landmarks: Landmarks | None = None

    @property
    def weight(self) -> Tensor:
        """The weights' trainable tensor, which also gives the model's dtype and device."""
        return self.weights.tensor

    def hidden_field(self, v: Tensor) -> Tensor:
        return self.weights.upward(self.visible.statistic(v))

    def visible_field(self, h: Tensor) -> Tensor:
        return self.weights.downward(self.hidden.statistic(h))

    def hidden_given(self, v: Tensor) -> TorchDistribution:
        return self.hidden.conditional(self.hidden_field(v))

    def visible_given(self, h: Tensor) -> TorchDistribution:
        return self.visible.conditional(self.visible_field(h))

    def energy(self, v: Tensor, h: Tensor) -> Tensor:
        coupling = (self.hidden_field(v) * self.hidden.statistic(h)).sum(-1)
        return self.visible.energy(v) + self.hidden.energy(h) - coupling

    def free_energy(self, v: Tensor) -> Tensor:
        r"""$F(v) = -\log \sum_h \exp(-E(v, h)) = e(v) - A(W^\top t(v))$."""
        return self.visible.energy(v) - self.hidden.log_normalizer(self.hidden_field(v))

    def transposed(self) -> "Machine":
        """The same model with the layers' roles exchanged."""
        return Machine(self.hidden, self.visible, self.weights.transposed(), self.landmarks)

    def tempered(self, temperature: float) -> "Machine":
        """The machine whose energy is this one's divided by `temperature`."""
        if temperature == 1:
            return self
        visible, visible_gain = self.visible.tempered(temperature)
        hidden, hidden_gain = self.hidden.tempered(temperature)
        return Machine(visible, hidden, self.weights.scaled(visible_gain, hidden_gain / temperature))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Machine":
        weights = self.weights.replace(function(self.weight))
        return Machine(self.visible.map(function), self.hidden.map(function), weights, self.landmarks)

    def detach(self) -> "Machine":
        return self.map(Tensor.detach)

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter, under the name that it has in an `RBM`."""
        sides = {"visible": self.visible, "hidden": self.hidden}
        named = {f"{side}_{name}": t for side, layer in sides.items() for name, t in layer.parameters.items()}
        return {"weight": self.weight, **named}

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Machine":
        """The inverse of `tensors`."""
        visible, hidden = (
            layer.replace(**{name: tensors[f"{side}_{name}"] for name in layer.parameters})
            for side, layer in (("visible", self.visible), ("hidden", self.hidden))
        )
        return Machine(visible, hidden, self.weights.replace(tensors["weight"]), self.landmarks)

    @property
    def batch_shape(self) -> torch.Size:
        shapes = (self.visible.batch_shape, self.hidden.batch_shape, self.weights.batch_shape)
        return torch.broadcast_shapes(*shapes) if any(shapes) else torch.Size()

    def members(self) -> Iterator["Machine"]:
        """The machines of a batch one by one, in row-major order."""
        shape = self.batch_shape
        flat = {}
        for name, tensor in self.tensors().items():
            event = tensor.shape[-2:] if name == "weight" else tensor.shape[-1:]
            flat[name] = tensor.expand(shape + event).reshape(-1, *event)
        for i in range(shape.numel()):
            yield self.with_tensors({name: tensor[i] for name, tensor in flat.items()})

    def known_states(self) -> Tensor | None:
        """The landmarks, unless the parameters have changed since they were found."""
        if self.landmarks is None or self.landmarks.key != Landmarks.key_of(self):
            return None
        return self.landmarks.v.to(self.weight)

    def fingerprint(self) -> str:
        """A digest of the families and parameter values, under which costly results are cached."""
        tensors = self.tensors()
        families: list[object] = [self.landmarks and self.landmarks.key]
        for i, part in enumerate((*self.visible.parts, *self.hidden.parts)):
            families.append((type(part), part.size, part.levels))
            if part.kernel is None:
                # A user's class may be redefined under one name, or have settings: know it by what it computes.
                families.append(repr({name: x for name, x in vars(part).items() if name != "parameters"}))
                ramp = torch.linspace(0, -0.5, part.width, dtype=part.bias.dtype, device=part.bias.device)
                for n, field in enumerate((0 * ramp, ramp - 0.5)):
                    tensors[f"probe {i} {n}"] = part.log_normalizer(field)
        return digest(tensors, repr((families, type(self.weights), self.weights.shape, self.weight.device)))

    def gaussian_coupling(self) -> Tensor | None:
        """The largest singular value of the weights between Gaussian units, if there are any."""
        if not any(part.continuous for part in self.hidden.parts):
            return None
        rows, columns = self.visible.continuous_rows, self.hidden.continuous_rows
        block = self.weights.matrix().detach()[..., rows, :][..., columns]
        precise = torch.promote_types(block.dtype, torch.float32)
        return torch.linalg.matrix_norm(block.to(precise), 2).max() if block.numel() else None

    def check_shapes(self) -> None:
        """Raise unless the parameters fit together. Reads no values."""
        expected = (self.visible.width, self.hidden.width)
        if self.weight.ndim < 2 or self.weights.shape != expected:
            hint = " Pass its transpose." if self.weight.shape[-2:] == expected[::-1] else ""
            raise ValueError(
                f"weight has shape {tuple(self.weight.shape)}, but {self.visible} and {self.hidden} "
                f"need (visible, hidden) = {expected}.{hint}"
            )
        for name, tensor in self.tensors().items():
            if (tensor.device, tensor.dtype) != (self.weight.device, self.weight.dtype):
                raise ValueError(
                    f"{name} is {tensor.dtype} on {tensor.device}, but weight is {self.weight.dtype} on "
                    f"{self.weight.device}. Give all parameters one dtype and device with .to()."
                )

    def check_values(self) -> None:
        """Raise unless the parameters define a distribution."""
        for name, tensor in self.tensors().items():
            # A finite sum settles it in one pass, with no mask the size of the weight. It may also just overflow.
            if not math.isfinite(tensor.detach().sum()) and not tensor.isfinite().all():
                raise ValueError(
                    f"{name} holds NaN or infinite values. Load finite parameters, or lower the "
                    "learning rate if they come from training."
                )
        coupling = self.gaussian_coupling()
        if coupling is not None and coupling >= 1:
            raise ValueError(
                "This Gaussian-Gaussian model is improper: its density cannot be normalised unless the "
                f"weight's largest singular value is below 1, and it is {coupling:.3g}. Scale the weight down."
            )
