"""Compile kernels, and run them on the cores that torch is allowed."""

import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch

from ..base import LONGEST_LAUNCH

_WORTH_A_THREAD = 200_000  # multiply-adds: about the cost of waking a thread
_pool = threading.Lock()  # numba's fallback thread pool aborts if two threads use it at once
_forked = False


def _source_digest() -> str:
    """A digest of every file that compiled code comes from."""
    folder, callers = Path(__file__).parent, {"chains.py", "learner.py", "weights.py"}
    files = [folder.parent / "units.py", *sorted(folder.rglob("*.py"))]
    source = [(file.name, file.read_bytes()) for file in files if file.name not in callers]
    return hashlib.sha256(repr(source).encode()).hexdigest()[:12]


_DIGEST = _source_digest()


def _after_fork() -> None:
    global _forked
    _forked = True  # OpenMP's threads do not survive a fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def inner(function: Callable[..., Any], **options: Any) -> Any:
    """A helper of kernels. It allocates nothing, so it counts no references."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(_nrt=False, error_model="numpy", **unwrapped, **options)(function)


def inline(function: Callable[..., Any]) -> Any:
    return inner(function, forceinline=True)


def cached(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function at its first call, and keep the result on disk.

    numba notices a change only in the function's own file, not in the helpers that are compiled into it. It names
    its files after the function, so the name carries the digest of them all.
    """
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # neither the installation nor the user's cache folder can be written
        return numba.njit(nogil=True, **options)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A function `(worker, workers, *arguments)` that does one worker's share of a job."""
    return cached(function, _nrt=False, error_model="numpy")


def team(function: Callable[..., Any]) -> Any:
    """A function `(workers, *arguments)` that calls a kernel in a `prange`."""
    return cached(function, parallel=True)


def pieces(count: int, work: float, multiple: int = 1) -> list[slice]:
    """Cut `count` tasks, of `work` multiply-adds each, into launches that Ctrl-C does not wait long for."""
    if count * work <= LONGEST_LAUNCH:
        return [slice(0, count)]
    step = max(int(LONGEST_LAUNCH / work) // multiple, 1) * multiple
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def workers_for(tasks: int, work: float) -> int:
    """How many threads `work` multiply-adds deserve, if they come in `tasks` parts."""
    if _forked or work < 2 * _WORTH_A_THREAD:
        return 1
    return max(
        min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, tasks, int(work // _WORTH_A_THREAD)), 1
    )


def launch(alone: Any, together: Any, workers: int, *arguments: Any) -> None:
    if workers == 1:
        alone(0, 1, *arguments)
        return
    with _pool:
        torch_threads, numba_threads = torch.get_num_threads(), numba.get_num_threads()
        if torch.get_num_threads() != torch_threads:  # starting numba's pool resets their shared OpenMP
            torch.set_num_threads(torch_threads)
        if workers == numba_threads:
            together(workers, *arguments)
            return
        numba.set_num_threads(workers)
        try:
            together(workers, *arguments)
        finally:
            numba.set_num_threads(numba_threads)
