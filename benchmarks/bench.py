"""How the speed benchmark makes its cases and times them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

import pyro_rbm as pr

from .common import binarized_mnist, published, seconds
from .peers import Call, Case

Peers = dict[str, Callable[[Case], Call | None]]
OURS = ["µs", "first call, s", "peak MiB"]


@dataclass(frozen=True)
class Bench:
    device: str
    data: Path | None
    tiny: bool = False  # only check that the script runs

    def sized(self, gpu, cpu, tiny):
        return tiny if self.tiny else gpu if self.device == "cuda" else cpu

    def case(self, layers: tuple, chains: int, trained: bool = False) -> Case:
        """Chains that have run a little. Weights that are not trained are weak: about half the units flip."""
        if trained and self.data:
            rbm = published(self.data)
        else:
            rbm = pr.RBM(*layers)
            rbm.weight.data.normal_(0, rbm.visible.width**-0.5)
        rbm = rbm.to(self.device)
        v = rbm.visible.draw(rbm.weight.new_zeros(chains, rbm.visible.width)).detach()
        if trained and self.data:
            v = pr.gibbs(rbm, self.rows(1000).repeat(chains // 1000 + 1, 1)[:chains], 10)[0]
        work = chains * (rbm.weight.numel() + 20_000)
        return Case(rbm, v, self.sized(1000 if work < 2**30 else 100, min(max(2**35 // work, 20), 2000), 10))

    def rows(self, count: int) -> torch.Tensor:
        rows = binarized_mnist(self.data)["train"][:count] if self.data else torch.rand(count, 784) < 0.13
        return torch.as_tensor(rows).to(self.device, torch.float32).contiguous()

    def repeats(self, first: float) -> int:
        """Of a call that took `first` seconds."""
        return 1 if self.tiny or first > 3 else 3 if first > 0.3 else 7

    def microseconds(self, call: Call, steps: float) -> float:
        """The best of several calls."""
        first = seconds(call)
        return min(first, seconds(call, self.repeats(first))) * 1e6 / steps

    def first_call(self, call: Call) -> tuple[float, float]:
        """Its seconds, and the MiB by which memory rose at the most."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            return seconds(call), (torch.cuda.max_memory_allocated() - before) / 2**20
        process, done = psutil.Process(), threading.Event()
        resident = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.01):
                resident.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        time = seconds(call)
        done.set()
        return time, (max(*resident, process.memory_info().rss) - resident[0]) / 2**20

    def ours(self, call: Call, steps: float) -> tuple[float, list[str]]:
        """The time of a step, and the cells of `OURS`."""
        first, peak = self.first_call(call)
        time = seconds(call, self.repeats(first)) * 1e6 / steps
        return time, [f"{time:,.1f}", f"{first:.2f}", f"{peak:,.0f}"]

    def against(self, time: float, group: Peers, case: Case, steps: float) -> list[str]:
        """Each peer's time for a step, and then the fastest over ours."""
        cells, times = [], []
        for peer in group.values():
            try:
                call = peer(case)
                times += [self.microseconds(call, steps)] if call else []
                cells.append(f"{times[-1]:,.1f}" if call else "n/a")
            except ModuleNotFoundError:
                cells.append("not installed")
            except Exception as error:  # such as running out of memory; the other rows are still wanted
                cells.append(f"failed: {type(error).__name__}")
        return [*cells, f"{min(times) / time:.1f}×" if times else "n/a"]

    def against_sweeps(self, time: float, group: Peers, case: Case) -> list[str]:
        """On the CPU the peers make fewer sweeps: they have no set-up to spread over them."""
        fewer = replace(case, steps=self.sized(case.steps, max(case.steps // 8, 2), case.steps))
        return self.against(time, group, fewer, fewer.steps)
