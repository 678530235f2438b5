"""Train a 784×500 RBM on MNIST by CD-k, run 256 chains of it, and print ArviZ's R-hat and ESS."""

import arviz as az
import pyro

from pyro_rbm import CD, RBM, BlockGibbs, VectorizedMCMC, backends, diagnose, fit, to_arviz

from .common import binarized_mnist, parser, table, timed

SERIES = ["free_energy", "energy", "visible_mean", "projection_1"]


def train_and_sample(
    rbm: RBM, rows, epochs: int = 10, chains: int = 256, draws: int = 1000, sweeps: int = 20
):
    _, training = timed(lambda: fit(rbm, rows, method=CD(k=10), epochs=epochs, progress=False))
    options = {"num_chains": chains, "save_params": [], "disable_progbar": True}
    mcmc = VectorizedMCMC(BlockGibbs(rbm, sweeps=sweeps), num_samples=draws, warmup_steps=draws, **options)
    _, sampling = timed(mcmc.run)
    print(f"The {backends.choose(rbm.machine()).name} back end ran on {rbm.weight.device}.")
    print(f"Training took {training:.0f} s, and sampling {sampling:.0f} s.", flush=True)

    posterior = to_arviz(mcmc).posterior
    series = {name: posterior[name].values for name in SERIES}
    cells = ([f"`{name}`", f"{az.rhat(x):.3f}", f"{az.ess(x):,.0f}"] for name, x in series.items())
    table(["Series", "`az.rhat`", "`az.ess`"], cells)
    print(f"\n{diagnose(mcmc)}")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = arguments.parse_args()
    images = binarized_mnist(options.data)["train"]
    pyro.set_rng_seed(0)
    train_and_sample(RBM(784, 500).to(options.device), images)


if __name__ == "__main__":
    main()
