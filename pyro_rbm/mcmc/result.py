"""Everything that a run of many chains left behind."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from ..sampling.burn_in import superchain_size
from .sampler import Draws, Site, VectorizedKernel

Group = Literal["sites", "series", "stats"]
# The size of one request to a sampler. Larger ones spend less time in Python, and move the progress bar more rarely.
_STRETCH_UNITS, _LONGEST_STRETCH, _METROPOLIS_STRETCH = 2**27, 2000, 10


@dataclass
class MCMCResult:
    """The draws of every chain, warm-up first, in the stretches in which they were made: nothing is copied.

    Attributes:
        kernel: The kernel as it was set up for this run, or None if it is not one of ours.
        superchains: (chains,) equal numbers for chains that began at the same point.
        dispersed: Whether the kernel chose the starts.
        warmup: How many of the draws are warm-up.
        dropped: The warm-up steps before the first draw, of which nothing was kept.
    """

    kernel: VectorizedKernel | None
    sites: dict[str, Site]
    superchains: Tensor
    dispersed: bool
    warmup: int = 0
    dropped: int = 0
    length: int = 0
    stretches: list[tuple[int, Draws]] = field(default_factory=list)  # each with its number of draws

    @property
    def chains(self) -> int:
        return len(self.superchains)

    @property
    def sweeps(self) -> int:
        """The sweeps between two draws."""
        return self.kernel.sweeps if self.kernel else 1

    @property
    def is_tempered(self) -> bool:
        return "round_trips" in self.names("stats")

    def add(self, count: int, draws: Draws, warmup: bool) -> None:
        self.stretches.append((count, draws))
        self.length += count
        if warmup:
            self.warmup = self.length

    def names(self, group: Group) -> list[str]:
        return list(getattr(self.stretches[-1][1], group))

    def first(self, group: Group, name: str) -> int:
        """The first draw from which this was kept."""
        return sum(count for count, draws in self.stretches if name not in getattr(draws, group))

    def pieces(self, group: Group, name: str, start: int, stop: int | None = None) -> Iterator[Tensor]:
        """Views of shape (chain, draw, ...) that cover these draws in order."""
        stop, offset = self.length if stop is None else stop, 0
        for count, draws in self.stretches:
            if offset < stop and offset + count > start:
                yield getattr(draws, group)[name][:, max(start - offset, 0) : stop - offset]
            offset += count

    def joined(
        self, group: Group, name: str, start: int, stop: int | None = None, compact: bool = False
    ) -> Tensor:
        """These draws as one new tensor. A site has the dtype that users get, unless it is `compact`."""
        pieces = list(self.pieces(group, name, start, stop))
        lengths, like = [piece.shape[1] for piece in pieces], pieces[0]
        dtype = self.sites[name].dtype if group == "sites" and not compact else like.dtype
        shape = torch.Size([self.chains, sum(lengths), *like.shape[2:]])
        require_memory(
            shape.numel() * dtype.itemsize,
            like.device,
            f"The draws of {name!r} as {dtype}",
            "Take some with get_samples(num_samples), or keep their bytes with to_arviz(mcmc, compact=True).",
        )
        whole = like.new_empty(shape, dtype=dtype)
        for part, piece in zip(whole.split(lengths, 1), pieces):
            part.copy_(piece)
        return whole

    def series(self, start: int = 0) -> dict[str, Tensor]:
        return {name: self.joined("series", name, start) for name in self.names("series")}

    @ordinary_torch()
    def chosen(self, count: int, by_chain: bool) -> dict[str, Tensor]:
        """`count` draws of each site at random: of every chain, or of all chains together."""
        draws = torch.randint(self.length - self.warmup, (count,))
        chains, chosen = torch.randint(self.chains, (count,)), {}
        for name in self.names("sites"):
            site, offset, pieces = self.sites[name], 0, list(self.pieces("sites", name, self.warmup))
            shape = torch.Size([self.chains] * by_chain + [count, *site.shape])
            size = shape.numel() * site.dtype.itemsize
            require_memory(size, pieces[0].device, f"{count:,} draws of {name!r}", "Ask for fewer.")
            chosen[name] = values = pieces[0].new_empty(shape, dtype=site.dtype)
            for piece in pieces:
                here = (draws >= offset) & (draws < offset + piece.shape[1])
                if by_chain:
                    values[:, here] = piece[:, draws[here] - offset].to(site.dtype)
                else:
                    values[here] = piece[chains[here], draws[here] - offset].to(site.dtype)
                offset += piece.shape[1]
        return chosen


def stretch_length(kernel: VectorizedKernel, chains: int) -> int:
    """The draws to ask of a sampler at once: a fraction of a second's work, whatever the clock says."""
    if kernel.target is None:
        return _METROPOLIS_STRETCH
    return max(min(_STRETCH_UNITS // (chains * kernel.target.units * kernel.sweeps), _LONGEST_STRETCH), 2)


def shared_starts(
    kernel: VectorizedKernel, chains: int, data: Tensor | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """Dispersed starts that the chains of a superchain share, and each chain's superchain."""
    size = superchain_size(chains)
    superchains = torch.arange(chains, device="cpu") // size
    starts = kernel.starts(-(-chains // size), data)
    return {name: values[superchains] for name, values in starts.items()}, superchains


def same_starts(starts: dict[str, Tensor]) -> Tensor:
    """(chains,) equal numbers for equal starts, in order of appearance."""
    rows = torch.cat([values.reshape(len(values), -1).cpu().double() for values in starts.values()], 1)
    numbers: dict[bytes, int] = {}
    labels = [numbers.setdefault(row.tobytes(), len(numbers)) for row in rows.numpy()]
    return torch.tensor(labels, device="cpu")
