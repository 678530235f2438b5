"""Block Gibbs with a Metropolis correction, for any model whose posterior is not one RBM."""

from abc import abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor

from ..._util.memory import require_memory
from ...tracing.density import auxiliary
from ...tracing.node import refusal
from ...tracing.replay import Values
from ..sampler import Draws, Sampler, Site
from .proposals import GaussianMove, LevelMove, Move, moves_for
from .target import IMPOSSIBLE, BlockTarget, Point, agree

_RECHECK = 50  # sweeps between two checks of the model's promises
_COPIES = 24  # of the chains' state, in slopes, proposals and scores


class Walk:
    """Chains on a landscape, with proposals that adapt during warm-up."""

    def __init__(self, landscape: BlockTarget, values: Values, context: Values) -> None:
        self.landscape, self.sweeps = landscape, 0
        blocks = landscape.split(values)
        size = _COPIES * sum(x.numel() * x.element_size() for x in blocks)
        require_memory(size, blocks[0].device, f"{len(blocks[0]):,} Metropolis chains", "Run fewer chains.")
        self.point, self.origin = landscape.at(blocks, context), blocks
        self.moves = moves_for(landscape, blocks)

    def calibrate(self) -> None:
        for move in self.moves:
            if not move.exact:
                move.calibrate(self.point)

    def _decide(self, proposed: Point, correction: Tensor | float) -> Tensor:
        ratio = (proposed.log_density - self.point.log_density + correction).nan_to_num(-torch.inf)
        probability = ratio.clamp(max=0).exp()
        self.point = self.point.where(torch.rand_like(probability) < probability, proposed)
        return probability.mean(1)

    def step(self, move: Move, warmup: bool) -> Tensor:
        """Update one block, and return each chain's mean acceptance probability."""
        rate = torch.stack([self._decide(*move.propose(self.point)) for _ in range(move.steps)]).mean(0)
        if warmup:
            move.adapt(rate.mean().item(), gain=max(3 / (1 + self.sweeps / 5) ** 0.5, 0.1))
        if not move.exact:  # a slope can mislead for ever, and a blind proposal reaches every state
            x = move.scatter(self.point.blocks[move.index], few=True)
            self._decide(self.landscape.moved(self.point, move.index, x), 0.0)
        return rate

    def sweep(self, warmup: bool) -> Tensor:
        rate = torch.stack([self.step(move, warmup) for move in self.moves]).mean(0)
        self.sweeps += 1
        if warmup and self.sweeps in (16, 64, 256, 1024):
            self.calibrate()
        if self.sweeps % _RECHECK == 5:
            self.check_rows()
            self.check_proper()
        return rate

    def check_rows(self) -> None:
        """Raise if accepting row by row has not given the density that it should have."""
        fresh = self.landscape.at(self.point.blocks, self.point.context)
        if not agree(fresh.log_density, self.point.log_density):
            node = self.landscape.density.nodes[-1]
            raise refusal(
                node.name,
                f"or a site before it couples the rows of its plates {list(node.plates)}, or changes from "
                "call to call. A plate promises independent rows: move the factor that ties them out of it.",
            )

    def is_possible(self) -> Tensor:
        return self.point.log_density > IMPOSSIBLE / 2

    def check(self) -> None:
        """Raise unless every chain is at a state that the model allows."""
        if not self.is_possible().all():
            worst = self.point.take(self.point.log_density.amin(1).argmin())
            terms, _ = self.landscape.terms(self.landscape.join(worst.blocks) | worst.context)
            raise refusal(
                min(terms, key=lambda name: terms[name].min().item()),
                "has a log density that is NaN or infinite at the state of a chain, and warm-up found no way "
                "out. Check its parameters, or give initial_params that it allows. (Inside a factor, use an "
                "RBM's free_energy, not its log_prob.)",
            )

    def check_proper(self) -> None:
        """Raise if the density grows without end along the way that the real units have come."""
        real = [move.index for move in self.moves if isinstance(move, GaussianMove)]
        if not real:
            return
        densities = [self.point.log_density]
        for reach in (1e2, 1e4, 1e6):
            far = [
                torch.lerp(start, x, reach) if i in real else x
                for i, (start, x) in enumerate(zip(self.origin, self.point.blocks))
            ]
            densities.append(self.landscape.at(far, self.point.context).log_density)
        if (torch.stack(densities).diff(dim=0) > 1).all(0).any():
            raise refusal(
                self.landscape.blocks[real[0]].node.name,
                "runs off to infinity, so the model cannot be normalised. Weaken the coupling between its "
                "Normal sites.",
            )

    def values(self) -> Values:
        return self.landscape.join(self.point.blocks)


