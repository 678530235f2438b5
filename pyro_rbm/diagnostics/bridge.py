"""The one place that imports ArviZ. It serves version 0.23 and version 1."""

import math
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.modes import ordinary_torch
from ..mcmc.result import Group, MCMCResult
from ..mcmc.site_series import Functions
from ..sampling.convergence import FEWEST_DRAWS
from .runs import run_of

_RANKED = 2**18  # draws of one series that ArviZ sorts
_SMALL = 100  # category numbers that leave room in a signed byte for a histogram's edges
_STAT_DIMENSIONS = {"swap_rate": ["rung_pair"], "beta": ["rung"]}


@cache
def _arviz() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces version 1, which is handled here
        import arviz
    return arviz


def _is_legacy() -> bool:
    return _arviz().__version__.startswith("0.")


def _array(values: Tensor) -> np.ndarray:
    return (values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).cpu().numpy()


def _dataset(run: MCMCResult, variables: dict[str, Group], start: int, stop: int, compact: bool) -> Any:
    import xarray

    arrays, coordinates = {}, {"chain": np.arange(run.chains), "draw": np.arange(stop - start)}
    for name, group in variables.items():
        if run.first(group, name) > start:
            continue
        values, label = _array(run.joined(group, name, start, stop, compact)), name.replace("/", "_")
        if values.dtype == np.uint8:  # some of ArviZ's plots refuse unsigned numbers
            values = values.view(np.int8) if values.max() < _SMALL else values.astype(np.int16)
        dimensions = [f"{label}_dim_{axis}" for axis in range(values.ndim - 2)]
        if group == "stats":
            dimensions = _STAT_DIMENSIONS.get(name, dimensions)
        coordinates |= {dimension: np.arange(size) for dimension, size in zip(dimensions, values.shape[2:])}
        if group == "sites" and (units := run.sites[name].units):
            coordinates[dimensions[-1]] = np.array([str(unit) for unit in units])
        arrays[label] = (("chain", "draw", *dimensions), values)
    attributes = {"inference_library": "pyro_rbm", "sweeps_per_draw": run.sweeps}
    return xarray.Dataset(arrays, coordinates, attributes | {"sample_dims": ["chain", "draw"]})


@ordinary_torch(default_device=True)
def to_arviz(mcmc: Any, *, series: Functions | None = None, compact: bool = False) -> Any:
    """The draws in the installed ArviZ's container: `InferenceData` in 0.23, and a `DataTree` in 1.x.

    | Group | Holds, with dimensions (chain, draw, ...) |
    | --- | --- |
    | `posterior` | the kept sites, and the series: `free_energy`, `energy`, mean activities, projections |
    | `sample_stats` | the energies again, and the kernel's figures, such as `swap_rate` and `round_trips` |
    | `warmup_posterior`, `warmup_sample_stats` | the same for a warm-up that was kept |
    | `constant_data` | `superchain`, which is equal for chains that shared a start |

    >>> from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC
    >>> mcmc = VectorizedMCMC(BlockGibbs(RBM(6, 4)), num_samples=50, num_chains=4)
    >>> mcmc.run()
    >>> to_arviz(mcmc).posterior["v"].shape
    (4, 50, 6)

    Args:
        mcmc: A `VectorizedMCMC` or a `pyro.infer.MCMC` that has been run.
        series: Further series by name, each a function from a dict of sites to one number for each draw.
        compact: Keep binary draws as signed bytes, in a quarter of the memory. Beware that arithmetic on them wraps.
    """
    import xarray

    run = run_of(mcmc, series)
    posterior: dict[str, Group] = dict.fromkeys(run.names("sites"), "sites")
    posterior |= {name: "series" for name in run.names("series") if name not in posterior}
    stats: dict[str, Group] = dict.fromkeys(run.names("stats"), "stats")
    stats |= {name: "series" for name in run.names("series") if name in ("energy", "free_energy")}
    groups = {
        prefix + group: _dataset(run, variables, start, stop, compact)
        for prefix, start, stop in (("", run.warmup, run.length), ("warmup_", 0, run.warmup))
        for group, variables in (("posterior", posterior), ("sample_stats", stats))
        if variables and stop > start
    }
    groups["constant_data"] = xarray.Dataset(
        {"superchain": ("chain", _array(run.superchains).copy())}, {"chain": np.arange(run.chains)}
    )
    return _arviz().InferenceData(**groups) if _is_legacy() else xarray.DataTree.from_dict(groups)


def rank_rhat(values: Tensor) -> float:
    """ArviZ's rank R-hat of a (chain, draw) series, or NaN. Of a very large run it sees evenly spaced chains."""
    some = _array(values[:: min(-(-values.numel() // _RANKED), max(len(values) // 16, 1))].double())
    too_few = len(some) < 2 or some.shape[1] < FEWEST_DRAWS
    if too_few or not np.isfinite(some).all() or some.min() == some.max():
        return math.nan
    with np.errstate(all="ignore"):
        return float(_arviz().rhat(some))


def plot_ranks(values: Tensor, axes: Any) -> None:
    """ArviZ's rank plot of a (chain, draw) series, on Matplotlib axes."""
    import xarray

    coordinates = {"chain": np.arange(len(values)), "draw": np.arange(values.shape[1])}
    data = xarray.Dataset({"series": (("chain", "draw"), _array(values.double()))}, coordinates)
    if _is_legacy():
        _arviz().plot_rank(data, ax=axes, show=False)
        return
    figure = xarray.Dataset({"figure": np.array(axes.figure, dtype=object)})
    panel = xarray.Dataset({"series": np.array(axes, dtype=object)})
    canvas = xarray.DataTree.from_dict({"/": figure, "plot": panel})
    collection = _arviz().PlotCollection(data, canvas, backend="matplotlib", aes={"color": ["chain"]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about ArviZ's own use of xarray
        _arviz().plot_rank(xarray.DataTree.from_dict({"posterior": data}), plot_collection=collection)
