"""Plumbing that the rest shares: progress bars, the memory check, random streams and ranks."""
