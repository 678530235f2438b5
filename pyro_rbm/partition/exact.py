"""The exact log partition function, differentiable in bounded memory, and exact draws."""

from typing import Any

import torch
from torch import Tensor

from ..core.cache import once_per_machine
from ..core.machine import Machine
from .enumeration import Enumeration, all_states, hidden_is_smaller, state_count

QUICK_STATES = 2**25  # always enumerated
QUICK_TERMS = 2**33  # states times the other layer's width: seconds on two cores
MOST_STATES = 2**34  # enumerated on request
_DIRECT = 2**21  # terms that autograd may hold at once


def _fewest_states(machine: Machine) -> float:
    return min(state_count(machine.visible), state_count(machine.hidden))


def _terms(machine: Machine) -> float:
    """The work of one enumeration."""
    other = machine.visible if hidden_is_smaller(machine) else machine.hidden
    return _fewest_states(machine) * other.width


def is_gaussian(machine: Machine) -> bool:
    return all(part.quadratic for layer in (machine.hidden, machine.visible) for part in layer.parts)


def within(machine: Machine, most_terms: float) -> bool:
    """Whether log Z and exact draws take no more work than an enumeration of so many terms."""
    return _terms(machine) <= most_terms or is_gaussian(machine)


def is_small(machine: Machine) -> bool:
    """Whether log Z and exact draws take seconds at most."""
    return _fewest_states(machine) <= QUICK_STATES or within(machine, QUICK_TERMS)


def require_enumerable(machine: Machine, remedy: str) -> None:
    if _fewest_states(machine) > MOST_STATES and not is_gaussian(machine):
        raise ValueError(
            f"An exact answer needs a discrete layer with at most 2^{MOST_STATES.bit_length() - 1} states, and "
            f"this model has {machine.visible} and {machine.hidden}. {remedy}"
        )


def _enumerated_first(machine: Machine) -> Machine:
    return machine.transposed() if hidden_is_smaller(machine) else machine


def _scores(machine: Machine) -> tuple[Tensor, Tensor]:
    """Every state of the smaller layer, and their scores of shape (states, *batch)."""
    first = _enumerated_first(machine)
    states = all_states(first.visible)
    return states, -first.free_energy(states.view(len(states), *[1] * len(machine.batch_shape), -1))


def _is_direct(machine: Machine) -> bool:
    """Whether all states can be scored at once."""
    return _terms(machine) * machine.batch_shape.numel() <= _DIRECT


_enumeration = once_per_machine(
    lambda machine, progress=False: Enumeration(machine.map(Tensor.double), progress)
)


class _ChunkedLogPartition(torch.autograd.Function):
    """The gradient is the model's average of -dF, which is summed a chunk of states at a time."""

    @staticmethod
    def forward(ctx: Any, machine: Machine, progress: bool, *tensors: Tensor) -> Tensor:
        ctx.machine, ctx.enumeration = machine, _enumeration(machine, progress)
        log_partition = ctx.enumeration.log_partition.clone()
        ctx.save_for_backward(log_partition, *tensors)
        return log_partition

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        log_partition, *saved = ctx.saved_tensors
        again = torch.is_grad_enabled()  # a second derivative will be asked for
        with torch.enable_grad():
            tensors = [
                t.double() if again and t.requires_grad else t.detach().double().requires_grad_()
                for t in saved
            ]
            tensors = [t.view_as(t) for t in tensors]  # a tensor that serves twice gets each part once
            first = _enumerated_first(ctx.machine.with_tensors(dict(zip(ctx.machine.tensors(), tensors))))
            totals = [torch.zeros_like(t) for t in tensors]
            for states in ctx.enumeration.likely_states(max(2**18 // first.hidden.width, 1)):
                score = -first.free_energy(states)
                weights = (score - log_partition).exp() if again else (score - log_partition).exp().detach()
                grads = torch.autograd.grad(score, tensors, weights, True, again, materialize_grads=True)
                totals = [total + grad for total, grad in zip(totals, grads)]
        return None, None, *((upstream * total).to(t.dtype) for total, t in zip(totals, saved))


def _gaussian_hidden(machine: Machine) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the precision of t(h), and the linear term of its log density."""
    weight = machine.weights.matrix()
    precision = torch.eye(weight.shape[-1]).to(weight) - weight.mT @ weight
    linear = machine.hidden.natural + machine.weights.upward(machine.visible.natural)
    return torch.linalg.cholesky(precision), linear.unsqueeze(-1)


def exact_log_partition(machine: Machine, progress: bool = False) -> Tensor:
    """log Z in float64, with the machine's batch shape."""
    if is_gaussian(machine):
        machine = machine.map(Tensor.double)
        factor, linear = _gaussian_hidden(machine)
        whitened = torch.linalg.solve_triangular(factor, linear, upper=False).squeeze(-1)
        apart = sum(
            layer.log_normalizer(torch.zeros_like(layer.bias)) for layer in (machine.visible, machine.hidden)
        )
        quadratic = whitened.square().sum(-1) - machine.hidden.natural.square().sum(-1)
        return apart + quadratic / 2 - factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    if _is_direct(machine):
        return _scores(machine.map(Tensor.double))[1].logsumexp(0)
    members = [
        _ChunkedLogPartition.apply(member, progress, *member.tensors().values())
        for member in machine.members()
    ]
    return torch.stack(members).view(machine.batch_shape)


@torch.no_grad()
def exact_draws(machine: Machine, count: int) -> Tensor:
    """Independent draws of v, with shape (count, *batch, units)."""
    shape = (count, *machine.batch_shape)
    if is_gaussian(machine):
        factor, linear = _gaussian_hidden(machine)
        noise = torch.randn(*shape, machine.hidden.width, 1, dtype=factor.dtype, device=factor.device)
        statistic = torch.cholesky_solve(linear + factor @ noise, factor).squeeze(-1)
        return machine.visible.draw(machine.visible_field(machine.hidden.value(statistic)))
    if _is_direct(machine):
        states, scores = _scores(machine.map(Tensor.double))
        index = torch.multinomial(scores.reshape(len(states), -1).T.softmax(1), count, replacement=True)
        drawn = states.to(machine.weight)[index.T.reshape(shape)]
        return machine.visible.draw(machine.visible_field(drawn)) if hidden_is_smaller(machine) else drawn
    draws = [_enumeration(member).sample(count).to(machine.weight) for member in machine.members()]
    return torch.stack(draws, 1).view(*shape, -1)


def fresh_draws(machine: Machine, count: int) -> Tensor:
    """`exact_draws` for parameters that will not be seen again: uncached, and in their own precision."""
    return exact_draws(machine, count) if is_gaussian(machine) else Enumeration(machine).sample(count)
