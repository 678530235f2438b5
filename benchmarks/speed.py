"""Time every feature through the calls that users make, beside the peers, on the CPU or a CUDA device.

Without a data folder, the 784×500 model and the training rows are random.
"""

import argparse
import os
from pathlib import Path

import torch

import pyro_rbm as pr
from pyro_rbm import backends

from .bench import Bench
from .speed_learning import calls, estimators, partition, scaling, start_up, training
from .speed_sampling import families, interfaces, sweeps

TABLES = {
    f.__name__: f
    for f in (sweeps, families, interfaces, training, partition, calls, estimators, scaling, start_up)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of data sets")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES), help="the tables to make")
    parser.add_argument(
        "--dry-run", action="store_true", help="check this script at tiny sizes, GPU peers included"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.exit(
            1, "torch finds no CUDA device. Use --dry-run on the CPU to check the script without one.\n"
        )
    hardware = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    backend = backends.choose(pr.RBM(2, 2).to(options.device).machine()).name
    print(f"{hardware}, torch {torch.__version__}, the {backend} back end" + ": a dry run" * options.dry_run)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the device's memory
    torch.manual_seed(0)
    for name in options.only:
        TABLES[name](Bench(options.device, options.data, options.dry_run))


if __name__ == "__main__":
    main()
