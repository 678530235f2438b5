"""Save a run as it goes, and pick it up again."""

import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..models import storage
from ..models.rbm import RBM
from .history import History
from .trainer import Trainer

_SHARE_OF_TIME = 0.1  # that saving may take


@dataclass
class Progress:
    """Where a run stands, besides its trainer. Every stretch of it draws from a stream named by `seed`."""

    seed: int
    update: int = 0
    history: History = field(default_factory=History)
    best: dict[str, Tensor] = field(default_factory=dict)  # the parameters with the best validation score


class Checkpoint:
    """A model file with the rest of the run in it, so `load` opens it too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._due = Path(path), 0.0
        self.signature: dict[str, Any] = {}
        storage.require_folder(self.path)

    def open(self) -> storage.Contents | None:
        return storage.read(self.path) if self.path.exists() else None

    def require_same(self, saved: storage.Contents | None, **facts: Any) -> None:
        """Add these facts to the run's description. A file from any other run is refused, not overwritten."""
        self.signature |= facts
        if saved is None:
            return
        changed = [
            name for name, fact in facts.items() if not saved.notes or saved.notes["signature"][name] != fact
        ]
        if changed:
            found = (
                f"a run that differs in {', '.join(changed)}" if saved.notes else "a model, not a checkpoint"
            )
            raise ValueError(
                f"{self.path} holds {found}. Repeat the call that wrote it, or choose another path. "
                "load() opens its model, which fit can train further."
            )

    def save(
        self, rbm: RBM, origin: dict[str, Tensor], trainer: Trainer, progress: Progress, force: bool
    ) -> None:
        """`origin` holds the parameters that the run began from, which fix its coordinates."""
        ranks, started = trainer.ranks, time.monotonic()
        if not ranks.broadcast(force or started >= self._due):
            return
        optimizer = trainer.optimizer.state_dict()["state"]
        groups = {
            "origin": origin,
            "best": progress.best,
            "parameters": {**trainer.parameters.tensors, "hidden_offset": trainer.parameters.hidden_offset},
            **{
                f"optimizer{i}": {k: x for k, x in state.items() if isinstance(x, Tensor)}
                for i, state in optimizer.items()
            },
        }
        for rank, chains in enumerate(ranks.gather({name: x.cpu() for name, x in trainer.chains.items()})):
            groups[f"chains{rank}"] = chains
        notes = {
            "signature": self.signature,
            "seed": progress.seed,
            "update": progress.update,
            "history": asdict(progress.history),
            "optimizer": {
                i: {k: x for k, x in state.items() if not isinstance(x, Tensor)}
                for i, state in optimizer.items()
            },
        }
        if ranks.rank == 0:
            extras = {
                f"{group}/{name}": x for group, tensors in groups.items() for name, x in tensors.items()
            }
            storage.write(self.path, storage.Contents(rbm, notes, extras))
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME


def group(contents: storage.Contents, name: str, like: Tensor | None = None) -> dict[str, Tensor]:
    found = {
        key.removeprefix(f"{name}/"): x for key, x in contents.extras.items() if key.startswith(f"{name}/")
    }
    return found if like is None else {key: x.to(like.device) for key, x in found.items()}


def restore(contents: storage.Contents, trainer: Trainer) -> Progress:
    notes, parameters = contents.notes, trainer.parameters
    targets = {**parameters.tensors, "hidden_offset": parameters.hidden_offset}
    for name, value in group(contents, "parameters").items():
        targets[name].copy_(value)
    for name, value in group(contents, f"chains{trainer.ranks.rank}").items():
        trainer.chains[name] = value.to(trainer.chains[name].device)
    state = {int(i): {**plain, **group(contents, f"optimizer{i}")} for i, plain in notes["optimizer"].items()}
    trainer.optimizer.load_state_dict({**trainer.optimizer.state_dict(), "state": state})
    best = group(contents, "best", parameters.hidden_offset)
    return Progress(notes["seed"], notes["update"], History(**notes["history"]), best)
