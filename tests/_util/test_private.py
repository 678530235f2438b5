"""Pyro, torch and numba still behave as `_util/private.py` assumes. A failure here means that a release changed one."""

import numba
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, Trace_ELBO
from pyro.infer.mcmc.api import _Worker
from pyro.nn import PyroModule, PyroParam, PyroSample
from pyro.poutine.messenger import Messenger
from torch.distributions import Transform, constraints

from pyro_rbm._util import private


@pytest.mark.parametrize(
    ("parent", "hook"),
    [
        (torch.nn.Module, "_apply"),
        (torch.distributions.Distribution, "_validate_args"),
        (torch.distributions.Distribution, "_validate_sample"),
        (Transform, "_inverse"),
        (private.TorchDispatchMode, "_should_skip_dynamo"),
        (PyroModule, "_pyro_get_fullname"),
        (Trace_ELBO, "_get_trace"),
    ],
)
def test_the_hooks_that_our_subclasses_use_exist(parent, hook):
    assert hasattr(parent, hook), f"{parent.__name__} has lost {hook}, which one of our subclasses relies on."


def test_a_messenger_is_called_by_the_names_of_its_methods():
    calls = []
    names = ["_pyro_param", "_pyro_post_param", "_pyro_sample"]
    with type("Spy", (Messenger,), {name: lambda *_, name=name: calls.append(name) for name in names})():
        pyro.sample("x", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))
    assert calls == names


def test_numba_can_do_without_its_runtime():
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**private.NO_REFERENCE_COUNTING)(lambda: np.empty(1))()


def test_writes_are_counted_through_views():
    x = torch.zeros(2)
    assert private.write_count(x) == 0
    x[:1].add_(1)
    assert private.write_count(x) == 1


@pytest.mark.filterwarnings("ignore")
def test_the_jit_can_be_paused():
    tracing = []

    def function(x):
        state = private.swap_jit_state(None)
        tracing.append(torch.jit.is_tracing())
        private.swap_jit_state(state)
        tracing.append(torch.jit.is_tracing())
        return x + 1

    torch.jit.trace(function, torch.zeros(1), check_trace=False)
    assert tracing == [False, True]


def test_trees_are_mapped():
    assert private.tree_map(max, ([1], {"a": 4}), ([2], {"a": 3})) == ([2], {"a": 4})
    assert private.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_distributions_and_messages():
    fn, mask = dist.Normal(0.0, 1.0), torch.tensor([True, False])
    assert private.mask_of(fn.mask(mask)) is mask
    assert private.declines_validation(dist.Normal(0.0, 1.0, validate_args=False))
    assert not private.declines_validation(fn)
    with poutine.block() as outer, poutine.trace() as inner:
        assert private.active_handlers() == [outer, inner]
        pyro.deterministic("y", pyro.sample("x", fn))
    assert [private.is_deterministic(inner.trace.nodes[name]) for name in "xy"] == [False, True]


def test_modules_and_the_store():
    module = PyroModule("net")
    module.plain = torch.nn.Parameter(torch.zeros(1))
    module.scale = PyroParam(torch.ones(1), constraints.positive)
    module.loc = PyroSample(dist.Normal(0.0, 1.0))
    own = private.own_parameters(module)
    assert list(own) == ["plain", "scale" + private.UNCONSTRAINED]
    assert private.pyro_param_constraints(module) == {"scale": constraints.positive}
    assert private.pyro_sample_names(module) == ["loc"]
    assert not private.pyro_context(module).active
    with private.pyro_context(module):
        assert private.pyro_context(module).active
        assert module.scale == 1
    assert private.stored_parameters()["net.scale"] is own["scale" + private.UNCONSTRAINED]


def test_the_driver_keeps_its_arguments_and_each_chains_diagnostics():
    kernel = NUTS(lambda loc, scale: pyro.sample("x", dist.Normal(loc, scale)), max_tree_depth=1)
    mcmc = MCMC(kernel, 2, 0, disable_progbar=True)
    assert not private.has_run(mcmc)
    mcmc.run(0.0, scale=1.0)
    assert private.has_run(mcmc)
    assert private.model_arguments(mcmc) == ((0.0,), {"scale": 1.0})
    assert ["divergences" in found for found in private.chain_diagnostics(mcmc)] == [True]


def test_a_worker_hands_over_its_start_itself():
    chains = []

    class Kernel:
        initial_params = property(fset=lambda *_: chains.append(private.chain_of_caller()))

    _Worker(3, None, None, None, Kernel(), 1, 1, initial_params={})
    Kernel().initial_params = {}
    assert chains == [3, 0]


def test_nuts_stops_adapting_and_counts_divergences():
    nuts = NUTS(potential_fn=lambda z: z["x"].square().sum())
    nuts.initial_params = z = {"x": torch.ones(1)}
    nuts.setup(100)
    z = nuts.sample(z)
    private.end_adaptation(nuts)
    step_size = nuts.step_size
    assert private.divergence_count(nuts) == 0
    nuts.potential_fn = lambda z: 1e12 * z["x"].square().sum()
    nuts.clear_cache()
    nuts.sample(z)
    assert (nuts.step_size, private.divergence_count(nuts)) == (step_size, 1)
