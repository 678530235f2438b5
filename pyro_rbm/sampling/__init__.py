"""What is built on the sweep: starts, annealing, tempering, burn-in and independent draws."""
