"""The speed benchmark's tables of training, log Z, and the calls that are built on them."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyro
import torch
from sklearn.datasets import load_iris
from sklearn.neural_network import BernoulliRBM, MLPClassifier

import pyro_rbm as pr
from pyro_rbm.estimators import DBNClassifier, RBMTransformer

from . import peers
from .bench import OURS, Bench
from .common import seconds, table
from .estimators import SETTINGS, describe
from .peers import Call, Case
from .speed_sampling import on_reference


def training(bench: Bench) -> None:
    group = {"plain torch": peers.torch_epoch, "rbms": peers.rbms_epoch, "learnergy": peers.learnergy_epoch}
    group |= {"scikit-learn": peers.sklearn_epoch} if bench.device == "cpu" else {}
    data = bench.rows(bench.sized(50_000, 50_000, 200))

    def by_fit(case: Case, epochs: int) -> None:
        pr.fit(
            case.rbm, case.v, method=pr.CD(case.steps), epochs=epochs, batch_size=case.batch, progress=False
        )

    def by_svi(case: Case, epochs: int) -> None:
        loss = pr.ContrastiveDivergence(case.steps)
        svi = pyro.infer.SVI(case.rbm.marginal, lambda rows: None, pyro.optim.Adam({"lr": 3e-3}), loss)
        for rows in case.v.split(case.batch) * epochs:
            svi.step(rows)

    def rows() -> Iterator[list]:
        for name, train, k, width, hidden in (
            ("`fit`", by_fit, 1, 784, 500),
            ("`fit`", by_fit, 10, 784, 500),
            ("`fit`", by_fit, 1, 64, 32),
            ("`fit`", by_fit, 10, 64, 32),
            ("SVI", by_svi, 1, 784, 500),
            ("SVI", by_svi, 10, 784, 500),
        ):
            case = Case(
                pr.RBM(width, hidden).to(bench.device), data[:, 392 - width // 2 :][:, :width].contiguous(), k
            )
            epochs = bench.sized(5, 1 if train is by_svi else 2 if width > 100 else 10, 1)
            time, cells = bench.ours(partial(train, case, epochs), epochs * len(data) // case.batch)
            fewer = replace(case, v=case.v[: bench.sized(len(data), 10_000 // k * (1 + (k > 1)), len(data))])
            yield [
                f"{name}, CD-{k}, {width}×{hidden}",
                *cells,
                *bench.against(time, group, fewer, len(fewer.v) // case.batch),
            ]

    table(["An update on 100 rows", *OURS, *group, "Ratio"], rows())


def partition(bench: Bench) -> None:
    data = bench.rows(200)

    def both_ways(case: Case) -> object:
        effort = pr.AIS(chains=len(case.v), sweeps=case.steps // 2)
        return pr.log_partition(case.rbm, effort, data=data, progress=False)

    def enumerated(case: Case) -> object:
        case.rbm.hidden_bias.data += 1e-3  # or the answer would come from the cache
        return pr.log_partition(case.rbm, "exact", progress=False)

    def rows() -> Iterator[list]:
        group = {"plain torch": on_reference(both_ways), "rbms": peers.rbms_annealing}
        for chains in bench.sized((100, 1000, 16_384), (100,), (4,)):
            case = replace(bench.case((784, 500), chains, trained=True), steps=bench.sized(2000, 2000, 10))
            time, cells = bench.ours(partial(both_ways, case), case.steps)
            yield [
                f"a temperature of AIS, 784×500, {chains} chains",
                *cells,
                *bench.against_sweeps(time, group, case),
            ]
        group = {"plain torch": peers.torch_enumeration, "rbms": peers.rbms_enumeration}
        for shape in bench.sized(((784, 24),), ((784, 19), (101, 21)), ((20, 6),)):
            case = bench.case(shape, 1)
            time, cells = bench.ours(partial(enumerated, case), 1)
            yield [f"exact log Z, {shape[0]}×{shape[1]}", *cells, *bench.against(time, group, case, 1)]

    table(["Work", *OURS, "plain torch", "rbms", "Ratio"], rows())


def calls(bench: Bench) -> None:
    """Features that no peer has, beside the same call on the plain-torch back end."""
    case, size = bench.case((784, 500), 4, trained=True), bench.sized(1, 1, 0.02)
    data, quiet = bench.rows(max(int(2000 * size), 40)), {"progress": False}
    holes = torch.where(torch.rand_like(data) < 0.2, torch.nan, data)[: max(int(5 * size), 1)]
    dbn = pr.DBN([784, 500, 200]).to(bench.device)
    mcmc = pr.VectorizedMCMC(
        pr.BlockGibbs(case.rbm), int(1000 * size), 0, num_chains=256, disable_progbar=True
    )
    mcmc.run()
    digits, budget = pr.datasets.digits()[0] > 0.5, quiet | ({"updates": 10} if bench.tiny else {})
    irises = load_iris(as_frame=True).frame.astype({"target": "category"})
    irises.iloc[::5, 2] = None

    def tempering(_: Case) -> None:
        kernel = pr.ParallelTempering(case.rbm, rungs=16)
        pr.VectorizedMCMC(kernel, int(300 * size), 0, num_chains=4, disable_progbar=True).run()

    work = {
        "`ParallelTempering`, 4 ladders of 16 rungs, 300 draws": tempering,
        "`impute`, 5 digits with 20% missing": lambda _: pr.impute(case.rbm, holes, **quiet),
        "`diagnose`, 256 chains × 1,000 draws × 1,284 units": lambda _: pr.diagnose(mcmc),
        "`fit` of a 784-500-200 DBN, 100 updates a layer": lambda _: pr.fit(
            dbn, data, method=pr.PCD(5), epochs=5, **quiet
        ),
        "`sample` of it, 100 rows, 200 sweeps": lambda _: pr.sample(dbn, 100, sweeps=200, **quiet),
        "default `fit`, 64×16, the digits": lambda _: pr.fit(
            pr.RBM(64, 16).to(bench.device), digits, **budget
        ),
        "default `fit`, 8 hidden, the irises with gaps": lambda _: pr.fit(
            pr.RBM.for_data(irises, 8).to(bench.device), irises, **budget
        ),
    }

    def rows() -> Iterator[list]:
        for name, call in work.items():
            first, peak = bench.first_call(partial(call, case))
            time, plain = seconds(partial(call, case)), seconds(on_reference(call)(case))
            yield [
                name,
                f"{time:.2f}",
                f"{first:.2f}",
                f"{peak:,.0f}",
                f"{plain:.2f}",
                f"{plain / time:.1f}×",
            ]

    table(["Call", "s", "first call, s", "peak MiB", "plain torch back end", "Ratio"], rows())


def estimators(bench: Bench) -> None:
    """`fit`, beside scikit-learn's estimator with the same settings. Both run on the CPU."""
    digits, labels = (x.numpy()[: bench.sized(None, None, 100)] for x in pr.datasets.digits())
    digits, mnist = digits.astype(float), bench.rows(bench.sized(5000, 5000, 100)).double().cpu().numpy()

    def rows() -> Iterator[list]:
        for name, data, settings in [
            *(("digits", digits, x) for x in SETTINGS),
            ("5,000 of MNIST", mnist, {}),
        ]:
            ours, theirs = (partial(kind(**settings).fit, data) for kind in (RBMTransformer, BernoulliRBM))
            yield row(f"`RBMTransformer`, {name}, {describe(settings)}", ours, theirs)
        ours = DBNClassifier(random_state=0, epochs=bench.sized(None, None, 1))
        theirs = MLPClassifier(ours.hidden_sizes, random_state=0)
        yield row(
            "`DBNClassifier`, digits, defaults", *(partial(x.fit, digits, labels) for x in (ours, theirs))
        )

    def row(name: str, *fits: Call) -> list:
        ours, theirs = (bench.microseconds(call, 1e6) for call in fits)
        return [name, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}×"]

    table(["`fit` of", "s", "`BernoulliRBM` or `MLPClassifier`", "Ratio"], rows())


