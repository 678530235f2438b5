import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from mixing_models import autoregressive, finished
from oracle import random_rbm
from pyro.infer import MCMC, NUTS

from pyro_rbm import RBM, BlockGibbs, CategoricalLayer, ParallelTempering, nested_rhat, to_arviz

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz as az

LEGACY = az.__version__.startswith("0.")


@pytest.mark.parametrize("compact", [False, True])
def test_arviz_takes_the_draws(compact):
    mcmc = finished(random_rbm(3, 2, 0.5), 200, 30, 4)
    idata = to_arviz(mcmc, compact=compact)
    assert type(idata).__name__ == ("InferenceData" if LEGACY else "DataTree")
    assert idata.posterior["v"].dims == ("chain", "draw", "v_dim_0")
    assert idata.posterior["v"].dtype == (np.int8 if compact else np.float32)
    np.testing.assert_array_equal(idata.posterior["v"], mcmc.get_samples(group_by_chain=True)["v"])
    np.testing.assert_array_equal(idata.warmup_posterior["h"], mcmc.get_warmup()["h"])
    np.testing.assert_array_equal(idata.sample_stats["energy"], mcmc.get_series()["energy"])
    assert (az.rhat(idata)["v"] < 1.03).all()
    assert az.ess(idata)["free_energy"] > 300
    assert {"v[2]", "free_energy"} < set(az.summary(idata).index)


@pytest.mark.parametrize("categories", [2, 200])
def test_compact_draws_can_be_plotted(categories):
    import matplotlib.pyplot as plt

    mcmc = finished(RBM(CategoricalLayer(1, categories), 2), 50, 10, 4)
    idata = to_arviz(mcmc, compact=True)
    np.testing.assert_array_equal(idata.posterior["v"], mcmc.get_samples(group_by_chain=True)["v"])
    (az.plot_posterior if LEGACY else az.plot_dist)(idata, var_names=["v", "h"])
    plt.close("all")


def test_the_trace_plot_shows_the_chains():
    import matplotlib.pyplot as plt

    az.plot_trace(to_arviz(finished(random_rbm(2, 2), 50, 10, 2)), var_names=["v", "free_energy"])
    assert sum(len(line.get_xdata()) == 50 for axes in plt.gcf().axes for line in axes.lines) == 6
    plt.close("all")


def test_netcdf_round_trip_keeps_column_names_and_tempering(tmp_path):
    frame = pd.DataFrame({"mass": [3.7, 5.0, 4.1], "isle": ["a", "b", "c"]})
    idata = to_arviz(finished(ParallelTempering(RBM.for_data(frame, 2), rungs=3), 20, 10, 4))
    idata.to_netcdf(str(tmp_path / "run.nc"))
    again = az.from_netcdf(str(tmp_path / "run.nc"))
    assert list(again.posterior["v_dim_0"].values) == ["mass", "isle"]
    assert again.sample_stats["swap_rate"].dims == ("chain", "draw", "rung_pair")
    for group, name in [
        ("posterior", "v"),
        ("warmup_posterior", "free_energy"),
        ("sample_stats", "round_trips"),
    ]:
        np.testing.assert_array_equal(again[group][name], idata[group][name])


def test_a_warm_up_without_sites_keeps_its_series():
    idata = to_arviz(
        finished(RBM(5, 3), 10, 20, 4, save_warmup=False), series={"sum": lambda s: s["v"].sum(1)}
    )
    assert "v" not in idata.warmup_posterior
    assert idata.warmup_posterior["free_energy"].shape == (4, 20)
    np.testing.assert_array_equal(idata.posterior["sum"], idata.posterior["v"].sum("v_dim_0"))


@pytest.mark.parametrize("names", [["v", "h"], ["v"]])
def test_stock_draws_get_their_series(names):
    rbm = random_rbm(5, 3, temperature=2.0)
    mcmc = MCMC(BlockGibbs(rbm), 30, 5, disable_progbar=True, save_params=names)
    mcmc.run()
    posterior = to_arviz(mcmc).posterior
    v = mcmc.get_samples(group_by_chain=True)["v"]
    np.testing.assert_array_equal(posterior["v"], v)
    np.testing.assert_allclose(posterior["free_energy"], rbm.free_energy(v).detach(), atol=1e-5)


def test_another_packages_kernel_goes_through():
    mcmc = MCMC(NUTS(lambda: pyro.sample("x", dist.Normal(0.0, 1.0))), 10, 10, disable_progbar=True)
    with pytest.raises(RuntimeError, match=r"run\(\) first"):
        to_arviz(mcmc)
    mcmc.run()
    assert to_arviz(mcmc).posterior["x"].shape == to_arviz(mcmc).sample_stats["diverging"].shape == (1, 10)
    with pytest.raises(TypeError, match="not dict"):
        to_arviz(mcmc.get_samples())


def offset_superchains():
    superchains = np.arange(24) // 4
    wave = np.sin(np.arange(24 * 9).reshape(24, 9) ** 2)
    return wave + 0.2 * superchains[:, None], superchains


@pytest.mark.skipif(LEGACY, reason="ArviZ 0.23 has no nested R-hat")
@pytest.mark.parametrize("method", ["rank", "identity"])
def test_nested_rhat_is_arvizs(method):
    from arviz_stats.base import array_stats

    ties = autoregressive(24, 11, 0.8)[..., 0].double().round().numpy()
    for draws, superchains in [offset_superchains(), (ties, np.arange(24) % 3), (ties, np.arange(24))]:
        expected = array_stats.rhat_nested(draws, superchains, method=method)
        assert nested_rhat(draws, superchains, rank=method == "rank") == pytest.approx(expected, rel=1e-10)


def test_nested_rhat_follows_its_definition():
    draws, superchains = offset_superchains()
    nest = draws.reshape(6, 4, 9)
    within = nest.mean(2).var(1, ddof=1) + nest.var(2, ddof=1).mean(1)
    expected = (1 + nest.mean((1, 2)).var(ddof=1) / within.mean()) ** 0.5
    assert nested_rhat(torch.tensor(draws), superchains, rank=False) == pytest.approx(expected)
    assert np.isnan(nested_rhat(np.full_like(draws, np.nan), superchains))
    with pytest.raises(ValueError, match="two superchains"):
        nested_rhat(draws, np.zeros(24))
