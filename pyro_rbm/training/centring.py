"""The coordinates in which an RBM is optimised."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import transform_to

from ..core.machine import Machine
from ..layers import Layer
from ..models.rbm import RBM
from .gradient import Offsets
from .moments import Moments
from .positive import Samples

OFFSET_RATE = 0.01  # how fast lambda follows the hidden means: a higher rate lags less, and is noisier
_PROPER = 0.99  # the largest coupling that a Gaussian-Gaussian model is allowed; at 1 it has no density
Tensors = dict[str, Tensor]


def restricted(rbm: RBM) -> set[str]:
    """The names of the parameters that training may not set freely: the frozen and the constrained ones."""
    return {*rbm.frozen(), *rbm.constraints()}


def initial_machine(rbm: RBM, machine: Machine, moments: Moments, activity: float | None = None) -> Machine:
    """Where an untrained model starts: close to independent units that match the data.

    The hidden units start with the mean `activity`, if one is given. Restricted parameters keep their values.
    """
    kept = {name: x for name, x in machine.tensors().items() if name in restricted(rbm)}
    hidden, zero = machine.hidden, torch.zeros_like(machine.hidden.bias)
    hidden = hidden if activity is None else hidden.matching(zero + activity)
    start = machine.with_tensors(
        replace(machine, visible=moments.independent, hidden=hidden).tensors() | kept
    )
    visible = start.visible.replace(bias=moments.independent.bias)
    start = replace(
        start,
        visible=visible.tilted(-start.weights.downward(start.hidden.mean(zero))),
        hidden=start.hidden.tilted(-start.weights.upward(visible.mean(torch.zeros_like(visible.bias)))),
    )
    return start.with_tensors(start.tensors() | kept)


class Centred:
    r"""The parameters of the centred energy.

    $$e(v) + e(h) - \tilde b^\top t(v) - \tilde c^\top t(h) - (t(v) - \mu)^\top W (t(h) - \lambda)$$

    With $\mu$ and $\lambda$ at the units' means, a step in $W$ does not move the means, and training is the
    same if every bit is inverted (Melchior, Fischer and Wiskott 2016). The visible layer $e(v)$ is anchored at
    the data's mean, so that every coordinate is free of the data's units and offset.

    The plain visible bias is $\tilde b - W \lambda$, which moves with $W$. So if that bias is frozen or
    constrained, $\lambda$ is zero, and likewise $\mu$ for the hidden bias.

    Attributes:
        tensors: What the optimiser changes: `"weight"`, the fields `"visible"` and `"hidden"`, and any further
            parameters of the layers, such as `"visible_log_scale"`. A frozen parameter is left out, and a
            constrained one is held in its unconstrained form, as Pyro holds it.
        hidden_offset: $\lambda$.
        restricted: The coordinates that are frozen or constrained, with their names in the model.
    """

    def __init__(
        self, rbm: RBM, machine: Machine, moments: Moments, centring: bool, hidden_observed: bool = False
    ) -> None:
        visible, hidden, self._weights = machine.visible, machine.hidden, machine.weights
        self._anchors = {
            "visible": visible.replace(bias=moments.independent.bias),
            "hidden": hidden.with_natural(torch.zeros_like(hidden.bias)),
        }
        self.learned = {
            side: [name for name in layer.parameters if name != "bias" and name not in layer.fixed]
            for side, layer in self._anchors.items()
        }
        if not hidden_observed:  # the scale of an unseen Gaussian unit has no effect on p(v)
            self.learned["hidden"] = [name for name in self.learned["hidden"] if "log_scale" not in name]
        others = [f"{side}_{name}" for side, names in self.learned.items() for name in names]
        names = {"weight": "weight", "visible": "visible_bias", "hidden": "hidden_bias"} | {
            x: x for x in others
        }
        self.restricted = {key: name for key, name in names.items() if name in restricted(rbm)}
        self._centres_visible = centring and "hidden" not in self.restricted
        self._centres_hidden = centring and "visible" not in self.restricted
        self._continuous, self._zero = bool(visible.continuous_rows), torch.zeros_like(visible.bias)

        self._fixed_offset = self._anchors["visible"].mean(self._zero) * self._centres_visible
        upward = self._weights.upward(self._fixed_offset)
        self.hidden_offset = hidden.mean(upward) * self._centres_hidden
        downward = self._weights.downward(self.hidden_offset)
        self.tensors = {
            "weight": machine.weight.clone(memory_format=torch.contiguous_format),
            "visible": visible.natural - self._anchors["visible"].natural + downward,
            "hidden": hidden.natural + upward,
            **{name: machine.tensors()[name].clone() for name in others},
        }

        # Constraints hold for the module's own parameters, which are those before its temperature divides them.
        self._temperature, self._untempered = rbm.temperature, machine.tempered(1 / rbm.temperature)
        self._transforms, self._frozen = (
            {},
            {name: machine.tensors()[name].clone() for name in rbm.frozen() & machine.tensors().keys()},
        )
        for key, name in self.restricted.items():
            del self.tensors[key]
            if name not in rbm.frozen():
                self._transforms[key] = transform_to(rbm.constraints()[name])
                self.tensors[key] = self._unconstrained(key, machine).contiguous().clone()
                if not self.tensors[key].isfinite().all():
                    raise ValueError(f"{name} lies on the edge of its constraint. Start it strictly inside.")

        coupling = machine.gaussian_coupling()
        self.largest_coupling = None if coupling is None else max(_PROPER, float(coupling))

        # A floor does not lift a parameter that starts below it.
        floors = {f"visible_{name}": low for name, low in moments.independent.floors().items()}
        self.floors = {k: low.minimum(machine.tensors()[k]) for k, low in floors.items() if k in self.tensors}

    def state(self) -> Tensors:
        """The tensors that change during training."""
        return {**self.tensors, "hidden_offset": self.hidden_offset}

    def restore(self, state: Tensors) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    # From coordinates to the model

    def _unconstrained(self, key: str, machine: Machine) -> Tensor:
        return self._transforms[key].inv(
            machine.tempered(1 / self._temperature).tensors()[self.restricted[key]]
        )

    def coordinates(self, tensors: Tensors | None = None) -> Tensors:
        """All the centred parameters, the restricted ones included, as a differentiable function of `tensors`."""
        tensors = self.tensors if tensors is None else tensors
        if not self.restricted:
            return tensors
        values = {
            self.restricted[key]: transform(tensors[key]) for key, transform in self._transforms.items()
        }
        plain = self._untempered.with_tensors(self._untempered.tensors() | values).tempered(self._temperature)
        exact = plain.tensors() | self._frozen
        tensors = tensors | {x: exact[name] for key, name in self.restricted.items() for x in (key, name)}
        for side in self._anchors.keys() & self.restricted.keys():  # from a bias to a field on the anchor
            anchor = self.anchor(side, tensors)
            tensors[side] = anchor.replace(bias=tensors[side]).natural - anchor.natural
        return tensors

    def anchor(self, side: str, coordinates: Tensors) -> Layer:
        """A layer with its current scales, before any field."""
        return self._anchors[side].replace(**{x: coordinates[f"{side}_{x}"] for x in self.learned[side]})

    def visible_offset(self, coordinates: Tensors) -> Tensor:
        """mu, which for a Gaussian unit is the data's mean over the current scale."""
        moves = self._centres_visible and self.learned["visible"]
        return self.anchor("visible", coordinates).mean(self._zero) if moves else self._fixed_offset

    def machine(self, coordinates: Tensors | None = None) -> Machine:
        """The same model in the plain convention."""
        coordinates = coordinates or self.coordinates()
        weights = self._weights.replace(coordinates["weight"])
        visible = coordinates["visible"] - weights.downward(self.hidden_offset)
        hidden = coordinates["hidden"] - weights.upward(self.visible_offset(coordinates))
        return Machine(
            self._layer("visible", coordinates, visible), self._layer("hidden", coordinates, hidden), weights
        )

    def _layer(self, side: str, coordinates: Tensors, field: Tensor) -> Layer:
        anchor = self.anchor(side, coordinates)  # a restricted bias is taken as it is, free of rounding
        return (
            anchor.replace(bias=coordinates[f"{side}_bias"])
            if side in self.restricted
            else anchor.tilted(field)
        )

    # From the likelihood's gradient to that of the coordinates

    def offsets(self, coordinates: Tensors) -> Offsets:
        """What comes off the statistics before their product.

        A large Gaussian mean would cost the product its precision. For other units, subtracting mu would make sparse
        rows dense, so `loss_gradients` takes it off the product instead.
        """
        return self.visible_offset(coordinates) if self._continuous else 0.0, self.hidden_offset

    def loss_gradients(self, ascent: Tensors, coordinates: Tensors, weight_decay: float) -> Tensors:
        """Of minus the log-likelihood plus the weight decay, from the likelihood's gradient at `offsets`."""
        if self._centres_visible and not self._continuous:
            offset = self.visible_offset(coordinates)
            weight = self._weights.gradient(offset[None], ascent["hidden"][None]).sub_(ascent["weight"])
        else:
            weight = ascent["weight"].neg_()
        if weight_decay:
            weight.add_(coordinates["weight"], alpha=weight_decay)
        return {"weight": weight, "visible": -ascent["visible"], "hidden": -ascent["hidden"]}

    def layer_gradients(
        self, machine: Machine, coordinates: Tensors, data: Samples, model: Samples, observed: Tensor | None
    ) -> Tensors:
        """The loss's gradients in scales and the like: those of the data's mean energy minus the model's."""
        if not any(self.learned.values()):
            return {}
        v, h = map(torch.cat, zip(data, model))
        signs = v.new_full((len(v),), -1 / len(model.v))
        signs[: len(data.v)] = 1 / len(data.v)
        downward = coordinates["visible"] + machine.weights.downward(h - self.hidden_offset)
        if self.learned["hidden"]:
            upward = machine.hidden_field(v)
            h = machine.hidden.draw(upward)
            if observed is not None:
                h[: len(observed)] = torch.where(observed.isnan(), h[: len(observed)], observed)

        def energy(leaves: Tensors) -> list[Tensor]:
            total = self._visible_energy(leaves, v, downward)
            if self.learned["hidden"]:
                layer = self.anchor("hidden", leaves)
                total = (
                    total + layer.energy(h) - (layer.statistic(h) * (upward + machine.hidden.natural)).sum(-1)
                )
            return [total]

        names = [f"{side}_{name}" for side, names in self.learned.items() for name in names]
        return _pulled_back(energy, {name: coordinates[name] for name in names}, [signs])

    def row_gradients(self, machine: Machine, coordinates: Tensors, v: Tensor, h: Tensor) -> Tensors:
        """The gradient of each row's -F in all coordinates but the weight. `h` holds the rows' hidden means."""
        gradients = {
            "visible": machine.visible.statistic(v) - self.visible_offset(coordinates),
            "hidden": h - self.hidden_offset,
        }
        if names := [f"visible_{name}" for name in self.learned["visible"]]:
            downward = coordinates["visible"] + machine.weights.downward(gradients["hidden"])
            own = {name: coordinates[name].expand(len(v), -1) for name in names}  # a copy for each row
            gradients |= _pulled_back(
                lambda x: [self._visible_energy(x, v, downward)], own, [-torch.ones_like(v[:, 0])]
            )
        return gradients

    def _visible_energy(self, leaves: Tensors, v: Tensor, downward: Tensor) -> Tensor:
        layer = self.anchor("visible", leaves)
        return layer.energy(v) - ((layer.statistic(v) - self.visible_offset(leaves)) * downward).sum(-1)

    def set_gradients(self, gradients: Tensors) -> None:
        """Give each of `tensors` its `.grad`, from gradients in `coordinates`, by the chain rule."""
        if self.restricted:
            gradients = _pulled_back(
                lambda leaves: list(map(self.coordinates(leaves).get, gradients)),  # type: ignore[arg-type]
                self.tensors,
                list(gradients.values()),
            )
        for name, tensor in self.tensors.items():
            tensor.grad = gradients[name].contiguous()

    # After a step

    def follow(self, hidden_mean: Tensor) -> None:
        """Move lambda towards the hidden units' mean, without changing the model."""
        if self._centres_hidden:
            shift = OFFSET_RATE * (hidden_mean - self.hidden_offset)
            self.tensors["visible"] += self._weights.replace(self.coordinates()["weight"]).downward(shift)
            self.hidden_offset += shift

    def constrained_weight(self) -> Tensor | None:
        """A copy of the weight if it has a constraint, which scaling it down could break."""
        return self.tensors["weight"].clone() if "weight" in self._transforms else None

    def keep_proper(self, before: Tensor | None = None) -> None:
        """Stay among the models that have a density. A weight past them is scaled down, or is what it was `before`."""
        self.apply_floors()
        weight = self.tensors.get("weight")
        if self.largest_coupling is not None and weight is not None and weight.isfinite().all():
            excess = float(self.machine().gaussian_coupling() or 0) / self.largest_coupling
            if excess > 1:
                weight.copy_(weight / excess if before is None else before)

    def apply_floors(self) -> None:
        for name, floor in self.floors.items():
            tensor = self.tensors[name]
            if name not in self._transforms:
                tensor.clamp_(min=floor)
                continue
            machine = self.machine()
            lowest = self._unconstrained(name, machine.with_tensors(machine.tensors() | {name: floor}))
            tensor.copy_(torch.where((machine.tensors()[name] < floor) & lowest.isfinite(), lowest, tensor))


def _pulled_back(function: Callable[[Tensors], list[Tensor]], at: Tensors, factors: list[Tensor]) -> Tensors:
    """The gradient of the sum of a function's outputs, each entry times its factor."""
    leaves = {name: x.detach().requires_grad_() for name, x in at.items()}
    with torch.enable_grad():
        outputs, weights = zip(*((y, x) for y, x in zip(function(leaves), factors) if y.requires_grad))
    return dict(
        zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), weights, materialize_grads=True))
    )
