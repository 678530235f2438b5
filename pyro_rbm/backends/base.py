"""What every back end offers: chains that run many sweeps and record what they are asked to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from .._util.memory import require_memory
from ..core.block_gibbs import NO_CLAMP, Base, Clamp
from ..core.machine import Machine
from ..layers import Layer

# Float32 multiply-adds between two chances to press Ctrl-C, which is a few tenths of a second on one core. Shorter
# launches would answer sooner, and spend more of their time in Python.
LONGEST_LAUNCH = 2**33
_GPU_SPEED = 64  # how many times more work a launch on a GPU takes on
_FEWEST_CHAINS = 4  # fewer chains are hardly quicker, since they wait for the weights to be read


def draw_cost(layer: Layer) -> int:
    """About how many multiply-adds take as long as one draw of the layer, or one log-normaliser."""
    searches = layer.size if layer.width > layer.size else 0  # a categorical unit searches its rows
    return 100 * layer.width + 2000 * searches + 5000


@dataclass(frozen=True, eq=False)
class Record:
    r"""What to keep after every `every`-th sweep. Each entry of the result has shape (chain, draw, ...).

    Attributes:
        visible: Keep `"visible"`, the values, in the layer's `storage` dtype.
        hidden: Keep `"hidden"` likewise.
        energies: Keep `"energy"` and `"free_energy"`, those of the model itself whatever $\beta$ is.
        slope: Keep `"slope"`, $\partial \log f_\beta / \partial \beta$, which does not depend on $\beta$.
        probes: Matrices of shape (P, visible width) and (Q, hidden width). Keep `"probes"`, their P + Q
            products with the two layers' statistics.
    """

    every: int = 1
    visible: bool = False
    hidden: bool = False
    energies: bool = False
    slope: bool = False
    probes: tuple[Tensor, Tensor] | None = None


NOTHING = Record()


class Chains(ABC):
    """Gibbs chains of one machine, resident on its device.

    The machine is detached, its weight is a matrix, and its layers' parameters are shared or have one row
    for each chain. It must not change while the chains are in use. `v` and `h` have shape (chains, units)
    and are left untouched. A sweep draws `h` first, so `h` matters only where it is clamped. All randomness
    comes from torch's global generator.
    """

    name: str

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None = None,
        clamp: Clamp = NO_CLAMP,
        base: Base | None = None,
    ) -> None:
        self.machine, self.clamp, self.base = machine, clamp, base
        self.count, weight, visible, hidden = v.shape[0], machine.weight, machine.visible, machine.hidden
        size = self.count * (visible.width + hidden.width) * weight.itemsize
        require_memory(size, weight.device, "The states of the chains", "Run fewer chains at a time.")
        # The time of one chain's sweep, in float32 multiply-adds on one core.
        speed = (1 if weight.is_cpu else _GPU_SPEED) * 4 / weight.itemsize
        self.sweep_cost = (weight.numel() + draw_cost(visible) + draw_cost(hidden)) / speed
        self._place(v, h)

    def _place(self, v: Tensor, h: Tensor | None) -> None:  # noqa: B027
        """Copy the starting states to where this back end keeps them."""

    @classmethod
    def obstacle(cls, machine: Machine) -> str | None:
        """Why this back end cannot run the machine, or None if it can."""
        return None

    def run(
        self,
        sweeps: int,
        betas: Tensor | None = None,
        record: Record | None = None,
        advance: Callable[[int], object] = lambda sweeps: None,
    ) -> dict[str, Tensor]:
        """Advance every chain. `betas` has shape (sweeps or 1, chains or 1) and is 1 by default.

        Compiled code cannot be interrupted, so a long run is cut into stretches, and `advance` is told the
        length of each. The cuts depend on sizes alone, so that a seed fixes the draws.
        """
        if betas is not None and (len(betas) not in (1, sweeps) or betas.shape[1] not in (1, self.count)):
            raise ValueError(f"betas has shape {tuple(betas.shape)}, not ({sweeps} or 1, {self.count} or 1).")
        every, longest = record.every if record else sweeps + 1, self._longest(record)
        if sweeps <= longest:
            kept = self._run(sweeps, betas, record if every <= sweeps else None)
            advance(sweeps)
            return kept
        kept, done = {}, 0
        while done < sweeps:
            # A stretch holds whole draws, or else it ends at or before the next one.
            length = min(longest // every * every or min(longest, every - done % every), sweeps - done)
            part = betas if betas is None or len(betas) == 1 else betas[done : done + length]
            first, last = done // every, (done + length) // every
            asked = replace(record, every=min(every, length)) if record and last > first else None
            for name, draws in self._run(length, part, asked).items():
                if name not in kept:
                    kept[name] = draws.new_empty(self.count, sweeps // every, *draws.shape[2:])
                kept[name][:, first:last] = draws
            done += length
            advance(length)
        return kept

    def _longest(self, record: Record | None) -> int:
        """The most sweeps in one stretch."""
        return int(LONGEST_LAUNCH / (max(self.count, _FEWEST_CHAINS) * self.sweep_cost)) or 1

    @abstractmethod
    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        """One stretch of `run`. It is given a record only if that has at least one draw to keep."""

    @abstractmethod
    def state(self) -> tuple[Tensor, Tensor]:
        """The current (v, h), in the model's dtype. Later sweeps do not change these tensors."""

    def hidden_field(self) -> Tensor:
        """The field that the current v puts on the hidden layer."""
        return self.machine.hidden_field(self.state()[0])

    # Operations that a back end may speed up.

    @staticmethod
    def fused_update() -> type | None:
        """The class that does a whole training update in compiled code, or None if this back end has none."""
        return None

    @staticmethod
    def accelerated(machine: Machine) -> Machine:
        """The same machine, with weights whose products are as fast as this back end can make them."""
        return machine

    @staticmethod
    def log_normalizers(layer: Layer, first: Tensor, second: Tensor) -> Tensor:
        """`layer.log_normalizer(first[i] + second[j])` for all i and j: the inner loop of enumeration."""
        table = first.new_empty(len(first), len(second))
        step = max((2**18 if first.is_cpu else 2**26) // second.numel(), 1)
        for start in range(0, len(first), step):
            table[start : start + step] = layer.log_normalizer(first[start : start + step, None] + second)
        return table
