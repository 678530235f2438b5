import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from mixing_models import finished, two_modes
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm, state_index
from pyro.infer import NUTS

from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC, use_backend
from pyro_rbm.sampling.series import singular_vectors


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("family", ["bernoulli", "spin", "categorical", "mixed"])
def test_chains_reach_the_models_law(family, backend):
    rbm = random_rbm(family, "bernoulli", 0.7)
    truth = Truth(rbm)
    with use_backend(backend):
        v = finished(rbm, 1, 40, 5000).get_samples()["v"]
        wrong = finished(random_rbm(family, "bernoulli", 0.4), 1, 40, 5000).get_samples()["v"]
    assert p_value(v, truth.v, truth.p_v) > SIGNIFICANCE > p_value(wrong, truth.v, truth.p_v)


def test_a_draw_is_exactly_the_kernels_sweeps_from_each_chains_own_start():
    rbm = two_modes(1.2, 3, 2)
    truth, starts = Truth(rbm), torch.tensor([[0.0] * 3, [1.0] * 3]).repeat(4000, 1)
    v = finished(BlockGibbs(rbm, sweeps=2), 1, 0, 8000, initial_params={"v": starts}).get_samples()["v"]
    for k, row in enumerate(state_index(starts[:2], truth.v)):
        one, two = (np.linalg.matrix_power(truth.transition(), n)[row] for n in (1, 2))
        assert p_value(v[k::2], truth.v, two) > SIGNIFICANCE > p_value(v[k::2], truth.v, one)
    assert torch.equal(starts[:2], torch.tensor([[0.0] * 3, [1.0] * 3]))


@pytest.mark.parametrize("chains", [1, 7, 100_000])
def test_shapes_and_storage(chains):
    mcmc = finished(RBM(5, 3), 3, 2, chains)
    samples = mcmc.get_samples(group_by_chain=True)
    assert {name: (x.shape, x.dtype) for name, x in samples.items()} == {
        "v": ((chains, 3, 5), torch.float32),
        "h": ((chains, 3, 3), torch.float32),
    }
    assert mcmc.get_samples()["v"].shape == (3 * chains, 5)
    assert mcmc.get_warmup()["h"].shape == (chains, 2, 3)
    assert {x.element_size() for _, draws in mcmc.finished.stretches for x in draws.sites.values()} == {1}


@pytest.mark.parametrize("family", ["bernoulli", "gaussian", "table"])
def test_recorded_series_are_those_of_the_draws(family):
    rbm = random_rbm(family, "bernoulli", temperature=2.0, dtype=torch.float64)
    mcmc = finished(rbm, 5, 3, 4)
    samples, series = mcmc.get_samples(group_by_chain=True), mcmc.get_series()
    assert samples["v"].dtype == torch.float64
    torch.testing.assert_close(series["free_energy"], rbm.free_energy(samples["v"]))
    torch.testing.assert_close(series["energy"], rbm.energy(samples["v"], samples["h"]))
    torch.testing.assert_close(series["hidden_mean"], samples["h"].mean(-1))
    assert mcmc.get_series(warmup=True)["energy"].shape == (4, 8)


def test_series_of_a_plate_add_up_and_leave_out_what_is_observed():
    rbm, data = random_rbm(5, 3), torch.tensor([[1.0, 0, 1, 1, 0], [0, 0, 0, 1, 1]])
    mcmc = VectorizedMCMC(BlockGibbs(rbm), 6, 0, num_chains=4)
    mcmc.run(data)
    h, series = mcmc.get_samples(group_by_chain=True)["h"], mcmc.get_series()
    assert list(series) == ["energy", "hidden_mean"]
    torch.testing.assert_close(series["energy"], rbm.energy(data, h).sum(-1), atol=1e-4, rtol=0)
    assert "free_energy" not in finished(pyro.condition(rbm, {"h": torch.ones(3)}), 4, 0, 2).get_series()


def test_projections_use_the_leading_singular_vectors_and_no_global_random_numbers():
    matrix = torch.randn(60, 3) * torch.tensor([9.0, 5, 3]) @ torch.randn(3, 40) + torch.randn(60, 40)
    before = torch.get_rng_state()
    overlap = singular_vectors(matrix, 3) @ torch.linalg.svd(matrix).U[:, :3]
    torch.testing.assert_close(overlap.abs(), torch.eye(3), atol=1e-3, rtol=0)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("names", [["v", "h"], ["h"], []])
def test_only_the_sites_asked_for_are_kept(names):
    mcmc = finished(RBM(5, 3), 1, 1, 4, save_params=names)
    assert {name: x.shape[-1] for name, x in mcmc.get_samples().items()} == {
        n: 5 if n == "v" else 3 for n in names
    }
    assert mcmc.get_series(warmup=True)["free_energy"].shape == (4, 2)


def test_default_starts_are_dispersed_and_shared_by_superchains():
    data = torch.tensor([[0.9, 0.2] * 10])
    mcmc = finished(RBM(20, 4), 1, 0, 256, start_data=data.numpy())
    starts = mcmc.get_starts()["v"].view(32, 8, 20)
    assert (starts == starts[:, :1]).all()
    distinct = {tuple(row) for row in starts[:, 0].tolist()}
    assert {(0,) * 20, (1,) * 20, (1, 0) * 10} < distinct
    assert len(distinct) > 12


