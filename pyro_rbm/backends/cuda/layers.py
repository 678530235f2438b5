"""A layer's tensors, laid out for the kernels."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.language import constexpr

from ...layers import Layer
from ..units import Units, parameter_table, units
from .draws import Conditional
from .families import FAMILIES
from .limbs import COARSE, PackedWeight, Statistics, pack_state, pack_weight
from .tiles import FUSED, grid, padded

_PACKED_ROWS = 16


def _peak(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, torch.inf)


def packed(matrix: Tensor) -> PackedWeight:
    height, width = map(padded, matrix.shape)
    limbs = matrix.new_empty(height, 2 * width, dtype=torch.float16)
    weight = PackedWeight(limbs, _peak(matrix), constexpr(width))
    columns = min(width, 64)
    pack_weight[grid(height, width, _PACKED_ROWS, columns)](
        matrix, weight, height, *matrix.shape, *matrix.stride(), _PACKED_ROWS, columns, **FUSED
    )
    return weight


@cache  # never dropped: captured graphs point into these tensors
def _families(units: Units, device: torch.device) -> tuple[Any, ...]:
    """The members of `Conditional` from `kinds` on, copied to the device once."""
    width = len(units.kinds)
    kinds = np.pad(units.kinds, (0, padded(width) - width))
    return (
        torch.tensor(kinds, device=device) if len(units.families) > 1 else None,
        tuple(FAMILIES[name].draw for name in units.families),
        torch.tensor(units.spans, device=device) if len(units.spans) else None,
        constexpr(len(units.spans)),
        constexpr(width),
    )


def _table(rows: Tensor | None) -> tuple[Any, constexpr]:
    """A table, and its stride from chain to chain."""
    if rows is None:
        return None, constexpr(0)
    if rows.ndim == 2 and (len(rows) == 1 or rows.stride(0) == 0):
        rows = rows[0]
    return rows.contiguous(), constexpr(rows.shape[1] if rows.ndim == 2 else 0)


class DeviceLayer:
    """One layer of many chains.

    Attributes:
        state: The statistics now.
        drawn: The same buffer, as a draw leaves it. Discrete units then need one limb, unless they are
            clamped: a clamped value, like a start, may be a grey level.
        variant: All about the layer that decides which code Triton compiles.
        start: The starting values. They are dropped after the first sweep, unless some are clamped.
    """

    def __init__(
        self, layer: Layer, count: int, start: Tensor | None, clamp: Tensor | None, base: Tensor | None
    ) -> None:
        self.layer, self.clamp, self.padded = layer, clamp, padded(layer.width)
        self.units, parameters = units(layer), parameter_table(layer)
        natural = parameters[..., 0, :]
        flat, stride = _table(parameters.flatten(-2))
        self.conditional = Conditional(
            flat.split(layer.width, -1),
            stride,
            *_table(None if base is None else base.to(natural.dtype)),
            *_table(None if clamp is None else layer.per_row(clamp).view(torch.uint8)),
            *_families(self.units, natural.device),
        )
        if start is None and clamp is not None:
            start = natural.new_zeros(count, layer.size)
        self.started = start is not None
        self.start = None if start is None else start.to(natural.dtype, copy=True)
        statistics = None if self.start is None else layer.statistic(self.start).contiguous()

        gain = None
        if not layer.levels:
            reach = _peak(natural) if statistics is None else _peak(natural).maximum(_peak(statistics))
            gain = (reach.mul(2.0**-20).clamp(min=1).view(torch.int32) & 0x7F800000).view(torch.float32)
        self.wide = gain is not None or clamp is not None
        pitch = self.padded * (2 if self.wide or start is not None else 1)
        limbs = natural.new_empty(count, pitch, dtype=torch.float16)
        self.drawn = Statistics(limbs, gain, *map(constexpr, (layer.width, self.padded, pitch, self.wide)))
        self.state = self.drawn._replace(wide=constexpr(pitch > self.padded))
        if statistics is not None:
            columns = min(self.padded, 64)
            pack_state[grid(count, self.padded, _PACKED_ROWS, columns)](
                statistics, self.state, count, _PACKED_ROWS, columns, **FUSED
            )
        tables = self.conditional
        strides = tables.parameters_stride.value, tables.base_stride.value, tables.clamp_stride.value
        self.variant = self.units, strides, base is None, clamp is None, self.started
        # About how many more numbers the draw holds in registers, for each unit, than a plain Bernoulli draw does.
        own_rows = (strides[0] + strides[1]) // layer.width
        costly = {part.kernel for part in layer.parts if part.width > part.size or not part.levels}
        mixed = len(self.units.families) > 1
        self.extras = own_rows + len(costly) + mixed + parameters.shape[-2] - 1 + 2 * (clamp is not None)

    def values(self, state: Statistics, dtype: torch.dtype = torch.float32) -> Tensor:
        """A copy of the values in a state or a tape. Clamped units come back to the last bit."""
        statistics = state.limbs[..., : self.layer.width]
        if state.wide:
            coarse = state.limbs[..., self.padded : self.padded + self.layer.width]
            statistics = statistics.float().add_(coarse, alpha=COARSE.value)
        values = self.layer.value(statistics if state.gain is None else statistics.mul_(state.gain))
        if self.clamp is not None and self.start is not None:
            values = torch.where(self.clamp, self.start, values)
        return values.to(dtype).contiguous()

    def start_or_zeros(self) -> Tensor:
        zeros = self.layer.bias.new_zeros
        return zeros(len(self.state.limbs), self.layer.size) if self.start is None else self.start

    def tape(self, draws: int) -> Statistics:
        """Room for `draws` draws of every chain. A tape of none is blank: it has no limbs."""
        like, pitch = self.state.limbs, self.padded * (1 + self.wide)
        limbs = like.new_empty(draws, len(like), pitch) if draws else None
        return self.drawn._replace(limbs=limbs, pitch=constexpr(pitch))
