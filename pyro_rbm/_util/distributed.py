"""The processes that share a job under `torchrun`. With one process, every operation here does nothing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .randomness import derive, new_seed, seeded

Value = TypeVar("Value")
_alone = ContextVar("alone", default=False)


@contextmanager
def local() -> Iterator[None]:
    """Under `torchrun`, run the calls inside the block in this process alone.

    Use it for a call that only one rank makes, or when the ranks work on different models.
    """
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> "Ranks":
        """The ranks of the process group, if one is open and the caller is not inside `local()`."""
        shared = not _alone.get() and dist.is_available() and dist.is_initialized()
        return Ranks(dist.get_rank(), dist.get_world_size()) if shared else Ranks()

    @staticmethod
    def for_training() -> "Ranks":
        """`current`, after opening a process group if `torchrun` launched us and the script has opened none."""
        if (
            not _alone.get()
            and dist.is_available()
            and dist.is_torchelastic_launched()
            and not dist.is_initialized()
        ):
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        return Ranks.current()

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, in order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def agree(self, value: object, what: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError(
                f"The ranks of this job differ in {what}. Make the same call on every rank, or wrap it in "
                "`with pyro_rbm.local():` to run it in each process alone."
            )

    def join(self, part: Tensor) -> Tensor:
        """Every rank's rows, concatenated."""
        return part if self.size == 1 else torch.cat(self.gather(part.cpu())).to(part.device)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one message."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, piece in zip(tensors, flat.div_(self.size).split([t.numel() for t in tensors])):
                tensor.copy_(piece.view_as(tensor))

    def own_stream(self, device: torch.device) -> AbstractContextManager[None]:
        """Random numbers that differ between ranks even if they all set the same seed."""
        return nullcontext() if self.size == 1 else seeded(derive(new_seed(), self.rank), device)
