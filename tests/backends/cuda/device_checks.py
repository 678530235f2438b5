"""The package's main calls on a model that is not on the CPU: on a stand-in device, and on a GPU."""

import pyro
import pytest
import torch
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm

import pyro_rbm as pr
from pyro_rbm.training.equilibrium.trainer import EquilibriumTrainer

QUIET = {"progress": False}


def rows_for(rbm, count=60):
    return pr.sample(rbm, count, **QUIET).cpu()


def with_gaps(rows):
    return rows.masked_fill(torch.arange(rows.numel()).view_as(rows) % 7 == 0, torch.nan)


def vectorized(kernel, draws=8, chains=16):
    mcmc = pr.VectorizedMCMC(kernel, draws, 10, num_chains=chains, disable_progbar=True)
    mcmc.run()
    return mcmc


def stock_mcmc(rbm):
    mcmc = pyro.infer.MCMC(pr.BlockGibbs(rbm), 3, 2, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()["v"]


def fitted(rbm, data, **options):
    pr.fit(rbm, data, epochs=2, batch_size=20, **options, **QUIET)
    return rbm.weight


def trained_by_default(device, monkeypatch):
    """The trainer after a short default `fit` of a model with two far-apart modes, too large to enumerate."""
    trainers, update = [], EquilibriumTrainer.update
    monkeypatch.setattr(
        EquilibriumTrainer, "update", lambda *given: trainers.append(given[0]) or update(*given)
    )
    mode = torch.arange(40) % 2
    weight = (mode - 0.5)[:, None].repeat(1, 32)
    rbm = pr.RBM.from_weights(weight, -weight.sum(1) / 2, -weight.sum(0) / 2).to(device)
    data = torch.stack([mode, 1 - mode]).repeat(30, 1).bool() ^ (torch.rand(60, 40) < 0.02)
    pr.fit(rbm, data, updates=2, **QUIET)
    assert len(trainers) == 2
    assert len(trainers[0].sampler.chains.regions) == 2
    assert rbm.weight.isfinite().all()
    assert not torch.equal(rbm.weight.cpu(), weight)
    return trainers[0]


def svi(rbm):
    loss = pr.ContrastiveDivergence(k=1)
    pyro.infer.SVI(rbm.marginal, lambda data: None, pyro.optim.SGD({"lr": 0.1}), loss).step(
        rbm.encode(rows_for(rbm))
    )
    return rbm.weight


CALLS = {
    "model": lambda rbm: rbm()[1],
    "log_prob": lambda rbm: rbm.distribution().log_prob(rbm.encode(rows_for(rbm))),
    "gibbs": lambda rbm: pr.gibbs(rbm, rows_for(rbm).numpy(), 2)[0],
    "sample": lambda rbm: pr.sample(rbm, 9, sweeps=2, **QUIET),
    "impute": lambda rbm: pr.impute(rbm, with_gaps(rows_for(rbm, 4)).to(rbm.weight), **QUIET),
    "mcmc": stock_mcmc,
    "vectorized": lambda rbm: vectorized(pr.BlockGibbs(rbm)).get_samples()["v"],
    "tempering": lambda rbm: vectorized(pr.ParallelTempering(rbm)).get_samples()["v"],
    "cd": lambda rbm: fitted(rbm, rows_for(rbm), method=pr.CD(1), validation=rows_for(rbm)),
    "pcd_with_gaps": lambda rbm: fitted(rbm, with_gaps(rows_for(rbm)), method=pr.PCD(1)),
    "tempered": lambda rbm: fitted(rbm, rows_for(rbm), method=pr.Tempered(1)),
    "svi": svi,
}


class DeviceChecks:
    """A subclass has a `device` fixture."""

    @pytest.mark.parametrize("visible", ["bernoulli", "table"])
    @pytest.mark.parametrize("call", CALLS)
    def test_results_stay_on_the_device(self, device, visible, call):
        result = CALLS[call](random_rbm(visible, 3, spread=0.5).to(device))
        assert result.device.type == device.type
        assert result.isfinite().all()

    def test_the_default_fit_stays_on_the_device(self, device, monkeypatch):
        trainer = trained_by_default(device, monkeypatch)
        state = trainer.state() | trainer.model.state_dict()
        elsewhere = [name for name, x in state.items() if x.ndim and x.device.type != device.type]
        assert all(name.startswith("numbers/") for name in elsewhere)  # Python's, packed for a checkpoint

    def test_draws_follow_the_law_and_can_be_diagnosed(self, device):
        rbm = random_rbm("mixed", "spin", spread=0.5)
        truth, mcmc = Truth(rbm), vectorized(pr.BlockGibbs(rbm.to(device), sweeps=2), 40, 1000)
        assert p_value(mcmc.get_samples(group_by_chain=True)["v"][:, -1], truth.v, truth.p_v) > SIGNIFICANCE
        assert pr.diagnose(mcmc).converged
        assert pr.to_arviz(mcmc).posterior["v"].shape == (1000, 40, 3)

    @pytest.mark.parametrize("with_data", [False, True])
    def test_log_partitions_agree_with_enumeration(self, device, with_data):
        rbm = random_rbm("mixed", "spin", spread=0.5)
        exact, data = Truth(rbm).log_partition, rows_for(rbm) if with_data else None
        assert pr.log_partition(rbm.to(device), "exact").value == pytest.approx(exact, abs=1e-5)
        estimate = pr.log_partition(rbm, pr.AIS(chains=256, sweeps=50), data=data, **QUIET)
        assert estimate.lower < exact < estimate.upper < estimate.lower + 0.5
