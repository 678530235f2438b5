"""Give the draws of Pyro's own `MCMC` their sites' dtypes, and keep its `summary` working on integers."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform

from .._util.private import tree_map_only

_MOMENTS = {Tensor.mean, Tensor.std, Tensor.var}
_REARRANGEMENTS = {Tensor.reshape, Tensor.transpose, Tensor.__getitem__, torch.reshape, torch.stack}


class IntegerDraws(Tensor):
    """Integers whose `mean`, `std` and `var` are floats, where a plain tensor would raise.

    A model needs a categorical site's draws as integers, to index with them, and `MCMC.summary` averages those same
    tensors. The class survives only the rearranging that Pyro does first. Any other result is a plain tensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.as_subclass(Tensor), (args, kwargs or {}))
        if func in _MOMENTS:
            return func(args[0].to(torch.get_default_dtype()), *args[1:], **kwargs)
        result = func(*args, **kwargs)
        return result.as_subclass(cls) if func in _REARRANGEMENTS and result.dtype == torch.long else result


class Cast(Transform):
    """Pyro packs the sites of a draw into one tensor, and unpacks each through a transform's inverse."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def _inverse(self, y: Tensor) -> Tensor:
        return y.long().as_subclass(IntegerDraws) if self.dtype == torch.long else y.to(self.dtype)
