"""Reference values, annealing on the published model, and the likelihood of models that `fit` trains."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyro
import torch

from pyro_rbm import (
    PCD,
    RBM,
    GaussianLayer,
    Redrawn,
    datasets,
    fit,
    log_likelihood,
    log_partition,
    plots,
    sample,
)

from .common import PICTURES, binarized_mnist, haplotypes, parser, published, table, timed

Rows = Iterator[list[object]]


def trained(visible: object, hidden: int, data: object, seed: int = 0, **options: object) -> RBM:
    pyro.set_rng_seed(seed)
    rbm = RBM(visible, hidden)
    fit(rbm, data, progress=False, **options)
    return rbm


def references(folder: Path) -> Rows:
    test, small = binarized_mnist(folder)["test"], published(folder, "pylearn2_mnistvh", torch.float64)
    yield ["784×15 model, log Z", "215.138406", log_partition(small)]
    yield ["784×15 model, test log-likelihood", "-172.5736", log_likelihood(small, test)]
    large = published(folder, dtype=torch.float64)
    yield ["784×500 model, mean −F on the test rows", "364.9423", f"{-large.free_energy(test).mean():.6f}"]


def annealing(folder: Path) -> Rows:
    pyro.set_rng_seed(0)
    z, time = timed(lambda: log_partition(published(folder), progress=False))
    yield [
        "default `log_partition`, published 784×500",
        "451.28 ± 0.5, under 2 wide, under 180 s",
        f"{z} in {time:.0f} s",
    ]


def small_mnist(folder: Path) -> Rows:
    mnist = datasets.mnist(folder / "mnist")
    train, test = mnist.train_images > 0.5, mnist.test_images > 0.5
    for name, flip in (("thresholded MNIST", False), ("the same, inverted", True)):
        yield [
            f"Redrawn, 784×16, {name}",
            "-137",
            log_likelihood(trained(784, 16, train ^ flip, method=Redrawn()), test ^ flip),
        ]


def clustered(folder: Path) -> Rows:
    data = haplotypes(folder)
    for method in (PCD(10), PCD(10, restart=0.002), Redrawn()):
        yield [
            f"805 SNPs, 20 hidden, `{method}`",
            "",
            log_likelihood(trained(805, 20, data, method=method), data),
        ]


def coverage(folder: Path) -> Rows:
    """Random models of 30×10, and as many with two far-apart modes. Every other one is given data."""
    pyro.set_rng_seed(0)
    for name, planted in (("random", 0), ("two-mode", 1)):
        covered, widths = 0, []
        for index in range(60):
            a, b = torch.randn(30).sign(), torch.randn(10).sign()
            weight = (0.5 + index / 30) * (
                planted * torch.outer(a, b) + (1 - 0.9 * planted) * torch.randn(30, 10)
            )
            rbm = RBM.from_weights(weight, -weight.sum(1) / 2 + 0.2 * torch.randn(()) * a, -weight.sum(0) / 2)
            z = log_partition(rbm, "ais", data=sample(rbm, 300) if index % 2 else None, progress=False)
            covered += z.lower <= log_partition(rbm).value <= z.upper
            widths.append(z.width)
        yield [
            f"AIS intervals, {name} models",
            "",
            f"{covered} of 60 cover the truth; the widest is {max(widths):.2f}",
        ]


def faces(folder: Path) -> Rows:
    with np.load(folder / "faces/frey_faces.npz") as arrays:
        images = torch.tensor(arrays["X"]).float()
    # The frames are a video, so the held-out ones are whole stretches of it.
    held_out = torch.arange(len(images)) // 50 % 5 == 4
    train, test = images[~held_out], images[held_out]
    diagonal = torch.distributions.Normal(train.mean(0), train.std(0)).log_prob(test).sum(1).mean()
    rbm = trained(GaussianLayer(560), 24, train, method=Redrawn())
    yield [
        "Frey faces, raw, 24 hidden",
        f"above a diagonal Gaussian's {diagonal:.1f}",
        log_likelihood(rbm, test, progress=False),
    ]
    plots.samples(sample(rbm, 24), (28, 20), columns=12).savefig(PICTURES / "faces.png", dpi=90)


PARTS = {part.__name__: part for part in (references, annealing, small_mnist, clustered, coverage, faces)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", default=list(PARTS), choices=list(PARTS))
    chosen = arguments.parse_args()
    table(["Check", "Target", "Measured"], (row for name in chosen.only for row in PARTS[name](chosen.data)))
