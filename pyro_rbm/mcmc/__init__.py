"""The three MCMC kernels, and the driver that runs many chains at once.

A kernel traces its model and builds a `Sampler`: `machine_sampler` if the posterior is one RBM (see `target`), and
otherwise a `stepwise` one that runs `metropolis`, with `ancestral` sites drawn below either. `kernel` serves Pyro's own
drivers from a sampler, and `vectorized` is our driver, which keeps its draws in a `result`.
"""
