"""Describe the sites that a kernel hands out, and check the values that users start them from."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, distributions

from ..data.arrays import Allow, as_tensor, as_values
from ..models.dbn import DBN
from ..models.rbm import RBM
from ..tracing.graph import ModelGraph
from ..tracing.node import Node, refusal
from .sampler import Site


def describe(reading: ModelGraph, model: Any) -> dict[str, Site]:
    """Every latent site, as floats."""
    floats = [node.value.dtype for node in reading.nodes.values() if node.value.is_floating_point()]
    names = _column_names(model)
    sites = {}
    for name, node in reading.nodes.items():
        if node.is_latent:
            dtype = (
                node.value.dtype
                if node.value.is_floating_point()
                else [*floats, torch.get_default_dtype()][0]
            )
            sites[name] = Site(node.value.shape, dtype, _storage(node) or dtype, names.get(name))
    if not sites:
        raise ValueError(
            f"The model has nothing to sample: its sites {list(reading.nodes)} are all observed. Call it "
            "without data, or mark the units to sample with NaN."
        )
    return sites


def _storage(node: Node) -> torch.dtype | None:
    base = node.fn.base
    if node.layer is not None:
        return node.layer.storage
    small = isinstance(base, distributions.Categorical) and base.param_shape[-1] <= 256
    return (
        torch.uint8
        if small or isinstance(base, distributions.Bernoulli | distributions.OneHotCategorical)
        else None
    )


def _column_names(model: Any) -> dict[str, tuple[Any, ...]]:
    while isinstance(model, partial):  # which is how Pyro's handlers wrap a model
        model = model.args[-1] if model.args and callable(model.args[-1]) else model.func
    module: Any = getattr(model, "__self__", model)
    bottom = module.rbms[0] if isinstance(module, DBN) else module
    if isinstance(bottom, RBM) and bottom.schema:
        return {module.site("v"): tuple(column.name for column in bottom.schema.columns)}
    return {}


def checked_start(node: Node, site: Site, start: Any, count: int) -> Tensor:
    """A copy of `start` with shape (chain, *site shape), with the observed entries put back."""
    label = f"The start of site {node.name!r}"
    value = as_tensor(start, node.value.to(site.dtype), label).detach()
    if value.shape != (count, *site.shape):
        raise refusal(
            node.name,
            f"needs starts of shape (chain, ...) = {(count, *site.shape)}, not {tuple(value.shape)}.",
        )
    value = node.clamped(value)
    if node.layer is not None:
        return as_values(value, node.layer, Allow(), label)
    if not node.bounded_by and not (node.fn.base.support.check(value).all() and value.isfinite().all()):
        raise refusal(node.name, f"has a start outside the support of {type(node.fn.base).__name__}.")
    return value
