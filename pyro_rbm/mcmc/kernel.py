"""What Pyro's own MCMC drivers need of a kernel, on top of a `Sampler` with one chain."""

import multiprocessing
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer.mcmc.api import MAX_SEED
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor
from torch.distributions import Transform

from .._util.checks import positive_count
from .._util.modes import ordinary_torch
from .._util.randomness import seeded
from ..tracing.site import refusal
from ..tracing.tracer import refuse_jit_tracing
from .sampler import Sampler, VectorizedKernel


def _worker() -> int | None:
    """The number of the chain, in a process that Pyro started for one."""
    name = multiprocessing.current_process().name
    return int(name) if name.isdigit() and multiprocessing.parent_process() else None


class _Cast(Transform):
    """Pyro packs the sites of a draw into one tensor. Its inverse transforms can give each its dtype back."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def _call(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    _inverse = _call


class Kernel(MCMCKernel, VectorizedKernel):
    """A subclass writes `prepare`, `starts` and `sampler`, and then runs under every driver."""

    def __init__(self, model: Callable[..., Any], sweeps: int) -> None:
        if not callable(model):
            raise TypeError(f"model must be a Pyro model, such as an RBM, not {type(model).__name__}.")
        self.model, self.sweeps = model, positive_count(sweeps, "sweeps")
        self.transforms: dict[str, Any] | None = None  # Pyro calls `setup` for them if only its workers have
        self.sites, self.target, self.warmup_steps = {}, None, 0
        self._saved: list[str] | None = None
        self._cuda_started = torch.cuda.is_initialized()
        self._given: dict[int, dict[str, Tensor]] = {}
        self._store: Any = None
        self._chain: _SingleChain | None = None
        self._prepared: Any = None

    @abstractmethod
    def prepare(self, call: Callable[[], Any]) -> Any:
        """Trace the model that `call` runs, and set `sites` and `target`. The result is kept as `prepared`."""

    @property
    def prepared(self) -> Any:
        if self._prepared is None:
            raise RuntimeError("Call kernel.setup(warmup_steps, *args) first, or run the kernel with MCMC.")
        return self._prepared

    def lookahead(self) -> int:
        """How many draws are worth making at once for a driver that asks for them one by one."""
        return 1

    @ordinary_torch(default_device=True)
    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        refuse_jit_tracing(type(self).__name__)
        self.warmup_steps, self._chain, worker = warmup_steps, None, _worker()
        with nullcontext() if worker is None else self._in_worker(worker):
            self._prepared = self.prepare(partial(self.model, *args, **kwargs))
        mixed = len({site.dtype for site in self.sites.values()}) > 1
        self.transforms = {name: _Cast(site.dtype) for name, site in self.sites.items() if mixed}
        self.check_names(self._saved or (), "save_params")

    def _in_worker(self, worker: int) -> AbstractContextManager[None]:
        """Make one of Pyro's worker processes see the same model as the others."""
        if self._cuda_started:
            raise RuntimeError(
                "MCMC forked a process for each chain after CUDA had started, which CUDA does not survive. "
                'Pass mp_context="spawn" to MCMC, or use VectorizedMCMC, which runs all chains in one process.'
            )
        torch.set_num_threads(1)  # a forked child hangs in the OpenMP pool of its parent
        if self._store is not None:
            pyro.get_param_store().set_state(self._store)
        # Pyro seeds worker i with seed + i. Parameters that the model creates must be the same in all.
        return seeded((torch.initial_seed() - worker) % MAX_SEED, torch.device("cpu"))

    def check_names(self, names: Iterable[str], where: str) -> None:
        for name in sorted(set(names) - self.sites.keys()):
            raise refusal(name, f"is in {where}, but the sampled sites are {sorted(self.sites)}.")

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_chain": None, "_prepared": None}
        if multiprocessing.context.get_spawning_popen():  # the worker's own parameter store would be empty
            state |= {"_store": pyro.get_param_store().get_state(), "_cuda_started": False}
        return state

    def __copy__(self) -> "Kernel":
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _chain=None, _given={})
        return copy

    @property
    def save_params(self) -> list[str]:
        """Sorted, since Pyro packs a draw in this order and unpacks it in sorted order."""
        return sorted(self.sites if self._saved is None else set(self._saved))

    @save_params.setter
    def save_params(self, names: Iterable[str]) -> None:
        self._saved = [names] if isinstance(names, str) else list(names)

    @property
    def initial_params(self) -> dict[str, Tensor]:
        if self._chain is None:
            given = self._given.get(_worker() or 0) or self._given.get(0)
            self._chain = self._start(given)
        return self._chain.params

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        # Pyro hands every parallel chain's start to the one kernel before it starts any process, so that the
        # last would win. Only the worker object that is calling knows whose start this is.
        chain = getattr(sys._getframe(1).f_locals.get("self"), "chain_id", 0)
        self._given[chain] = {name: value.detach().clone() for name, value in params.items()}
        self._chain = None

    @ordinary_torch(default_device=True)
    def _start(self, params: dict[str, Tensor] | None) -> "_SingleChain":
        starts = {name: value[None] for name, value in params.items()} if params else self.starts(1)
        return _SingleChain(self, self.sampler(starts))

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._chain is None or not self._chain.is_at(params):
            step = self._chain.step if self._chain else 0
            self._chain = self._start(params)
            self._chain.step = step
        return self._chain.next()

    def logging(self) -> dict[str, str]:
        return self._chain.log if self._chain else {}

    def diagnostics(self) -> dict[str, Any]:
        return self._chain.diagnostics() if self._chain else {"divergences": []}

    def cleanup(self) -> None:
        self._chain, self._given = None, {}


