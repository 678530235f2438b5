"""Run kernels to independent draws, and score them against enumerated posteriors."""

import itertools

import numpy as np
import torch
from oracle import as_numpy, p_value
from scipy.special import softmax

from pyro_rbm import BlockGibbs


def bits(count):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=count)))


def run(model, *args, chains=3000, sweeps=25, kernel=BlockGibbs):
    """The kernel, and the last state of many chains, which are independent draws."""
    kernel = kernel(model)
    kernel.setup(sweeps, *args)
    sampler = kernel.sampler(kernel.starts(chains))
    sampler.advance(sweeps // 2, (), warmup=True)
    sampler.advance(sweeps - sweeps // 2, (), warmup=False)
    draws = sampler.advance(1, kernel.sites, warmup=False)
    kernel.stats = draws.stats
    return kernel, {name: values[:, 0].float() for name, values in draws.sites.items()}


def joined(draws, *names):
    return torch.cat([draws[name].reshape(len(draws[name]), -1) for name in names], 1)


def fit_of(draws, states, log_mass):
    """The chi-square p-value of draws of `states`, whose log mass is given up to a constant."""
    return p_value(draws, as_numpy(states), softmax(as_numpy(log_mass).ravel()))


def pairs(truth):
    """Every (v, h) of a `Truth`, in the order of its flattened tables."""
    return np.array([np.concatenate([v, h]) for v in truth.v for h in truth.h])


def z_score(draws, expected):
    """The largest error of the mean of independent draws, in standard errors."""
    draws = as_numpy(draws)
    return np.abs((draws.mean(0) - as_numpy(expected)) / (draws.std(0) / len(draws) ** 0.5)).max()
