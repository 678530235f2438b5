"""Nested R-hat as ArviZ 1 computes it, for users of either version."""

import math
from typing import Any

import numpy as np
import torch

from .._util.modes import ordinary_torch
from ..sampling.convergence import FEWEST_DRAWS, nested


def _normal_scores(values: np.ndarray) -> np.ndarray:
    from scipy import special, stats

    return special.ndtri((stats.rankdata(values).reshape(values.shape) - 3 / 8) / (values.size + 1 / 4))


@ordinary_torch()
def nested_rhat(draws: Any, superchains: Any, rank: bool = True) -> float:
    r"""Nested $\hat R$ (Margossian et al. 2024), which judges many short chains.

    $$\hat R_\nu = \sqrt{1 + B / W}$$

    $B$ is the variance of the superchains' means, and $W$ the variance within a superchain. It means
    something only if the chains of a superchain began at the same point, as those of `VectorizedMCMC` do.

    >>> import torch
    >>> nested_rhat(torch.randn(512, 4), torch.arange(512) // 64) < 1.01
    True

    Args:
        draws: One series, with shape (chain, draw).
        superchains: (chain,) labels, as in `to_arviz(mcmc).constant_data["superchain"]`.
        rank: Split the chains and rank-normalise, and take the worse of the bulk and the tails.

    Returns:
        NaN if the series is constant or not finite.
    """
    values, labels = (
        x.detach().cpu().numpy() if torch.is_tensor(x) else np.asarray(x) for x in (draws, superchains)
    )
    if values.ndim != 2 or labels.shape != values.shape[:1]:
        raise ValueError(
            f"draws must be (chain, draw) and superchains (chain,), not {values.shape} and {labels.shape}."
        )
    numbers = np.unique(labels, return_inverse=True)[1]
    if not numbers.any() or values.shape[1] < (FEWEST_DRAWS if rank else 1):
        raise ValueError(f"Nested R-hat needs two superchains, and {FEWEST_DRAWS} draws unless rank=False.")
    forms = [values.astype(float)]
    if not np.isfinite(forms[0]).all():
        return math.nan
    if rank:
        half = values.shape[1] // 2
        split, numbers = np.vstack([forms[0][:, :half], forms[0][:, -half:]]), np.tile(numbers, 2)
        forms = [_normal_scores(split), _normal_scores(abs(split - np.median(split)))]
    return max(
        float(nested(torch.from_numpy(form)[..., None], torch.from_numpy(numbers)).rhat) for form in forms
    )
