"""Scripts that reproduce the figures in docs/. Run one with `python -m benchmarks.NAME DATA_FOLDER`."""
