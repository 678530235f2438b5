"""Series that are computed from the draws of sites, rather than inside a back end."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._util.memory import require_memory
from .sampler import Site

Functions = Mapping[str, Callable[[dict[str, Tensor]], Tensor]]
_EVALUATED = 2**22  # numbers that a user's function gets at once
_COPIES = 4  # of the series that the convergence test holds at once
_FEW = 4  # a site with no more numbers than this is its own series


def site_series(sites: dict[str, Tensor]) -> dict[str, Tensor]:
    """Series for a model that is not one RBM: each number of a small site, or a mean and a contrast.

    The contrast has fixed, arbitrary weights. It tells apart modes that have the same energy and mean.
    """
    series = {}
    for name, values in sites.items():
        flat = values.reshape(*values.shape[:2], -1).to(torch.promote_types(values.dtype, torch.float32))
        if flat.shape[2] > _FEW:
            weights = torch.randn(flat.shape[2], generator=torch.Generator().manual_seed(0), device="cpu")
            series[f"{name}_mean"] = flat.mean(2)
            series[f"{name}_contrast"] = flat @ (weights - weights.mean()).to(flat)
        else:
            series |= {f"{name}_{k}" if values.ndim > 2 else name: x for k, x in enumerate(flat.unbind(2))}
    return series


def evaluated(functions: Functions, draws: dict[str, Tensor], sites: dict[str, Site]) -> dict[str, Tensor]:
    """Users' functions of the sites, each with shape (chain, draw)."""
    chains, count = next(iter(draws.values())).shape[:2]
    stride = max(_EVALUATED // sum(values[0].numel() for values in draws.values()), 1)
    parts: dict[str, list[Tensor]] = {name: [] for name in functions}
    for first in range(0, chains, stride):
        flat = {
            name: x[first : first + stride].to(sites[name].dtype, copy=True).flatten(0, 1)
            for name, x in draws.items()
        }
        some = next(iter(flat.values()))
        for name, function in functions.items():
            with torch.no_grad():
                result = torch.as_tensor(function(flat), device=some.device)
            if result.shape != (len(some),):
                raise ValueError(
                    f"The series {name!r} returned shape {tuple(result.shape)} for {len(some)} draws. It "
                    "gets a dict of sites, of shape (draws, ...), and must return one number for each draw."
                )
            parts[name].append(result.detach() if result.is_floating_point() else result.float())
    return {name: torch.cat(results).view(chains, count) for name, results in parts.items()}


def merged(series: dict[str, Tensor], more: dict[str, Tensor]) -> dict[str, Tensor]:
    """Recorded series with a user's, which may not take their names."""
    if taken := sorted(series.keys() & more.keys()):
        raise ValueError(f"There is already a series called {taken[0]!r}. Give yours another name.")
    return series | more


def stacked(series: dict[str, Tensor]) -> Tensor:
    """(chain, draw, series), in at least single precision."""
    size = _COPIES * sum(x.numel() * x.element_size() for x in series.values())
    device = next(iter(series.values())).device
    require_memory(
        size, device, "Testing these series", "Thin with the kernel's sweeps=, or use fewer chains."
    )
    values = torch.stack(list(series.values()), -1)
    return values if values.dtype == torch.float64 else values.float()
