"""BlockGibbs on posteriors that are one RBM, and under Pyro's own drivers."""

import copy
import json
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from mixing_models import two_modes
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm
from posterior import bits, fit_of, joined, pairs, run
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.mcmc.api import StreamingMCMC

from pyro_rbm import RBM, BlockGibbs, ParallelTempering, RBMDistribution
from pyro_rbm.mcmc import tempering_kernel
from pyro_rbm.models import distribution

NAN = torch.nan


def stock(model, *args, draws=20, sweeps=1, driver=MCMC, **options):
    kernel = model if isinstance(model, BlockGibbs) else BlockGibbs(model, sweeps)
    mcmc = driver(kernel, draws, **{"warmup_steps": 5, "disable_progbar": True} | options)
    mcmc.run(*args)
    return mcmc


def sticky():
    """An RBM that never leaves all off or all on."""
    return RBM.from_weights(torch.full((4, 4), 30.0), torch.full((4,), -60.0), torch.full((4,), -60.0))


@pytest.mark.parametrize(("visible", "hidden"), [(3, 2), ("mixed", "spin")])
def test_stock_mcmc_draws_from_the_model(visible, hidden):
    rbm = random_rbm(visible, hidden, spread=0.7, temperature=1.5)
    draws, truth = stock(rbm, draws=4000, sweeps=20).get_samples(), Truth(rbm)
    assert p_value(joined(draws, "v", "h"), pairs(truth), truth.joint.ravel()) > SIGNIFICANCE
    rbm.temperature = 1.0
    assert p_value(joined(draws, "v", "h"), pairs(truth), Truth(rbm).joint.ravel()) < SIGNIFICANCE


def test_sample_makes_one_sweep_from_the_values_that_it_is_given():
    rbm = random_rbm(3, 2)
    kernel, truth = BlockGibbs(rbm.marginal), Truth(rbm)
    kernel.setup(0)
    draws = torch.stack([kernel.sample({"v": torch.tensor([1.0, 0.0, 1.0])})["v"] for _ in range(600)])
    assert p_value(draws, truth.v, truth.transition()[5]) > SIGNIFICANCE
    assert p_value(draws, truth.v, truth.transition()[2]) < SIGNIFICANCE


def test_a_draw_that_is_changed_in_place_is_continued_from():
    kernel = BlockGibbs(sticky().marginal)
    kernel.setup(0)
    params = {"v": torch.zeros(4)}
    for _ in range(5):
        params = kernel.sample(params)
    params["v"].fill_(1)
    assert kernel.sample(params)["v"].sum() == 4


def test_any_names_nested_plates_and_biases_that_differ_by_row():
    weight, biases = torch.randn(3, 2), torch.randn(2, 1, 3)

    def model():
        rbm = RBMDistribution(dist.Bernoulli(logits=biases), dist.Bernoulli(logits=torch.zeros(2)), weight)
        with pyro.plate("inner", 3), pyro.plate("outer", 2):
            pixels = pyro.sample("pixels", rbm)
            pyro.deterministic("ink", pixels.sum(-1))
            pyro.sample("code", rbm.hidden_given(pixels))

    kernel, draws = run(model)
    assert (kernel.target.visible, kernel.target.hidden, kernel.target.rows) == ("pixels", "code", 6)
    for row in range(2):
        truth = Truth(RBM.from_weights(weight, biases[row], torch.zeros(2)))
        both = torch.cat([draws[name][:, row, 2] for name in ("pixels", "code")], 1)
        assert p_value(both, pairs(truth), truth.joint.ravel()) > SIGNIFICANCE


def test_missing_units_in_any_pattern_and_in_either_layer():
    rbm = random_rbm(3, 2)
    v = torch.tensor([[1, NAN, NAN], [NAN, NAN, NAN], [0, 1, 1], [NAN, 0, NAN]])
    h = torch.tensor([[NAN, NAN], [1, 0], [NAN, 1], [0, NAN]])
    kernel, draws = run(pyro.condition(rbm, {"h": h}), v)
    assert kernel.target is not None
    for row in range(4):
        mass = np.log(Truth(rbm).joint.ravel())
        mass[((bits(5) - torch.cat([v[row], h[row]])).abs() > 0).any(1)] = -np.inf
        assert fit_of(torch.cat([draws["v"][:, row], draws["h"][:, row]], 1), bits(5), mass) > SIGNIFICANCE


def test_chains_start_in_a_mode_that_only_the_evidence_makes_matter(monkeypatch):
    # All on is 62 nats below all off, and about as likely once 8 of the units are seen to be on.
    row = torch.tensor([1.0] * 8 + [NAN] * 32)
    rbm = two_modes(1.25, 40, 10, tilt=-1.56)
    assert abs(rbm.free_energy(row.nan_to_num(0)) - rbm.free_energy(row.nan_to_num(1))) < 1
    kernel = BlockGibbs(rbm)
    kernel.setup(0, row)
    ends = kernel.sampler(kernel.starts(30)).advance(5, ["h"], warmup=False).sites["h"][:, -1]
    assert set(ends.float().mean(1).round().tolist()) == {0, 1}

    def tuned_path(pilot, *options):
        pilot.run(5)
        raise LookupError(sorted(set(pilot.state()[1].mean(1).round().tolist())))

    monkeypatch.setattr(tempering_kernel, "tuned_path", tuned_path)
    with pytest.raises(LookupError, match=r"\[0.0, 1.0\]"):
        stock(ParallelTempering(rbm), row)


