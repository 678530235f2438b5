"""Check the weights of a model's modes against the data, and correct them."""

import math

import torch
from torch import Tensor

from ...core.machine import Machine
from ...sampling.clusters import k_means, nearest
from ...sampling.importance import WeightedDraws

_CLUSTERS, _CLUSTERED_ROWS = 24, 1000
_RIDGE = 0.5  # in units of the statistic squared: a direction in which regions differ by less is left alone
_NEWTON_STEPS = 8


def distance(shares: Tensor, others: Tensor) -> float:
    """The total variation between two distributions."""
    return float((shares - others).abs().sum()) / 2


def noise(shares: Tensor, *counts: float) -> float:
    """The distance that is to be expected between samples of these sizes from one distribution."""
    return float((shares * (1 - shares)).sqrt().sum()) * math.sqrt(sum(1 / n for n in counts) / (2 * math.pi))


def tilt(machine: Machine, draws: WeightedDraws, shares: Tensor) -> Tensor:
    r"""A field $a$ on the visible units under which the regions of `draws` have the data's `shares`.

    It multiplies each draw's weight by $\exp(a^\top t(v))$. Within the span of the regions' means, Newton's method
    maximises $a^\top m - \log \sum_n w_n \exp(a^\top t(v_n))$, the likelihood of data whose mean $m$ is that of
    the regions at those shares. Far-apart modes need only a tiny field, so their shapes hardly change.
    """
    statistics, weights = machine.visible.statistic(draws.v).double(), draws.log_weights.softmax(0)
    statistics -= weights @ statistics
    present = draws.labels.unique()
    shares = shares[present] / shares[present].sum().clamp(min=1e-9)
    within = torch.stack([draws.log_weights.where(draws.labels == k, -torch.inf) for k in present])
    means = within.softmax(1) @ statistics
    basis = torch.linalg.svd(means, full_matrices=False).Vh
    x, goal = statistics @ basis.T, shares.double() @ means @ basis.T
    field, ridge = torch.zeros_like(goal), _RIDGE * torch.eye(len(goal)).to(goal)
    for _ in range(_NEWTON_STEPS):
        weights = (draws.log_weights + x @ field).softmax(0)
        centred = x - weights @ x
        step = torch.linalg.solve(
            centred.T @ (weights[:, None] * centred) + ridge, goal - weights @ x - ridge @ field
        )
        field += step / (means @ basis.T @ step).abs().max().clamp(min=1)  # at most a nat for any region
    return (field @ basis).to(machine.weight)


def misplaced_mass(machine: Machine, draws: WeightedDraws, rows: Tensor, count: float) -> float:
    """The distance between the shares of the data's own clusters in the model and in `rows`, beyond noise.

    Unlike the regions, these clusters also show modes of the data that the model has merged or lost. `count` is the
    number of independent rows behind `rows`.
    """
    data, model = machine.visible.statistic(rows), machine.visible.statistic(draws.v)
    fitted = min(_CLUSTERED_ROWS, -(-len(data) // 2))  # a row lies closer to a centre that it helped to place
    centres = k_means(data[:fitted], _CLUSTERS)
    data = data[fitted:] if len(data) > 1 else data
    theirs = torch.bincount(nearest(data, centres), minlength=len(centres)) / len(data)
    ours = draws.weights.new_zeros(len(centres)).index_add_(0, nearest(model, centres), draws.weights)
    return distance(ours, theirs) - noise((ours + theirs) / 2, min(count / 2, len(data)), draws.effective)
