"""Metropolis-within-Gibbs, for models whose posterior is not one RBM.

The latent sites are cut into `blocks`, and `posterior` gives the log `density` and its gradient in each. A sweep of
the `chains` offers every block a move from `proposals` (`discrete` or `gaussian`), and accepts or rejects it.
`scheme` sets all this up for a kernel.
"""
