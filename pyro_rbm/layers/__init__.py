"""Unit families. A layer is a vector of units that are independent given their field."""

from .base import Layer
from .binary import BernoulliLayer, SpinLayer
from .categorical import CategoricalLayer
from .convert import LayerLike, as_layer
from .gaussian import GaussianLayer
from .mixed import MixedLayer

__all__ = [
    "BernoulliLayer",
    "CategoricalLayer",
    "GaussianLayer",
    "Layer",
    "LayerLike",
    "MixedLayer",
    "SpinLayer",
    "as_layer",
]
