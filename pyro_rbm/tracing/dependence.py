"""Taint tracking: which sites a tensor was computed from, followed one torch operation at a time.

A label may name a site that makes no difference. Pyro's own provenance tracking would not do, since it loses
in-place writes and Python branches. What torch does not report, such as work in another thread, is left to `probes`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._util.private import TorchDispatchMode

RANDOM = "<random numbers>"  # the label of whatever torch drew outside a sample site

_REACH_PYTHON = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_METADATA = {
    *("__get__", "__hash__", "__len__", "dim", "ndimension", "size", "numel", "nelement"),
    *("stride", "storage_offset", "element_size", "get_device", "result_type", "type", "to"),
}


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(branch)


def _address(tensor: Tensor) -> int:
    """A number that all views of one memory share."""
    if tensor.layout != torch.strided:
        return id(tensor)
    storage = tensor.untyped_storage()
    return (not tensor.is_meta and storage.data_ptr()) or id(storage)


def _copies_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


class Dependence(TorchDispatchMode):
    """Gives the result of every operation the labels of its inputs.

    Attributes:
        escaped: The labels of values that left torch, and so may have steered anything since.
        saw_inference_tensor: Whether an input had been made under `torch.inference_mode`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.escaped: frozenset[str] = frozenset()
        self.is_paused = self.saw_inference_tensor = False
        self._labels: dict[int, tuple[frozenset[str], Tensor]] = {}  # the tensor keeps its address taken

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch's compiler, which takes seconds

    def of(self, *trees: Any) -> frozenset[str]:
        """The labels of all the tensors in these nested containers."""
        with self.paused():
            found = [self._labels.get(_address(tensor)) for tensor in tensors_in(trees)]
        return frozenset().union(*(entry[0] for entry in found if entry))

    def mark(self, tensor: Tensor, labels: frozenset[str]) -> None:
        with self.paused():
            self._labels[_address(tensor)] = (self.of(tensor) | labels, tensor)

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with self, _Escapes(self):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_paused:
            return result
        self.saw_inference_tensor |= any(tensor.is_inference() for tensor in tensors_in(args))
        name = func.__name__.partition(".")[0]
        labels = frozenset() if _copies_shape(name) else self.of(args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            labels |= {RANDOM}
        if name == "index":  # only a boolean index makes the shape depend on values
            self.escaped |= self.of([index for index in tensors_in(args[1]) if index.dtype == torch.bool])
        elif _REACH_PYTHON.intersection(func.tags) or isinstance(result, bool | int | float):
            self.escaped |= labels
        for tensor in tensors_in(args[0] if result is None else result) if labels else ():
            self.mark(tensor, labels)
        return result


class _Escapes(TorchFunctionMode):
    """Sees the calls that read memory without an operation, such as `tolist`, `numpy` and `torch.asarray`.

    No list of those could be complete. So unless a call is known to read only shapes and types, any label that
    goes into it and does not come out on a tensor has escaped.
    """

    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence = dependence

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, dependence = getattr(func, "__name__", ""), self.dependence
        if dependence.is_paused or name in _METADATA or name.startswith("is_") or name.endswith("_as"):
            return result
        if labels := dependence.of(args[1:] if _copies_shape(name) else args, kwargs):
            dependence.escaped |= labels - dependence.of(args[:1] if result is None else result)
        return result
