r"""A start for data that fall into isolated clusters: the mixture of those clusters, written as an RBM.

From small weights, training gives each cluster a code of many hidden units, and the codes' recombinations are modes
that hold no data. With one hidden unit for each cluster there are none. If cluster $k$'s units have the fields $f_k$,
then the weights $w_k = f_k - b$ make it the state in which only unit $k$ is on, for any visible bias $b$. Two units
that are on together gain

$$I_{jk} = A(f_j + f_k - b) - A(f_j) - A(f_k) + A(b),$$

so $b$ is chosen, and the $f_k$ are nudged, to make every $I_{jk}$ strongly negative. The other hidden units
then learn what varies within clusters.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...core.machine import Machine
from ...layers import Layer
from ...sampling.clusters import k_means, nearest

_CELLS = 48
_ROWS = 2048  # that place the cells, and as many others that measure the gaps between them
_GAP = 6.0  # standard deviations between two cells that make them different clusters; halving a Gaussian gives 2.7
_FEWEST = 3  # rows that a cell needs for its spread to mean anything
_EXCLUSION = 8.0  # nats by which two units must repel each other
_COST = 0.05  # the share of what the clusters explain that may be given up to make them repel
_SEARCH_STEPS = 300


def isolated_clusters(points: Tensor) -> Tensor:
    """A label for each point. Cells of k-means that are not far apart, directly or through others, share one."""
    from scipy.sparse.csgraph import connected_components

    half = min(len(points) // 2, _ROWS)
    centres, others = k_means(points[:half], _CELLS), points[half : 2 * half]
    counts = torch.bincount(nearest(others, centres), minlength=len(centres))
    centres = centres[counts >= min(_FEWEST, int(counts.max()))]
    labels, origin = nearest(others, centres), centres.mean(0)
    scores, members = (others - origin) @ (centres - origin).T, one_hot(labels, len(centres)).T.to(points)
    # Each point's place along the line from every centre to its own.
    along = scores.gather(1, labels[:, None]) - scores
    members /= members.sum(1, keepdim=True)
    mean = members @ along
    variance = members @ (along - mean[labels]).square()
    close = (mean + mean.T).square() <= _GAP**2 * (variance + variance.T) / 2
    groups = torch.from_numpy(connected_components(close.cpu().numpy())[1]).to(labels)
    return groups[nearest(points, centres)]


def _repelling(layer: Layer, fields: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, float] | None:
    """The clusters' fields, a field $b$, and the largest $I_{jk}$; or None if that cannot be made low at little cost.

    Gradient steps lower every $I_{jk}$ that is too high. They move $b$, which is free, and the clusters, whose
    divergence from where they were is the cost.
    """
    first, second = torch.triu_indices(len(fields), len(fields), 1, device=fields.device)
    normalizer, means = layer.log_normalizer, layer.mean(fields)

    def divergence(others: Tensor) -> Tensor:
        return shares @ (normalizer(others) - normalizer(fields) - ((others - fields) * means).sum(1))

    moved, bias = fields.clone().requires_grad_(), fields.mean(0).requires_grad_()
    optimizer, rate = torch.optim.Adam([moved, bias]), 0.02 * float(fields.std(0).mean())
    for step in range(_SEARCH_STEPS):
        with torch.enable_grad():
            own = normalizer(moved)
            gains = (
                normalizer(moved[first] + moved[second] - bias) + normalizer(bias) - own[first] - own[second]
            )
            if not step and gains.max() < -2 * _EXCLUSION:
                break
            loss = divergence(moved) + (gains + 2 * _EXCLUSION).relu().square().sum() / 100
            moved.grad, bias.grad = torch.autograd.grad(loss, [moved, bias])
        optimizer.param_groups[0]["lr"] = rate * (1 - step / _SEARCH_STEPS)
        optimizer.step()
    moved, worst = moved.detach(), float(gains.detach().max())
    cheap = divergence(moved) < _COST * divergence(shares @ fields)
    return (moved, bias.detach(), worst) if worst < -_EXCLUSION and cheap else None


def mixture_start(machine: Machine, rows: Tensor) -> tuple[Machine, int]:
    """An untrained machine with its first hidden units set to the rows' clusters, and their number, which may be 0."""
    if machine.hidden.kernel != "bernoulli" or len(rows) < 4 * _FEWEST:
        return machine, 0
    statistics = machine.visible.statistic(rows)
    members = one_hot(isolated_clusters(statistics).unique(return_inverse=True)[1]).T.to(rows)
    sizes, count = members.sum(1, keepdim=True), len(members)
    if not 1 < count <= machine.hidden.size:
        return machine, 0

    # Any scales are those within the clusters, though not below the floor that training keeps.
    within = (statistics - members.T @ (members @ statistics / sizes)).square().mean(0)
    layer = machine.visible.matching(
        statistics.mean(0), within + 1e-3 * statistics.var(0), 2 / (len(rows) + 2)
    )
    means = members @ layer.statistic(rows) / sizes
    naturals = [layer.matching(mean, prior=2 / (int(size) + 2)).natural for mean, size in zip(means, sizes)]
    shares = sizes[:, 0] / len(rows)
    if not (found := _repelling(layer, torch.stack(naturals) - layer.natural, shares)):
        return machine, 0
    fields, bias, worst = found

    # A cluster outweighs the state with no unit on by as much as it outweighs those with two.
    weight, hidden_bias = machine.weights.matrix().clone(), machine.hidden.bias.clone()
    weight[:, :count] = (fields - bias).T
    weight[:, count:] /= means.std(0).mean().clamp(min=1)  # the statistics grow as the scales shrink
    mass = layer.log_normalizer(fields) - layer.log_normalizer(bias)
    hidden_bias[:count] = shares.log() - worst / 2 - mass
    hidden_bias[count:] = -layer.statistic(rows).mean(0) @ weight[:, count:]
    visible = layer.tilted(bias - weight[:, count:].sum(1) / 2)  # the other units are on half of the time
    return Machine(visible, machine.hidden.replace(bias=hidden_bias), machine.weights.replace(weight)), count
