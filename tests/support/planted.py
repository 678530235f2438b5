"""Large or hard models whose answers are known by construction."""

import torch

from pyro_rbm import RBM


def side_by_side(pieces):
    """An RBM made of independent small ones, whose log Z is the sum of theirs."""
    biases = (
        torch.cat([getattr(piece, name) for piece in pieces]) for name in ("visible_bias", "hidden_bias")
    )
    return RBM.from_weights(torch.block_diag(*(piece.weight for piece in pieces)), *biases)


def two_modes(visible, hidden, strength, tilt, seed):
    """A pattern and its opposite, far apart. `tilt` is roughly the log odds between them."""
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randn(n, generator=generator).sign() for n in (visible, hidden))
    weight = strength * torch.outer(a, b) + 0.1 * torch.randn(visible, hidden, generator=generator)
    return RBM.from_weights(weight, -weight.sum(1) / 2 + tilt * a / visible, -weight.sum(0) / 2)
