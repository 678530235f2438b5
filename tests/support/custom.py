"""Unit families as a user would write them, outside the package."""

import pyro.distributions as dist
import torch
from torch.nn.functional import softplus

from pyro_rbm import Layer


class PoissonLayer(Layer):
    def conditional(self, field):
        return dist.Poisson((self.bias + field).exp()).to_event(1)

    def log_normalizer(self, field):
        return (self.bias + field).exp().sum(-1)

    def energy(self, x):
        return ((x + 1).lgamma() - self.bias * x).sum(-1)


class BinomialLayer(Layer):
    def __init__(self, size, trials=2):
        super().__init__(size)
        self.trials, self.levels = trials, (trials + 1,) * size

    def conditional(self, field):
        return dist.Binomial(self.trials, logits=self.bias + field).to_event(1)

    def log_normalizer(self, field):
        return self.trials * softplus(self.bias + field).sum(-1)

    def energy(self, x):
        ways = torch.tensor(self.trials + 1.0).lgamma() - (x + 1).lgamma() - (self.trials - x + 1).lgamma()
        return -(ways + self.bias * x).sum(-1)
