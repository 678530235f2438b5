"""Check the weights of a model's modes against the data, and correct them."""

import math

import torch
from torch import Tensor

from ...core.machine import Machine
from ...sampling.clusters import k_means, nearest
from ...sampling.importance import WeightedDraws

_CLUSTERS, _CLUSTERED_ROWS = 24, 1000
_RIDGE = 0.05  # a variance that keeps the field small in directions where the draws hardly vary
_NEWTON_STEPS = 8


def distance(shares: Tensor, others: Tensor) -> float:
    """The total variation between two distributions."""
    return float((shares - others).abs().sum()) / 2


def noise(shares: Tensor, *counts: float) -> float:
    """The distance that samples of these sizes from one distribution seldom exceed: its mean and two deviations."""
    deviation = math.sqrt(sum(1 / n for n in counts))
    return (
        float((shares * (1 - shares)).clamp(min=0).sqrt().sum()) / math.sqrt(2 * math.pi) + 0.6
    ) * deviation


def correction(machine: Machine, draws: WeightedDraws, mean: Tensor, directions: Tensor) -> Tensor:
    r"""A field $a$ on the visible units, within the span of `directions`, that gives the model the data's `mean`.

    The field multiplies each draw's weight by $\exp(a^\top t(v))$, so Newton's method can maximise the likelihood
    $a^\top m - \log \sum_n w_n \exp(a^\top t(v_n))$ without further draws. Modes lie apart along the data's principal
    directions, so the right mean there means the right weights. A tiny field does it, and their shapes hardly change.
    """
    statistics, weights = machine.visible.statistic(draws.v), draws.log_weights.softmax(0)
    x, goal = ((statistics - mean) @ directions).double(), mean.new_zeros(directions.shape[1]).double()
    # Each gap is shrunk by the share of it that the draws' own noise explains.
    gap = goal - weights @ x
    error = weights.square() @ (x - weights @ x).square()
    goal = weights @ x + gap * (1 - error / gap.square()).nan_to_num(0).clamp(min=0)
    field, ridge = torch.zeros_like(goal), _RIDGE * torch.eye(len(goal)).to(goal)
    for _ in range(_NEWTON_STEPS):
        weights = (draws.log_weights + x @ field).softmax(0)
        centred = x - weights @ x
        step = torch.linalg.solve(
            centred.T @ (weights[:, None] * centred) + ridge, goal - weights @ x - ridge @ field
        )
        field += step / (centred @ step).abs().max().clamp(min=1)  # no draw's weight changes by over a nat
    return directions @ field.to(directions)


def tilted(machine: Machine, draws: WeightedDraws, field: Tensor) -> Tensor:
    """The draws' log weights for the model with `field` folded into its visible bias."""
    visible, v = machine.visible.map(Tensor.double), draws.v.double()
    return draws.log_weights + visible.energy(v) - visible.tilted(field.double()).energy(v)


def misplaced_mass(machine: Machine, draws: WeightedDraws, rows: Tensor, count: float) -> float:
    """The distance between the shares of the data's own clusters in the model and in `rows`, less their noise.

    Unlike the regions, these clusters also show modes of the data that the model has merged or lost. `count` is the
    number of independent rows behind `rows`.
    """
    data, model = machine.visible.statistic(rows), machine.visible.statistic(draws.v)
    fitted = min(_CLUSTERED_ROWS, -(-len(data) // 2))  # a row lies closer to a centre that it helped to place
    centres = k_means(data[:fitted], _CLUSTERS)
    data = data[fitted:] if len(data) > 1 else data
    theirs = torch.bincount(nearest(data, centres), minlength=len(centres)) / len(data)
    ours = draws.weights.new_zeros(len(centres)).index_add_(0, nearest(model, centres), draws.weights)
    return distance(ours, theirs) - noise((ours + theirs) / 2, min(count, len(data)), draws.effective)