def with_hidden(landscape: BlockTarget, values: Values) -> Values:
    """`values`, and a draw of each auxiliary hidden layer given its visible one."""
    hidden = {}
    for name, partner in landscape.partners.items():
        if partner == auxiliary(name):
            machine = landscape.reading.nodes[name].fn.base.machine.detach()
            hidden[partner] = machine.hidden.draw(machine.hidden_field(values[name]))
    return values | hidden


def distrust_coupled_rows(landscape: BlockTarget, values: Values, context: Values) -> None:
    """Give up accepting by row if random states show that the model breaks its plates' promise."""
    blocks = [x[:1] for x in landscape.split(values)]
    rows = blocks[0].shape[1]
    if rows == 1:
        return
    moves = moves_for(landscape, blocks)
    pairs = [move.scatter(x.expand(2, -1, -1), few=False) for move, x in zip(moves, blocks)]
    # Any two rows differ in some bit of their numbers, so some mixture takes them from different states.
    row = torch.arange(rows, device=blocks[0].device)
    source = torch.stack([row * 0, row * 0 + 1, *(row >> bit & 1 for bit in range((rows - 1).bit_length()))])
    same = {name: x[:1].expand(len(source), *x.shape[1:]) for name, x in context.items()}
    density = landscape.at([pair[source, row] for pair in pairs], same).log_density
    if not agree(density, density[source, row]):
        landscape.dims = []


def spread_out(landscape: BlockTarget, values: Values, context: Values) -> Values:
    """Of every four chains, one keeps its discrete units, and the others get noise, all off and all on."""
    blocks = landscape.split(values)
    candidates: list[list[Tensor]] = [blocks, [], [], []]
    for move, x in zip(moves_for(landscape, blocks), blocks):
        options = [x] * 3
        if isinstance(move, LevelMove):
            ends = [torch.where(move.chosen(x, 1), k * (move.counts - 1), move.level(x)) for k in (0, 1)]
            options = [move.scatter(x, few=False), *map(move.value, ends)]
        for family, option in zip(candidates[1:], options):
            family.append(option)
    # A row that its family makes impossible takes the next family that is possible.
    possible = torch.stack([landscape.at(c, context).log_density > IMPOSSIBLE / 2 for c in candidates])
    order = torch.arange(len(blocks[0]), device=possible.device)
    wait = (torch.arange(4, device=order.device)[:, None] - order) % 4
    pick = (wait[..., None] + 4 * ~possible).argmin(0)[None, ..., None]
    return landscape.join([torch.stack(xs).take_along_dim(pick, 0)[0] for xs in zip(*candidates)])


def settled_walk(landscape: BlockTarget, values: Values, context: Values) -> Walk:
    """Calibrated chains at `values`, or at the first possible states that they reach from there."""
    walk = Walk(landscape, with_hidden(landscape, values), context)
    walk.calibrate()
    for _ in range(200):
        if walk.is_possible().all():
            break
        walk.sweep(warmup=False)
    return walk


class StepwiseSampler(Sampler):
    """Chains that are moved one sweep at a time. Their series is the `"energy"`."""

    def __init__(self, sites: dict[str, Site], sweeps: int) -> None:
        self.sites, self.sweeps = sites, sweeps

    @abstractmethod
    def sweep(self, warmup: bool) -> dict[str, Tensor]:
        """One sweep, and its statistics for each chain."""

    @abstractmethod
    def energy(self) -> Tensor:
        """Each chain's negative log density, up to a constant."""

    @torch.no_grad()
    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        result = Draws()
        for draw in range(draws):
            sweeps = [self.sweep(warmup) for _ in range(self.sweeps)]
            state = self.state()
            for kept, values in (
                (result.sites, {name: state[name].to(self.sites[name].storage) for name in keep}),
                (result.series, {"energy": self.energy()}),
                (result.stats, {name: _combined([sweep[name] for sweep in sweeps]) for name in sweeps[0]}),
            ):
                for name, value in values.items():
                    if draw == 0:
                        kept[name] = value.new_empty(len(value), draws, *value.shape[1:])
                    kept[name][:, draw] = value
        return result


def _combined(sweeps: list[Tensor]) -> Tensor:
    return torch.stack(sweeps).mean(0) if sweeps[0].is_floating_point() else torch.stack(sweeps).any(0)


class MetropolisSampler(StepwiseSampler):
    """Records the `"acceptance_rate"` of the proposals that follow the slope."""

    def __init__(self, walk: Walk, sites: dict[str, Site], sweeps: int) -> None:
        super().__init__(sites, sweeps)
        self.walk = walk

    def sweep(self, warmup: bool) -> dict[str, Tensor]:
        rate = self.walk.sweep(warmup)
        if not warmup:
            self.walk.check()
        return {"acceptance_rate": rate}

    def energy(self) -> Tensor:
        return -self.walk.point.log_density.sum(1)

    def state(self) -> Values:
        values = self.walk.values()
        return {name: values[name] for name in self.sites}
