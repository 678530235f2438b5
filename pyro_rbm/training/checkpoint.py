"""Save a run as it goes, and pick it up again."""

import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from .._util.distributed import Ranks
from ..core.machine import Machine
from ..models import storage
from ..models.rbm import RBM
from .base import RBMTrainer, group, prefixed
from .history import History

_SHARE_OF_TIME = 0.1  # that saving may take
_LAYOUT = 2  # of the notes and the tensors' names


@dataclass
class Progress:
    """Where a run stands, besides its trainer. Every stretch of it draws from a stream named by `seed`."""

    seed: int
    update: int = 0
    history: History = field(default_factory=History)
    best: dict[str, Tensor] = field(default_factory=dict)  # the parameters with the best validation score


class Checkpoint:
    """A model file with the rest of the run in it, so `load` opens it too. Only the first rank touches the file."""

    def __init__(self, path: str | os.PathLike[str], ranks: Ranks) -> None:
        self.path, self._ranks, self._due = Path(path), ranks, 0.0
        self._signature: dict[str, Any] = {}
        storage.require_folder(self.path)
        saved = storage.read(self.path) if ranks.rank == 0 and self.path.exists() else None
        # What the file holds, or None if there is none yet.
        self._saved = ranks.broadcast(saved and (saved.notes or {}, saved.extras))
        if self._saved and self._saved[0].get("layout") != _LAYOUT:
            self._refuse(
                "a checkpoint that another version of pyro_rbm wrote, and only that one can resume"
                if self._saved[0]
                else "a model, not a checkpoint"
            )

    def _refuse(self, found: str) -> None:
        raise ValueError(
            f"{self.path} holds {found}. Repeat the call that wrote it, or choose another path. "
            "load() opens its model, which fit can train further."
        )

    def require_same(self, facts: dict[str, Any]) -> None:
        """Add these facts to the run's description. A file from any other run is refused, not overwritten."""
        self._signature |= facts
        if self._saved and (changed := [x for x in facts if self._saved[0]["signature"].get(x) != facts[x]]):
            self._refuse(f"a run that differs in {', '.join(changed)}")

    def origin(self, machine: Machine, initialized: bool) -> tuple[Machine, bool]:
        """The model that the run began from, which fixes its coordinates: the file's, or for a new run this one."""
        if self._saved:
            notes, tensors = self._saved
            machine = machine.with_tensors(group("origin", tensors)).map(lambda x: x.to(machine.weight))
            initialized = notes["initialized"]
        self._origin = machine, initialized
        return machine, initialized

    def progress(self) -> Progress | None:
        """Where the saved run stands, if there is one."""
        if not self._saved:
            return None
        notes, tensors = self._saved
        return Progress(notes["seed"], notes["update"], History(**notes["history"]), group("best", tensors))

    def restore(self, trainer: RBMTrainer) -> None:
        if self._saved:
            chains = group(f"chains{self._ranks.rank}", self._saved[1])
            trainer.restore(group("trainer", self._saved[1]) | prefixed("chains", chains))

    def save(self, trainer: RBMTrainer, progress: Progress, force: bool) -> None:
        ranks, started = self._ranks, time.monotonic()
        if not ranks.broadcast(force or started >= self._due):
            return
        (origin, initialized), state = self._origin, trainer.state()
        shared = {name: x for name, x in state.items() if not name.startswith("chains/")}
        own = {name: x.cpu() for name, x in group("chains", state).items()}
        tensors = prefixed("trainer", shared) | prefixed("origin", origin.tensors())
        tensors |= prefixed("best", progress.best)
        for rank, chains in enumerate(ranks.gather(own)):
            tensors |= prefixed(f"chains{rank}", chains)
        notes = {
            "layout": _LAYOUT,
            "signature": self._signature,
            "initialized": initialized,
            "seed": progress.seed,
            "update": progress.update,
            "history": asdict(progress.history),
        }
        if ranks.rank == 0:
            storage.write(self.path, storage.Contents(_storable(trainer.model), notes, tensors))
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME


def _storable(rbm: RBM) -> RBM:
    """The model, or if it has a `PyroParam`, which a file cannot hold, a plain one with the same law."""
    if rbm.leaves().keys() <= rbm.state_dict().keys():
        return rbm
    plain = RBM.from_machine(rbm.machine(), name=rbm.name)
    plain.schema = rbm.schema
    return plain
