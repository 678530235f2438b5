"""Models and shortcuts for the tests of sampling and diagnostics."""

import math

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC, layers


def two_modes(coupling, visible=6, hidden=4, tilt=0.0):
    """All off and all on, equally likely but for `tilt`. A coupling of 1.5 mixes slowly, and 6 never does."""
    weight = torch.full((visible, hidden), float(coupling))
    return RBM.from_weights(weight, tilt - weight.sum(1) / 2, -weight.sum(0) / 2)


def finished(model, draws=100, warmup=100, chains=64, **options):
    kernel = model if isinstance(model, MCMCKernel) else BlockGibbs(model)
    mcmc = VectorizedMCMC(kernel, draws, warmup, num_chains=chains, disable_progbar=True, **options)
    mcmc.run()
    return mcmc


def autoregressive(chains, draws, rho, start=None):
    """(chain, draw, 1) of a unit-variance AR(1) process, stationary unless it has a `start`."""
    x, steps = torch.randn(chains) if start is None else start, []
    for _ in range(draws):
        x = rho * x + (1 - rho**2) ** 0.5 * torch.randn(chains)
        steps.append(x)
    return torch.stack(steps, 1)[..., None]


def narrow_mode(family="bernoulli", size=200, switches=1, mass=0.9, others=0, strength=2.0):
    """An RBM whose first `switches` hidden units switch on a pattern together, with probability `mass`.

    `others` further hidden units have weak weights. The mass is exact, by a sum over every h.
    """
    arguments = (size, 4) if family == "categorical" else (size,)
    layer = getattr(layers, f"{family.capitalize()}Layer")(*arguments).map(torch.Tensor.double)
    pattern = strength * torch.randn(layer.width, 1).sign().double() / switches
    weight = torch.cat([pattern.expand(-1, switches), torch.randn(layer.width, others) / size**0.5], 1)
    h = ((torch.arange(2 ** weight.shape[1])[:, None] >> torch.arange(weight.shape[1])) & 1).double()
    bias = torch.cat([torch.zeros(switches), -(layer.mean(pattern.T * switches / 2) @ weight)[0, switches:]])
    log_mass, on = layer.log_normalizer(h @ weight.T) + h @ bias, h[:, :switches].sum(1)
    odds = log_mass[on == switches].logsumexp(0) - log_mass[on == 0].logsumexp(0)
    bias[:switches] = (math.log(mass / (1 - mass)) - odds) / switches
    rbm = RBM(layer, weight.shape[1]).float()
    rbm.weight.data, rbm.hidden_bias.data = weight.float(), bias.float()
    return rbm
