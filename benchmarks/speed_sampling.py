"""The speed benchmark's tables of sampling."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import pyro
import torch

import pyro_rbm as pr

from . import peers
from .bench import OURS, Bench, Peers
from .common import table
from .peers import Call, Case

LIBRARIES: Peers = {
    "plain torch": peers.torch_sweeps,
    "rbms": peers.rbms_sweeps,
    "learnergy": peers.learnergy_sweeps,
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
# (visible, hidden, trained): chains
GPU_SHAPES = {
    (784, 500, True): (1, 4, 100, 1000, 16_384, 131_072),
    (16, 8, False): (1, 131_072),
    (64, 32, False): (16, 131_072),
    (257, 131, False): (1000,),
    (4096, 4096, False): (4, 8192),
}
CPU_SHAPES = {
    (784, 500, True): (1, 4, 100, 1000),
    (784, 500, False): (4, 100),
    (16, 8, False): (1, 100, 131_072),
    (64, 32, False): (4, 1000, 131_072),
    (131, 77, False): (4, 1000),
    (257, 131, False): (100,),
    (4096, 4096, False): (4, 128),
}
FAMILIES = {
    "spin 784×500": lambda: (pr.SpinLayer(784), pr.SpinLayer(500)),
    "Gaussian 560×200": lambda: (pr.GaussianLayer(560), 200),
    "784×Gaussian 200": lambda: (784, pr.GaussianLayer(200)),
    "categorical 31 of 21×100": lambda: (pr.CategoricalLayer(31, 21), 100),
    "mixed 794×500": lambda: (
        [pr.GaussianLayer(84), pr.BernoulliLayer(700), pr.CategoricalLayer(1, 10)],
        500,
    ),
    "clamped, trained 784×500": lambda: (784, 500),
}


def on_reference(work: Callable[[Case], object]) -> Callable[[Case], Call]:
    return lambda case: pr.use_backend("reference")(partial(work, case))


def gibbs(case: Case, clamp: torch.Tensor | None = None) -> object:
    return pr.gibbs(case.rbm, case.v, case.steps, clamp=clamp, progress=False)


def clamped(case: Case) -> object:
    return gibbs(case, torch.rand_like(case.v) < 0.5)


def sweeps(bench: Bench) -> None:
    """Binary sweeps. "Products" is the time of their dense products alone, at the rate of a large one in torch."""
    gpu, size = bench.device == "cuda", bench.sized(8192, 1024, 64)
    square = torch.randn(size, size, dtype=torch.float16 if gpu else torch.float32, device=bench.device)
    per_term = bench.microseconds(lambda: [square @ square for _ in range(10)], 10 * size**3)
    groups = [LIBRARIES | {"scikit-learn": peers.sklearn_sweeps}]
    if gpu or bench.tiny:
        groups = [LIBRARIES | {"thrml": peers.thrml_sweeps}, COMPILED, COARSER]

    def rows() -> Iterator[list]:
        for (visible, hidden, trained), counts in bench.sized(
            GPU_SHAPES, CPU_SHAPES, {(16, 8, False): (3,)}
        ).items():
            for chains in counts:
                case = bench.case((visible, hidden), chains, trained)
                time, cells = bench.ours(partial(gibbs, case), case.steps)
                limbs = 2 if gpu else 1
                cells.append(f"{2 * limbs * visible * hidden * chains * per_term:,.1f}")
                for group in groups:
                    cells += bench.against_sweeps(time, group, case)
                yield [
                    f"{'trained ' * bool(trained and bench.data)}{visible}×{hidden}",
                    f"{chains:,}",
                    f"{case.steps:,}",
                    *cells,
                ]

    table(
        [
            "A sweep of",
            "Chains",
            "Sweeps a call",
            *OURS,
            "products",
            *(name for group in groups for name in (*group, "Ratio")),
        ],
        rows(),
    )


def families(bench: Bench) -> None:
    def rows() -> Iterator[list]:
        for name, layers in FAMILIES.items():
            work = clamped if name.startswith("clamped") else gibbs
            group = {
                "torch": on_reference(work),
                "rbms": peers.rbms_sweeps if work is gibbs else lambda _: None,
            }
            for chains in bench.sized((100, 16_384), (4, 100), (3,)):
                case = bench.case(layers(), chains, trained=work is clamped)
                time, cells = bench.ours(partial(work, case), case.steps)
                yield [name, chains, *cells, *bench.against_sweeps(time, group, case)]

    table(["A sweep of", "Chains", *OURS, "plain torch", "rbms", "Ratio"], rows())


def interfaces(bench: Bench) -> None:
    """What the calls above the sweep add, on the trained 784×500 model."""

    def short_calls(case: Case, length: int) -> None:
        for _ in range(case.steps // length):
            gibbs(replace(case, steps=length))

    def vectorized(case: Case, kernel: Callable[..., object], thinning: int) -> None:
        options = {"num_chains": len(case.v), "initial_params": {"v": case.v}, "disable_progbar": True}
        pr.VectorizedMCMC(kernel(case.rbm, sweeps=thinning), case.steps // thinning, 0, **options).run()

    def stock(case: Case, thinning: int) -> None:
        kernel = pr.BlockGibbs(case.rbm, sweeps=thinning)
        pyro.infer.MCMC(kernel, case.steps // thinning, 0, disable_progbar=True).run()

    def rows() -> Iterator[list]:
        many = bench.sized(100, 100, 3)
        for name, chains, call in (
            ("`gibbs`, 1 sweep a call", 4, partial(short_calls, length=1)),
            ("`gibbs`, 1 sweep a call", many, partial(short_calls, length=1)),
            ("`gibbs`, 10 sweeps a call", many, partial(short_calls, length=10)),
            ("`VectorizedMCMC`, `sweeps=1`", many, partial(vectorized, kernel=pr.BlockGibbs, thinning=1)),
            ("`VectorizedMCMC`, `sweeps=10`", many, partial(vectorized, kernel=pr.BlockGibbs, thinning=10)),
            ("stock `MCMC`, `sweeps=1`", 1, partial(stock, thinning=1)),
            ("stock `MCMC`, `sweeps=10`", 1, partial(stock, thinning=10)),
        ):
            case = replace(bench.case((784, 500), chains, trained=True), steps=bench.sized(2000, 2000, 10))
            time, cells = bench.ours(partial(call, case), case.steps)
            bare = bench.microseconds(partial(gibbs, case), case.steps)
            peer = bench.against_sweeps(time, {"plain torch": peers.torch_sweeps}, case)
            yield [name, chains, *cells, f"{time / bare:.2f}", *peer]

    table(["A sweep through", "Chains", *OURS, "over one long `gibbs` call", "plain torch", "Ratio"], rows())
