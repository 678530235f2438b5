"""Train a 784×500 RBM on MNIST, and score it on the test split of the fixed binarisation, in both directions."""

import time
from pathlib import Path

import pyro
import torch

from pyro_rbm import AIS, RBM, datasets, fit, load, log_likelihood, save

from .common import OUTPUT, binarized_mnist, parser, table

# The long recipe trains on the 60,000 training images as grey levels, as Grosse and Salakhutdinov (2015) did.
RECIPES = {"default": {}, "long": {"updates": 24_000, "batch_size": 200, "weight_decay": 1e-4}}


def row(name: str, folder: Path, reuse: bool) -> list[object]:
    pyro.set_rng_seed(0)
    splits, path, cost = binarized_mnist(folder), OUTPUT / f"mnist_{name}.safetensors", "not measured"
    if not reuse:
        rows = splits["train"] if name == "default" else datasets.mnist(folder / "mnist")[0]
        rbm, started = RBM(784, 500), time.process_time()
        fit(rbm, rows, **RECIPES[name])
        cost = f"{(time.process_time() - started) / 60:.1f} on {torch.get_num_threads()} thread(s)"
        OUTPUT.mkdir(exist_ok=True)
        save(rbm, path)
    score = log_likelihood(load(path), splits["test"], AIS(max_sweeps=64_000))
    return [name, cost, f"{score.forward:.2f}", f"{score.reverse:.2f}", score]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=list(RECIPES))
    arguments.add_argument("--reuse", action="store_true", help="score the models that an earlier run saved")
    chosen = arguments.parse_args()
    header = ["Recipe", "CPU minutes", "Test, AIS", "Test, reverse AIS", "Estimate"]
    table(header, (row(name, chosen.data, chosen.reuse) for name in chosen.recipes))
