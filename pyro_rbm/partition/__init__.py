"""The log partition function, by enumeration or by annealing."""
