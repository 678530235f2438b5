"""Time sweeps, sampling, training and annealing on a CUDA device, beside the peers.

Without a data folder, the 784 × 500 model and the training rows are random. A dense product takes as long
on either.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import pyro_rbm as pr
from pyro_rbm import backends

from . import gpu_peers as peers
from .common import binarized_mnist, published, seconds, table
from .gpu_peers import Call, Case

Peers = dict[str, Callable[[Case], Call | None]]

LIBRARIES: Peers = {
    "plain torch": peers.torch_sweeps,
    "rbms": peers.rbms_sweeps,
    "learnergy": peers.learnergy_sweeps,
    "thrml": peers.thrml_sweeps,
}
COMPILED: Peers = {
    "compiled float32": partial(peers.compiled_sweeps, precision="float32"),
    "compiled two limbs": partial(peers.compiled_sweeps, precision="two limbs"),
    "JAX float32": partial(peers.jax_sweeps, precision="highest"),
}
COARSER: Peers = {
    "compiled fp16": partial(peers.compiled_sweeps, precision="fp16"),
    "JAX tf32": partial(peers.jax_sweeps, precision="default"),
}
SHAPES = {
    (784, 500): (1, 4, 100, 1000, 16_384, 131_072),
    (16, 8): (1, 131_072),
    (64, 32): (16, 131_072),
    (257, 131): (1000,),
    (4096, 4096): (4, 8192),
}
FAMILIES = {
    "spin 784 × 500": lambda: (pr.SpinLayer(784), pr.SpinLayer(500)),
    "Gaussian 560 × 200": lambda: (pr.GaussianLayer(560), 200),
    "784 × Gaussian 200": lambda: (784, pr.GaussianLayer(200)),
    "categorical 31 of 21 × 100": lambda: (pr.CategoricalLayer(31, 21), 100),
    "mixed 794 × 500": lambda: (
        [pr.GaussianLayer(84), pr.BernoulliLayer(700), pr.CategoricalLayer(1, 10)],
        500,
    ),
    "clamped 784 × 500": lambda: (784, 500),
}


@dataclass(frozen=True)
class Bench:
    device: str
    data: Path | None

    def sized(self, full, tiny):
        return full if self.device == "cuda" else tiny

    def case(self, layers: tuple, chains: int) -> Case:
        if layers == (784, 500) and self.data:
            rbm = published(self.data)
        else:
            rbm = pr.RBM(*layers)
            rbm.weight.data.normal_(0, rbm.visible.width**-0.5)
        rbm = rbm.to(self.device)
        v = rbm.visible.draw(rbm.weight.new_zeros(chains, rbm.visible.width)).detach()
        return Case(rbm, v, self.sized(1000 if chains * rbm.weight.numel() < 2**30 else 100, 10))

    def rows(self, count: int) -> torch.Tensor:
        rows = binarized_mnist(self.data)["train"][:count] if self.data else torch.rand(count, 784) < 0.13
        return torch.as_tensor(rows).to(self.device, torch.float32)

    def microseconds(self, call: Call, steps: float) -> float:
        seconds(call)
        return seconds(call, self.sized(3, 1)) * 1e6 / steps

    def ours(self, call: Call, steps: float) -> tuple[float, list[str]]:
        """The time of a step, and the cells of `OURS`."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        first, time = seconds(call), self.microseconds(call, steps)
        peak = torch.cuda.max_memory_allocated() - before
        return time, [f"{time:,.1f}", f"{first:.2f}", f"{peak / 2**20:,.0f}"]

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


OURS = ["µs", "first call, s", "peak MiB"]


def on_reference(work: Callable[[Case], object]) -> Callable[[Case], Call]:
    return lambda case: pr.use_backend("reference")(partial(work, case))


def gibbs(case: Case, clamp: torch.Tensor | None = None) -> object:
    return pr.gibbs(case.rbm, case.v, case.steps, clamp=clamp, progress=False)


def clamped(case: Case) -> object:
    return gibbs(case, torch.rand_like(case.v) < 0.5)


def sweeps(bench: Bench) -> None:
    """Binary sweeps. The limit is the time of the two-limb products at the rate of a large fp16 product."""
    size = bench.sized(8192, 64)
    square = torch.randn(size, size, dtype=torch.float16, device=bench.device)
    per_product = bench.microseconds(lambda: [square @ square for _ in range(10)], 10 * size**3)

    def rows() -> Iterator[list]:
        for shape, counts in bench.sized(SHAPES, {(16, 8): (3,)}).items():
            for chains in counts:
                case = bench.case(shape, chains)
                time, cells = bench.ours(partial(gibbs, case), case.steps)
                limit = 4 * shape[0] * shape[1] * chains * per_product
                cells.append(f"{limit / time:.1%}")
                for group in (LIBRARIES, COMPILED, COARSER):
                    cells += bench.against(time, group, case, case.steps)
                yield [f"{shape[0]} × {shape[1]}", chains, *cells]

    ratios = [*LIBRARIES, "ratio (784 × 500: 10×)", *COMPILED, "ratio (784 × 500: 2×)", *COARSER, "ratio"]
    table(["a sweep of", "chains", *OURS, "of the limit", *ratios], rows())


