"""Ground truth for small RBMs, in NumPy and float64. It shares no mathematics with the package."""

import itertools

import numpy as np
import torch
from scipy import stats
from scipy.special import logsumexp

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, GaussianLayer, SpinLayer

SIGNIFICANCE = 1e-4

FAMILIES = {
    "bernoulli": lambda: BernoulliLayer(3),
    "spin": lambda: SpinLayer(3),
    "categorical": lambda: CategoricalLayer(2, [3, 2]),
    "gaussian": lambda: GaussianLayer(2),
    "mixed": lambda: [BernoulliLayer(1), CategoricalLayer(1, 3), SpinLayer(1)],
    "table": lambda: [GaussianLayer(1), CategoricalLayer(1, 3)],
}


def random_rbm(visible, hidden, spread=1.0, seed=0, dtype=torch.float32, **options):
    """An RBM with normal parameters. A layer is a `FAMILIES` key, or anything that `RBM` takes."""
    layers = [FAMILIES[layer]() if isinstance(layer, str) else layer for layer in (visible, hidden)]
    rbm = RBM(*layers, **options).to(dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in rbm.named_parameters():
        size = spread if name == "weight" else 0.3 if "scale" in name else 0.5
        parameter.data.copy_(size * torch.randn(parameter.shape, generator=generator))
    if all(
        any(isinstance(part, GaussianLayer) for part in layer.parts) for layer in (rbm.visible, rbm.hidden)
    ):
        rbm.weight.data *= 0.6 / torch.linalg.matrix_norm(rbm.weight.data, 2)
    return rbm


def as_numpy(tensor):
    return torch.as_tensor(tensor).detach().cpu().double().numpy()


def _unit_options(layer, points):
    """For each unit, a list of (value, statistic, energy, log of the measure). Gaussian units lie on a grid."""
    for part in layer.parts:
        bias, row = as_numpy(part.bias), 0
        for unit in range(part.size):
            if isinstance(part, GaussianLayer):
                scale = float(np.exp(as_numpy(part.parameters["log_scale"])[unit]))
                grid, step = np.linspace(-14, 14, points, retstep=True)
                yield [
                    (bias[unit] + scale * z, [bias[unit] / scale + z], z * z / 2, np.log(step * scale))
                    for z in grid
                ]
            elif isinstance(part, CategoricalLayer):
                count = part.levels[unit]
                yield [(k, list(np.eye(count)[k]), -bias[row + k], 0.0) for k in range(count)]
                row += count
            else:
                yield [
                    (x, [x], -bias[unit] * x, 0.0)
                    for x in ((-1, 1) if isinstance(part, SpinLayer) else (0, 1))
                ]


def _layer_table(layer, points):
    states = list(itertools.product(*_unit_options(layer, points)))
    values = np.array([[unit[0] for unit in state] for state in states], float)
    statistics = np.array([[t for unit in state for t in unit[1]] for state in states], float)
    energy, measure = (np.array([sum(unit[i] for unit in state) for state in states]) for i in (2, 3))
    return values, statistics, energy, measure


class Truth:
    """Every (v, h) of an RBM: `v` and `h` list the states, and `joint` is their (v, h) probability table."""

    def __init__(self, rbm, points=41):
        self.v, t_v, energy_v, measure_v = _layer_table(rbm.visible, points)
        self.h, t_h, energy_h, measure_h = _layer_table(rbm.hidden, points)
        self.energy = energy_v[:, None] + energy_h - t_v @ as_numpy(rbm.weight) @ t_h.T
        self.free_energy = -rbm.temperature * logsumexp(-self.energy / rbm.temperature + measure_h, axis=1)
        log_mass = -self.energy / rbm.temperature + measure_v[:, None] + measure_h
        self.log_partition = logsumexp(log_mass)
        self.log_prob = -self.free_energy / rbm.temperature - self.log_partition
        self.joint = np.exp(log_mass - self.log_partition)
        self.p_v, self.p_h = self.joint.sum(1), self.joint.sum(0)

    def transition(self):
        """(v, v') probabilities of one sweep."""
        return (self.joint / self.p_v[:, None]) @ (self.joint / self.p_h).T


def state_index(draws, states):
    """The row of `states` that equals each draw."""
    number = {tuple(state): i for i, state in enumerate(states)}
    distinct, which = np.unique(as_numpy(draws).reshape(-1, states.shape[1]), axis=0, return_inverse=True)
    return np.array([number[tuple(row)] for row in distinct])[which.ravel()]


def chi_square(index, probabilities):
    """The p-value of independent draws of a state number. States expected under 5 times are pooled."""
    seen = np.bincount(index, minlength=len(probabilities))
    expected = probabilities / probabilities.sum() * len(index)
    if seen[expected == 0].any():
        return 0.0
    order = np.argsort(expected)
    pooled = max(np.searchsorted(np.cumsum(expected[order]), 5) + 1, np.sum(expected < 5))
    seen, expected = (np.append(x[order][:pooled].sum(), x[order][pooled:]) for x in (seen, expected))
    return stats.chisquare(seen, expected).pvalue if len(seen) > 1 else 1.0


def p_value(draws, states, probabilities):
    """The chi-square p-value of independent draws of a discrete layer."""
    return chi_square(state_index(draws, states), probabilities)
