"""Compile kernels, and run them on the cores that torch is allowed."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

_WORTH_A_THREAD = 200_000  # multiply-adds: about the cost of waking a thread
_pool = threading.Lock()  # numba's fallback thread pool aborts if two threads use it at once
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True  # OpenMP's threads do not survive a fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def inner(function: Callable[..., Any]) -> Any:
    """A helper of kernels. It allocates nothing, so it counts no references."""
    return numba.njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(
        function
    )


def inline(function: Callable[..., Any]) -> Any:
    return numba.njit(
        _nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
    )(function)


def cached(function: Callable[..., Any], **options: Any) -> Any:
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


def workers_for(tasks: int, work: float) -> int:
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
        if (
            torch.get_num_threads() != torch_threads
        ):  # starting numba's pool resets the OpenMP that they share
            torch.set_num_threads(torch_threads)
        if workers == numba_threads:
            together(workers, *arguments)
            return
        numba.set_num_threads(workers)
        try:
            together(workers, *arguments)
        finally:
            numba.set_num_threads(numba_threads)
