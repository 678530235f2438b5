"""Parallel tempering with non-reversible swaps (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022)."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from .annealing import equalized


@dataclass
class Ladder:
    """The state of the swaps among `ladders × rungs` chains, in which chain `l * rungs + r` is of ladder `l`.

    Chains exchange rungs rather than states, so that a back end keeps its running fields.

    Attributes:
        betas: (rungs,) rising from 0, the base model, to 1, the model.
        order: (ladders, rungs) the chain that stands on each rung.
        rejection: (ladders, rungs - 1) the summed probabilities of refusing each neighbouring swap.
        heading: (chains,) +1 if the chain was last at the base, -1 if it has reached the model since, else 0.
        trips: (chains,) its completed round trips, from the base to the model and back.
        rounds: The rounds of swaps behind `rejection`.
        parity: Whether the even or the odd pairs swap next.
    """

    betas: Tensor
    order: Tensor
    rejection: Tensor
    heading: Tensor
    trips: Tensor
    rounds: int = 0
    parity: int = 0

    @staticmethod
    def new(betas: Tensor, ladders: int) -> "Ladder":
        order = torch.arange(ladders * len(betas), device=betas.device)
        rejection = betas.new_zeros(ladders, len(betas) - 1)
        return Ladder(
            betas, order.view(ladders, -1), rejection, torch.zeros_like(order), torch.zeros_like(order)
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Every field as a tensor, for a checkpoint."""
        counters = {name: torch.tensor(getattr(self, name), device="cpu") for name in ("rounds", "parity")}
        return vars(self) | counters

    @staticmethod
    def from_state_dict(state: dict[str, Tensor]) -> "Ladder":
        """The inverse of `state_dict`. It ignores other entries, and shares the tensors."""
        saved: Any = [x if x.ndim else int(x) for x in (state[field.name] for field in fields(Ladder))]
        return Ladder(*saved)

    @property
    def coldest(self) -> Tensor:
        """(ladders,) the chains that sample the model itself."""
        return self.order[:, -1].clone()

    def chain_betas(self) -> Tensor:
        """(1, chains), for `Chains.run`."""
        betas = self.betas.new_empty(self.order.numel())
        betas[self.order] = self.betas
        return betas[None]

    def swap(self, slope: Tensor) -> None:
        """Offer swaps to the even pairs of rungs, or to the odd pairs, in turn."""
        acceptance = (-self.betas.diff() * slope[self.order].diff()).clamp_(max=0).exp_()
        self.rejection += 1 - acceptance
        acceptance = acceptance[:, self.parity :: 2]
        accepted = torch.rand_like(acceptance) < acceptance
        lower, upper = self.order[:, self.parity : -1 : 2], self.order[:, self.parity + 1 :: 2]
        shift = (upper - lower) * accepted
        lower += shift
        upper -= shift
        self.rounds, self.parity = self.rounds + 1, 1 - self.parity

        hottest, coldest = self.order[:, 0], self.order[:, -1]
        self.trips[hottest] += self.heading[hottest] < 0
        self.heading[coldest] = -self.heading[coldest].abs()
        self.heading[hottest] = 1

    def rejection_rates(self) -> Tensor:
        """(rungs - 1,) how often each neighbouring swap has been refused since the last `tune`."""
        return self.rejection.mean(0) / max(self.rounds, 1)

    def tune(self) -> None:
        """Move the inner rungs so that every swap is refused equally often."""
        self.betas = equalized(self.betas, self.rejection_rates() + 1e-3)
        self.rejection, self.rounds = torch.zeros_like(self.rejection), 0