class _SingleChain:
    """Hands out one chain's draws singly, though it makes them in stretches of growing length."""

    def __init__(self, kernel: Kernel, sampler: Sampler) -> None:
        self.sampler, self.sites, self.warmup_steps = sampler, kernel.sites, kernel.warmup_steps
        self.step, self.stretch, self.longest = 0, 1, kernel.lookahead()
        self.ready: list[dict[str, Tensor]] = []
        self.stats: dict[str, list[Tensor]] = {}
        self.log: dict[str, str] = {}
        state = sampler.state()
        self._hand({name: state[name][0].to(site.dtype, copy=True) for name, site in self.sites.items()})

    def _hand(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        self.params, self.handed = params, [(name, value, value._version) for name, value in params.items()]
        return params

    def is_at(self, params: dict[str, Tensor]) -> bool:
        """Whether these are the last draw's own tensors, unchanged."""
        return all(params.get(name) is value and value._version == old for name, value, old in self.handed)

    def next(self) -> dict[str, Tensor]:
        if not self.ready:
            self._draw_ahead()
        self.step += 1
        return self._hand(self.ready.pop())

    @ordinary_torch(default_device=True)
    def _draw_ahead(self) -> None:
        warmup = self.step < self.warmup_steps
        count = min(self.stretch, self.warmup_steps - self.step) if warmup else self.stretch
        draws = self.sampler.advance(count, self.sites, warmup)
        columns = [draws.sites[name][0].to(site.dtype).unbind() for name, site in self.sites.items()]
        self.ready = [dict(zip(self.sites, draw)) for draw in zip(*columns)][::-1]
        self.stretch = min(2 * self.stretch, self.longest)
        for name, values in () if warmup else draws.stats.items():
            self.stats.setdefault(name, []).append(values[0])
        if (rate := draws.stats.get("acceptance_rate")) is not None and rate.is_cpu:  # never stall a GPU
            self.log = {"acc. prob": f"{rate.mean():.3f}"}

    def diagnostics(self) -> dict[str, Any]:
        """Plain Python values, which survive the end of a worker process."""
        kept = max(self.step - self.warmup_steps, 0)
        stats = {name: torch.cat(pieces)[:kept] for name, pieces in self.stats.items()}
        diverging = stats.pop("diverging", torch.zeros(0, device="cpu"))
        result: dict[str, Any] = {"divergences": diverging.nonzero().flatten().tolist()}
        if "acceptance_rate" in stats:
            result["acceptance rate"] = stats["acceptance_rate"].mean().item()
        return result | {name: values.tolist() for name, values in stats.items()}
