"""Ground truth for tiny DBNs, by enumeration in NumPy."""

import numpy as np
import torch
from oracle import Truth, random_rbm
from scipy.special import logsumexp

from pyro_rbm import DBN, RBM


def random_dbn(bottom="bernoulli", hidden=(3, 2, 3), untied=False, spread=1.0, **options):
    sizes = [bottom, *hidden]
    rbms = [random_rbm(*pair, spread, seed) for seed, pair in enumerate(zip(sizes, hidden))]
    dbn = DBN.from_rbms(rbms, **options)
    if untied:
        generator = torch.Generator().manual_seed(9)
        for name, weight in dbn.untie().named_parameters():
            if "recognition" in name:
                weight.data += 0.4 * torch.randn(weight.shape, generator=generator)
    return dbn


def _recognition(dbn, depth):
    rbm = RBM.from_machine(dbn.rbms[depth].machine())
    if not dbn.tied:
        rbm.weight.data.copy_(dbn.state_dict()[f"recognition_weight_{depth}"])
    return Truth(rbm)


class DeepTruth:
    """`states[i]` and `marginals[i]` describe layer i. `log_prob` and `elbo` line up with `states[0]`."""

    def __init__(self, dbn):
        *below, top = (Truth(rbm) for rbm in dbn.rbms)
        self.states = [truth.v for truth in (*below, top)] + [top.h]
        self.marginals = [top.p_v, top.p_h]
        self.log_prob = self.elbo = top.log_prob
        self.down, self.up = [], []
        for depth, truth in reversed(list(enumerate(below))):
            recognition = _recognition(dbn, depth)
            up = recognition.joint / recognition.p_v[:, None]
            log_down = -truth.energy - truth.log_partition - np.log(truth.p_h)  # a density if v is Gaussian
            self.elbo = (up * (log_down + self.elbo - np.log(up))).sum(1)
            self.log_prob = logsumexp(log_down + self.log_prob, axis=1)
            self.down, self.up = [truth.joint / truth.p_h, *self.down], [up, *self.up]
            self.marginals.insert(0, self.down[0] @ self.marginals[0])

    def draws(self, count, seed=0):
        """Visible rows, and their state numbers."""
        p = self.marginals[0]
        index = np.random.default_rng(seed).choice(len(p), count, p=p / p.sum())
        return torch.tensor(self.states[0][index]).float(), index
