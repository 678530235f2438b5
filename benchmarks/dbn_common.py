"""What the DBN benchmarks share."""

from collections.abc import Callable

import pyro

from pyro_rbm import load, save

from .common import OUTPUT


def cached(name: str, train: Callable[[], object]):
    """The model `name` from the output folder, where it is put if it has to be trained."""
    path = OUTPUT / f"{name}.safetensors"
    if not path.exists():
        OUTPUT.mkdir(exist_ok=True)
        pyro.set_rng_seed(0)
        save(train(), path)
    return load(path)
