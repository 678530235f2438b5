"""A 4×4 periodic Ising lattice as two checkerboard blocks, against enumeration of its 65,536 states."""

import argparse
import itertools
from collections.abc import Iterator

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_rbm import BlockGibbs, RBMDistribution, SpinLayer, VectorizedMCMC

from .common import PICTURES, table

SIDE, CHAINS, DRAWS = 4, 256, 400
TEMPERATURES = (1.5, 2.0, 2.269, 2.6, 3.0, 4.0, 6.0)

BLACK = (torch.arange(SIDE)[:, None] + torch.arange(SIDE)).flatten() % 2 == 0
_cells = torch.eye(SIDE**2).view(-1, SIDE, SIDE)
NEIGHBOURS = sum(_cells.roll(shift, axis) for shift in (-1, 1) for axis in (1, 2)).flatten(1)
BONDS = NEIGHBOURS[BLACK][:, ~BLACK]


def hand_written(temperature: float) -> None:
    coin = dist.Bernoulli(0.5).expand([len(BONDS)]).to_event(1)
    black, white = (2 * pyro.sample(name, coin) - 1 for name in ("black", "white"))
    pyro.factor("bonds", black @ BONDS @ white / temperature)


def as_rbm(temperature: float) -> None:
    lattice = RBMDistribution(SpinLayer(len(BONDS)), SpinLayer(len(BONDS)), BONDS, temperature)
    pyro.sample("white", lattice.hidden_given(pyro.sample("black", lattice)))


def observables(spins: Tensor) -> Tensor:
    """The energy and absolute magnetisation a spin, of lattices with shape (..., side, side)."""
    energy = -(spins * (spins.roll(1, -1) + spins.roll(1, -2))).mean((-1, -2))
    return torch.stack([energy, spins.mean((-1, -2)).abs()], -1).double()


def exact(temperatures: Tensor) -> Tensor:
    states = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=SIDE**2))).view(-1, SIDE, SIDE)
    values = observables(states)
    return (-values[:, 0] * SIDE**2 / temperatures[:, None]).softmax(1) @ values


def sampled(model: object, temperature: float) -> tuple[Tensor, Tensor]:
    """The means of the observables, and their standard errors from the spread between chains."""
    mcmc = VectorizedMCMC(BlockGibbs(model), DRAWS, 200, num_chains=CHAINS, disable_progbar=True)
    mcmc.run(temperature)
    draws = mcmc.get_samples(group_by_chain=True)
    spins = torch.empty(CHAINS, DRAWS, SIDE**2)
    spins[..., BLACK], spins[..., ~BLACK] = draws["black"], draws["white"]
    by_chain = observables(torch.where(spins > 0, 1.0, -1.0).unflatten(-1, (SIDE, SIDE))).mean(1)
    return by_chain.mean(0), by_chain.std(0) / CHAINS**0.5


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", nargs="?", help="not needed")
    options.parse_args()
    pyro.set_rng_seed(0)
    models = {"hand-written": hand_written, "spin RBM": as_rbm}
    results = {name: [sampled(model, t) for t in TEMPERATURES] for name, model in models.items()}
    truth = exact(torch.tensor(TEMPERATURES))

    def rows() -> Iterator[list[str]]:
        for i, temperature in enumerate(TEMPERATURES):
            row = [str(temperature)]
            for j in range(2):
                row.append(f"{truth[i, j]:.4f}")
                row += [f"{runs[i][0][j]:.4f} ± {runs[i][1][j]:.4f}" for runs in results.values()]
            yield row

    table(["T", "exact energy", *models, "exact magnetisation", *models], rows())
    worst = max(((m - t) / e).abs().max() for runs in results.values() for (m, e), t in zip(runs, truth))
    print(f"\nThe largest of the {2 * truth.numel()} errors is {worst:.1f} standard errors.")

    grid = torch.linspace(1.3, 6.2, 60)
    figure, panels = plt.subplots(1, 2, figsize=(7.5, 2.8), layout="constrained")
    for j, (panel, label) in enumerate(zip(panels, ("energy a spin", "|magnetisation|"))):
        panel.plot(grid, exact(grid)[:, j], color="0.4", label="exact")
        for (name, runs), marker in zip(results.items(), "ox"):
            panel.plot(TEMPERATURES, [mean[j] for mean, _ in runs], marker, label=name)
        panel.set(xlabel="temperature", ylabel=label)
    panels[1].legend()
    PICTURES.mkdir(exist_ok=True)
    figure.savefig(PICTURES / "ising.png", dpi=100)


if __name__ == "__main__":
    main()
