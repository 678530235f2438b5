"""Estimators for scikit-learn's pipelines and searches."""

from .classifier import DBNClassifier
from .transformer import RBMTransformer

__all__ = ["DBNClassifier", "RBMTransformer"]
