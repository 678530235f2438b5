import pyro
import pyro.distributions as dist
import pytest
import torch
from mixing_models import finished, two_modes
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm
from pyro.infer import MCMC

from pyro_rbm import RBM, ParallelTempering, VectorizedMCMC, diagnose, to_arviz
from pyro_rbm.sampling import tempered_chains
from pyro_rbm.sampling.annealing import base_from


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_tempering_finds_the_weights_of_modes_that_gibbs_never_leaves(backend):
    rbm = two_modes(5, 4, 3, tilt=0.3)
    truth, options = Truth(rbm), {"initial_params": {"v": torch.zeros(4)}}
    tempered = finished(ParallelTempering(rbm, backend=backend), 1, 150, 1000, **options).get_samples()["v"]
    plain = finished(rbm, 1, 150, 1000, **options).get_samples()["v"]
    assert p_value(tempered, truth.v, truth.p_v) > SIGNIFICANCE > p_value(plain, truth.v, truth.p_v)


@pytest.mark.parametrize(("visible", "hidden"), [("categorical", "spin"), ("gaussian", "bernoulli")])
def test_other_families_at_a_temperature(visible, hidden):
    rbm = random_rbm(visible, hidden, 1.5, temperature=1.5)
    truth, mcmc = Truth(rbm), finished(ParallelTempering(rbm, sweeps=2), 2, 40, 2000)
    samples = mcmc.get_samples(group_by_chain=True)
    assert p_value(samples["h"][:, -1], truth.h, truth.p_h) > SIGNIFICANCE
    torch.testing.assert_close(mcmc.get_series()["energy"], rbm.energy(*samples.values()), atol=1e-3, rtol=0)


def test_each_row_of_a_plate_keeps_its_evidence():
    rbm = two_modes(2.5, 4, 3)
    truth, data = Truth(rbm), torch.tensor([[0, 1, torch.nan, torch.nan], [torch.nan] * 3 + [1]])
    mcmc = VectorizedMCMC(ParallelTempering(rbm), 1, 100, num_chains=1000)
    mcmc.run(data)
    for row, v in zip(data, mcmc.get_samples()["v"].unbind(1)):
        allowed = ((torch.tensor(truth.v) == row) | row.isnan()).all(1).numpy()
        assert p_value(v, truth.v, truth.p_v * allowed) > SIGNIFICANCE


def test_modes_with_very_different_slopes_still_cross_the_ladder(monkeypatch):
    # One hidden unit switches on a sharp pattern. The rest of the mass is noise, with no coupling energy.
    weight, bias = torch.full((60, 1), 6.0), torch.full((60,), -1.0)
    gain = (torch.nn.functional.softplus(bias + 6) - torch.nn.functional.softplus(bias)).sum()
    kernel = ParallelTempering(RBM.from_weights(weight, bias, -gain[None]))

    def switch():
        return finished(kernel, 1000, 500, 16).get_samples(group_by_chain=True)["h"][..., 0]

    def matched_base(chains, rows):
        chains.run(200)
        return base_from(chains.machine, chains.state()[0][:, None])

    balanced = switch()
    assert abs(balanced.mean() - 0.5) < 4 * balanced.mean(1).std() / 16**0.5
    monkeypatch.setattr(tempered_chains, "balanced_base", matched_base)
    assert balanced.diff().count_nonzero() > max(10 * switch().diff().count_nonzero(), 500)


def test_warm_up_evens_out_the_swap_rates_and_then_stops():
    mcmc = finished(ParallelTempering(two_modes(1, 30, 20), rungs=12), 400, 300, 32)
    stats = to_arviz(mcmc).sample_stats
    rates, betas = stats["swap_rate"].mean(("chain", "draw")).values, stats["beta"].values
    assert rates.max() - rates.min() < 0.15
    assert (betas == betas[0, 0]).all()
    assert (betas[0, 0, 0], betas[0, 0, -1]) == (0, 1)
    assert stats["round_trips"].values[:, -1].min() > 0
    report = diagnose(mcmc)
    assert report.converged
    assert "12 rungs" in str(report)


def test_stock_mcmc_runs_it():
    mcmc = MCMC(ParallelTempering(two_modes(6)), 1500, 100, disable_progbar=True)
    mcmc.run()
    assert 0.3 < mcmc.get_samples()["v"].mean() < 0.7
    assert to_arviz(mcmc).sample_stats["round_trips"].values[0, -1] > 50


def test_refusals():
    def model():
        a = pyro.sample("a", dist.Bernoulli(logits=torch.zeros(3)).to_event(1))
        pyro.factor("triple", a.prod(-1))

    with pytest.raises(Exception, match="ParallelTempering can temper"):
        finished(ParallelTempering(model))
    with pytest.raises(ValueError, match="rungs"):
        ParallelTempering(RBM(3, 2), rungs=1)
    with pytest.raises(MemoryError, match="fewer chains or rungs"):
        finished(ParallelTempering(RBM(784, 500), rungs=10**7), 1, 0, 4)
