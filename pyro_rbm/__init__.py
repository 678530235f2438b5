"""Restricted Boltzmann machines and deep belief nets as first-class Pyro models."""

from importlib import import_module
from typing import Any

_HOMES = {
    "layers": "Layer BernoulliLayer SpinLayer GaussianLayer CategoricalLayer MixedLayer",
    "distribution": "RBMDistribution",
    "models.rbm": "RBM",
    "models.dbn": "DBN",
    "models.storage": "save load",
    "backends": "use_backend",
    "partition.ais": "AIS",
    "partition.estimate": "Estimate",
    "api": "gibbs sample log_partition log_likelihood pseudo_log_likelihood fit",
    "predict": "impute classify",
    "training.options": "FitOptions",
    "diagnostics.report": "Report",
    "diagnostics.rhat": "nested_rhat",
    "diagnostics.exact": "exact_mixing ExactMixing",
    "diagnostics.coupling": "coupling_bound CouplingBound",
    "sampling.burn_in": "NotConvergedError",
    "training.negative": "CD PCD Tempered Redrawn",
    "distributed": "local",
    "training.exact": "fit_exact",
    "training.history": "History",
    "training.up_down": "up_down",
    "training.classifier": "fit_classifier ClassifierOptions",
    "infer.block_gibbs": "BlockGibbs",
    "infer.gibbs_nuts": "GibbsNUTS",
    "infer.evidence": "evidence",
    "infer.loss": "ContrastiveDivergence",
    "infer.vectorized": "VectorizedMCMC",
    "infer.parallel_tempering": "ParallelTempering",
    "diagnostics.bridge": "to_arviz",
    "diagnostics.diagnose": "diagnose",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(name)
