"""A stand-in for torch.cuda's streams and graphs, on CPU tensors.

Like the real thing, a capture changes nothing and refuses host reads, and a replay repeats the recorded
operations on the same memory, with none of the Python around them.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pyro_rbm.backends.cuda import graphs

aten = torch.ops.aten
HOST_TRAFFIC = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}


class NoHostTraffic(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        indexing = func.overloadpacket is aten.index
        masked = indexing and any(i is not None and i.dtype == torch.bool for i in args[1])
        copied = func.overloadpacket is aten.lift_fresh and args[0].ndim  # a tensor made of host numbers
        if masked or copied or func.overloadpacket in HOST_TRAFFIC:
            raise RuntimeError(f"{func} would make the host and the device wait for each other")
        return self.call(func, args, kwargs or {})

    def call(self, func, args, kwargs):
        return func(*args, **kwargs)


def _frozen(tree):
    """The same memory, with the shapes that it has now."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class _Recorder(NoHostTraffic):
    def __init__(self, nodes):
        super().__init__()
        self.nodes, self.undo = nodes, []

    def call(self, func, args, kwargs):
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace != "aten":
            return func(*args, **kwargs)  # these launch nothing
        named = dict(zip((argument.name for argument in func._schema.arguments), args), **kwargs)
        written = [
            named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        self.undo += [
            (_frozen(tensor), tensor.clone()) for tensor in tree_leaves(written) if tensor is not None
        ]
        result = func(*args, **kwargs)
        node, outputs = partial(func, *_frozen(args), **_frozen(kwargs)), _frozen(result)
        self.nodes.append(node if written else lambda: self.refill(outputs, node()))
        return result

    @staticmethod
    def refill(outputs, values):
        for output, value in zip(tree_leaves(outputs), tree_leaves(values)):
            output.copy_(value)


class _Graph:
    def __init__(self, cuda):
        self.cuda, self.nodes, self.replays = cuda, [], 0
        cuda.graphs.append(self)

    def capture_begin(self, capture_error_mode):
        assert self.cuda.capturing is None, "captures cannot nest"
        assert self.cuda.current is not self.cuda.default, "the default stream cannot be captured"
        self.stream = self.cuda.current
        self.cuda.capturing, self.random_state = self, torch.get_rng_state()
        self.recorder = _Recorder(self.nodes).__enter__()

    @torch.no_grad()
    def capture_end(self):
        self.recorder.__exit__(None, None, None)
        self.cuda.capturing = None
        for tensor, before in reversed(self.recorder.undo):
            tensor.copy_(before)
        torch.set_rng_state(self.random_state)

    @torch.no_grad()
    def replay(self):
        assert self.cuda.capturing is None, "a graph cannot be replayed during a capture"
        self.replays += 1
        for node in self.nodes:
            node()


class _Stream:
    def __init__(self, name, waits):
        self.name, self.waits = name, waits

    def wait_stream(self, other):
        self.waits.append((self.name, other.name))


class FakeCuda:
    """Patches torch.cuda. `graphs` lists the graphs made, and `waits` each (waiting, awaited) stream."""

    def __init__(self, monkeypatch):
        self.graphs, self.waits, self.capturing = [], [], None
        self.current = self.default = _Stream("default", self.waits)
        side, pool = _Stream("side", self.waits), cycle([_Stream("own", self.waits) for _ in range(32)])
        monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: next(pool))
        monkeypatch.setattr(graphs, "_side_stream", lambda device, thread: side)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: _Graph(self))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.use)
        monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
        monkeypatch.setattr(torch.cuda, "device_of", lambda tensor: nullcontext())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing is not None)

    @contextmanager
    def use(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before
