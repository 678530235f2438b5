"""Block Gibbs with a Metropolis correction, for models whose posterior is not one RBM."""
