"""Train a 784×500 RBM on MNIST by CD-k, run 256 chains of it, and print ArviZ's R-hat and ESS."""

import arviz as az
import pyro

from pyro_rbm import CD, RBM, BlockGibbs, VectorizedMCMC, diagnose, fit, to_arviz

from .common import binarized_mnist, parser, table, timed

SERIES = ["free_energy", "energy", "visible_mean", "projection_1"]


def main() -> None:
    images = binarized_mnist(parser(__doc__).parse_args().data)["train"]
    pyro.set_rng_seed(0)
    rbm = RBM(784, 500)
    _, training = timed(lambda: fit(rbm, images, method=CD(k=10), epochs=10, progress=False))
    options = {"num_chains": 256, "save_params": [], "disable_progbar": True}
    mcmc = VectorizedMCMC(BlockGibbs(rbm, sweeps=20), num_samples=1000, warmup_steps=1000, **options)
    _, sampling = timed(mcmc.run)
    print(f"Training took {training:.0f} s, and sampling {sampling:.0f} s.")

    posterior = to_arviz(mcmc).posterior
    draws = {name: posterior[name].values for name in SERIES}
    rows = ([f"`{name}`", f"{az.rhat(x):.3f}", f"{az.ess(x):,.0f}"] for name, x in draws.items())
    table(["Series", "`az.rhat`", "`az.ess`"], rows)
    print(f"\n{diagnose(mcmc)}")


if __name__ == "__main__":
    main()
