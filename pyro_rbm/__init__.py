"""Restricted Boltzmann machines and deep belief nets as first-class Pyro models."""

from importlib import import_module
from types import ModuleType

from . import datasets, plots
from .api import fit, gibbs, log_likelihood, log_partition, pseudo_log_likelihood, sample
from .backends import use_backend
from .diagnostics.bridge import to_arviz
from .diagnostics.coupling import CouplingBound, coupling_bound
from .diagnostics.diagnose import diagnose
from .diagnostics.exact import ExactMixing, exact_mixing
from .diagnostics.report import Report
from .diagnostics.rhat import nested_rhat
from .distributed import local
from .distribution import RBMDistribution
from .infer.block_gibbs import BlockGibbs
from .infer.evidence import evidence
from .infer.gibbs_nuts import GibbsNUTS
from .infer.loss import ContrastiveDivergence
from .infer.parallel_tempering import ParallelTempering
from .infer.vectorized import VectorizedMCMC
from .layers import BernoulliLayer, CategoricalLayer, GaussianLayer, Layer, MixedLayer, SpinLayer
from .models.dbn import DBN
from .models.rbm import RBM
from .models.storage import load, save
from .partition.ais import AIS
from .partition.estimate import Estimate
from .predict import classify, impute
from .sampling.burn_in import NotConvergedError
from .training.classifier import ClassifierOptions, fit_classifier
from .training.exact import fit_exact
from .training.history import History
from .training.negative import CD, PCD, Redrawn, Tempered
from .training.options import FitOptions
from .training.up_down import up_down

__all__ = [
    "AIS",
    "BernoulliLayer",
    "BlockGibbs",
    "CD",
    "CategoricalLayer",
    "ClassifierOptions",
    "ContrastiveDivergence",
    "CouplingBound",
    "DBN",
    "Estimate",
    "ExactMixing",
    "FitOptions",
    "GaussianLayer",
    "GibbsNUTS",
    "History",
    "Layer",
    "MixedLayer",
    "NotConvergedError",
    "PCD",
    "ParallelTempering",
    "RBM",
    "RBMDistribution",
    "Redrawn",
    "Report",
    "SpinLayer",
    "Tempered",
    "VectorizedMCMC",
    "classify",
    "coupling_bound",
    "datasets",
    "diagnose",
    "evidence",
    "exact_mixing",
    "fit",
    "fit_classifier",
    "fit_exact",
    "gibbs",
    "impute",
    "load",
    "local",
    "log_likelihood",
    "log_partition",
    "nested_rhat",
    "plots",
    "pseudo_log_likelihood",
    "sample",
    "save",
    "to_arviz",
    "up_down",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    if name == "estimators":  # its classes derive from scikit-learn's, which is slow to import
        return import_module(".estimators", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
