"""One sweep, three back ends. The model's device picks one, unless `use_backend` asks for another."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from torch import Tensor

from ..core.block_gibbs import NO_CLAMP, Base, Clamp
from ..core.machine import Machine
from .base import Chains, Record
from .reference import ReferenceChains, observe

__all__ = [
    "NO_CLAMP",
    "Base",
    "Chains",
    "Clamp",
    "Record",
    "accelerated",
    "choose",
    "observe",
    "start",
    "use_backend",
]

_COMPILED = {"numba": (".cpu.backend", "NumbaBackend"), "triton": (".cuda.self_check", "CheckedChains")}
_BY_DEVICE = {"cpu": "numba", "cuda": "triton"}
_requested: ContextVar[str] = ContextVar("backend", default="auto")


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run everything inside the block on one back end, with an error for a model that it cannot run.

    >>> import torch
    >>> from pyro_rbm import RBM, gibbs
    >>> with use_backend("reference"):
    ...     v, h = gibbs(RBM(6, 4), torch.zeros(2, 6))

    Args:
        name: `"reference"`, `"numba"`, `"triton"` or `"auto"`. None keeps the current choice.
    """
    if name not in (None, "auto", "reference", *_COMPILED):
        raise ValueError(f"Unknown backend {name!r}. Choose 'auto', 'reference', 'numba' or 'triton'.")
    token = _requested.set(name or _requested.get())
    try:
        yield
    finally:
        _requested.reset(token)


def requested_backend() -> str:
    """The name that the innermost `use_backend` gave, or `"auto"`."""
    return _requested.get()


@cache
def _load(name: str) -> type[Chains] | None:
    module, member = _COMPILED[name]
    return getattr(import_module(module, __name__), member) if find_spec(name) else None


def choose(machine: Machine) -> type[Chains]:
    """The back end that runs this machine."""
    requested = _requested.get()
    name = _BY_DEVICE.get(machine.weight.device.type, "reference") if requested == "auto" else requested
    if name == "reference":
        return ReferenceChains
    backend = _load(name)
    obstacle = backend.obstacle(machine) if backend else f"the {name} package is not installed"
    if backend and obstacle is None:
        return backend
    if requested == "auto":
        return ReferenceChains
    raise refusal(name, obstacle)


def refusal(name: str, obstacle: str | None) -> RuntimeError:
    remedy = "Use backend='auto' or 'reference'."
    return RuntimeError(f"The {name} backend cannot run this model: {obstacle}. {remedy}")


def accelerated(machine: Machine) -> Machine:
    """The same machine, with the fastest products that its back end has."""
    return choose(machine).accelerated(machine)


def start(
    machine: Machine, v: Tensor, h: Tensor | None = None, clamp: Clamp = NO_CLAMP, base: Base | None = None
) -> Chains:
    """Chains of `machine`, one at each row of `v`."""
    return choose(machine)(machine.detach(), v.detach(), None if h is None else h.detach(), clamp, base)
