"""Which sites a tensor was computed from, seen one torch operation at a time.

The answer errs on one side only: it may name a site that makes no difference, and misses none. Pyro's own
provenance tracking is not enough for that, since it loses in-place writes and Python branches.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

RANDOM = "<random numbers>"

_REACH_PYTHON = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BYPASS_DISPATCH = {"tolist", "numpy", "__array__", "__dlpack__", "tensor", "new_tensor"}


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class Dependence(TorchDispatchMode):
    """Labels that follow values through every operation. Views of one memory share their labels.

    Attributes:
        escaped: The labels of values that reached Python, where they may have steered anything since.
    """

    def __init__(self) -> None:
        super().__init__()
        self.escaped: frozenset[str] = frozenset()
        self._labels: dict[int, tuple[frozenset[str], Tensor]] = {}  # the tensor keeps its address taken
        self._paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch's compiler, which takes seconds

    def of(self, *trees: Any) -> frozenset[str]:
        """The labels of all the tensors in these nested containers."""
        found = (self._labels.get(_memory(leaf)) for leaf in tree_leaves(trees) if isinstance(leaf, Tensor))
        return frozenset().union(*(entry[0] for entry in found if entry))

    def mark(self, tensor: Tensor, labels: frozenset[str]) -> None:
        self._labels[_memory(tensor)] = (self.of(tensor) | labels, tensor)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, _Exits(self):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def escape(self, *trees: Any) -> None:
        if not self._paused:
            self.escaped |= self.of(trees)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._paused:
            return result
        name = func.__name__.partition(".")[0]
        shape_only = name.endswith("_like") or name.startswith("new_")
        labels = frozenset() if shape_only else self.of(args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            labels |= {RANDOM}
        if name == "index":  # only a boolean index makes the shape depend on values
            self.escape([index for index in args[1] if index is not None and index.dtype == torch.bool])
        elif _REACH_PYTHON.intersection(func.tags) or isinstance(result, bool | int | float):
            self.escaped |= labels
        if labels:
            for leaf in tree_leaves(args[0] if result is None else result):
                if isinstance(leaf, Tensor):
                    self.mark(leaf, labels)
        return result


class _Exits(TorchFunctionMode):
    """Sees the few calls that read a tensor's memory without an operation."""

    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence = dependence

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _BYPASS_DISPATCH or (name == "as_tensor" and args and not isinstance(args[0], Tensor)):
            self.dependence.escape(args[1:] if name == "new_tensor" else args, kwargs)
        return func(*args, **(kwargs or {}))
