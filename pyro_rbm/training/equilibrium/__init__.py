"""The default way to train: natural gradients, and chains whose modes are weighed by annealing."""
