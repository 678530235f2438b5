"""Lay a model's latent sites out as blocks of like units, with shape (chain, row, unit).

The rows are the entries of the plates that enclose the whole model, so they are independent of each other.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions

from ...layers import Layer
from ...layers.binary import Spin
from ...tracing.site import TracedSite, refusal, unit_family
from .density import auxiliary

CATEGORICAL = (distributions.Categorical, distributions.OneHotCategorical)
_MOVABLE = (distributions.Bernoulli, Spin, *CATEGORICAL, distributions.Normal)


def to_rows(x: Tensor, plates: list[int], event_dim: int, lead: int = 0) -> Tensor:
    """`x` as (row, unit), after `lead` dimensions that stay. `plates` are the dimensions that make the rows."""
    if plates:
        x = x.movedim([dim - event_dim for dim in plates], list(range(lead, lead + len(plates))))
    return x.reshape(*x.shape[:lead], x.shape[lead : lead + len(plates)].numel(), -1)


@dataclass(frozen=True, eq=False)
class Block:
    """Units of one family in one site. Most sites are a single block.

    Attributes:
        name: That of the site, or of its auxiliary hidden layer.
        part: Which of the site's families this is.
        columns: Its place along the site's last dimension, if it shares the site.
        family: Its distribution when the model was traced.
        unobserved: Which entries may move, or None for all.
        levels: How many values each unit takes, where the family's distribution is padded.
    """

    site: TracedSite
    name: str
    part: int
    columns: slice | None
    shape: torch.Size
    family: Any
    unobserved: Tensor | None
    levels: tuple[int, ...] | None

    def __post_init__(self) -> None:
        if not isinstance(self.family, _MOVABLE):
            raise refusal(
                self.site.name,
                f"has latent {type(self.family).__name__} units, and block Gibbs moves only Bernoulli, spin, "
                "categorical, one-hot and Normal ones. "
                + ("Use GibbsNUTS." if self.site.is_continuous else "Condition on the site, or sum it out."),
            )
        if self.is_gaussian:
            check_unmasked(self.site)

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.family, distributions.Normal)

    def cut(self, values: Tensor) -> Tensor:
        return values if self.columns is None else values[..., self.columns]

    def to_rows(self, x: Tensor, plates: list[int], lead: int = 0) -> Tensor:
        return to_rows(x.expand(x.shape[:lead] + self.shape), plates, self.site.event_dim, lead)

    def from_rows(self, x: Tensor, plates: list[int]) -> Tensor:
        """The inverse of `to_rows`, for any leading dimensions."""
        axes, lead = [dim - self.site.event_dim for dim in plates], x.ndim - 2
        others = [size for axis, size in enumerate(self.shape, -len(self.shape)) if axis not in axes]
        x = x.reshape((*x.shape[:lead], *(self.shape[axis] for axis in axes), *others))
        return x.movedim(list(range(lead, lead + len(axes))), axes) if axes else x


def blocks_of(site: TracedSite, with_auxiliary: bool) -> list[Block]:
    """The blocks of a latent site. `with_auxiliary` puts an RBM site's hidden layer before them."""
    mask = site.unobserved if isinstance(site.unobserved, Tensor) else None
    if site.layer is None:
        return [Block(site, site.name, 0, None, site.value.shape, site.fn.base, mask, None)]
    hidden = _layer_blocks(site, auxiliary(site.name), site.fn.base.machine.hidden) if with_auxiliary else []
    return hidden + _layer_blocks(site, site.name, site.layer, mask)


def _layer_blocks(site: TracedSite, name: str, layer: Layer, mask: Tensor | None = None) -> list[Block]:
    blocks, start = [], 0
    for i, part in enumerate(layer.parts):
        columns, start = slice(start, start + part.size), start + part.size
        shape, own = site.value.shape[:-1] + (part.size,), None if mask is None else mask[..., columns]
        blocks.append(Block(site, name, i, columns, shape, unit_family(part), own, part.levels))
    return blocks


def check_unmasked(site: TracedSite) -> None:
    """Raise if a mask or a scale of zero leaves a continuous latent entry with no distribution."""
    if not (site.fn.weighted(site.value.new_ones(())) > 0).all():
        raise refusal(
            site.name,
            "is continuous, latent and masked out, which leaves it with no distribution. Take it out of the "
            "mask, and mark missing values with NaN instead of obs_mask.",
        )
