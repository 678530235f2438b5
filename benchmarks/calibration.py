"""How often `diagnose` is right, on RBMs whose truth is known by enumerating a small layer. It needs no data."""

import argparse
import math
import warnings
from dataclasses import dataclass

import numpy as np
import pyro
import torch

from pyro_rbm import (
    RBM,
    BernoulliLayer,
    BlockGibbs,
    CategoricalLayer,
    GaussianLayer,
    SpinLayer,
    VectorizedMCMC,
    diagnose,
    exact_mixing,
    to_arviz,
)

from .common import table

FAR = "far: the pattern's share is off by over 0.1"
LUCKY = "others: the share is within 0.1, mostly by the luck of the starts"
NEGLIGIBLE = "well mixed: the other mode has a mass of 1e-8"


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


def narrow_model(random: np.random.Generator, mass: float, flipped: bool) -> tuple[RBM, int]:
    """A model in which one to four bits switch on a pattern in 100 to 1,000 units, and the number of those bits.

    They are all on with odds `mass / (1 - mass)` against all off, by a sum over their layer, which holds up to
    four more bits with weak weights. That layer is the hidden one unless the model is `flipped`.
    """
    size, switches = round(10 ** random.uniform(2, 3)), int(random.choice([1, 1, 2, 4]))
    families = [BernoulliLayer(size), SpinLayer(size), GaussianLayer(size), CategoricalLayer(size, 3)]
    wide = families[random.integers(4)].map(torch.Tensor.double)
    wide = wide.tilted(torch.from_numpy(random.choice([0.0, 0.5]) * random.normal(size=wide.width)))
    pattern = random.uniform(1.5, 3) * random.choice([-1.0, 1.0], size=(wide.width, 1))
    pattern *= random.random((wide.width, 1)) < random.choice([0.5, 1.0])
    shares = random.dirichlet(np.full(switches, random.choice([1.0, 100.0])), size=wide.width)
    weak = random.normal(size=(wide.width, random.integers(5))) / size**0.5
    weight = torch.from_numpy(np.hstack([pattern * shares, weak]))

    bits = torch.arange(weight.shape[1])
    states = ((torch.arange(2 ** len(bits))[:, None] >> bits) & 1).double()
    bias = -(wide.mean(torch.from_numpy(pattern[:, 0]) / 2) @ weight) * (bits >= switches)
    log_mass, on = wide.log_normalizer(states @ weight.T) + states @ bias, states[:, :switches].sum(1)
    odds = log_mass[on == switches].logsumexp(0) - log_mass[on == 0].logsumexp(0)
    bias[:switches] = (math.log(mass / (1 - mass)) - odds) / switches
    layers = wide, BernoulliLayer(len(bits)).replace(bias=bias)
    rbm = RBM(*layers[:: -1 if flipped else 1]).double()
    rbm.weight.data = (weight.T if flipped else weight).contiguous()
    return rbm.float(), switches


def narrow_trial(seed: int) -> tuple[str, bool]:
    """The kind of run, and whether `diagnose` found it converged."""
    random = np.random.default_rng(seed)
    pyro.set_rng_seed(seed)
    mass = random.choice([1e-8, 1 - 1e-8]) if random.random() < 0.3 else random.uniform(0.1, 0.9)
    flipped = random.random() < 0.3
    rbm, switches = narrow_model(random, mass, flipped)
    chains, site = int(random.choice([4, 16, 64, 256])), "v" if flipped else "h"
    bits = (rbm.visible if flipped else rbm.hidden).size
    together = {site: torch.zeros(bits)} if random.random() < 0.3 else None
    mcmc = VectorizedMCMC(
        BlockGibbs(rbm), 200, 50, together, chains, disable_progbar=True, save_params=[site]
    )
    mcmc.run()
    error = abs(float(mcmc.get_samples()[site][:, :switches].mean()) - mass)
    negligible = min(mass, 1 - mass) < 1e-3
    kind = FAR if error > 0.1 else NEGLIGIBLE if negligible and error < 0.02 else LUCKY
    return kind, diagnose(mcmc, progress=False).converged


def share(flags: list[bool]) -> str:
    return f"{100 * np.mean(flags):.1f}% ({sum(flags)} of {len(flags)})" if flags else "none"


def narrow_models(seeds: range) -> None:
    outcomes = [narrow_trial(seed) for seed in seeds]
    rows = [[name, share([ok for kind, ok in outcomes if kind == name])] for name in (FAR, LUCKY, NEGLIGIBLE)]
    table(["Runs with a narrow mode", "`converged`"], rows)


def small_models(seeds: range) -> None:
    outcomes = [trial(seed) for seed in seeds]
    groups = {
        "far: distance over 0.1": [o for o in outcomes if o.distance > 0.1],
        "well mixed": [o for o in outcomes if o.well_mixed],
        "distance under 0.02, however short the run": [o for o in outcomes if o.distance < 0.02],
    }
    rows = [
        [name, share([o.converged for o in x]), share([o.plain for o in x])] for name, x in groups.items()
    ]
    table(["Runs", "`converged`", "`az.rhat < 1.01`"], rows)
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


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--models", type=int, default=2000, help="small models")
    options.add_argument("--narrow", type=int, default=400, help="large models with a narrow mode")
    options.add_argument("--first-seed", type=int, default=500_000)
    arguments = options.parse_args()
    for part, count in ((small_models, arguments.models), (narrow_models, arguments.narrow)):
        if count:
            part(range(arguments.first_seed, arguments.first_seed + count))


if __name__ == "__main__":
    main()
