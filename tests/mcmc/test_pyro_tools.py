"""The kernels under Pyro's handlers and torch's modes, and their draws back in Pyro."""

import copy
import io
import os
import signal
import threading
import time
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import random_rbm
from pyro import poutine
from pyro.infer import MCMC, Predictive
from pyro.infer.mcmc.api import StreamingMCMC
from pyro.infer.mcmc.util import diagnostics, print_summary
from torch.distributions import constraints

from pyro_rbm import RBM, BlockGibbs, GibbsNUTS, ParallelTempering, RBMDistribution, VectorizedMCMC, to_arviz
from pyro_rbm.mcmc import kernel as kernel_module


def finished(driver, kernel, *args, draws=6, **options):
    mcmc = driver(kernel, draws, 4, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def mixture(y=None, kinds=None):
    kind = pyro.sample("kind", dist.Categorical(torch.ones(2, 3)).to_event(1), obs=kinds)
    loc = pyro.sample("loc", dist.Normal(torch.zeros((), dtype=torch.float64), 1.0))
    on = pyro.sample("on", dist.Bernoulli(0.5))
    pyro.sample("below", dist.Categorical(torch.ones(3, 300)[kind[0]]))
    pyro.sample("y", dist.Normal(torch.tensor([-1.0, 0.0, 2.0])[kind].sum() + on * loc, 1.0), obs=y)


@pytest.mark.parametrize("driver", [MCMC, VectorizedMCMC])
@pytest.mark.parametrize(("kernel", "kinds"), [(BlockGibbs, torch.tensor([1, torch.nan])), (GibbsNUTS, None)])
def test_draws_have_their_sites_dtypes_and_go_back_into_the_model(driver, kernel, kinds):
    draws = finished(driver, kernel(mixture), torch.tensor(1.0), kinds).get_samples()
    forward = poutine.trace(mixture).get_trace().nodes
    assert {name: x.dtype for name, x in draws.items()} == {
        name: forward[name]["value"].dtype for name in draws
    }
    assert len(draws) == 4
    assert Predictive(mixture, draws)()["y"].shape == (6,)
    finished(
        driver, kernel(mixture), torch.tensor(1.0), kinds, initial_params={n: x[0] for n, x in draws.items()}
    )


@pytest.mark.parametrize("driver", [MCMC, VectorizedMCMC])
def test_a_categorical_hidden_layer_is_drawn_as_integers(driver):
    rbm = random_rbm("categorical", "categorical")
    draws = finished(driver, BlockGibbs(rbm)).get_samples()
    assert [draws[name].dtype for name in "vh"] == [x.dtype for x in rbm()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("alone", [False, True])
def test_pyros_summary_of_integer_draws_is_that_of_the_same_numbers_as_floats(alone, capsys):
    kernel = BlockGibbs((lambda: pyro.sample("kind", dist.Categorical(torch.ones(4)))) if alone else mixture)
    mcmc = finished(MCMC, kernel, draws=30)
    draws = mcmc.get_samples(group_by_chain=True)
    floats = {name: x if x.is_floating_point() else x.float() for name, x in draws.items()}
    assert draws["kind"].dtype == torch.long
    torch.testing.assert_close(mcmc.diagnostics()["kind"], diagnostics(floats)["kind"])
    print_summary(floats)
    expected = capsys.readouterr().out
    mcmc.summary()
    assert capsys.readouterr().out.startswith(expected)


def test_integer_draws_behave_as_plain_tensors():
    mcmc = finished(MCMC, BlockGibbs(mixture))
    kind, file = mcmc.get_samples()["kind"], io.BytesIO()
    torch.save(kind, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (loaded.tolist(), repr(loaded)) == (kind.numpy().tolist(), repr(kind))
    assert {type(x) for x in (loaded, copy.deepcopy(kind), kind + 1, torch.ones(3)[kind])} == {torch.Tensor}
    given = finished(MCMC, BlockGibbs(pyro.condition(mixture, {"kind": kind[0]})), torch.tensor(1.0))
    assert "kind" not in given.get_samples()
    assert to_arviz(mcmc).posterior["kind"].values[0].tolist() == kind.tolist()


def test_streaming_mcmc_averages_integer_draws():
    mcmc = finished(StreamingMCMC, BlockGibbs(lambda: pyro.sample("k", dist.Categorical(torch.eye(3)[2]))))
    assert mcmc.get_statistics()[0, "k"]["mean"] == 2


def with_parameters(observed):
    def model():
        bias = pyro.param("bias", torch.full((3,), -30.0), constraint=constraints.interval(-99, 99))
        v = pyro.sample("v", RBMDistribution(dist.Bernoulli(logits=bias), 2, torch.zeros(3, 2)))
        if observed:
            pyro.sample("y", dist.Normal(v.sum(), 10.0), obs=torch.tensor(1.0))

    return model


@pytest.mark.parametrize("observed", [False, True])
def test_handlers_that_set_a_parameter(observed):
    model, bias = with_parameters(observed), torch.full((3,), 30.0)
    assert not finished(MCMC, BlockGibbs(model)).get_samples()["v"].any()
    for changed in (
        poutine.substitute(model, data={"bias": bias}),
        poutine.replay(model, params={"bias": pyro.param("other", bias)}),
        poutine.condition(poutine.lift(model, {"bias": dist.Normal(-bias, 1).to_event(1)}), {"bias": bias}),
        poutine.lift(model, prior={"bias": dist.Normal(bias, 0.1).to_event(1)}),
    ):
        assert finished(MCMC, GibbsNUTS(changed, max_tree_depth=2), draws=2).get_samples()["v"][-1].all()


def test_substitute_reaches_a_modules_parameter():
    model = poutine.substitute(RBM(3, 2), data={"rbm.visible_bias": torch.full((3,), 40.0)})
    assert finished(VectorizedMCMC, BlockGibbs(model), num_chains=8).get_samples()["v"].all()


MODES = {
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("driver", [MCMC, VectorizedMCMC])
@pytest.mark.parametrize("path", ["gibbs", "tempering", "metropolis", "nuts"])
def test_torchs_modes_leave_the_draws_as_they_are(mode, driver, path):
    def draws(mode):
        pyro.set_rng_seed(1)
        with mode() if mode is torch.inference_mode else nullcontext():
            rbm, mix, y = random_rbm(6, 3), torch.randn(6, 2), torch.randn(2)

        def model():
            with torch.device("cpu"):  # the model names its own device
                v = rbm.marginal()
                pyro.sample("below", dist.Normal(v @ mix, 1.0).to_event(1))
                if path in ("metropolis", "nuts"):
                    shift = pyro.sample("shift", dist.Normal(y[0], y[1].exp()))
                    pyro.sample("y", dist.Normal(v @ mix + shift, y.exp()).to_event(1), obs=y)

        kernel = {"tempering": ParallelTempering, "nuts": lambda m: GibbsNUTS(m, max_tree_depth=2)}
        with mode():
            return finished(driver, kernel.get(path, BlockGibbs)(model), draws=3).get_samples()

    torch.testing.assert_close(draws(MODES[mode]), draws(nullcontext), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_jit_tracing_is_refused():
    rbm = RBM(3, 2)
    with pytest.raises(RuntimeError, match="BlockGibbs cannot run under torch.jit.trace"):
        torch.jit.trace(lambda x: finished(MCMC, BlockGibbs(rbm)).get_samples()["v"] + x, torch.ones(3))


def test_a_worker_that_was_forked_after_cuda_started_runs_a_cpu_model_or_names_the_remedy(monkeypatch):
    def on_the_gpu():
        raise RuntimeError("CUDA error: initialization error")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(kernel_module, "_worker", lambda: 1)
    assert finished(MCMC, BlockGibbs(RBM(3, 2))).get_samples()["v"].shape == (6, 3)
    with pytest.raises(RuntimeError, match='mp_context="spawn"'):
        BlockGibbs(on_the_gpu).setup(0)


@pytest.mark.parametrize(("kernel", "chains"), [(BlockGibbs, 1), (BlockGibbs, 64), (ParallelTempering, 1)])
def test_ctrl_c_stops_a_long_draw(kernel, chains):
    kernel = kernel(RBM(784, 500), sweeps=10**6)
    kernel.setup(0)
    sampler, pressed = kernel.sampler({"v": torch.zeros(chains, 784)}), []
    sampler.sweeps = 1
    sampler.advance(1, ["v"], warmup=False)  # which compiles the sweep
    sampler.sweeps = kernel.sweeps

    def press():
        pressed.append(time.process_time())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(0.1, press).start()
    with pytest.raises(KeyboardInterrupt):
        sampler.advance(1, ["v"], warmup=False)
    assert time.process_time() - pressed[0] < 2 * torch.get_num_threads()