def test_a_changed_draw_keeps_the_statistics_of_the_earlier_ones():
    def overwrite(kernel, params, stage, i):
        if i == 3:
            params["v"].zero_()

    kernel = ParallelTempering(RBM(3, 2), rungs=3)
    reports = stock(kernel, draws=9, hook_fn=overwrite).diagnostics()
    assert len(reports["swap_rate"]["chain 0"]) == 9


def test_an_observed_layer_is_not_among_the_sites():
    rbm = random_rbm(3, 2)
    for given, other, mass in (("h", "v", Truth(rbm).joint[:, -1]), ("v", "h", Truth(rbm).joint[-1])):
        kernel, draws = run(pyro.condition(rbm, {given: torch.ones(2 if given == "h" else 3)}))
        assert kernel.target is not None
        assert list(draws) == [other]
        assert fit_of(draws[other], bits(draws[other].shape[1]), np.log(mass)) > SIGNIFICANCE


def test_the_modules_methods_inside_a_function_take_the_fast_path():
    rbm = random_rbm(3, 2, temperature=2.0, dtype=torch.float64)
    mcmc = stock(lambda: pyro.sample("b", rbm.hidden_given(pyro.sample("a", rbm.distribution()))))
    assert mcmc.kernel.target.hidden == "b"
    assert mcmc.get_samples()["a"].dtype == torch.float64


def test_parameters_that_the_model_creates_are_constants():
    def model():
        layer = dist.Bernoulli(logits=pyro.param("b", torch.zeros(3)))
        pyro.sample("v", RBMDistribution(layer, layer, pyro.param("W", lambda: torch.randn(3, 3))))

    target = stock(model).kernel.target
    before = pyro.param("W").detach().clone()
    pyro.param("W").data.zero_()
    assert torch.equal(target.machine.weight, before)


def test_setup_pays_for_no_burn_in_and_no_annealing(monkeypatch):
    for name in ("independent_draws", "explore"):
        monkeypatch.setattr(distribution, name, lambda *args, **kwargs: pytest.fail("expensive"))
    rbm = RBM(100, 80)
    assert stock(rbm).get_samples()["v"].shape == (20, 100)
    stock(lambda: pyro.sample("y", dist.Normal(rbm()[0].sum(), 1.0), obs=torch.tensor(50.0)), draws=2)


def test_an_unsorted_save_params_does_not_scramble_the_sites():
    rbm = RBM.from_weights(torch.zeros(3, 2), torch.full((3,), 60.0), torch.full((2,), -60.0))
    draws = stock(rbm, save_params=["v", "h"]).get_samples()
    assert draws["v"].all()
    assert not draws["h"].any()
    assert list(stock(rbm, save_params=["v"]).get_samples()) == ["v"]
    with pytest.raises(ValueError, match="'vv' is in save_params"):
        stock(rbm, save_params=["vv"])


@pytest.mark.parametrize("site", ["v", "h"])
def test_initial_params_are_used_and_left_alone(site):
    for value in (0, 1):
        start = torch.full((4,), value)
        assert (stock(sticky(), initial_params={site: start}).get_samples()["v"] == value).all()
        assert (start == value).all()


@pytest.mark.filterwarnings("ignore:num_chains")
def test_chains_in_turn_have_their_own_starts_and_streams(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1)
    starts = {"v": torch.tensor([[0.0] * 4, [1.0] * 4])}
    draws = stock(sticky(), num_chains=2, initial_params=starts).get_samples(group_by_chain=True)
    assert draws["v"].mean((1, 2)).tolist() == [0, 1]
    first, second = stock(RBM(20, 4), num_chains=2).get_samples(group_by_chain=True)["v"]
    assert not torch.equal(first, second)


PARALLEL = """
import sys, pyro, pyro.distributions as dist, torch
from pyro_rbm import RBM, BlockGibbs, RBMDistribution, gibbs

def model():
    bias = dist.Bernoulli(logits=pyro.param("b", torch.zeros(40)))
    pyro.sample("v", RBMDistribution(bias, bias, pyro.param("W", torch.zeros(40, 40))))

if __name__ == "__main__":
    torch.multiprocessing.cpu_count = lambda: 3
    torch.set_num_threads(2)
    gibbs(RBM(300, 300), torch.rand(300, 300).round(), 3)  # the thread pools are running before the fork
    (torch.randn(500, 500) @ torch.randn(500, 500)).exp()
    pyro.param("b", torch.tensor([-60.0] * 4 + [0.0] * 36))
    pyro.param("W", torch.block_diag(torch.full((4, 4), 30.0), torch.zeros(36, 36)))
    mcmc = pyro.infer.MCMC(
        BlockGibbs(model), 10, 2, {"v": torch.stack([torch.zeros(40), torch.ones(40)])},
        num_chains=2, mp_context=sys.argv[1], disable_progbar=True,
    )
    mcmc.run()
    v = mcmc.get_samples(group_by_chain=True)["v"]
    print(v[..., :4].mean((1, 2)).tolist(), torch.equal(v[0, :, 4:], v[1, :, 4:]))
"""


