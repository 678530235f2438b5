"""Compile kernels, and run them on the cores that torch is allowed."""

import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import torch

from ..._util.private import NO_REFERENCE_COUNTING
from ..base import LONGEST_LAUNCH

_WORTH_A_THREAD = 200_000  # multiply-adds: about the cost of waking a thread
_pool = threading.Lock()  # numba's fallback thread pool aborts if two threads use it at once
_forked = threading.Event()  # OpenMP's threads do not survive a fork
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked.set)

# Our compiled code allocates nothing, so it counts no references. Its helpers are never called from Python.
_KERNEL = {**NO_REFERENCE_COUNTING, "error_model": "numpy"}
inner = partial(numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_KERNEL)
inline = partial(inner, forceinline=True)
view = partial(inner, inline="always")  # for one that returns part of an array, which a call could not


def _source_digest() -> str:
    """A digest of every file that compiled code comes from, and of the compiler's options."""
    files, callers = sorted(Path(__file__).parent.rglob("*.py")), {"backend.py", "chains.py", "learner.py"}
    source = [(file.name, file.read_bytes()) for file in files if file.name not in callers]
    return hashlib.sha256(repr((source, _KERNEL)).encode()).hexdigest()[:12]


_DIGEST = _source_digest()


def kernel(function: Callable[..., Any], options: dict[str, Any] = _KERNEL) -> Any:
    """Compile a function at its first call from Python, and keep the result on disk.

    numba notices a change only in the function's own file, not in the helpers that are compiled into it. It names
    its files after the function, so the name carries the digest of them all.
    """
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # neither the installation nor the user's cache folder can be written
        return numba.njit(nogil=True, **options)(function)


# The first argument of a kernel that `launch` runs: (which worker this is, how many there are, the phase). All
# workers end one phase before any begins the next. A named tuple would add half a microsecond to each call.
Worker = tuple[int, int, int]


@inline
def share(worker: Worker, tasks: int) -> tuple[int, int]:
    """The start and stop of this worker's part of so many tasks."""
    number, workers, _ = worker
    return tasks * number // workers, tasks * (number + 1) // workers


@view
def own(array: Any, worker: Worker) -> Any:
    """This worker's entry of an array that has one for each."""
    return array[worker[0]]


@inline
def in_phase(worker: Worker, phase: int) -> bool:
    """A lone worker waits for no other, so it does every phase in one call."""
    _, workers, current = worker
    return workers == 1 or current == phase


# This is text because a `prange` cannot take *arguments that hold tuples, so it has to name each of them.
_ON_THREADS = """
def {name}_on_threads(workers, phases, {arguments}):
    for phase in range(phases):
        for number in numba.prange(workers):
            kernel((numba.intp(number), workers, phase), {arguments})
"""


@cache
def _on_threads(alone: Any) -> Any:
    arguments = ", ".join(list(inspect.signature(alone.py_func).parameters)[1:])
    names: dict[str, Any] = {"__name__": __name__, "numba": numba, "kernel": alone}
    exec(compile(_ON_THREADS.format(name=alone.__name__, arguments=arguments), __file__, "exec"), names)
    return kernel(names[f"{alone.__name__}_on_threads"], {"parallel": True})


def launch(job: Any, workers: int, *arguments: Any, phases: int = 1) -> None:
    """Call the kernel `job(worker, *arguments)` for each worker, on a thread of its own."""
    if workers == 1:
        job((0, 1, 0), *arguments)
        return
    with _pool:
        torch_threads, numba_threads = torch.get_num_threads(), numba.get_num_threads()
        if torch.get_num_threads() != torch_threads:  # starting numba's pool resets their shared OpenMP
            torch.set_num_threads(torch_threads)
        if workers != numba_threads:
            numba.set_num_threads(workers)
        try:
            _on_threads(job)(workers, phases, *arguments)
        finally:
            if workers != numba_threads:
                numba.set_num_threads(numba_threads)


def workers_for(tasks: int, work: float) -> int:
    """How many threads `work` multiply-adds deserve, if they come in `tasks` parts."""
    if work < 2 * _WORTH_A_THREAD or _forked.is_set():
        return 1
    allowed = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    return max(min(allowed, tasks, int(work // _WORTH_A_THREAD)), 1)


def pieces(count: int, work: float, multiple: int = 1) -> list[slice]:
    """Cut `count` tasks, of `work` multiply-adds each, into launches that Ctrl-C does not wait long for."""
    if count * work <= LONGEST_LAUNCH:
        return [slice(0, count)]
    step = max(int(LONGEST_LAUNCH / work) // multiple, 1) * multiple
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