def scaling(bench: Bench) -> None:
    """Ten times the rows, chains and draws."""
    rbm = bench.case((784, 500), 1, trained=True).rbm

    def from_a_memory_map(rows: int) -> object:
        data = np.lib.format.open_memmap(Path(folder) / f"{rows}.npy", "w+", np.uint8, (rows, 784))
        for part in np.array_split(data, rows // len(some)):
            part[:] = some
        small = pr.RBM(784, 32).to(bench.device)
        return partial(pr.fit, small, data, method=pr.CD(1), epochs=1, progress=False)

    def draws(count: int) -> object:
        return pr.VectorizedMCMC(pr.BlockGibbs(rbm), count, 0, num_chains=100, disable_progbar=True).run

    def chains(count: int) -> object:
        return partial(pr.gibbs, rbm, bench.case((784, 500), count, trained=True).v, 10, progress=False)

    def rows() -> Iterator[list]:
        for name, make, usual in (
            (
                "rows: an epoch of 784×32 from a memory map",
                from_a_memory_map,
                bench.sized(100_000, 100_000, 100),
            ),
            ("chains: 10 sweeps of `gibbs`", chains, bench.sized(13_107, 13_107, 3)),
            ("draws: `VectorizedMCMC`, 100 chains", draws, bench.sized(1000, 1000, 3)),
        ):
            (time, peak), (tenfold, top) = (bench.first_call(make(count)) for count in (usual, 10 * usual))
            yield [name, f"{usual:,}", f"{time:.2f}", f"{peak:,.0f}", f"{tenfold:.2f}", f"{top:,.0f}"]

    with TemporaryDirectory() as folder:
        some = bench.rows(100).byte().cpu().numpy()
        table(["Growth in", "Usual size", "s", "peak MiB", "ten times: s", "peak MiB"], rows())


def start_up(bench: Bench) -> None:
    code = (
        "import time, pyro, torch; start = time.perf_counter(); import pyro_rbm as pr; loaded = time.perf_counter(); "
        f"pr.gibbs(pr.RBM(784, 500).to('{bench.device}'), torch.zeros(100, 784), 10); "
        "print(loaded - start, time.perf_counter() - loaded)"
    )

    def rows() -> Iterator[list]:
        with TemporaryDirectory() as cache:
            setting = f"import os; os.environ.update(NUMBA_CACHE_DIR={cache!r}, TRITON_CACHE_DIR={cache!r}); "
            for name in ("compiling", "from the disk cache"):
                output = subprocess.check_output([sys.executable, "-c", setting + code], text=True)
                yield [name, *(f"{float(time):.2f}" for time in output.split())]

    table(["A new process", "`import pyro_rbm` after `import pyro`, s", "first `gibbs`, s"], rows())
