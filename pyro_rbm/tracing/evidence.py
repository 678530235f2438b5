"""Observations that the user declares to factorise over the units of a layer."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from torch import Tensor, distributions

from .._util.private import write_count
from ..core.machine import Machine
from ..data.arrays import as_tensor
from ..layers import Layer
from .site import SiteDistribution, families, refusal

Likelihood = Callable[[Tensor], Any]  # from the units' values to a distribution
DECLARATION = "rbm_evidence"  # the key in a site's `infer` dictionary
_IMPOSSIBLE = -1e4  # a log-likelihood ratio that no draw overcomes, and that keeps the biases finite
_NORMAL = (distributions.Normal, pyro.distributions.Normal)


def evidence(name: str, likelihood: Callable[[Tensor], Any], units: Tensor, obs: Any = None) -> Tensor:
    r"""A sample site `likelihood(units)`, with the promise that entry $i$ depends on unit $i$ alone.

    $$p(y \mid v) = \prod_i p(y_i \mid v_i)$$

    The posterior of an RBM under such evidence is another RBM, so `BlockGibbs` folds the evidence into the
    biases and stays on the fast back ends. That covers any likelihood of discrete units, and
    `Normal(units, scale)` of Gaussian ones. To everything else in Pyro this is an ordinary site.

    >>> import pyro.distributions as dist
    >>> from pyro_rbm import RBM, BlockGibbs
    >>> prior = RBM(3, 2)
    >>> def model(noisy):
    ...     v, h = prior()
    ...     evidence("noisy", lambda v: dist.Bernoulli(0.1 + 0.8 * v), v, obs=noisy)
    >>> kernel = BlockGibbs(model)
    >>> kernel.setup(0, torch.tensor([1.0, 0.0, torch.nan]))
    >>> kernel.target.machine.visible.bias
    tensor([ 2.1972, -2.1972,  0.0000])

    Args:
        name: The site's name.
        likelihood: Maps values of shape `(..., units)` to a distribution of that shape over scalars.
        units: The value of an RBM's visible or hidden site, just as `pyro.sample` returned it.
        obs: Shape `(..., units)`. NaN marks a unit with no observation.
    """
    floats = units if units.is_floating_point() else units.to(torch.get_default_dtype())
    each = _per_unit(likelihood(floats))
    if each.event_shape or each.batch_shape[-1:] != units.shape[-1:]:
        raise refusal(
            name,
            f"needs one scalar distribution for each of {units.shape[-1]} units, and likelihood returned "
            f"one of shape {tuple(each.batch_shape + each.event_shape)}. Use pyro.sample instead.",
        )
    if obs is not None:
        obs = as_tensor(obs, floats, "obs")
        known = ~obs.isnan()
        obs = torch.where(known, obs, _inside(each.support, obs))
        each = each.mask(known)
    declaration: Any = {DECLARATION: (likelihood, units)}
    return pyro.sample(name, each.to_event(1), obs=obs, infer=declaration)


def _per_unit(fn: Any) -> Any:
    return fn if len(parts := families(fn)) > 1 else parts[0]


def _inside(support: Any, like: Tensor) -> Tensor:
    """A value in the support, to stand where the observation is masked out."""
    zero = like.new_zeros(())
    if support.is_discrete:
        return zero + getattr(support, "lower_bound", 0)
    return distributions.biject_to(support)(zero)


def evidence_terms(
    likelihood: Likelihood, units: Tensor, layer: Layer, fn: SiteDistribution, obs: Tensor
) -> Tensor | None:
    """What one site says of each unit, or None if the evidence does not keep the units in their family.

    For discrete units, term k is the log-likelihood at level k. For Gaussian ones, the two terms are the
    precision of the observation, and the observation times that. The terms of several sites add up.
    """
    if layer.kernel == "gaussian":
        probe = torch.zeros_like(units)
        noise = _per_unit(likelihood(probe))
        if not (type(noise) is type(fn.base) in _NORMAL and _is_view(noise.loc, probe)):
            return None
        precision = fn.weighted(fn.base.scale**-2 + torch.zeros_like(obs))  # the site's own, which may vary
        terms = [precision, precision * obs]
    elif all(part.kernel == "categorical" or _is_binary(part) for part in layer.parts):
        terms = [
            fn.weighted(_per_unit(likelihood(_at_level(layer, k).expand_as(units))).log_prob(obs))
            for k in range(max(layer.levels or ()))
        ]
    else:
        return None
    shape = torch.broadcast_shapes(fn.base.batch_shape, obs.shape, units.shape)
    return torch.stack([term.expand(shape).sum_to_size(units.shape) for term in terms])


def check_declaration(name: str, likelihood: Likelihood, units: Tensor, layer: Layer, obs: Tensor) -> None:
    """Raise if random states show that the evidence does not factorise. Passing proves nothing."""
    levels = range(max(layer.levels or (2,)))
    ends = [_at_level(layer, k) if layer.levels else torch.full_like(layer.bias, k) for k in levels]
    states = torch.stack([end.expand_as(units) for end in ends])
    table = torch.stack([_per_unit(likelihood(state)).log_prob(obs) for state in states])
    for _ in range(4):
        pick = torch.randint(len(states), units.shape, device=units.device)
        actual = _per_unit(likelihood(states.gather(0, pick[None])[0])).log_prob(obs)
        declared = table.gather(0, pick.expand(actual.shape)[None])[0]
        if not (declared.equal(actual) or declared.allclose(actual, rtol=1e-3, atol=1e-3, equal_nan=True)):
            raise refusal(
                name,
                "is declared as evidence, but an entry's likelihood depends on other units than its own. "
                "Write it with pyro.sample instead.",
            )


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    """Whether `tensor` is `of` itself, at most broadcast."""
    if write_count(of) or tensor.shape[-of.ndim :] != of.shape:
        return False
    return (tensor.data_ptr(), tensor.stride()) == (of.data_ptr(), of.expand(tensor.shape).stride())


def _is_binary(layer: Layer) -> bool:
    return set(layer.levels or ()) == {2} and layer.width == layer.size


def _at_level(layer: Layer, level: int) -> Tensor:
    """Every unit at this level, or at its last if it has fewer."""
    return layer.from_levels((torch.tensor(layer.levels, device=layer.bias.device) - 1).clamp(max=level))


def fold(machine: Machine, terms: Tensor) -> Machine | None:
    """The machine times the evidence on its visible layer, or None if that needs a weight for each row."""
    layer = machine.visible
    if layer.kernel == "gaussian":  # the product of two Gaussians is a narrower one
        precision, weighted_obs = terms.reshape(2, -1, layer.size)
        scale = layer.value(torch.ones_like(precision[0]))
        if scale.ndim > 1 or not (precision == precision[0]).all():
            return None
        shrink = (1 + precision[0] * scale**2) ** -0.5
        bias = (layer.bias + weighted_obs.view_as(terms[1]) * scale**2) * shrink**2
        weights = machine.weights.scaled(shrink, shrink.new_ones(machine.hidden.width))
        return Machine(layer.replace(bias=bias, log_scale=(scale * shrink).log()), machine.hidden, weights)
    terms = (terms - terms.amax(0)).clamp(min=_IMPOSSIBLE)
    fields = []
    for part, own in zip(layer.parts, terms.split([part.size for part in layer.parts], -1)):
        statistics = [part.statistic(_at_level(part, k)) for k in range(max(part.levels or ()))]
        if part.kernel == "categorical":
            rows = torch.stack(statistics).argmax(0)  # the level of each weight row
            fields.append(part.per_row(own).gather(0, rows.expand(1, *own.shape[1:-1], -1))[0])
        else:
            fields.append((own[1] - own[0]) / (statistics[1] - statistics[0]))
    return Machine(layer.tilted(torch.cat(fields, -1)), machine.hidden, machine.weights)
