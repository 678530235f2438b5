"""Check a GPU in under five minutes: the main job, the law of the draws, and the headline timings.

Each step has a process and a time limit of its own, so that one which fails or hangs leaves the others their turn.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import TextIO

import pyro
import torch

import pyro_rbm as pr

from . import peers
from .bench import OURS, Bench
from .common import OUTPUT, binarized_mnist, table
from .mnist_chains import train_and_sample
from .speed_sampling import gibbs

SECONDS = {"job": 110, "laws": 120, "timings": 60}
ROOT = Path(__file__).parents[1]
# Few enough that their kernels compile in the time: every family, clamps, temperatures and graphs.
LAWS = (
    "(stationary_law and (bernoulli-bernoulli or mixed-gaussian)) or clamped_units_stay"
    " or own_bias_and_beta or replayed_sweeps or (every_tile and 20000)"
)


def job(bench: Bench) -> None:
    if bench.data:
        rows = torch.as_tensor(binarized_mnist(bench.data)["train"])
    else:
        digits = pr.datasets.digits()[0].view(-1, 1, 8, 8)
        rows = torch.nn.functional.interpolate(digits, 28, mode="bilinear").flatten(1) > 0.5
    if bench.tiny:
        train_and_sample(pr.RBM(16, 8), rows[:20, 400:416], epochs=1, chains=8, draws=8, sweeps=1)
    else:
        train_and_sample(pr.RBM(784, 500).to(bench.device), rows)


def timings(bench: Bench) -> None:
    shape = bench.sized((784, 500), None, (16, 8))

    def row(name, ours, peer, case, steps):
        taken, cells = bench.ours(partial(ours, case), steps)
        return [name, *cells, *bench.against(taken, {"plain torch": peer}, case, steps)]

    def epoch(case):
        pr.fit(case.rbm, case.v, method=pr.CD(1), epochs=1, batch_size=case.batch, progress=False)

    def rows():
        for chains in bench.sized((100, 16_384), None, (3,)):
            case = bench.case(shape, chains, trained=not bench.tiny)
            yield row(f"a sweep of {chains:,} chains", gibbs, peers.torch_sweeps, case, case.steps)
        data = bench.rows(bench.sized(50_000, None, 100))[:, : shape[0]]
        case = peers.Case(pr.RBM(*shape).to(bench.device), data, 1)
        yield row("a CD-1 update on 100 rows", epoch, peers.torch_epoch, case, len(data) // case.batch)

    table(["×".join(map(str, shape)), *OURS, "plain torch", "Ratio"], rows())


def commands(options: argparse.Namespace) -> dict[str, list[str]]:
    """The arguments of Python for each step."""
    data, tests = [str(options.data.resolve())] if options.data else [], "tests/backends/cuda/"
    own = ["-m", "benchmarks.gpu", *data, *["--dry-run"] * options.dry_run, "--step"]
    # The suite's own conftest.py needs packages that these tests do not.
    laws = ["-m", "pytest", "-v", "--tb=short", "--noconftest", "-p", "no:cacheprovider"]
    laws += [tests + "interpreted.py"] if options.dry_run else [tests + "test_on_gpu.py", "-m", "gpu"]
    if options.long:
        speed = ["-m", "benchmarks.speed", *data, "--dry-run" if options.dry_run else "--device=cuda"]
        return {"job": [*own, "job"], "laws": laws, "timings": speed}
    return {
        "job": [*own, "job"],
        "laws": [*laws, "-k", f"({LAWS}) and not Double"],
        "timings": [*own, "timings"],
    }


def run(name: str, arguments: list[str], limit: float | None, log: TextIO) -> bool:
    """Whether the step passed. Its output is printed and logged line by line."""

    def write(text: str) -> None:
        for file in (sys.stdout, log):
            print(text, end="", file=file, flush=True)

    write(f"\n## {name}\n")
    start, command = time.monotonic(), [sys.executable, "-u", *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as step:
        alarm = threading.Timer(limit, step.kill)
        alarm.daemon = True
        alarm.start()
        for line in step.stdout:
            write(line)
    alarm.cancel()
    taken = time.monotonic() - start
    verdict = "passed" if not step.returncode else "ran out of time" if limit and taken >= limit else "FAILED"
    write(f"\n{name}: {verdict} after {taken:.0f} s\n")
    return not step.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of data sets")
    parser.add_argument(
        "--long", action="store_true", help="every GPU test and speed table, with no time limit"
    )
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, in Triton's interpreter")
    parser.add_argument("--log", type=Path, default=OUTPUT / "gpu.txt", help="where to copy the output")
    parser.add_argument("--step", choices=["job", "timings"], help="run this step alone, in this process")
    options = parser.parse_args()
    if options.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.exit(1, "torch finds no CUDA device. Use --dry-run to check this script without one.\n")
    if options.step:
        hardware = "Triton's interpreter" if options.dry_run else torch.cuda.get_device_name()
        print(f"{hardware}, torch {torch.__version__}")
        pyro.set_rng_seed(0)
        with pr.use_backend("triton"):
            step = job if options.step == "job" else timings
            step(Bench("cpu" if options.dry_run else "cuda", options.data, options.dry_run))
        return
    options.log.parent.mkdir(parents=True, exist_ok=True)
    limits = {} if options.long or options.dry_run else SECONDS
    with open(options.log, "w", encoding="utf-8") as log:
        passed = [
            run(name, arguments, limits.get(name), log) for name, arguments in commands(options).items()
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
