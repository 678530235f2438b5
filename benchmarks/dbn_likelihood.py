"""The likelihood bound of two-layer DBNs on the fixed binarised MNIST, and a grid of samples."""

import copy
from typing import NamedTuple

import matplotlib.pyplot as plt
import pyro

from pyro_rbm import AIS, DBN, PCD, RBM, fit, log_likelihood, log_partition, sample, up_down

from .common import PICTURES, binarized_mnist, parser, table
from .dbn_common import cached

SHARED = {"method": PCD(10, restart=0.002), "progress": False}
GRID = (8, 16)


class Recipe(NamedTuple):
    """The top layer's size, the (updates, rate, weight decay) of each stage, and the sweeps of annealing."""

    top: int
    first: tuple[int, float, float]
    second: tuple[int, float, float]
    up_down: tuple[int, float, float]
    sweeps: int


RECIPES = {
    200: Recipe(800, (20_000, 6e-3, 1e-4), (12_000, 3e-3, 1e-4), (10_000, 1.5e-3, 1e-4), 64_000),
    500: Recipe(1000, (60_000, 3e-3, 2e-4), (10_000, 1e-3, 1e-4), (5000, 3e-4, 1e-4), 32_000),
}


def trained(model, train, rows, stage, **options):
    model = copy.deepcopy(model)
    train(model, rows, **dict(zip(("updates", "learning_rate", "weight_decay"), stage)), **SHARED, **options)
    return model


def models(width, rows):
    recipe = RECIPES[width]
    first = cached(f"mnist_{width}", lambda: trained(RBM(784, width), fit, rows, recipe.first))
    stacked, layers = DBN.from_rbms([first, RBM(width, recipe.top)]), [None, {"transpose": True}]
    greedy = cached(f"dbn_{width}_greedy", lambda: trained(stacked, fit, rows, recipe.second, layers=layers))
    return (
        first,
        greedy,
        cached(f"dbn_{width}_up_down", lambda: trained(greedy, up_down, rows, recipe.up_down)),
    )


def cell(estimate):
    return f"{estimate.value:.2f} ({estimate.lower:.2f} to {estimate.upper:.2f})"


def scores(first, greedy, tuned, held_out, effort):
    pyro.set_rng_seed(0)
    yield "The first RBM's likelihood", cell(log_likelihood(first, held_out, effort, progress=False)), ""
    for name, dbn in (("The bound after greedy training", greedy), ("The bound after up-down", tuned)):
        rows, stack = dbn.rows(held_out), dbn.stack()  # as `log_likelihood`, with one log Z for both columns
        log_z = log_partition(dbn.rbms[-1], effort, data=stack.top_rows(rows), progress=False)
        yield name, *(cell(stack.bound(rows, log_z, samples)) for samples in (1, 100))


def draw_grid(dbn, name):
    pyro.set_rng_seed(0)
    images = sample(dbn, GRID[0] * GRID[1], sweeps=10_000, progress=False)
    sheet = images.view(*GRID, 28, 28).transpose(1, 2).reshape(28 * GRID[0], -1)
    plt.imsave(PICTURES / name, sheet.repeat_interleave(2, 0).repeat_interleave(2, 1), cmap="binary")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--split", choices=["valid", "test"], default="test")
    arguments.add_argument("--widths", type=int, nargs="+", choices=RECIPES, default=list(RECIPES))
    options = arguments.parse_args()
    data = binarized_mnist(options.data)
    for width in options.widths:
        first, greedy, tuned = models(width, data["train"])
        header = [f"784-{width}-{RECIPES[width].top}", "1 sample a row", "100 samples a row"]
        table(
            header, scores(first, greedy, tuned, data[options.split], AIS(max_sweeps=RECIPES[width].sweeps))
        )
        draw_grid(tuned, f"dbn_{width}_samples.png")


if __name__ == "__main__":
    main()
