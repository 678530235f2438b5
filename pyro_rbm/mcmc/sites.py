"""Describe the sites that a kernel hands out, and check the values that users start them from."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, distributions

from ..data.arrays import Allow, as_tensor, as_values
from ..models.dbn import DBN
from ..models.rbm import RBM
from ..tracing.graph import ModelGraph
from ..tracing.site import TracedSite, refusal
from .sampler import Site


def latent_sites(graph: ModelGraph, model: Any) -> dict[str, Site]:
    """Every latent site, with the dtype that its own distribution draws."""
    if not graph.latent:
        raise ValueError(
            f"The model has nothing to sample: its sites {list(graph.sites)} are all observed. Call it "
            "without data, or mark the units to sample with NaN."
        )
    columns = _column_names(model)
    return {
        name: Site(site.value.shape, site.value.dtype, _storage(site) or site.value.dtype, columns.get(name))
        for name, site in graph.sites.items()
        if site.is_latent
    }


def _storage(site: TracedSite) -> torch.dtype | None:
    """A dtype smaller than the site's own that holds its values, if there is one."""
    base = site.fn.base
    if site.layer is not None:
        return site.layer.storage
    binary = isinstance(base, distributions.Bernoulli | distributions.OneHotCategorical)
    few = isinstance(base, distributions.Categorical) and base.param_shape[-1] <= 256
    return torch.uint8 if binary or few else None


def _column_names(model: Any) -> dict[str, tuple[Any, ...]]:
    while isinstance(model, partial):  # which is how Pyro's handlers wrap a model
        model = model.args[-1] if model.args and callable(model.args[-1]) else model.func
    module: Any = getattr(model, "__self__", model)
    bottom = module.rbms[0] if isinstance(module, DBN) else module
    if isinstance(bottom, RBM) and bottom.schema:
        return {module.site("v"): tuple(column.name for column in bottom.schema.columns)}
    return {}


def checked_start(graph: ModelGraph, name: str, start: Any, count: int) -> Tensor:
    """A copy of `start` as floats of shape (chain, *site shape), with the observed entries put back."""
    site, label = graph.sites[name], f"The start of site {name!r}"
    like = site.value if site.value.is_floating_point() else site.value.to(graph.float_dtype)
    value, shape = as_tensor(start, like, label).detach(), (count, *site.value.shape)
    if value.shape != shape:
        raise refusal(name, f"needs starts of shape (chain, ...) = {shape}, not {tuple(value.shape)}.")
    value = site.clamped(value).clone()
    if site.layer is not None:
        return as_values(value, site.layer, Allow(), label)
    if not site.bounded_by and not (site.fn.base.support.check(value).all() and value.isfinite().all()):
        raise refusal(name, f"has a start outside the support of {type(site.fn.base).__name__}.")
    return value
