"""How often `diagnose` is right, on small RBMs whose truth is known by enumeration. It needs no data."""

import argparse
import math
import warnings
from dataclasses import dataclass

import numpy as np
import pyro
import torch

from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC, diagnose, exact_mixing, to_arviz

from .common import table


def random_model(random: np.random.Generator) -> RBM:
    """Disordered, planted or ferromagnetic couplings, from weak to strong enough to separate the modes."""
    visible, hidden = random.integers(6, 11), random.integers(4, 9)
    kind, strength = random.integers(3), math.exp(random.uniform(math.log(0.5), math.log(5)))
    if kind == 0:
        weight = 1.5 * strength * random.normal(size=(visible, hidden))
    else:
        patterns = random.integers(2, 4) if kind == 1 else 1
        left, right = (random.choice([-1.0, 1.0], size=(n, patterns)) for n in (visible, hidden))
        weight = strength * (
            0.7 * left @ right.T / patterns**0.5 + 0.2 * random.normal(size=(visible, hidden))
        )
    # With these biases a state and its complement are equally likely. The noise tilts one over the other.
    tilt = random.choice([0.1, 0.3, 1.0])
    biases = (-weight.sum(axis) / 2 + tilt * random.normal(size=n) for axis, n in ((1, visible), (0, hidden)))
    return RBM.from_weights(weight, *biases).float()


@dataclass
class Outcome:
    distance: float  # of the exact law, from the actual starts and averaged over the kept draws
    well_mixed: bool
    true_burn_in: float
    converged: bool
    burn_in: int | None
    plain: bool  # az.rhat < 1.01 for every unit that varies


def trial(seed: int) -> Outcome:
    import arviz as az

    random = np.random.default_rng(seed)
    pyro.set_rng_seed(seed)
    rbm = random_model(random)
    chains, draws, warmup = (
        int(random.choice(options)) for options in ([4, 16, 64, 256], [50, 200, 1000], [0, 50, 200, 1000])
    )
    together = {"v": torch.randint(2, (rbm.visible.size,))} if random.random() < 0.3 else None
    mcmc = VectorizedMCMC(BlockGibbs(rbm), draws, warmup, together, chains, disable_progbar=True)
    mcmc.run()

    exact, starts = exact_mixing(rbm), mcmc.get_starts()["v"]
    distance = float(exact.distance(exact.laws(warmup + draws, starts)[warmup + 1 :].mean(0)))
    spans = draws / exact.relaxation_time
    report = diagnose(mcmc)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a constant unit divides by zero
        rhat = az.rhat(to_arviz(mcmc), var_names=["v"])["v"].values
    return Outcome(
        distance,
        well_mixed=distance < 0.02 and spans >= 10 and chains * spans >= 400,
        true_burn_in=exact.mixing_time(starts, 0.05),
        converged=report.converged,
        burn_in=report.burn_in,
        plain=not (rhat >= 1.01).any(),
    )


def share(flags: list[bool]) -> str:
    return f"{100 * np.mean(flags):.1f}% ({sum(flags)} of {len(flags)})" if flags else "none"


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--models", type=int, default=2000)
    options.add_argument("--first-seed", type=int, default=500_000)
    arguments = options.parse_args()
    outcomes = [trial(arguments.first_seed + k) for k in range(arguments.models)]

    groups = {
        "far: distance over 0.1": [o for o in outcomes if o.distance > 0.1],
        "well mixed": [o for o in outcomes if o.well_mixed],
        "distance under 0.02, however short the run": [o for o in outcomes if o.distance < 0.02],
    }
    table(
        ["Runs", "`converged`", "`az.rhat < 1.01`"],
        (
            [name, share([o.converged for o in runs]), share([o.plain for o in runs])]
            for name, runs in groups.items()
        ),
    )
    ratios = [
        o.burn_in / o.true_burn_in for o in outcomes if o.converged and o.burn_in and o.true_burn_in >= 10
    ]
    table(
        ["Estimated over true burn-in", "Runs that converge and need 10 sweeps or more"],
        [
            ["within a factor of 3", share([1 / 3 <= ratio <= 3 for ratio in ratios])],
            ["too long", share([ratio > 3 for ratio in ratios])],
            ["too short", share([ratio < 1 / 3 for ratio in ratios])],
            ["median", f"{np.median(ratios):.2f}"],
        ],
    )


if __name__ == "__main__":
    main()
