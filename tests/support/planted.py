"""Large or hard models whose answers are known by construction."""

import math

import torch

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, GaussianLayer


def side_by_side(pieces):
    """An RBM made of independent small ones, whose log Z is the sum of theirs."""
    biases = (
        torch.cat([getattr(piece, name) for piece in pieces]) for name in ("visible_bias", "hidden_bias")
    )
    return RBM.from_weights(torch.block_diag(*(piece.weight for piece in pieces)), *biases)


def two_modes(visible, hidden, strength, tilt, seed):
    """A pattern and its opposite, far apart. `tilt` is roughly the log odds between them."""
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randn(n, generator=generator).sign() for n in (visible, hidden))
    weight = strength * torch.outer(a, b) + 0.1 * torch.randn(visible, hidden, generator=generator)
    return RBM.from_weights(weight, -weight.sum(1) / 2 + tilt * a / visible, -weight.sum(0) / 2)


class Mixture:
    """Independent units around each of several random patterns."""

    def __init__(self, family, units, shares):
        self.shares, shape = torch.tensor(shares), (len(shares), units)
        if family == "binary":
            self.layer, self.fields = BernoulliLayer(units), 3.5 * (torch.randint(2, shape) - 0.5)
        elif family == "categorical":
            self.layer = CategoricalLayer(units, 3)
            self.fields = 2.5 * self.layer.statistic(torch.randint(3, shape))
        else:
            self.layer, self.fields = GaussianLayer(units), 10 * torch.randn(shape)

    def draw(self, count):
        return self.layer.draw(self.fields[torch.multinomial(self.shares, count, replacement=True)])

    def log_probs(self, v):
        own = self.layer.statistic(v) @ self.fields.T - self.layer.log_normalizer(self.fields)
        return own - self.layer.energy(v)[:, None]

    def log_likelihood(self, v):
        return (self.log_probs(v) + self.shares.log()).logsumexp(1).mean().item()

    def distance(self, v):
        counts = torch.bincount(self.log_probs(v).argmax(1), minlength=len(self.shares))
        return (counts / len(v) - self.shares).abs().sum().item() / 2


def switches(log_odds, units=40, spare=30):
    """A large model with a mode for each setting of some switches, which are independent and on at these odds.

    Switch k turns on its own `units` visible units. The `spare` hidden units are uncoupled.
    """
    pieces = [
        RBM.from_weights(torch.full((units, 1), 6.0), torch.full((units,), -3.0), [odds - 3.0 * units])
        for odds in log_odds
    ]
    log_partition = sum(units * math.log1p(math.exp(-3)) + math.log1p(math.exp(odds)) for odds in log_odds)
    rest = RBM.from_weights(torch.zeros(1, spare), [0.0], torch.zeros(spare))
    return side_by_side([*pieces, rest]), log_partition + (1 + spare) * math.log(2)
