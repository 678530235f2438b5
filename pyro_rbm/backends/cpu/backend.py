"""What the numba back end offers besides sweeps: sparse products, enumeration and the training update."""

from typing import Any

import torch
from torch import Tensor

from ...core.machine import Machine
from ...core.weights import Dense
from ..units import missing_kernel
from . import enumeration, products
from .chains import NumbaChains
from .families import FAMILIES
from .learner import Learner
from .simd import LANES


class _Product(torch.autograd.Function):
    """The kernel also serves the matrix's gradient, since that product has the sparse rows on the left too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        return products.product(rows.detach(), matrix.detach())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor]:
        rows, matrix = ctx.saved_tensors
        of_rows = upstream @ matrix.T if ctx.needs_input_grad[0] else None
        return of_rows, SkippingZeros.multiply(rows.T, upstream)


class SkippingZeros(Dense):
    """Dense weights whose products skip the zeros of sparse rows."""

    @staticmethod
    def multiply(rows: Tensor, matrix: Tensor) -> Tensor:
        # A small product is not worth a launch, and a large matrix needs the packing that BLAS does.
        suits = rows.ndim == matrix.ndim == 2 and matrix.shape[1] >= LANES and matrix.numel() <= 2**21
        if not suits or len(rows) * matrix.numel() < 2**22:
            return Dense.multiply(rows, matrix)
        if torch.is_grad_enabled() and (rows.requires_grad or matrix.requires_grad):
            return _Product.apply(rows, matrix)
        return products.product(rows.detach(), matrix.detach())


class NumbaBackend(NumbaChains):
    log_normalizers = staticmethod(enumeration.log_normalizers)

    @classmethod
    def obstacle(cls, machine: Machine) -> str | None:
        if not machine.weight.is_cpu:
            return f"it runs on the CPU, and the model is on {machine.weight.device}"
        if machine.weight.dtype not in (torch.float32, torch.float64):
            return f"it computes in float32 or float64, and the model is {machine.weight.dtype}"
        return missing_kernel(machine, FAMILIES, (Dense, SkippingZeros))

    @staticmethod
    def fused_update() -> type:
        return Learner

    @staticmethod
    def accelerated(machine: Machine) -> Machine:
        return Machine(machine.visible, machine.hidden, SkippingZeros(machine.weight))
