"""From the weights of annealing runs in both directions to an interval for log Z."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..sampling.importance import OUTSIDE
from .estimate import Estimate

_SCATTERED = 3.0  # the spread of log weights beyond which their standard error means nothing
_ERRORS = 3.5  # standard errors on each side of the interval


def _robust_spread(log_weights: Tensor) -> float:
    """A standard deviation that ignores outliers."""
    return float(log_weights.quantile(0.75) - log_weights.quantile(0.25)) / 1.349


def _bennett(forward: Tensor, reverse: Tensor, low: float, high: float) -> float:
    """The log Z in [low, high] at which the two directions are nearest to balance (Bennett 1976)."""
    from scipy.optimize import brentq

    def excess(log_z: float) -> float:
        return float((forward - log_z).sigmoid().mean() - (log_z - reverse).sigmoid().mean())

    return low if excess(low) <= 0 else high if excess(high) >= 0 else brentq(excess, low, high)


def _chance(count: int, spread: float) -> float:
    """How far above log Z the highest of so many reverse runs lies, if all start in equilibrium."""
    return spread**2 / 2 + math.sqrt(2 * math.log(count)) * spread


def stand_out(forward: Tensor, reverse: Tensor) -> Tensor:
    """Which reverse runs lie higher above the forward runs' estimate than chance explains."""
    spread = min(_robust_spread(forward), _robust_spread(reverse))
    return reverse > forward.logsumexp(0) - math.log(len(forward)) + _chance(len(forward), spread) + 0.5


def bracket(forward: Tensor, reverse: Tensor, apart: Tensor) -> Estimate:
    """An interval from each run's own estimate of log Z.

    The forward weights are unbiased for Z, so their mean gives the lower end whatever they miss. A reverse
    run overestimates log Z on average if it starts in equilibrium, and one that starts in a heavy mode that
    the forward runs missed says so by an estimate far above the rest. The upper end honours both, and reverse
    runs that start in a negligible mode cannot pull the interval down.

    Where `apart` is finite, it is the log mass of that run's own mode, which was weighed apart. If that is
    clearly above the rest it raises the upper end, and otherwise the mode counts for its share of the starts.
    """
    count, reverse = len(forward), reverse[apart == -math.inf]
    ais = float(forward.logsumexp(0)) - math.log(count)
    error = float((forward.softmax(0) * count).std()) / math.sqrt(count)
    spread = min(_robust_spread(forward), _robust_spread(reverse))
    typical = float(reverse.clamp(min=ais - 3 * spread).mean()) + _ERRORS * spread / math.sqrt(count)
    outlier = float(reverse.max()) - _chance(count, spread)
    # A few runs that outweigh the rest by far are only the best of many traps, and a better one is as far again.
    scatter = _robust_spread(forward[forward > forward.max() + OUTSIDE / 2])
    if scatter > _SCATTERED and forward.softmax(0).square().sum() * count > 4:
        outlier = max(outlier, ais + 3 * scatter)
    rounding = 1e-6 * (1 + abs(ais))
    lower, upper = ais - _ERRORS * error - rounding, max(ais + _ERRORS * error, typical, outlier) + rounding
    value = _bennett(forward, reverse, ais - error, upper)
    heavier = float(apart.max()) if apart.max() > ais + 1 + spread else -math.inf
    upper = float(np.logaddexp(upper + math.log(count / len(reverse)), heavier))
    return Estimate(value, lower, upper, exact=False, forward=ais, reverse=float(reverse.mean()))


def combined(parts: Sequence[Estimate]) -> Estimate:
    """The estimate of a sum, from those of the logs of its terms."""
    table = torch.tensor(
        [[p.value, p.lower, p.upper, p.forward, p.reverse] for p in parts], dtype=torch.float64
    )
    value, lower, upper, forward, reverse = table.logsumexp(0).tolist()
    return Estimate(value, lower, upper, exact=False, forward=forward, reverse=reverse)
