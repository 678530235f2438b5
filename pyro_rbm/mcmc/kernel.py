"""What Pyro's own MCMC drivers need of a kernel, on top of a `Sampler` with one chain."""

import multiprocessing
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer.mcmc.api import MAX_SEED
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from .._util.checks import positive_count
from .._util.modes import ordinary_torch
from .._util.private import chain_of_caller, write_count
from .._util.randomness import seeded
from ..tracing.site import Values, refusal
from ..tracing.tracer import refuse_jit_tracing
from .dtypes import Cast
from .sampler import VectorizedKernel

_WORK_AHEAD = 2**25  # weights times sweeps made ahead of Pyro's driver: milliseconds, wasted at the end


def _worker() -> int | None:
    """The number of the chain, in a process that Pyro started for one."""
    name = multiprocessing.current_process().name
    return int(name) if name.isdigit() and multiprocessing.parent_process() else None


class Kernel(MCMCKernel, VectorizedKernel):
    """A subclass writes `prepare`, `starts` and `sampler`, and then runs under every driver."""

    def __init__(self, model: Callable[..., Any], sweeps: int) -> None:
        if not callable(model):
            raise TypeError(f"model must be a Pyro model, such as an RBM, not {type(model).__name__}.")
        self.model, self.sweeps = model, positive_count(sweeps, "sweeps")
        self.transforms: dict[str, Any] | None = None  # Pyro calls `setup` for them if only its workers have
        self.sites, self.target, self.warmup_steps = {}, None, 0
        self._saved: list[str] | None = None
        self._given: dict[int, Values] = {}  # the user's start for each chain
        self._store: Any = None  # Pyro's parameters, on their way to a spawned worker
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

    @ordinary_torch(default_device=True)
    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        refuse_jit_tracing(type(self).__name__)
        self.warmup_steps, self._chain, worker = warmup_steps, None, _worker()
        with nullcontext() if worker is None else self._in_worker(worker):
            self._prepared = self.prepare(partial(self.model, *args, **kwargs))
        self.transforms = {name: Cast(site.dtype) for name, site in self.sites.items()}
        self.check_names(self._saved or (), "save_params")

    @contextmanager
    def _in_worker(self, worker: int) -> Iterator[None]:
        """Make one of Pyro's worker processes see the same model as the others."""
        torch.set_num_threads(1)  # a forked child hangs in the OpenMP pool of its parent
        if spawned := self._store is not None:
            pyro.get_param_store().set_state(self._store)
        try:
            # Pyro seeds worker i with seed + i. Parameters that the model creates must be the same in all.
            with seeded((torch.initial_seed() - worker) % MAX_SEED, torch.device("cpu")):
                yield
        except RuntimeError as error:
            if spawned or "CUDA" not in str(error):
                raise
            raise RuntimeError(
                "MCMC forked a process for each chain after CUDA had started, which CUDA does not survive. "
                'Pass mp_context="spawn" to MCMC, or use VectorizedMCMC, which runs all chains in one process.'
            ) from error

    def check_names(self, names: Iterable[str], where: str) -> None:
        for name in sorted(set(names) - self.sites.keys()):
            raise refusal(name, f"is in {where}, but the sampled sites are {sorted(self.sites)}.")

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_chain": None, "_prepared": None}
        if multiprocessing.context.get_spawning_popen():  # the worker's own parameter store would be empty
            state["_store"] = pyro.get_param_store().get_state()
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
    def initial_params(self) -> Values:
        if self._chain is None:
            self._chain = _SingleChain(self, self._given.get(_worker() or 0) or self._given.get(0))
        return self._chain.params

    @initial_params.setter
    def initial_params(self, params: Values) -> None:
        # Pyro hands every parallel chain's start to the one kernel before it starts any process, so that the
        # last would win. Only the worker object that is calling knows whose start this is.
        self._given[chain_of_caller()] = {name: value.detach().clone() for name, value in params.items()}
        self._chain = None

    def sample(self, params: Values) -> Values:
        if self._chain is None:
            self._chain = _SingleChain(self, params)
        elif not self._chain.is_at(params):
            self._chain.move_to(params)
        return self._chain.next()

    def logging(self) -> dict[str, str]:
        rate = self._chain.last_stats.get("acceptance_rate") if self._chain else None
        return {"acc. prob": f"{rate:.3f}"} if rate is not None and rate.is_cpu else {}  # never stall a GPU

    def diagnostics(self) -> dict[str, Any]:
        """Plain Python values, which survive the end of a worker process."""
        kept = self._chain.kept_stats if self._chain else {}
        found: dict[str, Any] = {name: torch.stack(values).tolist() for name, values in kept.items()}
        if rates := found.get("acceptance_rate"):
            found["acceptance rate"] = sum(rates) / len(rates)
        diverging = found.pop("diverging", [])
        return {"divergences": [draw for draw, diverged in enumerate(diverging) if diverged]} | found

    def cleanup(self) -> None:
        self._chain, self._given = None, {}


class _SingleChain:
    """Hands out one chain's draws singly, though it makes those of one RBM in stretches of growing length."""

    def __init__(self, kernel: Kernel, params: Values | None) -> None:
        self.kernel, self.sites, self.step, self.longest = kernel, kernel.sites, 0, 1
        if target := kernel.target:
            work = kernel.sweeps * target.rows * target.machine.weight.numel()
            self.longest = min(max(_WORK_AHEAD // work, 1), 256)
        self.last_stats: Values = {}
        self.kept_stats: dict[str, list[Tensor]] = {}  # of each draw after warm-up
        self.move_to(params)

    @ordinary_torch(default_device=True)
    def move_to(self, params: Values | None) -> None:
        starts = {name: value[None] for name, value in params.items()} if params else self.kernel.starts(1)
        self.sampler, self.stretch = self.kernel.sampler(starts), 1
        self.ready: list[tuple[Values, Values]] = []  # the sites and stats of the coming draws, last first
        state = self.sampler.state()
        self._hand({name: state[name][0].to(site.dtype, copy=True) for name, site in self.sites.items()})

    def _hand(self, params: Values) -> Values:
        self.params, self.handed = params, [(name, x, write_count(x)) for name, x in params.items()]
        return params

    def is_at(self, params: Values) -> bool:
        """Whether these are the last draw's own tensors, unchanged."""
        return all(params.get(name) is x and write_count(x) == writes for name, x, writes in self.handed)

    def next(self) -> Values:
        if not self.ready:
            self._draw_ahead()
        params, self.last_stats = self.ready.pop()
        self.step += 1
        if self.step > self.kernel.warmup_steps:
            for name, value in self.last_stats.items():
                self.kept_stats.setdefault(name, []).append(value)
        return self._hand(params)

    @ordinary_torch(default_device=True)
    def _draw_ahead(self) -> None:
        warmup_left = self.kernel.warmup_steps - self.step
        count = min(self.stretch, warmup_left) if warmup_left > 0 else self.stretch
        draws = self.sampler.advance(count, self.sites, warmup=warmup_left > 0)
        sites = {name: draws.sites[name][0].to(site.dtype).unbind() for name, site in self.sites.items()}
        for i in reversed(range(count)):
            stats = {name: x[0, i] for name, x in draws.stats.items()}
            self.ready.append(({name: x[i] for name, x in sites.items()}, stats))
        self.stretch = min(2 * self.stretch, self.longest)
