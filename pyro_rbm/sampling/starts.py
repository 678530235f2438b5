"""Where chains begin. A test of convergence can only know of the modes that some start leads to."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from .. import backends
from .._util.modes import ordinary_torch
from ..backends import Clamp
from ..core.cache import once_per_machine
from ..core.machine import Machine
from .annealing import anneal_from, no_base
from .burn_in import own_random_numbers
from .modes import Modes, find_modes
from .series import singular_vectors

Family = Callable[[Machine, int], Tensor]
_ANNEALING_SWEEPS = 100  # more would favour the heavy modes over those that are easy to reach, and cost more
_DIRECTIONS = 6  # singular vectors
_SEARCH_STARTS = 48  # from which the search for modes first ascends
_FALLING_SWEEPS = 4  # in which a start on the edge of a trap falls to one side; more would blunt the starts
_SEARCHED_ROWS = 16  # the most rows of a plate that each get a search, whose cost is in proportion
_HELD = 2**22  # units of the starts that are checked for traps at once


def _either_layer(family: Family) -> Family:
    """Draw a family's states in the layer that is discrete, or by turns in both, beginning with the visible."""

    def draw(machine: Machine, count: int) -> Tensor:
        if machine.visible.levels and not machine.hidden.levels:
            return family(machine, count)
        v = machine.visible.draw(machine.visible_field(family(machine.transposed(), count)))
        if not machine.visible.levels:
            return v
        v[::2] = family(machine, count)[::2]
        return v

    return draw


def _noise(machine: Machine, count: int) -> Tensor:
    """Uniform over discrete units. Others are drawn at zero field."""
    layer = machine.visible
    return layer.draw((-layer.natural if layer.levels else torch.zeros_like(layer.bias)).expand(count, -1))


def _extreme(machine: Machine, count: int, on: bool) -> Tensor:
    """Every discrete unit at its first or last level. Others are drawn at a field of -1 or +1."""
    layer = machine.visible
    if layer.levels is None:
        return layer.draw(machine.weight.new_full((count, layer.width), 2.0 * on - 1))
    top = torch.tensor(layer.levels, device=machine.weight.device) - 1
    return layer.from_levels((top * on).expand(count, -1))


def _along(machine: Machine, directions: Tensor) -> Tensor:
    """Visible states far out along these fields."""
    layer, unit = machine.visible, torch.nn.functional.normalize(directions, dim=1)
    return layer.draw(10 * layer.width**0.5 * unit - layer.natural if layer.levels else 3 * unit)


def _principal(machine: Machine, count: int) -> Tensor:
    """Along random mixtures of the weight's leading singular vectors, where separated modes tend to lie."""
    vectors = singular_vectors(machine.weights.matrix(), _DIRECTIONS)
    return _along(machine, vectors.new_empty(count, len(vectors)).normal_() ** 3 @ vectors)  # one dominates


def _pattern(machine: Machine, count: int) -> Tensor:
    """The pattern of one hidden unit, or its opposite. Strongly coupled units are chosen more often."""
    patterns = machine.weights.matrix().T
    chosen = patterns[torch.multinomial(patterns.norm(dim=1).double() ** 4 + 1e-30, count, replacement=True)]
    return _along(machine, chosen * torch.randn_like(chosen[:, :1]))


def _annealed(machine: Machine, count: int) -> Tensor:
    """Draws of the uncoupled layers, cooled to the model."""
    chains, _ = anneal_from(machine, no_base(machine), count, torch.linspace(0, 1, _ANNEALING_SWEEPS + 1))
    return chains.state()[0]


_FAMILIES: list[tuple[float, Family]] = [  # each with its share of the starts
    (4, _either_layer(_noise)),
    (1, _either_layer(partial(_extreme, on=False))),
    (1, _either_layer(partial(_extreme, on=True))),
    (4, _annealed),
    (4, _either_layer(_principal)),
    (3, _either_layer(_pattern)),
]


def _scattered(machine: Machine, count: int, data: Tensor | None = None) -> Tensor:
    """The first states take one family each, beginning with `data`. The rest choose theirs at random."""
    families = _FAMILIES if data is None else [(8, lambda _, size: from_rows(data, size)), *_FAMILIES]
    shares = torch.tensor([share for share, _ in families], dtype=torch.float32, device="cpu")
    chosen = torch.multinomial(shares, count, replacement=True)
    chosen[: len(families)] = torch.arange(len(families), device="cpu")[:count]
    v = machine.weight.new_empty(count, machine.visible.size)
    for number, (_, family) in enumerate(families[:count]):
        chains = (chosen == number).nonzero()[:, 0].to(v.device)
        v[chains] = family(of_chains(machine, chains), len(chains)).to(v)
    return v


