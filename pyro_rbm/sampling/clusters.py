"""k-means on the model's own device."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_ITERATIONS = 4  # few, since the centres only have to tell modes apart


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """The number of each point's nearest centre."""
    origin = centres.mean(0)  # a large common offset would cost the products their precision
    centres = centres - origin
    return torch.addmm(centres.square().sum(1), points - origin, centres.T, alpha=-2).argmin(1)


def k_means(points: Tensor, count: int) -> Tensor:
    """At most `count` centres, by Lloyd's algorithm.

    It starts as k-means++ does, but with a far stronger liking for distant points, so that a cluster of a few
    points gets a centre before a large one gets its second.
    """
    centred = points - points.mean(0)
    distances = torch.cdist(centred, centred).fill_diagonal_(0).cpu()
    chosen = [int(torch.randint(len(points), (), device="cpu"))]
    distance = distances[chosen[0]]
    while len(chosen) < count and (furthest := distance.max()) > 0.01:
        chosen.append(int(torch.multinomial((distance / furthest) ** 8, 1)))
        distance = distance.minimum(distances[chosen[-1]])
    centres = points[chosen]
    for _ in range(_ITERATIONS):
        members = one_hot(nearest(points, centres)).T.to(points)
        members = members[members.any(1)]
        centres = members @ points / members.sum(1, keepdim=True)
    return centres
