"""A GPU may be the first of its kind to run these kernels, so each is compared with torch before it is trusted.

Triton compiles a kernel anew for each tile, layer and set of options, and may miscompile one such variant alone.
So the first time that a process needs a variant, the same variant runs on random weights and states, and torch
repeats its sweeps in float64 with the same random numbers.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError

from ..._util.randomness import seeded
from ...core.block_gibbs import Base, Clamp
from ...core.machine import Machine
from ...core.weights import Dense
from ...layers import Layer
from .. import refusal, requested_backend
from ..base import NOTHING, Record
from ..reference import ReferenceChains, observe
from .chains import TritonChains
from .families import FAMILIES
from .layers import DeviceLayer
from .tiles import padded

_CHAINS = 150  # in a trial: more than one tile of any height, and the last tile partly filled
_passed: set[Hashable] = set()
_faults: dict[torch.device, str] = {}


class Mismatch(Exception):
    """A kernel's result is not torch's."""


class CheckedChains(TritonChains):
    """Triton chains that go on as reference chains if a kernel has failed its check on this device."""

    def _place(self, v: Tensor, h: Tensor | None) -> None:
        super()._place(v, h)
        self._insist = requested_backend() == "triton"
        self._reference: ReferenceChains | None = None

    @classmethod
    def obstacle(cls, machine: Machine) -> str | None:
        return super().obstacle(machine) or _faults.get(machine.weight.device)

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        asked = record or NOTHING
        varies = None if betas is None else (len(betas) > 1, betas.shape[1] > 1)
        probes = asked.probes and tuple(map(len, asked.probes))
        options = varies, asked.visible, asked.hidden, asked.energies, asked.slope, probes
        self._require((self.engine.variant, options), partial(_check_sweeps, self, varies, asked))
        return (self._reference.run if self._reference else super()._run)(sweeps, betas, record)

    def hidden_field(self) -> Tensor:
        self._require((self.field_tile(), self.moved), partial(_check_field, self))
        return self._reference.hidden_field() if self._reference else super().hidden_field()

    def state(self) -> tuple[Tensor, Tensor]:
        return self._reference.state() if self._reference else super().state()

    def _require(self, variant: Hashable, check: Callable[[], None]) -> None:
        device = self.clock.device
        key = device, variant, *(layer.variant for layer in self.layers)
        if key not in _passed and device not in _faults:
            try:
                with seeded(0, device):
                    check()
                _passed.add(key)
            except (Mismatch, TritonError) as error:
                _faults[device] = f"a kernel failed its check against torch on {device}: {error}"
                if not self._insist:
                    message = f"Sampling goes on in plain torch, which is slower, because {_faults[device]}."
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        if device in _faults and self._reference is None:
            if self._insist:
                raise refusal("triton", _faults[device])
            self._reference = ReferenceChains(self.machine, *self.state(), self.clamp, self.base)
            self.name = ReferenceChains.name


def _random_layer(like: DeviceLayer) -> tuple[Layer, Any, Tensor | None, Any]:
    """A layer, start, clamp and base for `_CHAINS` chains, for which Triton compiles the same code."""
    layer, tables = like.layer.map(lambda x: x[0] if x.ndim > 1 else x), like.conditional

    def noise(own_rows: object, width: int = layer.width) -> Tensor:
        return layer.bias.new_empty((_CHAINS, width) if own_rows else width).normal_()

    layer = layer.with_natural(noise(tables.parameters_stride))
    start = layer.draw(noise(True)) if like.started else None
    clamp = None if like.clamp is None else noise(tables.clamp_stride, layer.size) > 0.5
    return layer, start, clamp, None if tables.base is None else noise(tables.base_stride)


def _trial(like: TritonChains) -> Callable[[], TritonChains]:
    """Makes chains of a random model that run the same kernels as `like`, from the same start and seed each time."""
    visible, v, clamp_v, base_v = _random_layer(like.engine.visible)
    hidden, h, clamp_h, base_h = _random_layer(like.engine.hidden)
    shape = like.machine.weights.shape
    weight = like.machine.weight.new_empty(shape).normal_(0, max(shape) ** -0.5)
    machine = Machine(visible, hidden, Dense(weight))
    base = like.base and Base(base_v, base_h)

    def start() -> TritonChains:
        with seeded(1, v.device):
            return TritonChains(machine, v, h, Clamp(clamp_v, clamp_h), base, tiled_for=like.engine.tiled_for)

    return start


def _tolerance(machine: Machine) -> float:
    """Of a field of about 1. Tensor cores truncate at each step of a sum, so it grows with the width."""
    return 5e-4 * (1 + max(machine.weights.shape) / 2048)


def _compare(name: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((found - expected).abs().max()) if found.numel() else 0.0
    if not error <= tolerance:
        raise Mismatch(f"its {name} is off by {error:.3g}")


def _check_field(like: TritonChains) -> None:
    chains = _trial(like)()
    if like.moved:  # a state that was drawn has another layout than a start
        chains.run(1)
    exact = chains.machine.map(Tensor.double).hidden_field(chains.state()[0].double())
    _compare("hidden field", chains.hidden_field(), exact, _tolerance(chains.machine))


def _check_sweeps(like: TritonChains, varies: tuple[bool, bool] | None, record: Record) -> None:
    """The first sweep of a run may take other code than the rest, so runs of one and of two sweeps are checked."""
    start = _trial(like)
    chains = start()
    machine, weight, (v, h) = chains.machine.map(Tensor.double), chains.machine.weight, chains.state()
    betas = varies and weight.new_empty(1 + varies[0], _CHAINS if varies[1] else 1).uniform_(0.5, 1)
    record = exact = replace(record, every=1)
    if record.probes:
        on_v, on_h = (weight.new_empty(rows.shape).uniform_(-1, 1) for rows in record.probes)
        record = replace(record, probes=(on_v, on_h))
        exact = replace(record, probes=(on_v.double(), on_h.double()))
    base, tolerance = chains.base or (0, 0), _tolerance(machine)
    for sweep in range(2):
        chains = start() if sweep else chains
        kept, old = chains._run(sweep + 1, betas, record), (v, h)
        v, h = new = chains.state()
        fields = machine.visible_field(h.double()), machine.hidden_field(old[0].double())
        beta = 1 if betas is None else betas[sweep % len(betas), :, None]
        for i, layer in enumerate((machine.visible, machine.hidden)):
            u = _uniforms(chains.clock[0], sweep, i, _CHAINS, layer.width)
            right = _is_draw(layer, beta * fields[i] + (1 - beta) * base[i], u, new[i].double(), tolerance)
            if (clamp := chains.clamp[i]) is not None:
                right = torch.where(layer.per_row(clamp), layer.per_row(new[i] == old[i]), right)
            if not right.all():
                raise Mismatch(f"{int((~right).sum()):,} of its {right.numel():,} draws of {layer} differ")
        for name, value in observe(machine, v.double(), h.double(), chains.base, exact).items():
            terms = 1 if name in ("visible", "hidden") else sum(weight.shape)
            _compare(f"record of {name}", kept[name][:, -1], value.double(), tolerance * terms)


def _is_draw(layer: Layer, field: Tensor, u: Tensor, values: Tensor, tolerance: float) -> Tensor:
    """For each row of the statistic, whether the uniforms could have drawn it at a field within `tolerance`."""
    right, widths = [], [part.width for part in layer.parts]
    columns = (x.split(widths, -1) for x in (field, u, layer.statistic(values)))
    for part, f, uniform, t in zip(layer.parts, *columns):
        x = part.natural + f
        if part.kernel == "categorical":
            scores = x - (-uniform.log()).log() + 2 * tolerance * t  # the chosen row wins a near tie
            right.append(part.statistic(part.value(scores)) == t)
            continue
        low, high = (
            FAMILIES[str(part.kernel)].expected(x + shift, uniform, part.kernel_parameters)
            for shift in (-tolerance, tolerance)
        )
        right.append((low - tolerance <= t) & (t <= high + tolerance))
    return torch.cat(right, -1)


def _uniforms(seed: Tensor, sweep: int, layer: int, chains: int, width: int) -> Tensor:
    """The (chains, width) uniforms of `noise.words` and `noise.uniform`, by Philox4x32-10 in torch."""
    low = 0xFFFFFFFF
    a = torch.arange(padded(width) // 4, device=seed.device).expand(chains, -1)
    b = torch.arange(chains, device=seed.device)[:, None].expand_as(a)
    c, d = torch.full_like(a, sweep), torch.full_like(a, layer)
    for turn in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ (seed + turn * 0x9E3779B9)) & low
        c = ((first >> 32) ^ d ^ ((seed >> 32) + turn * 0xBB67AE85)) & low
        b, d = second & low, first & low
    words = torch.stack([a, b, c, d], -1).view(chains, -1, 4, 2, 2).transpose(2, 3).flatten(1)
    return ((words[:, :width] >> 9).double() + 0.5) / 2**23
