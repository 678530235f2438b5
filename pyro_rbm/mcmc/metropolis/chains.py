"""The Metropolis-within-Gibbs sweep."""

import torch
from torch import Tensor

from ..._util.memory import require_memory
from ...tracing.site import Values, refusal
from .discrete import DiscreteProposal
from .gaussian import GaussianProposal
from .posterior import BlockPosterior, State, agree, finite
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

    def sweep(self, warmup: bool) -> Values:
        """Update every block in turn. The `"acceptance_rate"` is that of the proposals that follow the gradient."""
        rate = torch.stack([self.update(proposal, warmup) for proposal in self.proposals]).mean(0)
        self.sweeps += 1
        if warmup and self.sweeps in _CALIBRATIONS:
            self.calibrate()
        if self.sweeps % _CHECK_EVERY == 5:
            self._check_independent_rows()
            self._check_integrable()
        if not warmup:
            self.check_possible()
        return {"acceptance_rate": rate}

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

    def values(self) -> Values:
        return self.posterior.join(self.state.blocks)

    def energy(self) -> Tensor:
        return -self.state.log_density.sum(1)

    # Models on which the chains would give a wrong answer with no sign of trouble

    def check_possible(self) -> None:
        """Raise unless every chain is at a state that the model allows."""
        if not self.state.is_possible.all():
            worst = self.state.take(self.state.log_density.amin(1).argmin())
            terms, _ = self.posterior.density.terms(self.posterior.join(worst.blocks) | worst.given)
            raise refusal(
                min(terms, key=lambda name: finite(terms[name]).sum().item()),
                "has a log density that is NaN or infinite at the state of a chain, and warm-up found no way "
                "out. Check its parameters, or give initial_params that it allows. (Inside a factor, use an "
                "RBM's free_energy, not its log_prob.)",
            )

    def _check_independent_rows(self) -> None:
        """Raise unless the log density that was pieced together from accepted rows is the model's own."""
        afresh = self.posterior.at(self.state.blocks, self.state.given)
        if not agree(afresh.log_density, self.state.log_density):
            site = self.posterior.density.sites[-1]
            raise refusal(
                site.name,
                f"or a site before it couples the rows of its plates {list(site.plates)}, or changes from "
                "call to call. A plate promises independent rows: move the factor that ties them out of it.",
            )

    def _check_integrable(self) -> None:
        """Raise if the density grows without end along the line on which the real units have come."""
        blocks, densities = self.posterior.blocks, [self.state.log_density]
        if not (real := [block for block in blocks if block.is_gaussian]):
            return
        for reach in (1e2, 1e4, 1e6):
            lines = zip(blocks, self.starts, self.state.blocks)
            far = [start.lerp(x, reach) if block.is_gaussian else x for block, start, x in lines]
            densities.append(self.posterior.at(far, self.state.given).log_density)
        if (torch.stack(densities).diff(dim=0) > 1).all(0).any():
            raise refusal(
                real[0].site.name,
                "runs off to infinity, so the model cannot be normalised. Weaken the coupling between its "
                "Normal sites.",
            )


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
