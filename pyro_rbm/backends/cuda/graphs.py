"""CUDA graphs, which replay many launches for the price of one."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from weakref import WeakValueDictionary

import torch

_BLOCK = 8  # sweeps in a graph: few enough to capture quickly, and enough to hide the cost of a replay
_PAYS = 24  # sweeps, done or asked for, from which a capture costs less than the launches that it saves
_WARM = 2  # sweeps that load every kernel: the first may use another than the rest
_POOL = 32  # torch hands out this many streams of each priority, in turn
_owners: WeakValueDictionary[torch.cuda.Stream, torch.cuda.CUDAGraph] = WeakValueDictionary()


@cache
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def aside(device: torch.device, stream: torch.cuda.Stream | None = None) -> Iterator[None]:
    """Queue work on `stream` or the thread's side stream, in order with the current one. The host does not wait."""
    with torch.cuda.device(device):
        current, side = torch.cuda.current_stream(), stream or _side_stream(device, get_ident())
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            current.wait_stream(side)


def capture(work: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    """Record the launches of `work` without running them, on a stream that no other live graph was recorded on.

    In torch 2.13, destroying a graph frees the cuBLAS workspace of its stream, which any other graph from that
    stream would go on using. Side streams have the default priority, so they are never among these.
    """
    for _ in range(_POOL):
        if (stream := torch.cuda.Stream(device, priority=-1)) not in _owners:
            break
    graph = _owners[stream] = _record(work, device, stream)
    return graph


def _record(
    work: Callable[[], object], device: torch.device, stream: torch.cuda.Stream | None = None
) -> torch.cuda.CUDAGraph:
    """As `torch.cuda.graph`, which would also wait for the device and empty the allocator's cache."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with aside(device, stream):
        graph.capture_begin(capture_error_mode="thread_local")  # another thread may be pinning memory
        gc.disable()  # collecting an old graph would spoil the capture
        try:
            work()
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()
    return graph


def can_capture(device: torch.device) -> bool:
    """False inside an outer capture, which takes our launches as they come."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


class SweepGraphs:
    """Runs sweeps as launches at first, and from graphs once that pays.

    Sweeps make no use of cuBLAS, so their graphs share the side stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._done = device, 0
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._launched: dict[int, int] = {}  # sweeps launched so far, in blocks of each length

    def run(self, launch: Callable[[int], None], sweeps: int) -> None:
        """`launch(n)` queues n sweeps, on the same buffers at every call.

        It is not kept: a reference cycle would leave the graphs to the garbage collector.
        """
        if not can_capture(self._device):
            launch(sweeps)
            return
        while sweeps:
            length = min(sweeps, _BLOCK if self._done >= _WARM else _WARM)
            launched = self._launched.get(length, 0)
            if length not in self._graphs and self._done >= _WARM and launched + sweeps >= _PAYS:
                self._graphs[length] = _record(partial(launch, length), self._device)
            if length in self._graphs:
                self._graphs[length].replay()
            else:
                launch(length)
                self._launched[length] = launched + length
            self._done += length
            sweeps -= length
