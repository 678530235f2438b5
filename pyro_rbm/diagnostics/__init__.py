"""The ArviZ bridge and the mixing report."""
