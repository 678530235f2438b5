"""`python -m pyro_rbm`: train on the bundled digits, sample, diagnose the chains and save a picture."""

import argparse

import pyro

from . import RBM, BlockGibbs, VectorizedMCMC, datasets, diagnose, fit, log_likelihood, plots


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pyro_rbm", description=__doc__)
    parser.add_argument("--figure", default="pyro_rbm_demo.png", help="where to save the picture")
    path = parser.parse_args().figure
    pyro.set_rng_seed(0)

    images = datasets.digits()[0] > 0.5
    train, held_out = images[:1500], images[1500:]
    rbm = RBM(64, 16)
    print(f"Training {rbm} on {len(train):,} digits. The first run also compiles the kernels.")
    fit(rbm, train)
    print(f"Held-out log-likelihood: {log_likelihood(rbm, held_out)} nats an image\n")

    mcmc = VectorizedMCMC(BlockGibbs(rbm, sweeps=5), num_samples=500, warmup_steps="auto", num_chains=64)
    mcmc.run()
    print(diagnose(mcmc))
    plots.dashboard(mcmc).savefig(path)
    print(f"\nSaved the chains' dashboard to {path}")


if __name__ == "__main__":
    main()
