"""The job that test_distributed.py runs under torchrun: python ranks.py FOLDER [kill]."""

import os
import sys
from pathlib import Path

import pyro
import torch
from oracle import random_rbm

import pyro_rbm as pr

OPTIONS = {"updates": 600, "progress": False}


def problem():
    pyro.set_rng_seed(0)
    source = random_rbm(8, 3, spread=1.5)
    with pr.local():
        return source, pr.sample(source, 2001)


def main(folder, kill):
    rank, (source, data) = int(os.environ["RANK"]), problem()

    def die(rbm, history):
        if kill and rank == 1 and len(history) == 10:
            os.kill(os.getpid(), 9)

    def trained(**options):
        pyro.set_rng_seed(rank)  # the ranks start from different weights, and must end with the same
        rbm = pr.RBM(8, 4)
        pr.fit(rbm, data, **OPTIONS, **options)
        return rbm.state_dict()

    results = {"resumed": trained(checkpoint=folder / "run.safetensors", callbacks=[die]), "whole": trained()}
    pyro.set_rng_seed(0)  # the same seed everywhere must still give each rank its own numbers
    mcmc = pr.VectorizedMCMC(
        pr.BlockGibbs(source), 30, 30, {"v": data[0]}, num_chains=2001, disable_progbar=True
    )
    mcmc.run()
    z = pr.log_partition(source, pr.AIS(chains=200, sweeps=200))
    results |= {
        "chains": mcmc.get_samples(group_by_chain=True)["v"],
        "draws": pr.sample(source, 2001),
        "z": [z.lower, z.upper],
    }
    try:
        pr.fit(pr.RBM(8, 4), data[: 100 + rank], **OPTIONS)
    except ValueError as error:
        results["refusal"] = str(error)
    torch.save(results, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), kill=len(sys.argv) > 2)