def families(bench: Bench) -> None:
    def rows() -> Iterator[list]:
        for name, layers in FAMILIES.items():
            work = clamped if name.startswith("clamped") else gibbs
            group = {
                "torch": on_reference(work),
                "rbms": peers.rbms_sweeps if work is gibbs else lambda _: None,
            }
            for chains in bench.sized((100, 16_384), (3,)):
                case = bench.case(layers(), chains)
                time, cells = bench.ours(partial(work, case), case.steps)
                yield [name, chains, *cells, *bench.against(time, group, case, case.steps)]

    table(["a sweep of", "chains", *OURS, "plain torch", "rbms", "ratio (5×)"], rows())


def interfaces(bench: Bench) -> None:
    """What the calls above the sweep add, for 100 chains of 784 × 500."""
    case = bench.case((784, 500), bench.sized(100, 3))

    def short_calls(length: int) -> None:
        for _ in range(case.steps // length):
            gibbs(replace(case, steps=length))

    def mcmc(thinning: int) -> None:
        kernel, draws = pr.BlockGibbs(case.rbm, sweeps=thinning), case.steps // thinning
        run = pr.VectorizedMCMC(
            kernel, draws, 0, num_chains=len(case.v), initial_params={"v": case.v}, disable_progbar=True
        )
        run.run()

    def rows() -> Iterator[list]:
        bare = bench.microseconds(partial(gibbs, case), case.steps)
        for name, call, target in (
            ("gibbs, 1 sweep a call", partial(short_calls, 1), ""),
            ("gibbs, 10 sweeps a call", partial(short_calls, 10), ""),
            ("VectorizedMCMC, sweeps=1", partial(mcmc, 1), "1.20"),
            ("VectorizedMCMC, sweeps=10", partial(mcmc, 10), "1.25"),
        ):
            time, cells = bench.ours(call, case.steps)
            yield [name, *cells, f"{time / bare:.2f}", target]

    table(["a sweep through", *OURS, "over one long gibbs call", "target, at most"], rows())


def training(bench: Bench) -> None:
    group = {"plain torch": peers.torch_epoch, "rbms": peers.rbms_epoch, "learnergy": peers.learnergy_epoch}
    data, epochs = bench.rows(bench.sized(50_000, 200)), bench.sized(5, 1)

    def rows() -> Iterator[list]:
        for k in bench.sized((1, 10, 25), (1,)):
            case = Case(pr.RBM(784, 500).to(bench.device), data, k)
            updates = len(data) // case.batch
            options = {"method": pr.CD(k), "epochs": epochs, "batch_size": case.batch, "progress": False}
            time, cells = bench.ours(partial(pr.fit, case.rbm, data, **options), epochs * updates)
            yield [f"CD-{k}", *cells, *bench.against(time, group, case, updates)]

    table(["an update of 784 × 500, batch 100", *OURS, *group, "ratio (10×)"], rows())


def annealing(bench: Bench) -> None:
    data = bench.rows(200)

    def both_ways(case: Case) -> object:
        effort = pr.AIS(chains=len(case.v), sweeps=case.steps // 2)
        return pr.log_partition(case.rbm, effort, data=data, progress=False)

    group = {"plain torch": on_reference(both_ways), "rbms": peers.rbms_annealing}

    def rows() -> Iterator[list]:
        for chains in bench.sized((100, 1000, 16_384), (4,)):
            case = replace(bench.case((784, 500), chains), steps=bench.sized(2000, 10))
            time, cells = bench.ours(partial(both_ways, case), case.steps)
            yield [chains, *cells, *bench.against(time, group, case, case.steps)]

    table(["a temperature of 784 × 500, chains", *OURS, *group, "ratio (10×)"], rows())


def main() -> None:
    tables = {f.__name__: f for f in (sweeps, families, interfaces, training, annealing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of data sets")
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables), help="the tables to make")
    parser.add_argument("--dry-run", action="store_true", help="check this script at tiny sizes on the CPU")
    options = parser.parse_args()
    if options.dry_run:
        print("A dry run on the CPU: these figures say nothing about a GPU.")
    elif not torch.cuda.is_available():
        parser.exit(1, "torch finds no CUDA device. Use --dry-run to check the script without one.\n")
    else:
        backend = backends.choose(pr.RBM(2, 2).cuda().machine()).name
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, the {backend} back end")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the device's memory
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache  # so that a first call includes compiling
        for name in options.only:
            tables[name](Bench("cpu" if options.dry_run else "cuda", options.data))


if __name__ == "__main__":
    main()
