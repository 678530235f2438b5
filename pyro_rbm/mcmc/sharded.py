"""Chains shared out among the ranks of a `torchrun` job."""

from collections.abc import Collection

from torch import Tensor

from .._util.distributed import Ranks
from .sampler import Draws, Sampler, VectorizedKernel


class ShardedSampler(Sampler):
    """Each rank moves a run of the chains on its own random stream, and every rank gets all the draws."""

    def __init__(self, kernel: VectorizedKernel, starts: dict[str, Tensor], ranks: Ranks) -> None:
        first = next(iter(starts.values()))
        if len(first) < ranks.size:
            raise ValueError(
                f"{ranks.size} ranks cannot share {len(first)} chain(s). Raise num_chains, or run this inside "
                "`with pyro_rbm.local():`."
            )
        machine = kernel.target.machine if kernel.target else None
        ranks.agree(machine and machine.map(Tensor.cpu).fingerprint(), "their model")
        self._ranks, self._device = ranks, (machine.weight if machine else first).device
        common = ranks.broadcast({name: x.cpu() for name, x in starts.items()})  # superchains span the ranks
        own = {name: x.tensor_split(ranks.size)[ranks.rank].to(self._device) for name, x in common.items()}
        with ranks.own_stream(self._device):
            self._own = kernel.sampler(own)

    def _joined(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._ranks.join(part) for name, part in parts.items()}

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        with self._ranks.own_stream(self._device):
            own = self._own.advance(draws, keep, warmup)
        return Draws(self._joined(own.sites), self._joined(own.series), self._joined(own.stats))

    def state(self) -> dict[str, Tensor]:
        return self._joined(self._own.state())
