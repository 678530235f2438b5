"""The marginal p(v) of an RBM, as a Pyro distribution."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from pyro.infer.inspect import TrackProvenance
from torch import Tensor
from torch.distributions import constraints

from .._util.distributed import local
from .._util.memory import require_memory
from .._util.modes import ordinary_torch, untraced
from .._util.private import active_handlers
from .._util.randomness import seeded
from ..core.cache import once_per_machine
from ..core.machine import Machine
from ..core.weights import Dense
from ..data.arrays import SOFT, STRICT, Allow, as_values
from ..layers import Layer, LayerLike, as_layer
from ..partition.ais import AIS, explore
from ..partition.draws import independent_draws
from ..partition.exact import exact_draws, exact_log_partition, is_small

_structure_only = ContextVar("structure_only", default=False)


@contextmanager
def structure_only() -> Iterator[None]:
    """Let a model be run just to see its sites: an RBM site draws noise, and its `log_prob` is NaN."""
    token = _structure_only.set(True)
    try:
        yield
    finally:
        _structure_only.reset(token)


def _is_inspected() -> bool:
    """Whether the model is run only for its structure, by us or by `render_model`."""
    return _structure_only.get() or any(isinstance(handler, TrackProvenance) for handler in active_handlers())


def _tagged(conditional: Any, given: tuple["RBMDistribution", Tensor]) -> TorchDistribution:
    """Leave the mark by which a kernel knows an RBM's own hidden layer, so that it survives a plate."""
    expand = conditional.expand
    conditional._rbm_given = given
    conditional.expand = lambda batch_shape: _tagged(expand(batch_shape), given)
    return conditional


def check_temperature(temperature: float) -> float:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive, finite number, not {temperature!r}.")
    return float(temperature)


@once_per_machine
def _estimated_log_partition(machine: Machine) -> float:
    # With a seed of its own, whether the cache had the answer does not change the caller's random numbers.
    with seeded(0, machine.weight.device), local():
        return explore(machine, None, AIS()).estimate.value


class _Opaque(torch.autograd.Function):
    """A function of a machine, as one operation on the machine's tensors.

    The JIT's tracer would keep whatever Python or a compiled kernel had computed as a constant. It runs this afresh.
    """

    @staticmethod
    def forward(
        ctx: Any, function: Callable[[Machine], Tensor], machine: Machine, *tensors: Tensor
    ) -> Tensor:
        ctx.leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad(), untraced():
            ctx.result = function(machine.with_tensors(dict(zip(machine.tensors(), ctx.leaves))))
            value = ctx.result.detach()
        return value.clone()  # the tracer must see the output being made

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.result.requires_grad:
            raise RuntimeError(
                "This RBM is too large for an exact log Z, so log_prob uses an estimate that has no gradient. "
                "Train it with SVI(..., loss=ContrastiveDivergence()) or fit(), or freeze it with "
                "rbm.requires_grad_(False)."
            )
        gradients = torch.autograd.grad(ctx.result, ctx.leaves, upstream, True, materialize_grads=True)
        return None, None, *gradients


def _log_partition(machine: Machine) -> Tensor:
    if is_small(machine):
        return exact_log_partition(machine)
    if machine.batch_shape.numel() > 1:
        raise ValueError(
            "log_prob of a batch of large RBMs would need one annealing run for each of its "
            f"{machine.batch_shape.numel()} members. Train with SVI(..., loss=ContrastiveDivergence()), "
            "and score a single member with log_likelihood."
        )
    value = _estimated_log_partition(next(machine.detach().members()))
    return machine.weight.new_full(machine.batch_shape, value, dtype=torch.float64)


@torch.no_grad()
def _draws(machine: Machine, count: int) -> Tensor:
    """Shape (count, *batch, units), with the batch perhaps flattened."""
    if is_small(machine):
        return exact_draws(machine, count)
    return torch.stack([independent_draws(member, count) for member in machine.detach().members()], 1)


