"""The Metropolis-within-Gibbs sweep."""

import torch
from torch import Tensor

from ..._util.memory import require_memory
from ...tracing.site import Values
from .checks import check_independent_rows, check_integrable, check_possible
from .discrete import DiscreteProposal
from .gaussian import GaussianProposal
from .posterior import BlockPosterior, State, agree
from .proposals import Proposal

_CALIBRATIONS = (16, 64, 256, 1024)  # the warm-up sweeps after which the proposals are fitted again
_CHECK_EVERY = 50  # sweeps: a check costs up to four runs of the model
_COPIES = 24  # of the chains' values that are held at once, as gradients, proposals and scores


class MetropolisChains:
    """Chains of a `BlockPosterior` that start at `values`, with proposals that adapt during warm-up."""

    def __init__(self, posterior: BlockPosterior, values: Values, given: Values) -> None:
        self.posterior, self.sweeps, self.starts = posterior, 0, posterior.split(values)
        size, first = _COPIES * sum(x.nbytes for x in self.starts), self.starts[0]
        require_memory(size, first.device, f"{len(first):,} Metropolis chains", "Run fewer chains.")
        self.state, self.proposals = posterior.at(self.starts, given), proposals_for(posterior, self.starts)

    def sweep(self, warmup: bool) -> Tensor:
        """Update every block in turn, and return each chain's mean acceptance probability."""
        rate = torch.stack([self.update(proposal, warmup) for proposal in self.proposals]).mean(0)
        self.sweeps += 1
        if warmup and self.sweeps in _CALIBRATIONS:
            self.calibrate()
        if self.sweeps % _CHECK_EVERY == 5:
            check_independent_rows(self.posterior, self.state)
            check_integrable(self.posterior, self.state, self.starts)
        return rate

    def update(self, proposal: Proposal, warmup: bool) -> Tensor:
        """Update one block, and return each chain's mean acceptance probability."""
        rates = [self.accept_or_reject(*proposal.propose(self.state)) for _ in range(proposal.repeats)]
        rate = torch.stack(rates).mean(0)
        if warmup:
            proposal.adapt(rate.mean().item(), gain=max(3 / (1 + self.sweeps / 5) ** 0.5, 0.1))
        if not proposal.exact:  # a gradient can mislead for ever, and a random walk reaches every state
            x = proposal.random_walk(self.state.blocks[proposal.index], local=True)
            self.accept_or_reject(proposal.moved(self.state, x), 0.0)
        return rate

    def accept_or_reject(self, proposed: State, hastings: Tensor | float) -> Tensor:
        r"""Accept each row with probability $\min\big(1, \pi(x') q(x \mid x') / \pi(x) q(x' \mid x)\big)$."""
        log_ratio = (proposed.log_density - self.state.log_density + hastings).nan_to_num(-torch.inf)
        probability = log_ratio.clamp(max=0).exp()
        self.state = self.state.where(torch.rand_like(probability) < probability, proposed)
        return probability.mean(1)

    def calibrate(self) -> None:
        for proposal in self.proposals:
            if not proposal.exact:
                proposal.calibrate(self.state)

    def check_possible(self) -> None:
        check_possible(self.posterior, self.state)

    def values(self) -> Values:
        return self.posterior.join(self.state.blocks)


def proposals_for(posterior: BlockPosterior, blocks: list[Tensor]) -> list[Proposal]:
    kinds = [GaussianProposal if block.is_gaussian else DiscreteProposal for block in posterior.blocks]
    return [kind(posterior, index, x) for index, (kind, x) in enumerate(zip(kinds, blocks))]


def merge_coupled_rows(posterior: BlockPosterior, values: Values, given: Values) -> None:
    """Treat all rows as one if random states show that the model's plates are not independent.

    `values` and `given` are those of one chain.
    """
    blocks = posterior.split(values)
    rows = blocks[0].shape[1]
    if rows == 1:
        return
    proposals = proposals_for(posterior, blocks)
    pairs = [proposal.random_walk(x.expand(2, -1, -1), local=False) for proposal, x in zip(proposals, blocks)]
    # Mix the rows of two states. Any two rows differ in some bit of their numbers, so some mixture parts them.
    row = torch.arange(rows, device=blocks[0].device)
    source = torch.stack([row * 0, row * 0 + 1, *(row >> bit & 1 for bit in range((rows - 1).bit_length()))])
    same = {name: x.expand(len(source), *x.shape[1:]) for name, x in given.items()}
    log_density = posterior.at([pair[source, row] for pair in pairs], same).log_density
    if not agree(log_density, log_density[source, row]):
        posterior.plates = []
