"""Recognise a posterior that is exactly one RBM."""

import torch
from torch import Tensor

from ..backends import Clamp
from ..core.machine import Machine
from ..core.weights import Dense
from ..tracing.evidence import fold
from ..tracing.graph import ModelGraph
from ..tracing.node import Node, refusal
from .sampler import Target


def by_row(tensor: Tensor, plates: torch.Size, event_dim: int = 1) -> Tensor:
    """`tensor` with no batch dimension if all rows share it, and otherwise with one, of all the rows."""
    event = tensor.shape[-event_dim:]
    shared = tensor.numel() == event.numel()
    return tensor.reshape(event) if shared else tensor.expand(plates + event).reshape(-1, *event)


def flattened(machine: Machine, plates: torch.Size) -> Machine:
    """A batch of machines in the form that back ends take."""
    visible, hidden = (layer.map(lambda t: by_row(t, plates)) for layer in (machine.visible, machine.hidden))
    return Machine(visible, hidden, Dense(by_row(machine.weight, plates, event_dim=2)))


def as_target(reading: ModelGraph) -> Target | None:
    """The RBM, if any, that all but the ancestral sites follow. It has copies of the parameters."""
    latent = reading.latent
    involved = {node.name for node in reading.core} | {reading.nodes[name].hidden_of for name in latent}
    rbms = [node for node in reading.nodes.values() if node.is_rbm and node.name in involved]
    if len(rbms) != 1 or reading.escaped & latent:
        return None
    visible, hidden = rbms[0], reading.hidden_site(rbms[0].name)
    layers = [visible, hidden] if hidden else [visible]
    names = {node.name for node in layers}
    others = [node for node in reading.core if node.name not in names]
    machine: Machine | None = visible.fn.base.machine.map(lambda tensor: tensor.detach().clone())
    assert machine is not None
    if (
        any(node.weighted or node.stand_in is None or node.parents & latent - names for node in layers)
        or any(node.evidence_for is None or node.evidence_for[0] not in names for node in others)
        or machine.weight.shape[:-2].numel() != 1
    ):
        return None
    machine = Machine(
        machine.visible, machine.hidden, Dense(machine.weight.reshape(machine.weight.shape[-2:]))
    )
    for side in (visible, hidden):  # each fold is on the visible side, and two transposes undo each other
        about = [node for node in others if side and node.evidence_for and node.evidence_for[0] == side.name]
        if about:
            terms = torch.stack([node.evidence_for[1] for node in about if node.evidence_for]).sum(0)
            machine = fold(machine, terms.to(machine.weight))
            if machine is None:
                return None
            if not machine.visible.bias.isfinite().all():
                raise refusal(
                    about[0].name, "has a likelihood that is NaN, or zero at every value of a unit."
                )
        machine = machine.transposed()
    plates = visible.value.shape[:-1]
    masks = [_known(node) for node in (visible, hidden)]
    values = [
        None if node is None or mask is None else node.value.reshape(plates.numel(), -1)
        for node, mask in zip((visible, hidden), masks)
    ]
    return Target(
        flattened(machine, plates),
        visible.name,
        hidden.name if hidden else None,
        visible.fn.base.temperature,
        plates.numel(),
        Clamp(*(None if mask is None else by_row(mask, plates) for mask in masks)),
        (values[0], values[1]),
    )


def _known(node: Node | None) -> Tensor | None:
    if node is None or node.free is True:
        return None
    if node.free is False:
        return torch.ones(node.value.shape[-1], dtype=torch.bool, device=node.value.device)
    return ~node.free
