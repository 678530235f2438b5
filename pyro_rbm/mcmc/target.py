"""Recognise a posterior that is exactly one RBM."""

from dataclasses import replace

import torch
from torch import Tensor

from ..backends import Clamp
from ..core.machine import Machine
from ..tracing.evidence import fold
from ..tracing.graph import ModelGraph
from ..tracing.site import TracedSite, refusal
from .sampler import Target


def _by_row(tensor: Tensor, plates: torch.Size, event_dim: int = 1) -> Tensor:
    """`tensor` with no batch dimension if all rows share it, and otherwise with one, of all the rows."""
    event = tensor.shape[-event_dim:]
    shared = tensor.numel() == event.numel()
    return tensor.reshape(event) if shared else tensor.expand(plates + event).reshape(-1, *event)


def flattened(machine: Machine, plates: torch.Size) -> Machine:
    """A batch of machines in the form that back ends take."""
    visible, hidden = (layer.map(lambda t: _by_row(t, plates)) for layer in (machine.visible, machine.hidden))
    weight = _by_row(machine.weight, plates, event_dim=machine.weight.ndim - len(machine.weights.batch_shape))
    return Machine(visible, hidden, machine.weights.replace(weight), machine.landmarks)


def as_target(graph: ModelGraph) -> Target | None:
    """The RBM, if any, that all but the ancestral sites follow. It has copies of the parameters."""
    involved = {site.name for site in graph.posterior_sites}
    involved.update(site.hidden_of for site in graph.sites.values() if site.hidden_of and site.is_latent)
    rbms = [site for site in graph.sites.values() if site.is_rbm and site.name in involved]
    if len(rbms) != 1 or graph.escaped & graph.latent:
        return None
    visible, hidden = rbms[0], graph.hidden_site(rbms[0].name)
    layers = {site.name: site for site in (visible, hidden) if site}
    observations = [site for site in graph.posterior_sites if site.name not in layers]
    others = graph.latent - layers.keys()
    if (
        any(site.weighted or site.computed or site.parents & others for site in layers.values())
        or any(site.evidence_for not in layers for site in observations)
        or visible.fn.base.machine.weights.batch_shape.numel() != 1
    ):
        return None
    plates, names = visible.value.shape[:-1], (visible.name, hidden.name if hidden else None)
    machine = visible.fn.base.machine.map(lambda tensor: tensor.detach().clone())
    machine = replace(machine, weights=flattened(machine, plates).weights)
    for name in names:  # evidence is folded into the visible side, so each layer takes that place in turn
        if seen := [site for site in observations if site.evidence_for == name]:
            machine = fold(machine, torch.stack([site.terms for site in seen]).sum(0).to(machine.weight))
            if machine is None:
                return None
            if not machine.visible.bias.isfinite().all():
                raise refusal(seen[0].name, "has a likelihood that is NaN, or zero at every value of a unit.")
        machine = machine.transposed()
    (v_mask, v), (h_mask, h) = _observed_units(visible), _observed_units(hidden)
    machine, temperature = flattened(machine, plates), visible.fn.base.temperature
    return Target(machine, *names, temperature, plates.numel(), Clamp(v_mask, h_mask), (v, h))


def _observed_units(site: TracedSite | None) -> tuple[Tensor | None, Tensor | None]:
    """A layer's clamp mask and its (row, unit) values, if any of its units is observed."""
    if site is None or site.unobserved is True:
        return None, None
    *plates, units = site.value.shape
    mask = site.value.new_ones(units, dtype=torch.bool) if site.unobserved is False else ~site.unobserved
    return _by_row(mask, torch.Size(plates)), site.value.reshape(-1, units)
