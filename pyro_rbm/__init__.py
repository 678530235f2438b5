"""Restricted Boltzmann machines and deep belief nets as first-class Pyro models."""

from importlib import import_module
from types import ModuleType

from . import datasets, plots
from ._util.distributed import local
from .api import fit, gibbs, log_likelihood, log_partition, pseudo_log_likelihood, sample
from .backends import use_backend
from .diagnostics.bridge import to_arviz
from .diagnostics.compare import compare
from .diagnostics.comparison import Comparison
from .diagnostics.coupling import CouplingBound, coupling_bound
from .diagnostics.diagnose import diagnose
from .diagnostics.report import Report
from .diagnostics.rhat import nested_rhat
from .diagnostics.transition_matrix import ExactMixing, exact_mixing
from .layers import BernoulliLayer, CategoricalLayer, GaussianLayer, Layer, MixedLayer, SpinLayer
from .mcmc.gibbs_kernel import BlockGibbs
from .mcmc.gibbs_nuts import GibbsNUTS
from .mcmc.tempering_kernel import ParallelTempering
from .mcmc.vectorized import VectorizedMCMC
from .models.dbn import DBN
from .models.distribution import RBMDistribution
from .models.rbm import RBM
from .models.storage import load, save
from .partition.ais import AIS
from .partition.estimate import Estimate
from .predict import classify, impute
from .sampling.burn_in import NotConvergedError
from .tracing.evidence import evidence
from .training.dbn.classifier import ClassifierOptions, fit_classifier
from .training.dbn.up_down import up_down
from .training.exact_optimizers import fit_exact
from .training.history import History
from .training.negative import CD, PCD, Equilibrium, Redrawn, Tempered
from .training.options import FitOptions
from .training.svi.loss import ContrastiveDivergence

__all__ = [
    "AIS",
    "BernoulliLayer",
    "BlockGibbs",
    "CD",
    "CategoricalLayer",
    "ClassifierOptions",
    "Comparison",
    "ContrastiveDivergence",
    "CouplingBound",
    "DBN",
    "Equilibrium",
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
    "compare",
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