@once_per_machine
def modes_of(machine: Machine) -> Modes:
    """The modes of a machine whose parameters all chains share. The search has its own random numbers."""
    with own_random_numbers(machine.weight.device):
        starts, known = _scattered(machine, _SEARCH_STARTS), machine.known_states()
        return find_modes(machine, starts if known is None else torch.cat([starts, known]))


@ordinary_torch()
def dispersed(machine: Machine, count: int, data: Tensor | None = None) -> Tensor:
    """`count` visible states that are spread over the model's modes.

    The last third are shared out among the modes that a search finds. The others are noise, extremes, single
    units' patterns, annealed states and rows of `data`. One that leads into a mode of negligible mass, where its
    chain would stay, is moved to the heaviest mode. So chains with clamped units need `dispersed_given`.

    If the machine's layers have a row for each chain, `count` is the number of rows, and there is no search.
    """
    machine = machine.detach()
    v = _scattered(machine, count, data)
    if machine.batch_shape or not len((modes := modes_of(machine)).fields):
        return v
    if seats := count // 3 if len(modes.fields) > 1 else int(count >= 3):
        v[-seats:] = machine.visible.draw(modes.fields[torch.arange(seats) % len(modes.fields)])
    for part in v.split(max(_HELD // sum(machine.weights.shape), 1)) if len(modes.traps.bound) else ():
        moved = settled(machine, part, _FALLING_SWEEPS)
        heaviest = machine.visible.draw(modes.fields[0].expand(len(part), -1))
        part.copy_(heaviest.where(modes.trapped(machine, moved)[:, None], moved))
    return v


@ordinary_torch()
def dispersed_given(
    machine: Machine, count: int, rows: int, clamp: Clamp, values: tuple[Tensor | None, Tensor | None]
) -> Tensor:
    """(count, rows, units) dispersed starts for a plate, each row of which has its own modes.

    The layers' parameters, the masks and the clamped units' `values` are shared, or have an entry for each row.
    The caller writes the clamped values into the result.
    """

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1]).expand(rows, -1)

    machine, layers = machine.detach(), (machine.visible, machine.hidden)
    if not machine.batch_shape and all(mask is None for mask in clamp):
        v = dispersed(machine, count * rows)
        return (v[torch.randperm(len(v), device=v.device)] if rows > 1 else v).view(count, rows, -1)
    visible, hidden = (layer.map(lambda x: by_row(x.detach())) for layer in layers)
    if rows > _SEARCHED_ROWS:
        tiled = of_chains(Machine(visible, hidden, machine.weights), torch.arange(count * rows) % rows)
        return _scattered(tiled, count * rows).view(count, rows, -1)

    # Clamped units act on the other layer as a bias, and are otherwise cut off from it.
    known, free = [], []
    for layer, mask, value in zip((visible, hidden), clamp, values):
        nothing = torch.zeros_like(layer.bias)
        held = nothing.bool() if mask is None else layer.per_row(by_row(mask))
        known.append(nothing if value is None else layer.statistic(by_row(value).to(nothing)).where(held, 0))
        free.append((~held).to(nothing))
    visible = visible.tilted(machine.weights.downward(known[1]))
    hidden = hidden.tilted(machine.weights.upward(known[0]))
    starts = []
    for row in range(rows):
        weights = machine.weights.scaled(free[0][row], free[1][row])
        conditioned = Machine(visible.map(itemgetter(row)), hidden.map(itemgetter(row)), weights)
        starts.append(dispersed(conditioned, count))
    return torch.stack(starts, 1)


def from_rows(data: Tensor, count: int) -> Tensor:
    return data[torch.randint(len(data), (count,), device=data.device)]


def rows_for(tensor: Tensor, chains: Tensor) -> Tensor:
    """These chains' rows of a parameter or mask, unless all chains share it."""
    return tensor[chains] if tensor.ndim > 1 and len(tensor) > 1 else tensor


def of_chains(machine: Machine, chains: Tensor) -> Machine:
    """The machine of these chains."""
    pick = partial(rows_for, chains=chains)
    return Machine(machine.visible.map(pick), machine.hidden.map(pick), machine.weights)


def settled(machine: Machine, v: Tensor, sweeps: int) -> Tensor:
    """Where chains that start at `v` are after `sweeps` sweeps."""
    chains = backends.start(machine, v)
    chains.run(sweeps)
    return chains.state()[0]