@pytest.mark.parametrize("context", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_workers_have_the_parameters_and_their_own_starts_and_streams(context, tmp_path):
    script = tmp_path / "parallel.py"
    script.write_text(PARALLEL)
    done = subprocess.run([sys.executable, script, context], capture_output=True, text=True, timeout=600)
    assert done.stdout.strip() == "[0.0, 1.0] False", done.stderr


def test_streaming_mcmc():
    rbm = random_rbm(3, 2)
    mean = stock(rbm, draws=1000, sweeps=20, driver=StreamingMCMC).get_statistics()[0, "v"]["mean"]
    assert np.abs(mean.numpy() - Truth(rbm).p_v @ Truth(rbm).v).max() < 4 * 0.5 / 1000**0.5


def test_the_drivers_reports_work_and_a_seed_repeats_a_run(capsys):
    rbm, runs = random_rbm(3, 2), []
    kernel = BlockGibbs(rbm)
    for _ in range(2):
        pyro.set_rng_seed(3)
        runs.append(stock(kernel, draws=50, hook_fn=lambda kernel, *_: json.dumps(kernel.logging())))
    assert torch.equal(*(mcmc.get_samples()["v"] for mcmc in runs))
    runs[0].summary()
    assert "r_hat" in capsys.readouterr().out
    assert runs[0].diagnostics()["divergences"] == {"chain 0": []}
    assert stock(pickle.loads(pickle.dumps(kernel))).get_samples()["h"].shape == (20, 2)


def test_a_copy_outlives_the_next_setup():
    kernel = BlockGibbs(random_rbm(3, 2))
    kernel.setup(0)
    kept = copy.copy(kernel)
    kernel.setup(0, torch.ones(5, 3))
    assert kept.sampler(kept.starts(2)).state()["h"].shape == (2, 2)


def test_a_tables_columns_name_the_units():
    frame = pd.DataFrame({"mass": [3.7, 5.0, None], "isle": ["a", "b", "c"]})
    mcmc = stock(poutine.seed(RBM.for_data(frame, 2), 0), frame)
    assert mcmc.kernel.sites["v"].units == ("mass", "isle")
    assert mcmc.get_samples()["v"][:, :, 0].std(0).bool().tolist() == [False, False, True]


def test_bad_models_and_options_are_refused():
    rbm = random_rbm(3, 2)

    def subsampled():
        with pyro.plate("rows", 10, subsample_size=2):
            rbm()

    def masked_by_unit():
        pyro.sample("v", rbm.distribution(), obs=torch.ones(3), obs_mask=torch.tensor([True, False, True]))

    def grey():
        pyro.sample("y", dist.Bernoulli(0.1 + 0.8 * rbm()[0]).to_event(1), obs=torch.full((3,), 255.0))

    broken = random_rbm(3, 2)
    broken.weight.data[0, 0] = NAN
    for model, args, message in [
        (pyro.condition(rbm, {"hidden": torch.ones(2)}), (), "'hidden' is conditioned on"),
        (subsampled, (), "'rows' draws a random subsample"),
        (masked_by_unit, (), "'v_observed' has a mask"),
        (grey, (), "'y' is observed at values outside"),
        (lambda: (rbm(), rbm()), (), "'v' occurs twice"),
        (rbm.marginal, (torch.ones(2, 3),), "nothing to sample"),
        (pyro.condition(rbm, {"h": torch.ones(3)}), (), "site 'h' has shape"),
        (broken, (), "weight holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            stock(model, *args)
    for start, message in [
        ({"v": torch.ones(4)}, "'v' needs starts of shape"),
        ({"v": torch.full((3,), 2.0)}, "start of site 'v' has the value 2"),
        ({"x": torch.ones(3)}, "'x' is in the initial values"),
    ]:
        with pytest.raises(ValueError, match=message):
            stock(rbm, initial_params=start)
    with pytest.raises(ValueError, match="sweeps must be"):
        BlockGibbs(rbm, sweeps=0)
    with pytest.raises(ValueError, match="Unknown backend"):
        BlockGibbs(rbm, backend="gpu")
    with pytest.raises(TypeError, match="must be a Pyro model"):
        BlockGibbs(torch.ones(3))


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_the_backend_that_is_asked_for_runs(backend):
    kernel = BlockGibbs(RBM(3, 2), backend=backend)
    kernel.setup(0)
    assert kernel.sampler(kernel.starts(2)).chains.name == backend
