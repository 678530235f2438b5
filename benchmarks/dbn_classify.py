"""MNIST test error of a 784-500-500-2000 network, pre-trained as a DBN and from a random start.

Each start's learning rate is chosen on the last 10,000 training images. The test images only score.
"""

import statistics

import pyro
import torch

from pyro_rbm import DBN, PCD, datasets, fit, fit_classifier

from .common import parser, table
from .dbn_common import cached

SIZES = [784, 500, 500, 2000]
TUNING_ROWS = 50_000
# labels: (epochs of a trial, epochs of a run, runs, learning rates to try)
BUDGETS = {
    60_000: (15, 80, 1, (3e-3, 6e-3)),
    1000: (40, 40, 3, (1e-3, 3e-3, 1e-2)),
    100: (200, 200, 3, (3e-4, 1e-3, 3e-3)),
}


def pretrain(images):
    dbn = DBN(SIZES)
    recipe = {"method": PCD(2, restart=0.02), "learning_rate": 5e-3, "weight_decay": 1e-4, "sparsity": 0.1}
    fit(dbn, images, feed="means", epochs=20, progress=False, **recipe)
    return dbn


def network(dbn, pretrained):
    net = dbn.to_classifier(10, dropout=0.1, input_dropout=0.25)
    if not pretrained:  # Glorot and Bengio's start for sigmoid units, with the fields centred
        for depth, linear in enumerate([x for x in net if isinstance(x, torch.nn.Linear)][:-1]):
            torch.nn.init.xavier_uniform_(linear.weight, gain=4)
            linear.bias.data = -linear.weight.data.sum(1) * (0.5 if depth else 0.13)
    return net


def some_labels(labels, count):
    """`count` labels, with as many of each class, from the rows that are not held out. The rest are -1."""
    if count >= len(labels):
        return labels
    order, kept = torch.randperm(TUNING_ROWS), torch.full_like(labels, -1)
    for digit in range(10):
        kept[order[labels[order] == digit][: count // 10]] = digit
    return kept


def error(net, training, scored, count, seed, **options):
    pyro.set_rng_seed(seed)
    images, labels = training
    options |= {"weight_decay": 0.01, "label_smoothing": 0.1, "bfloat16": True, "progress": False}
    fit_classifier(net, images, some_labels(labels, count), **options)
    with torch.no_grad():
        return 100 * (net(scored[0]).argmax(1) != scored[1]).double().mean().item()


def rows(dbn, mnist, counts):
    training, test = mnist[:2], mnist[2:]
    tuning, validation = [x[:TUNING_ROWS] for x in training], [x[TUNING_ROWS:] for x in training]
    for count in counts:
        trial, epochs, runs, rates = BUDGETS[count]
        for pretrained in (True, False):

            def run(seed, rate, epochs, *splits, pretrained=pretrained, count=count):
                pyro.set_rng_seed(seed)
                net = network(dbn, pretrained)
                return error(net, *splits, count, seed, learning_rate=rate, epochs=epochs)

            trials = {rate: run(0, rate, trial, tuning, validation) for rate in rates}
            best = min(trials, key=trials.get)
            errors = [run(seed, best, epochs, training, test) for seed in range(1, runs + 1)]
            yield (
                f"{count:,}",
                "DBN" if pretrained else "random",
                ", ".join(f"{rate:g}: {value:.2f}" for rate, value in trials.items()),
                ", ".join(f"{value:.2f}" for value in errors),
                f"{statistics.mean(errors):.2f}",
            )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--labels", type=int, nargs="*", choices=BUDGETS, default=list(BUDGETS))
    options = arguments.parse_args()
    mnist = datasets.mnist(options.data / "mnist")
    dbn = cached("dbn_grey", lambda: pretrain(mnist.train_images))
    header = ["Labels", "Start", "Validation error by learning rate, %", "Test error of each run, %", "Mean"]
    table(header, rows(dbn, mnist, options.labels))


if __name__ == "__main__":
    main()
