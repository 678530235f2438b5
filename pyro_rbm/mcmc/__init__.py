"""The three MCMC kernels, and the driver that runs many chains at once."""
