"""A likelihood is never dropped, however the model reads its sites."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import Truth, random_rbm
from posterior import bits, run, z_score
from pyro import poutine
from torch.utils.dlpack import to_dlpack

from pyro_rbm import RBM, BlockGibbs, ContrastiveDivergence, GibbsNUTS, ParallelTempering, evidence
from pyro_rbm.tracing.probes import confirmed
from pyro_rbm.tracing.tracer import trace_model

ONE = torch.tensor(1.0)


def unseen(x):
    """`x` as Python numbers, read in another thread, where no tracing follows."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(x.tolist).result()


def observe(x, name="y"):
    pyro.sample(name, dist.Normal(x, 0.5), obs=ONE)


def target_of(model, kernel=BlockGibbs):
    kernel = kernel(model)
    kernel.setup(0)
    return kernel.target


@pytest.mark.parametrize(
    "copy_of",
    [
        lambda v: torch.Tensor(list(v)),
        lambda v: torch.FloatTensor(list(v)),
        lambda v: torch.asarray(list(v)),
        lambda v: torch.as_tensor(data=list(v)),
        lambda v: torch.ones(1).new(list(v)),
        lambda v: torch.tensor([0.0, 1.0])[[[*v.long()]][0]],
        lambda v: torch.from_numpy(np.asarray(v)),
        lambda v: torch.from_dlpack(v),
        lambda v: torch.from_dlpack(to_dlpack(v)),
        lambda v: pickle.loads(pickle.dumps(v)),
        copy.deepcopy,
        lambda v: torch.tensor([float(digit) for digit in str(v) if digit in "01"]),
        lambda v: torch.tensor([float(f"{x:.0f}") for x in v]),
    ],
)
def test_a_dependence_at_one_state_in_a_trillion_is_traced(copy_of):
    rbm, pattern = RBM(40, 2), torch.rand(40).round()
    assert target_of(lambda: observe((copy_of(rbm.marginal()) == pattern).all().float())) is None


@pytest.mark.parametrize(
    "function",
    [lambda v: v[137], all, any, lambda v: sum(v) > 160 and not all(v), lambda v: v[3] > v[150]],
    ids=["one unit", "all on", "all off", "nearly all on", "two units"],
)
def test_a_dependence_that_tracing_misses_is_probed(function):
    rbm = RBM(200, 2)
    assert target_of(lambda: observe(float(function(unseen(rbm.marginal()))))) is None


@pytest.mark.parametrize(
    ("fn", "function"),
    [
        (dist.Normal(0.0, 0.1), lambda x: x > 20),
        (dist.Normal(0.0, 0.1), lambda x: x < -20),
        (dist.Categorical(torch.tensor([1, 1, 1e-9, 1, 1])), lambda k: k == 2),
        (dist.OneHotCategorical(torch.tensor([1, 1e-9, 1])), lambda k: k[1]),
    ],
)
@pytest.mark.parametrize("bystanders", [0, 20])
def test_a_site_is_not_ancestral_if_a_rare_value_of_it_is_observed(fn, function, bystanders):
    rbm = RBM(3, 2)

    def model():
        x = pyro.sample("x", fn)
        for i in range(bystanders):
            pyro.sample(f"bystander {i}", dist.Bernoulli(rbm.visible_bias[0].sigmoid()))
        rbm()
        observe(float(function(unseen(x))))

    assert target_of(model) is None


@pytest.mark.parametrize("read", [lambda v: torch.Tensor(list(v)), lambda v: torch.tensor(unseen(v))])
@pytest.mark.parametrize("place", ["likelihood", "obs", "scale"])
def test_the_posterior_is_right(read, place):
    rbm = random_rbm(2, 2)

    def model():
        total = read(rbm.marginal()).sum()
        with poutine.scale(scale=1 + float(total) * (place == "scale")):
            loc, obs = (
                (total, 2 * ONE)
                if place == "likelihood"
                else (2 * ONE, total)
                if place == "obs"
                else (0.0, ONE)
            )
            pyro.sample("y", dist.Normal(loc, 0.5), obs=obs)

    total, prior = bits(2).sum(1), torch.tensor(Truth(rbm).log_prob).float()
    gain = total * dist.Normal(0.0, 0.5).log_prob(ONE) if place == "scale" else -2 * (total - 2) ** 2
    drawn = run(model, chains=60, sweeps=2)[1]["v"].sum(1)
    assert z_score(drawn, (prior + gain).softmax(0) @ total) < 4.5 < z_score(drawn, prior.exp() @ total)


