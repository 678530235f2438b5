"""Lay a model's latent sites out as blocks of like units, with shape (chain, row, unit)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions

from ...layers import Layer
from ...layers.binary import Spin
from ...tracing.density import auxiliary, families
from ...tracing.node import Node, refusal

DISCRETE = (distributions.Bernoulli, Spin, distributions.Categorical, distributions.OneHotCategorical)
BY_LOGITS = (distributions.Categorical, distributions.OneHotCategorical)


def to_rows(x: Tensor, dims: list[int], event_dim: int, lead: int = 0) -> Tensor:
    """`x` with the plate dimensions `dims` made one, and all the others another, after `lead` that stay."""
    moved = x.movedim([dim - event_dim for dim in dims], list(range(lead, lead + len(dims)))) if dims else x
    return moved.reshape(*x.shape[:lead], moved.shape[lead : lead + len(dims)].numel(), -1)


@dataclass(frozen=True, eq=False)
class Block:
    """Units of one family in one site. Most sites are a single block.

    Attributes:
        site: The name of the site, or of an RBM site's auxiliary hidden layer.
        part: Which of the site's families this is.
        columns: Its place along the site's last dimension, if it shares the site.
        family: Its distribution when the model was read.
        free: Which entries may move, or None for all.
        levels: How many values each unit takes, where the family's distribution is padded.
    """

    node: Node
    site: str
    part: int
    columns: slice | None
    shape: torch.Size
    family: Any
    free: Tensor | None
    levels: tuple[int, ...] | None

    def cut(self, values: Tensor) -> Tensor:
        return values if self.columns is None else values[..., self.columns]

    def to_rows(self, x: Tensor, dims: list[int], lead: int = 0) -> Tensor:
        return to_rows(x.expand(x.shape[:lead] + self.shape), dims, self.node.event_dim, lead)

    def from_rows(self, x: Tensor, dims: list[int]) -> Tensor:
        """The inverse of `to_rows`, for any leading dimensions."""
        axes, lead = [dim - self.node.event_dim for dim in dims], x.ndim - 2
        others = [size for axis, size in enumerate(self.shape, -len(self.shape)) if axis not in axes]
        x = x.reshape((*x.shape[:lead], *(self.shape[axis] for axis in axes), *others))
        return x.movedim(list(range(lead, lead + len(axes))), axes) if axes else x


def blocks_of(node: Node, with_hidden: bool) -> list[Block]:
    """The blocks of a latent site. `with_hidden` puts an RBM site's own hidden layer before them."""
    free = node.free if isinstance(node.free, Tensor) else None
    own = _split(node, node.name, node.layer, free)
    return _split(node, auxiliary(node.name), node.fn.base.machine.hidden, None) + own if with_hidden else own


def _split(node: Node, site: str, layer: Layer | None, free: Tensor | None) -> list[Block]:
    if layer is None:
        blocks = [Block(node, site, 0, None, node.value.shape, node.fn.base, free, None)]
    else:
        blocks, start = [], 0
        for i, part in enumerate(layer.parts):
            columns, start = slice(start, start + part.size), start + part.size
            (family,) = families(part.conditional(torch.zeros_like(part.bias)))
            shape = node.value.shape[:-1] + (part.size,)
            own = None if free is None else free[..., columns]
            blocks.append(Block(node, site, i, columns, shape, family, own, part.levels))
    for block in blocks:
        _check(block)
    return blocks


def _check(block: Block) -> None:
    node, name = block.node, type(block.family).__name__
    if not isinstance(block.family, (*DISCRETE, distributions.Normal)):
        raise refusal(
            node.name,
            f"has latent {name} units, and block Gibbs moves only Bernoulli, spin, categorical, one-hot and "
            "Normal ones. "
            + ("Use GibbsNUTS." if node.is_continuous else "Condition on the site, or sum it out."),
        )
    if isinstance(block.family, distributions.Normal):
        check_proper(node)


def check_proper(node: Node) -> None:
    """Raise if a mask or a scale of zero leaves a continuous latent entry with no distribution."""
    fn = node.fn
    weight = fn.weighted(torch.ones((), device=node.value.device))
    if not (weight > 0).all():
        raise refusal(
            node.name,
            "is continuous, latent and masked out, which leaves it with no distribution. Take it out of the "
            "mask, and mark missing values with NaN instead of obs_mask.",
        )
