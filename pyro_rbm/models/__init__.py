"""The ready-made Pyro modules and their files."""