def test_shortcuts_that_fail_at_other_values_are_withdrawn():
    rbm, other, y = random_rbm(30, 2), random_rbm(30, 2, seed=1), torch.ones(30)

    def another_hidden_layer():
        v = rbm.marginal()
        pyro.sample("h", (other if all(unseen(v)) else rbm).hidden_given(v), obs=torch.ones(2))

    def masked_hidden_layer():
        v = rbm.marginal()
        with poutine.mask(mask=any(unseen(v))):
            pyro.sample("h", rbm.hidden_given(v), obs=torch.ones(2))

    def hidden_layer_observed_at_v():
        v = rbm.marginal()
        pyro.sample("h", rbm.hidden_given(v), obs=torch.full((2,), float(all(unseen(v)))))

    def evidence_with_a_closure():
        v, h = rbm()
        shift = float(all(unseen(v)))
        evidence("y", lambda v: dist.Normal(v + shift, 1.0), v, obs=y)

    def evidence_that_reads_the_other_layer():
        v, h = rbm()
        shift = float(all(unseen(h)))
        evidence("y", lambda v: dist.Normal(v + shift, 1.0), v, obs=y)

    def evidence_whose_noise_varies():
        evidence("y", lambda v: dist.Normal(v, 1 + v.abs()), gaussian.marginal(), obs=y[:2])

    gaussian = random_rbm("gaussian", 2)
    for model in (
        another_hidden_layer,
        masked_hidden_layer,
        hidden_layer_observed_at_v,
        evidence_with_a_closure,
        evidence_that_reads_the_other_layer,
        evidence_whose_noise_varies,
    ):
        assert target_of(model) is None, model.__name__


def test_a_site_that_evidence_reads_unseen_is_not_ancestral():
    rbm = RBM(3, 2)

    def model():
        shift = unseen(pyro.sample("z", dist.Bernoulli(1e-9)))
        evidence("y", lambda v: dist.Normal(v + shift, 1.0), rbm.marginal(), obs=torch.ones(3))

    graph = trace_model(model)
    assert graph.ancestral == {"z"}
    assert not confirmed(graph, graph.latent).ancestral


def test_tempering_and_nuts_see_it_too():
    rbm = RBM(3, 2)
    with pytest.raises(ValueError, match="'y' makes the posterior other than one RBM"):
        target_of(lambda: observe(unseen(rbm.marginal())[0]), ParallelTempering)

    def moving_bounds():
        observe(pyro.sample("x", dist.Uniform(0.0, 1 + unseen(pyro.sample("z", dist.Bernoulli(0.5))))))

    with pytest.raises(ValueError, match="'x' has a support that depends on"):
        target_of(moving_bounds, GibbsNUTS)


def test_the_loss_does_not_sum_out_a_site_that_the_data_depend_on():
    rbm = RBM(3, 2)

    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        rbm.marginal(torch.ones(4, 3))
        observe(unseen(z))

    with pytest.raises(ValueError, match="'z' is latent, and the data depend on it"):
        ContrastiveDivergence().loss(model, None)


def test_random_numbers_from_outside_torch_are_refused():
    rbm, rng = RBM(3, 2), np.random.default_rng(0)
    with pytest.raises(ValueError, match="'y' depends on random numbers"):
        target_of(lambda: observe(rbm.marginal().sum() + rng.normal()))


def test_shapes_and_types_keep_the_fast_path():
    rbm = RBM(3, 2)

    def model():
        v, h = rbm()
        observe((torch.ones(len(v), v.shape[-1], dtype=v.dtype).to(v).type_as(h) * v.new_tensor([2.0])).sum())
        pyro.sample("count", dist.Poisson(1 + v.sum()))
        pyro.sample("votes", dist.Binomial(torch.tensor([3.0, 1e12]), logits=h))
        pyro.sample("nothing", dist.Bernoulli(logits=v[:0]))
        pyro.sample(
            "noise", dist.MultivariateNormal(v, torch.diag(pyro.sample("d", dist.Gamma(ONE.expand(3), 1.0))))
        )

    assert target_of(model) is not None


def test_the_loss_traces_again_when_a_switch_changes():
    rbm, loss = RBM(3, 2), ContrastiveDivergence()

    def model(used):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        rbm.marginal(torch.ones(4, 3))
        observe(z if used else 0.0)

    loss.loss(model, None, False)
    with pytest.raises(ValueError, match="'z' is latent, and the data depend on it"):
        loss.loss(model, None, True)


@pytest.mark.parametrize(
    "handler", [lambda on: poutine.scale(scale=1 + on), lambda on: poutine.mask(mask=not on)]
)
def test_a_leaf_that_is_weighted_at_one_state_does_not_sum_out(handler):
    rbm, pattern = RBM(40, 2), torch.rand(40).round()

    def model():
        with handler(torch.equal(rbm.marginal(), pattern)):
            pyro.sample("leaf", dist.Bernoulli(0.5))

    assert not trace_model(model).ancestral
