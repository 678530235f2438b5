"""Contrastive divergence as a loss for Pyro's SVI."""
