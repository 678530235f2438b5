"""Model files: safetensors, with the model's description as JSON in the header. Nothing is unpickled."""

import json
import os
import stat
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._util.hashing import digest
from .._util.modes import ordinary_torch
from .._util.private import pyro_param_constraints
from ..core.machine import Landmarks
from ..layers import Layer
from .module import Module
from .rbm import RBM

FORMAT = 2
_HEADER = "pyro_rbm"
_CHECKSUM = "pyro_rbm_sha256"
_EXTRA = "extra/"  # the prefix of a checkpoint's own tensors
_LANDMARKS = "landmarks/"  # and of each RBM's landmarks, by its number in the model


@dataclass(frozen=True)
class Contents:
    """What a file holds."""

    model: Any
    notes: Any  # a checkpoint's JSON, or None
    extras: dict[str, Tensor]


def save(model: Module, path: str | os.PathLike[str]) -> None:
    """Write an RBM or a DBN to a file. If writing fails, a file that was there stays whole.

    >>> import tempfile
    >>> from pyro_rbm import RBM
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(RBM(6, 4), f"{folder}/rbm.safetensors")
    ...     load(f"{folder}/rbm.safetensors")
    RBM(BernoulliLayer(6), BernoulliLayer(4))
    """
    if not isinstance(model, Module):
        raise TypeError(f"save takes an RBM or a DBN and then a path, not {type(model).__name__} first.")
    write(path, Contents(model, None, {}))


def load(path: str | os.PathLike[str]) -> Any:
    """The RBM or DBN in a file from `save`, or in a checkpoint from `fit`, on the CPU and in its saved dtype.

    The class of a layer of your own must be defined before you call this.
    """
    return read(path).model


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the folder {path.parent} does not exist. Create it first."
        )


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    model = contents.model
    for rbm in (model, *_rbms(model)):
        if special := rbm.priors() + sorted(pyro_param_constraints(rbm)):
            raise ValueError(
                f"This model's {special[0]} is a PyroSample or a PyroParam, which a file cannot hold. Save "
                "RBM.from_machine(rbm.machine()), or set it to a torch.nn.Parameter."
            )
    header = {
        "format": FORMAT,
        "kind": next(cls for cls in type(model).__mro__ if Module in cls.__bases__).__name__,
        "config": model.config(),
        "initialized": [rbm.initialized for rbm in _rbms(model)],
        "notes": contents.notes,
    }
    named = {**model.state_dict(), **{_EXTRA + name: value for name, value in contents.extras.items()}}
    for i, rbm in enumerate(_rbms(model)):
        if rbm.landmarks and rbm.machine().known_states() is not None:
            named[f"{_LANDMARKS}{i}"] = rbm.landmarks.v
    tensors = {
        name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in named.items()
    }
    text = json.dumps(header, default=_to_json)
    metadata = {_HEADER: text, _CHECKSUM: digest(tensors, text)}
    _replace(Path(path).resolve(), safetensors.torch.save(tensors, metadata))


def _replace(target: Path, payload: bytes) -> None:
    """Write a draft beside the target and rename it. Nobody can read the draft who could not read the target."""
    require_folder(target)
    old = target.stat() if target.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise ValueError(f"Cannot write {target}: it is a folder or a device. Give the path of a file.")
    draft, mode = target.with_name(f".{uuid.uuid4().hex}.draft"), old.st_mode & 0o600 if old else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        if old:
            _copy_access(old, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, draft: Path) -> None:
    mode, new = stat.S_IMODE(old.st_mode), draft.stat()
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        try:
            os.chown(draft, old.st_uid if new.st_uid == 0 else -1, old.st_gid)
        except PermissionError:  # the old group's rights must not pass to ours
            mode &= ~stat.S_IRWXG
    draft.chmod(mode)


@ordinary_torch()
def read(path: str | os.PathLike[str]) -> Contents:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            text = metadata.get(_HEADER)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()} if text else {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file ({error}). Copy it again, or write it with save()."
        ) from None
    if text is None:
        raise ValueError(
            f"{path} is a safetensors file that pyro_rbm did not write. Read its arrays with "
            "safetensors.torch.load_file, and pass them to RBM.from_weights."
        )
    try:
        version = json.loads(text)["format"]
        if version > FORMAT:
            raise ValueError(
                f"{path} has format {version}, and this pyro_rbm reads up to {FORMAT}. Upgrade pyro_rbm."
            )
        if (version > 1 or _CHECKSUM in metadata) and metadata.get(_CHECKSUM) != digest(tensors, text):
            raise ValueError(f"{path} is damaged: it does not match its checksum. Copy it again.")
        header = json.loads(text, object_hook=_from_json)
        extras, landmarks = _pop_group(tensors, _EXTRA), _pop_group(tensors, _LANDMARKS)
        kind = {cls.__name__: cls for cls in Module.__subclasses__()}[header["kind"]]
        with torch.random.fork_rng(devices=[]):
            model = kind.from_config(header["config"]).to(next(iter(tensors.values())).dtype)
        model.load_state_dict(tensors)
        for i, rbm in enumerate(_rbms(model)):
            rbm.initialized = header["initialized"][i] if "initialized" in header else rbm.has_biases()
            if (v := landmarks.get(str(i))) is not None:
                rbm.landmarks = Landmarks(v, Landmarks.key_of(rbm.machine()))
    except (KeyError, TypeError, RuntimeError, StopIteration, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: its header and its tensors do not agree ({error!r}).") from None
    return Contents(model, header["notes"], extras)


def _pop_group(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _rbms(model: Module) -> list[RBM]:
    return [module for module in model.modules() if isinstance(module, RBM)]


def _to_json(value: Any) -> Any:
    if isinstance(value, Layer):
        return {"layer": type(value).__name__, "args": value.arguments[0], "kwargs": value.arguments[1]}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError(
        f"A model file cannot hold {value!r}. A layer's constructor arguments and a table's column names "
        "must be numbers, text or lists of those."
    )


def _descendants(cls: Any) -> Iterator[type[Layer]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _from_json(entry: dict[str, Any]) -> Any:
    if entry.keys() != {"layer", "args", "kwargs"}:
        return entry
    # Only classes that already exist are used, the latest of that name: a file never causes an import.
    family = {cls.__name__: cls for cls in _descendants(Layer)}.get(entry["layer"])
    if family is None:
        raise ValueError(
            f"This model has a {entry['layer']}. Define or import that Layer subclass before load."
        )
    return family(*entry["args"], **entry["kwargs"])
