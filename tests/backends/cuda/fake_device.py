"""A second device without hardware. Its tensors say "meta", compute on the CPU, and follow CUDA's rules.

Plain meta tensors hold no values, so a call would end at its first check of the input.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("meta")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        tensor = cls._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=DEVICE
        )
        tensor.real_values = real
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def __repr__(self):
        return f"Elsewhere({self.real_values})"

    def __format__(self, spec):
        return format(self.real_values, spec)

    def tolist(self):
        return self.real_values.tolist()


def _run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    away, target = any(isinstance(x, Elsewhere) for x in tensors), kwargs.get("device")
    if not away and target != DEVICE:
        return func(*args, **kwargs)
    if func.overloadpacket in INDEXING:  # indices may stay on the CPU
        tensors = [x for x in (args[0], *args[2:]) if isinstance(x, torch.Tensor)]
    mutates = func._schema.is_mutable
    stray = [x for x in tensors if not isinstance(x, Elsewhere) and (x.ndim or (mutates and x is args[0]))]
    if away and (stray or kwargs.get("generator")) and func is not aten.copy_.default:
        raise RuntimeError(f"{func} found tensors on two devices")
    real_args, real_kwargs = tree_map_only(Elsewhere, lambda x: x.real_values, (args, kwargs))
    result = func(*real_args, **real_kwargs | ({"device": "cpu"} if target else {}))
    if target not in (None, DEVICE) or (func is aten.copy_.default and not isinstance(args[0], Elsewhere)):
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Elsewhere, result))


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These would drop their data on seeing "meta", before any operator is called."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            func, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": args[0].dtype, "device": args[0].device} | kwargs,
            )
        from_host = func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
        if from_host and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(i) if isinstance(i, list) and i else i for i in index)
            args = (args[0], index, *args[2:])
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        return func(*args, **kwargs)


@contextmanager
def second_device():
    with _Constructors(), _Operators():
        yield DEVICE
