"""A test of whether a stretch of many chains has reached equilibrium.

Series have shape (chain, draw, series). Each check fails only on an effect that is both too large to ignore
and too large to be noise, so that neither very few nor very many chains raise false alarms.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

FEWEST_DRAWS = 4
FEWEST_EFFECTIVE = 100
NESTED_LIMIT = 1.01
_MEMORY_LIMIT = 0.15  # autocorrelation across the stretch that fails whether or not it is significant
_PERSISTENCE_LIMIT = 0.2  # correlation of chains' early and late means that fails if it is significant
_NEGLIGIBLE_MEMORY = 0.01  # share of the variance below which that correlation does no harm
_DRIFT_LIMIT = 0.05  # standard deviations
_FALSE_ALARM = 0.003  # of each check, over all its series
_MANY_CHAINS = 16  # from which the spread between chains is a usable measure of noise
_BLOCKS = 8  # an outlying chain must stand out in each; fewer would blame a passing visit to a rare mode
_SPECTRUM = 2**22  # numbers that enter the autocorrelation


def critical_value(series: int) -> float:
    """The normal deviate that one of so many series exceeds only by a false alarm."""
    return NormalDist().inv_cdf(1 - _FALSE_ALARM / (2 * max(series, 1)))


def standardized(series: Tensor) -> Tensor:
    """Each series at mean 0 and variance 1. One that varies only by rounding, or is not finite, becomes 0."""
    centred = series - series[0, 0]  # so that the sums lose nothing to a large mean
    centred -= centred.mean((0, 1))
    spread = centred.square().mean((0, 1)).sqrt()
    varies = spread > 16 * torch.finfo(series.dtype).eps * series[0, 0].abs()
    return centred.mul_(torch.where(varies, 1 / spread, 0)).nan_to_num_(0, 0, 0)


def autocorrelation(scores: Tensor) -> Tensor:
    """The autocorrelation of standardized series, with shape (lag, series).

    It is taken about the mean of all chains, not each chain's own, so that a stuck chain keeps it high.
    """
    draws = scores.shape[1]
    chains = scores[:: min(-(-scores.numel() // _SPECTRUM), max(len(scores) // _MANY_CHAINS, 1))]
    spectrum = torch.fft.rfft(chains.mT, 1 << (2 * draws - 1).bit_length())
    sums = torch.fft.irfft((spectrum.real.square() + spectrum.imag.square()).mean(0))[:, :draws].T
    covariance = sums / torch.arange(draws, 0, -1, device=scores.device)[:, None]
    return (covariance / covariance[0]).nan_to_num()


def correlation_times(scores: Tensor) -> tuple[Tensor, Tensor]:
    r"""In draws: the integrated time $1 + 2 \sum_k \rho_k$, and the relaxation time of the slow part.

    The sums run over Geyer's initial monotone sequence. The relaxation time is the mean lag under the weights
    $\rho_k$, which for $\rho_k = a e^{-k / \tau}$ is about $\tau$ however small $a$ is.
    """
    rho = autocorrelation(scores)
    pairs = rho[: len(rho) // 2 * 2].unflatten(0, (-1, 2)).sum(1).clamp(min=0).cummin(0).values
    integrated = (2 * pairs.sum(0) - 1).clamp(min=1)
    pairs[0] = (pairs[0] - 1).clamp(min=0)
    lags = 2 * torch.arange(len(pairs), device=scores.device)[:, None] + 0.5
    return integrated, (lags * pairs).sum(0) / pairs.sum(0).clamp(min=0.5)


def effective_sample_size(series: Tensor) -> Tensor:
    """The draws of each series over its integrated autocorrelation time, or NaN if it is constant or too short."""
    scores = standardized(series)
    if series.shape[1] < FEWEST_DRAWS:
        return torch.full_like(scores[0, 0], math.nan)
    return (series[..., 0].numel() / correlation_times(scores)[0]).where(scores.amax((0, 1)) > 0, math.nan)


class NestedRhat(NamedTuple):
    rhat: Tensor
    deviate: Tensor  # how far the superchains' means differ beyond noise, as a normal deviate


def nested(series: Tensor, superchains: Tensor) -> NestedRhat:
    r"""Nested $\hat R$ (Margossian et al. 2024), for chains numbered 0, 1, ... by their start."""
    means, superchains = series.mean(1).double(), superchains.to(series.device)
    sizes = torch.bincount(superchains)[:, None].to(means)

    def average(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, superchains, values) / sizes

    centres = average(means)
    scatter = average((means - centres[superchains]).square()) * sizes
    squares = (series - means[:, None].to(series)).square().sum(1).double()
    within = average(squares) / max(series.shape[1] - 1, 1)
    rhat = (1 + centres.var(0) / (scatter / (sizes - 1).clamp(min=1) + within).mean(0)).sqrt()

    # One-way analysis of variance, with Paulson's normal approximation to its F ratio.
    between, inside = len(sizes) - 1, max(len(means) - len(sizes), 1)
    ratio = (sizes * (centres - means.mean(0)).square()).sum(0) / between / (scatter.sum(0) / inside)
    root, a, b = ratio.clamp(max=1e30) ** (1 / 3), 2 / (9 * between), 2 / (9 * inside)
    return NestedRhat(rhat, ((1 - b) * root - (1 - a)) / (b * root.square() + a).sqrt())


def is_nested(superchains: Tensor) -> bool:
    """Whether there are several superchains, and some of them have several chains."""
    return 1 <= int(superchains.max()) < len(superchains) - 1


def _outlying(scores: Tensor) -> Tensor:
    """For each series, whether some chain stays further from the others than any of so many would by chance.

    The other checks average over chains, so one stuck chain fades from them as chains are added.
    """
    chains, draws, count = scores.shape
    blocks = torch.stack([block.mean(1) for block in scores.tensor_split(min(_BLOCKS, draws), 1)])
    limit = critical_value(chains * count) * blocks.square().mean((0, 1)).sqrt()
    return ((blocks.amin(0) > limit) | (blocks.amax(0) < -limit)).any(0)


class Findings(NamedTuple):
    """What the test measured. Every tensor has one entry for each series."""

    nested_rhat: Tensor  # NaN without superchains
    persistence: Tensor  # the correlation of chains' first and last quarters: near 1 if they sit apart at all
    drift: Tensor  # from the first quarter to the last half, in standard deviations
    time: Tensor  # the integrated autocorrelation time, in draws
    failures: dict[str, Tensor]  # for each check, the series that fail it

    @property
    def passed(self) -> bool:
        return not torch.stack(list(self.failures.values())).any()


def examine(series: Tensor, superchains: Tensor) -> Findings:
    """Test a stretch of at least `FEWEST_DRAWS` draws.

    | Check | Fails if |
    | --- | --- |
    | `finite` | a value is NaN or infinite |
    | `starts` | chains that share a start resemble each other: nested R-hat |
    | `memory` | where a chain ends depends on where it was at the stretch's beginning |
    | `outlier` | one chain stays far from the others throughout |
    | `drift` | the mean of all chains is moving |
    | `effective` | there are too few effective draws for the other checks to see anything |
    """
    chains, draws, count = series.shape
    scores, critical = standardized(series), critical_value(count)
    time, quarter = correlation_times(scores)[0], draws // 4
    first, last = scores[:, :quarter].mean(1), scores[:, -quarter:].mean(1)

    change = scores[:, -2 * quarter :].mean(1) - first
    drift = change.mean(0)
    if chains >= _MANY_CHAINS:
        student = critical + (critical**3 + critical) / (3 * (chains - 1))
        noise = student * change.std(0) / math.sqrt(chains)
    else:
        noise = critical * (1.5 * time / (quarter * chains)).sqrt()

    first, last = first - first.mean(0), last - last.mean(0)
    memory = (first * last).mean(0)  # as a share of the series' variance
    persistence = (memory / (first.square().mean(0) * last.square().mean(0)).sqrt()).nan_to_num(0, 0, 0)
    # Fisher's transformation, with two degrees of freedom fewer to be safe for few chains.
    deviate = persistence.clamp(max=0.9999).atanh() * math.sqrt(max(chains - 5, 0))
    persists = (persistence > _PERSISTENCE_LIMIT) & (deviate > critical) & (memory > _NEGLIGIBLE_MEMORY)

    unknown = torch.full_like(drift, math.nan)
    groups = nested(scores, superchains) if is_nested(superchains) else NestedRhat(unknown, unknown)
    failures = {
        "finite": ~(series.amin((0, 1)).isfinite() & series.amax((0, 1)).isfinite()),
        "starts": (groups.rhat > NESTED_LIMIT) & (groups.deviate > critical),
        "memory": persists | (memory > _MEMORY_LIMIT),
        "outlier": _outlying(scores),
        "drift": drift.abs() > noise.clamp(min=_DRIFT_LIMIT),
        "effective": chains * draws / time < FEWEST_EFFECTIVE,
    }
    return Findings(groups.rhat, persistence, drift, time, failures)
