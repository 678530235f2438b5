"""The likelihood bound of a 784-200-800 DBN on the fixed binarised MNIST, and a grid of its samples."""

import copy

import matplotlib.pyplot as plt
import pyro

from pyro_rbm import AIS, DBN, PCD, RBM, fit, log_likelihood, log_partition, sample, up_down

from .common import PICTURES, binarized_mnist, parser, table
from .dbn_common import cached

SHARED = {"method": PCD(10, restart=0.002), "progress": False}
GRID = (8, 16)
# The (updates, learning rate, weight decay) of each stage.
FIRST, SECOND, UP_DOWN = (20_000, 6e-3, 1e-4), (12_000, 3e-3, 1e-4), (10_000, 1.5e-3, 1e-4)


def trained(model, train, rows, stage, **options):
    model = copy.deepcopy(model)
    train(model, rows, **dict(zip(("updates", "learning_rate", "weight_decay"), stage)), **SHARED, **options)
    return model


def models(rows):
    first = cached("mnist_200", lambda: trained(RBM(784, 200), fit, rows, FIRST))
    stacked, layers = DBN.from_rbms([first, RBM(200, 800)]), [None, {"transpose": True}]
    greedy = cached("dbn_greedy", lambda: trained(stacked, fit, rows, SECOND, layers=layers))
    return first, greedy, cached("dbn_up_down", lambda: trained(greedy, up_down, rows, UP_DOWN))


def cell(estimate):
    return f"{estimate.value:.2f} ({estimate.lower:.2f} to {estimate.upper:.2f})"


def scores(first, greedy, tuned, held_out, effort):
    pyro.set_rng_seed(0)
    yield "The first RBM's likelihood", cell(log_likelihood(first, held_out, effort, progress=False)), ""
    for name, dbn in (("The bound after greedy training", greedy), ("The bound after up-down", tuned)):
        rows, stack = dbn.rows(held_out), dbn.stack()  # as `log_likelihood`, with one log Z for both columns
        log_z = log_partition(dbn.rbms[-1], effort, data=stack.top_rows(rows), progress=False)
        yield name, *(cell(stack.bound(rows, log_z, samples)) for samples in (1, 100))


def draw_grid(dbn):
    pyro.set_rng_seed(0)
    images = sample(dbn, GRID[0] * GRID[1], sweeps=10_000, progress=False)
    sheet = images.view(*GRID, 28, 28).transpose(1, 2).reshape(28 * GRID[0], -1)
    plt.imsave(
        PICTURES / "dbn_samples.png", sheet.repeat_interleave(2, 0).repeat_interleave(2, 1), cmap="binary"
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--split", choices=["valid", "test"], default="test")
    options = arguments.parse_args()
    data = binarized_mnist(options.data)
    first, greedy, tuned = models(data["train"])
    rows = scores(first, greedy, tuned, data[options.split], AIS(max_sweeps=64_000))
    table(["784-200-800", "1 sample a row", "100 samples a row"], rows)
    draw_grid(tuned)


if __name__ == "__main__":
    main()
