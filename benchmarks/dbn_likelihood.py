"""The likelihood bound of a 784-500-1000 DBN on the fixed binarised MNIST, and a grid of its samples.

Its first RBM is the one that `python -m benchmarks.mnist_likelihood` leaves in the output folder.
"""

import copy

import matplotlib.pyplot as plt
import pyro

from pyro_rbm import AIS, DBN, PCD, RBM, fit, load, log_likelihood, log_partition, sample, up_down

from .common import OUTPUT, PICTURES, binarized_mnist, parser, table
from .dbn_common import cached

EFFORT = AIS(sweeps=40_000)
METHOD = PCD(10, restart=0.002)
GRID = (8, 16)


def greedy(first, rows):
    dbn = DBN.from_rbms([first, RBM(500, 1000)])
    second = {
        "transpose": True,
        "method": METHOD,
        "updates": 10_000,
        "learning_rate": 1e-3,
        "weight_decay": 1e-4,
    }
    fit(dbn, rows, layers=[None, second], progress=False)
    return dbn


def fine_tuned(dbn, rows):
    dbn = copy.deepcopy(dbn)
    up_down(dbn, rows, method=METHOD, updates=5000, learning_rate=3e-4, weight_decay=1e-4, progress=False)
    return dbn


def cell(estimate):
    return f"{estimate.value:.2f} ({estimate.lower:.2f} to {estimate.upper:.2f})"


def rows(first, dbns, held_out):
    likelihood = cell(log_likelihood(first, held_out, EFFORT, progress=False))
    yield "The first RBM alone", likelihood, likelihood
    for name, dbn in dbns.items():
        data, stack = dbn.rows(held_out), dbn.stack()
        log_z = log_partition(dbn.rbms[-1], EFFORT, data=stack.top_rows(data), progress=False)
        yield name, *(cell(stack.bound(data, log_z, samples)) for samples in (1, 100))


def draw_grid(dbn):
    images = sample(dbn, GRID[0] * GRID[1], sweeps=10_000, progress=False)
    sheet = images.view(*GRID, 28, 28).transpose(1, 2).reshape(28 * GRID[0], -1)
    plt.imsave(
        PICTURES / "dbn_samples.png", sheet.repeat_interleave(2, 0).repeat_interleave(2, 1), cmap="binary"
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--split", choices=["valid", "test"], default="test")
    options = arguments.parse_args()
    data, first = binarized_mnist(options.data), load(OUTPUT / "mnist_500.safetensors")
    stacked = cached("dbn_greedy", lambda: greedy(first, data["train"]))
    tuned = cached("dbn_up_down", lambda: fine_tuned(stacked, data["train"]))
    pyro.set_rng_seed(0)
    dbns = {"DBN, trained greedily": stacked, "DBN, after up-down": tuned}
    table(["Model", "1 sample a row", "100 samples a row"], rows(first, dbns, data[options.split]))
    draw_grid(tuned)


if __name__ == "__main__":
    main()