def test_a_users_series_needs_no_sites_kept():
    function = {"first": lambda sites: sites["v"][:, 0] > 0}
    kept = finished(RBM(5, 3), series=function)
    assert torch.equal(kept.get_series()["first"], kept.get_samples(group_by_chain=True)["v"][..., 0])
    assert finished(RBM(5, 3), series=function, save_params=[]).get_series()["first"].shape == (64, 100)


def test_the_hook_sees_every_draw():
    seen = []
    mcmc = finished(
        RBM(5, 3), 3, 2, 4, hook_fn=lambda kernel, sites, *where: seen.append((*where, sites["v"]))
    )
    assert [step[:2] for step in seen] == [("Warmup", 0), ("Warmup", 1), *(("Sample", i) for i in range(3))]
    assert torch.equal(
        torch.stack([step[2] for step in seen[2:]], 1), mcmc.get_samples(group_by_chain=True)["v"]
    )


def test_a_run_is_repeatable_and_can_be_continued():
    rbm = random_rbm(5, 3)
    pyro.set_rng_seed(1)
    whole = finished(rbm, 30, 10, 8).get_samples(group_by_chain=True)["v"]
    pyro.set_rng_seed(1)
    mcmc = finished(rbm, 10, 10, 8)
    rbm.weight.data.zero_()  # training afterwards does not change the run's model
    mcmc.extend(10)
    assert torch.equal(mcmc.get_samples(group_by_chain=True)["v"], whole[:, :20])
    mcmc.extend(10, discard=True)
    assert torch.equal(mcmc.get_samples(group_by_chain=True)["v"], whole[:, 20:])
    assert (mcmc.warmup_steps, mcmc.num_samples) == (30, 10)


def test_resampling_picks_whole_draws():
    mcmc = finished(RBM(30, 20), 2, 2, 3)
    mcmc.extend(2)
    rows = {tuple(row) for row in torch.cat(list(mcmc.get_samples().values()), 1).tolist()}
    assert {tuple(row) for row in torch.cat(list(mcmc.get_samples(300).values()), 1).tolist()} == rows
    assert mcmc.get_samples(7, group_by_chain=True)["v"].shape == (3, 7, 30)


def test_automatic_warm_up_follows_the_models_pace():
    easy, slow = (finished(two_modes(coupling), 10, "auto", 128) for coupling in (0.3, 1.5))
    assert easy.warmed_up is slow.warmed_up is True
    assert easy.warmup_steps <= 64 < 128 <= slow.warmup_steps
    with pytest.warns(RuntimeWarning, match="budget of 300 .* ParallelTempering"):
        stuck = finished(two_modes(6), 10, "auto", max_warmup_steps=300)
    assert (stuck.warmed_up, stuck.warmup_steps) == (False, 300)


def test_a_constant_unit_spoils_only_its_own_summary(capsys):
    rbm = RBM.from_weights(torch.zeros(3, 2), [-60.0, 0, 2], [0.0, 0])
    mcmc = finished(rbm, 200, 10, 8)
    found = mcmc.diagnostics()["v"]
    assert found["n_eff"].isnan().tolist() == found["r_hat"].isnan().tolist() == [True, False, False]
    assert (found["n_eff"][1:] > 1200).all()
    mcmc.summary()
    rows = {
        line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line.strip()
    }
    mean = mcmc.get_samples()["v"][:, 2].mean()
    assert rows["v[2]"][:5] == [f"{mean:.2f}", f"{(mean * (1 - mean)).sqrt():.2f}", "1.00", "0.00", "1.00"]
    assert "free_energy" in rows


def test_a_run_that_cannot_fit_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr(BlockGibbs, "starts", lambda *args: pytest.fail("the chains were started"))
    with pytest.raises(MemoryError, match=r"100,000 chains .* GiB.* save_params"):
        finished(RBM(784, 500), 100_000, 0, 100_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "num_chains"),
        ({"draws": 2.5}, "num_samples"),
        ({"warmup": "automatic"}, 'unless it is "auto"'),
        ({"save_params": ["x"]}, "save_params names 'x'"),
        ({"initial_params": {"v": torch.zeros(3, 5)}}, r"must be \(64, 5\)"),
        ({"initial_params": {"visible": torch.zeros(5)}}, "initial_params names 'visible'"),
        ({"initial_params": {"v": torch.full((5,), 255)}}, "255"),
        ({"start_data": torch.zeros(2, 4)}, "start_data has shape"),
        ({"series": {"all": lambda sites: sites["v"]}}, "one number for each draw"),
        ({"series": {"energy": lambda sites: sites["v"][:, 0]}}, "already a series"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        finished(RBM(5, 3), **options)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="not NUTS"):
        VectorizedMCMC(NUTS(lambda: pyro.sample("x", dist.Normal(0, 1))), 10)
    with pytest.raises(RuntimeError, match=r"run\(\) first"):
        VectorizedMCMC(BlockGibbs(RBM(5, 3)), 10).get_samples()
