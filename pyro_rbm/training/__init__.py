"""Training loops and optimisers."""
