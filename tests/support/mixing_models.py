"""Models and shortcuts for the tests of sampling and diagnostics."""

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC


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