class RBMDistribution(TorchDistribution):
    r"""The distribution of an RBM's visible layer, with the hidden layer summed out.

    $$p(v, h) \propto \mathrm{visible}(v)\, \mathrm{hidden}(h) \exp\big(t(v)^\top W t(h)\big)$$

    `log_prob` is normalised: exactly for a small model, and by annealed importance sampling for a large one,
    where it has no gradient. `sample` is exact for a small model, and otherwise as in `pyro_rbm.sample`.

    >>> import pyro.distributions as dist
    >>> rbm = RBMDistribution(dist.Bernoulli(logits=torch.zeros(3)), 2, torch.zeros(3, 2))
    >>> rbm.log_prob(torch.ones(3)).exp()
    tensor(0.1250)

    Args:
        visible: A `Bernoulli`, `Normal` or `Categorical` distribution whose last batch dimension is the
            units, or a `Layer`, or a list of these. Further batch dimensions make a batch of RBMs.
        hidden: Likewise.
        weight: Shape `(..., visible, hidden)`.
        temperature: $T$ in $p \propto \exp(-E / T)$.

    Attributes:
        machine: The equivalent model at temperature one.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}

    def __init__(
        self,
        visible: LayerLike,
        hidden: LayerLike,
        weight: Tensor,
        temperature: float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.visible, self.hidden, self.weight = as_layer(visible, weight), as_layer(hidden, weight), weight
        self.temperature = check_temperature(temperature)
        machine = Machine(self.visible, self.hidden, Dense(weight))
        machine.check_shapes()
        self.machine = machine.tempered(self.temperature)
        self._inspected = _is_inspected()
        super().__init__(machine.batch_shape, torch.Size([self.visible.size]), validate_args)
        if self._validate_args and not self._inspected and not weight.is_meta:
            machine.check_values()

    def __repr__(self) -> str:
        return f"RBMDistribution({self.visible}, {self.hidden}, batch_shape={tuple(self.batch_shape)})"

    @constraints.dependent_property(event_dim=1)
    def support(self) -> Any:
        if self.visible.kernel == "bernoulli":
            return constraints.independent(constraints.boolean, 1)
        return self.visible.conditional(torch.zeros_like(self.visible.bias)).support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "RBMDistribution":
        # The parameters stay as they are, so that a plate of any size costs one log Z.
        expanded = object.__new__(type(self))
        expanded.__dict__.update(
            self.__dict__, _batch_shape=torch.broadcast_shapes(self.batch_shape, batch_shape)
        )
        return expanded

    def _values(self, x: Any, layer: Layer, name: str, allow: Allow = SOFT) -> Tensor:
        if isinstance(x, Tensor) and x.device != self.weight.device:
            raise ValueError(
                f"{name} is on {x.device}, but the model is on {self.weight.device}. Move one of them with .to()."
            )
        if self._inspected or self.weight.is_meta:  # a kernel may be about to fill in NaN
            return torch.as_tensor(x, device=self.weight.device).to(self.weight).nan_to_num()
        return as_values(x, layer, allow, name)

    @ordinary_torch()
    def energy(self, v: Tensor, h: Tensor) -> Tensor:
        """$E(v, h)$, with shape `(...)`."""
        v, h = self._values(v, self.visible, "v"), self._values(h, self.hidden, "h")
        return self.temperature * self.machine.energy(v, h)

    @ordinary_torch()
    def free_energy(self, v: Tensor) -> Tensor:
        r"""$F(v) = -T \log \sum_h \exp(-E(v, h) / T)$, with shape `(...)`."""
        return self.temperature * self.machine.free_energy(self._values(v, self.visible, "v"))

    @ordinary_torch()
    def hidden_given(self, v: Tensor) -> TorchDistribution:
        r"""$p(h \mid v)$, whose event is the whole hidden layer."""
        conditional = self.machine.hidden_given(self._values(v, self.visible, "v"))
        return _tagged(conditional, (self, v)) if self._inspected else conditional

    @ordinary_torch()
    def visible_given(self, h: Tensor) -> TorchDistribution:
        r"""$p(v \mid h)$, whose event is the whole visible layer."""
        return self.machine.visible_given(self._values(h, self.hidden, "h"))

    @ordinary_torch()
    def log_partition(self) -> Tensor:
        """log Z in float64, with the parameters' batch shape."""
        if is_small(self.machine) and not torch.jit.is_tracing():
            return exact_log_partition(self.machine)
        return _Opaque.apply(_log_partition, self.machine, *self.machine.tensors().values())

    @ordinary_torch()
    def log_prob(self, value: Tensor) -> Tensor:
        v = self._values(value, self.visible, "The value of an RBM site", STRICT)
        score = -self.machine.free_energy(v)
        normalizer = math.nan if self._inspected else self.log_partition()
        log_prob = (score.double() - normalizer).to(score.dtype)
        return log_prob.expand(torch.broadcast_shapes(score.shape, self.batch_shape))

    @ordinary_torch()
    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape, machine = torch.Size(sample_shape) + self.batch_shape, self.machine
        if self._inspected or not shape.numel():
            return self.visible.draw(self.weight.new_zeros(*shape, self.visible.width))
        # Draw (copies, *members), then move each axis to where it belongs in `shape`.
        members = (1,) * (len(shape) - len(machine.batch_shape)) + tuple(machine.batch_shape)
        copies = [size // own for size, own in zip(shape, members)]
        count = int(math.prod(copies))
        size = 3 * int(shape.numel()) * self.visible.width * self.weight.element_size()
        require_memory(size, self.weight.device, f"Draws of shape {tuple(shape)}", "Ask for fewer at a time.")
        if torch.jit.is_tracing():
            v = _Opaque.apply(lambda m: _draws(m, count), machine, *machine.detach().tensors().values())
        else:
            v = _draws(machine, count)
        v = v.reshape(*copies, *members, -1)
        order = [axis + half for axis in range(len(shape)) for half in (0, len(shape))]
        return v.permute(*order, -1).reshape(*shape, -1)
