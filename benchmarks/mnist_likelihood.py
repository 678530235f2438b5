"""Train a 784×500 RBM on the fixed binarised MNIST, and score it on the test split in both directions."""

import time

import numpy as np
import pyro
import torch

from pyro_rbm import AIS, PCD, RBM, fit, load, log_likelihood, save

from .common import OUTPUT, binarized_mnist, parser, table

# The long recipe was chosen on the validation split, whose rows then join the training data.
RECIPES = {
    "default": (("train",), {}),
    "long": (
        ("train", "valid"),
        {
            "method": PCD(k=20, restart=0.002),
            "updates": 100_000,
            "learning_rate": 2.5e-3,
            "weight_decay": 2e-4,
        },
    ),
}


def row(name: str, splits: dict[str, np.ndarray], reuse: bool) -> list[object]:
    pyro.set_rng_seed(0)
    (used, options), path = RECIPES[name], OUTPUT / f"mnist_{name}.safetensors"
    cost = "not measured"
    if not reuse:
        rbm, started = RBM(784, 500), time.process_time()
        fit(rbm, np.concatenate([splits[split] for split in used]), **options)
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
    data = binarized_mnist(chosen.data)
    header = ["Recipe", "CPU minutes", "Test, AIS", "Test, reverse AIS", "Estimate"]
    table(header, (row(name, data, chosen.reuse) for name in chosen.recipes))
