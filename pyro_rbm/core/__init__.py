"""An RBM on plain tensors: its weights, its energy, and the block Gibbs sweep."""
