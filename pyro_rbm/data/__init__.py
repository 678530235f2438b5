"""Data as users hold it, turned into tensors."""
