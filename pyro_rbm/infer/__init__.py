"""MCMC kernels, the many-chain driver and the SVI loss."""
