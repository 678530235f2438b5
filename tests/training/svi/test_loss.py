"""ContrastiveDivergence: its gradient against the exact one, and training through stock SVI."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import Truth, random_rbm
from posterior import bits, z_score
from pyro import poutine
from pyro.infer import SVI
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.optim import Adam
from torch.distributions import constraints

from pyro_rbm import RBM, ContrastiveDivergence, RBMDistribution

ROWS = torch.tensor([[1.0, 0.0, 1.0], [0.0, 0.0, 1.0], [1.0, 1.0, 0.0], [1.0, 0.0, 1.0]])
DATA = ROWS.repeat(250, 1)


def flat_gradient(value, parameters):
    return torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters, materialize_grads=True)])


def error(loss, model, exact, parameters, *args, guide=None, repeats=16):
    """How many standard errors the mean gradient of the loss is from that of `-exact`."""
    losses = (loss.differentiable_loss(model, guide, *args) for _ in range(repeats))
    gradients = torch.stack([flat_gradient(value, parameters) for value in losses])
    return z_score(gradients, flat_gradient(-exact, parameters))


# With 16 repeats these are t statistics, and one in 10,000 exceeds 5.3.
AGREES = 5.3


def log_p(weight, b, c, v=None):
    """The log probability of each state of three bits, or of `v`, by enumeration."""

    def score(v):
        return (v * b).sum(-1) + (v @ weight + c).exp().log1p().sum(-1)

    everything = bits(3).view(8, *[1] * (b.ndim - 1), 3)
    return score(everything if v is None else v) - score(everything).logsumexp(0)


@pytest.fixture
def rbm():
    return random_rbm(3, 2, spread=2.0)


def parts(rbm):
    return rbm.weight, rbm.visible_bias, rbm.hidden_bias


@pytest.mark.parametrize("form", ["with h", "marginal", "exact guide"])
def test_the_gradient_tends_to_the_exact_one(rbm, form):
    model, guide = rbm.marginal if form == "marginal" else rbm, rbm.guide if form == "exact guide" else None
    errors = [
        error(ContrastiveDivergence(k), model, log_p(*parts(rbm), DATA).sum(), parts(rbm), DATA, guide=guide)
        for k in (1, 100)
    ]
    assert errors[0] > 2 * AGREES > 2 * errors[1]


def test_persistent_chains_reach_the_exact_gradient_with_short_runs(rbm):
    loss = ContrastiveDivergence(k=1, persistent=True)
    for _ in range(100):
        loss.differentiable_loss(rbm, None, DATA)
    loss.k = 30  # so that the repeats are independent
    assert error(loss, rbm, log_p(*parts(rbm), DATA).sum(), parts(rbm), DATA, repeats=16) < AGREES
    loss.k, exact = 1, flat_gradient(-log_p(*parts(rbm), DATA).sum(), parts(rbm))
    gaps = [
        (flat_gradient(each.differentiable_loss(rbm, None, DATA), parts(rbm)) - exact).norm()
        for each in (loss, ContrastiveDivergence(k=1))
    ]
    assert gaps[0] < gaps[1] / 2


def test_gaussian_units_and_a_temperature():
    rbm, data = random_rbm("gaussian", 2, spread=0.7, temperature=1.5), torch.randn(500, 2)
    exact = rbm.distribution().log_prob(data).sum()
    assert error(ContrastiveDivergence(50), rbm, exact, list(rbm.parameters()), data) < AGREES


def test_subsampling_masks_scales_and_observed_hidden_units(rbm):
    mask, h = torch.arange(len(DATA)) % 4 > 0, DATA[:, :2]

    def model():
        with pyro.plate("rows", len(DATA), subsample_size=500) as rows:
            with poutine.mask(mask=mask[rows]), poutine.scale(scale=3.0):
                v = pyro.sample("v", rbm.distribution(), obs=DATA[rows])
                pyro.sample("unused", rbm.hidden_given(v))
            pyro.sample("h", rbm.hidden_given(v), obs=h[rows])

    hidden = dist.Bernoulli(logits=DATA @ rbm.weight + rbm.hidden_bias).log_prob(h).sum()
    exact = 3 * log_p(*parts(rbm), DATA[mask]).sum() + hidden
    assert error(ContrastiveDivergence(100), model, exact, parts(rbm)) < AGREES


def test_missing_units_are_summed_out(rbm):
    data = DATA.clone()
    data[::2, 0], data[1::4, 1:] = torch.nan, torch.nan
    fits = ~((bits(3) - data[:, None]).abs() > 0).any(-1)
    exact = (fits.float() @ log_p(*parts(rbm)).exp()).log().sum()
    assert error(ContrastiveDivergence(100), rbm, exact, parts(rbm), data) < AGREES


@pytest.mark.parametrize("weight_by_row", [False, True])
def test_parameters_from_a_network(weight_by_row):
    net, weight, x = torch.nn.Linear(2, 5), torch.randn(3, 2, requires_grad=True), torch.randn(len(DATA), 2)
    gain = x[:, :1, None].tanh() if weight_by_row else 1.0

    def model():
        b, c = pyro.module("net", net)(x).split([3, 2], 1)
        with pyro.plate("rows", len(x)):
            rbm = RBMDistribution(dist.Bernoulli(logits=b), dist.Bernoulli(logits=c), gain * weight)
            pyro.sample("v", rbm, obs=DATA)

    b, c = net(x).split([3, 2], 1)

    def score(v):
        return (v * b).sum(-1) + ((v[..., None] * gain * weight).sum(-2) + c).exp().log1p().sum(-1)

    exact = (score(DATA) - score(bits(3)[:, None]).logsumexp(0)).sum()
    assert error(ContrastiveDivergence(30), model, exact, [weight, *net.parameters()]) < AGREES
    with pytest.raises(ValueError, match="'v' has parameters that differ by row"):
        ContrastiveDivergence(persistent=True).loss(model, None)


def with_prior(data):
    weight = pyro.sample("W", dist.Normal(0.0, 0.05).expand([3, 2]).to_event(2))
    rbm = RBMDistribution(3, 2, weight)
    with pyro.plate("rows", len(data)):
        pyro.sample("h", rbm.hidden_given(pyro.sample("v", rbm, obs=data)))


def test_a_prior_on_the_weights():
    guide = AutoDelta(poutine.block(with_prior, hide=["h"]))
    guide(DATA)
    (weight,) = guide.parameters()
    exact = log_p(weight, torch.zeros(3), torch.zeros(2), DATA).sum() - weight.square().sum() / 0.005
    assert error(ContrastiveDivergence(10), with_prior, exact, [weight], DATA, guide=guide) < AGREES
    with pytest.raises(ValueError, match="'W' is latent, and the data depend on it"):
        ContrastiveDivergence().loss(with_prior, None, DATA)


def test_a_normal_guide_on_the_weights_gets_the_elbos_gradient():
    guide = AutoNormal(poutine.block(with_prior, hide=["h"]), init_scale=0.05)
    guide(DATA)
    loc, scale = guide.locs.W, guide.scales.W
    weights = loc + scale * torch.cat([noise := torch.randn(5000, 3, 2), -noise])
    scores = (bits(3) @ weights).exp().log1p().sum(-1)
    likelihood = 250 * scores.log_softmax(1)[:, [5, 1, 6, 5]].sum(1).mean()
    exact = likelihood - (loc**2 + scale**2).sum() / 0.005 + scale.log().sum()
    parameters = list(guide.parameters())
    assert (
        error(ContrastiveDivergence(10), with_prior, exact, parameters, DATA, guide=guide, repeats=64)
        < AGREES
    )


def test_a_discrete_guide_gets_the_right_score_function_gradient(rbm):
    logit = torch.zeros((), requires_grad=True)

    def model():
        with pyro.plate("rows", len(DATA)):
            bias = dist.Bernoulli(logits=2 * pyro.sample("z", dist.Bernoulli(0.5))[:, None].expand(-1, 3))
            pyro.sample("v", RBMDistribution(bias, 2, rbm.weight), obs=DATA)

    def guide():
        with pyro.plate("rows", len(DATA)):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", logit)))

    off, on = (log_p(rbm.weight, torch.full((3,), b), torch.zeros(2), DATA).sum() for b in (0.0, 2.0))
    exact = torch.lerp(off, on, logit.sigmoid()) + len(DATA) * dist.Bernoulli(logits=logit).entropy()
    guide()
    mean = flat_gradient(-exact, [logit])
    losses = (ContrastiveDivergence(1).differentiable_loss(model, guide) for _ in range(16))
    own = [pyro.param("logit").unconstrained()]
    assert z_score(torch.stack([flat_gradient(value, own) for value in losses]), mean) < AGREES


def test_svi_trains_a_module_inside_a_function():
    rbm = RBM(3, 2)

    def model(data):
        with pyro.plate("rows", len(data)):
            pyro.sample("v", rbm.distribution(), obs=data)

    svi = SVI(model, lambda data: None, Adam({"lr": 0.1}), ContrastiveDivergence(k=10))
    for _ in range(200):
        svi.step(DATA[:200])
    assert Truth(rbm).p_v[[5, 1, 6]] == pytest.approx([0.5, 0.25, 0.25], abs=0.1)


def test_a_large_model_trains_on_grey_levels_with_no_log_prob(monkeypatch):
    monkeypatch.setattr(RBMDistribution, "log_prob", lambda *_: pytest.fail("log_prob was called"))
    rbm, grey = RBM(100, 80), torch.linspace(0.05, 0.95, 100).expand(64, -1)
    svi = SVI(rbm, None, Adam({"lr": 0.01}), ContrastiveDivergence())
    for _ in range(60):
        svi.step(grey)
    assert (rbm.visible_given(rbm.hidden_given(grey).sample()).mean.mean(0) - grey[0]).abs().mean() < 0.05
    with pytest.raises(ValueError, match="the value 242"):
        svi.step(torch.full((4, 100), 242.0))
    with pytest.raises(ValueError, match="'v' is an RBM with no data"):
        svi.step()


def hand_written(rbm, batch=None, lateral=None):
    def model(data):
        weight, b, c = parts(pyro.module("rbm", rbm))
        with pyro.plate("rows", len(data), subsample_size=batch) as rows:
            h = pyro.sample("h", dist.Bernoulli(logits=c).to_event(1))
            v = pyro.sample("v", dist.Bernoulli(logits=b).to_event(1), obs=data[rows])
            extra = 0 if lateral is None else lateral * v.prod(-1)
            pyro.factor("energy", (v @ weight * h).sum(-1) + extra)

    return model


def test_a_hand_written_energy_has_the_same_gradient():
    rbm = random_rbm(3, 2, spread=1.5)
    errors = [
        error(
            ContrastiveDivergence(k), hand_written(rbm, 500), log_p(*parts(rbm), DATA).sum(), parts(rbm), DATA
        )
        for k in (1, 30)
    ]
    assert errors[0] > AGREES > errors[1]


def test_an_energy_that_is_not_bilinear_with_missing_data():
    rbm, lateral, data = random_rbm(3, 2), torch.tensor(2.0, requires_grad=True), DATA[:400].clone()
    data[::4, 1] = torch.nan
    fits = ~((bits(3) - data[:, None]).abs() > 0).any(-1)
    exact = (fits.float() @ (log_p(*parts(rbm)) + lateral * bits(3).prod(1)).softmax(0)).log().sum()
    model = hand_written(rbm, lateral=lateral)
    assert error(ContrastiveDivergence(20), model, exact, [lateral, *parts(rbm)], data) < AGREES


def test_svi_trains_a_hand_written_energy():
    rbm = RBM(3, 2)
    svi = SVI(hand_written(rbm), None, Adam({"lr": 0.15}), ContrastiveDivergence(k=3))
    for _ in range(80):
        svi.step(DATA[:200])
    assert log_p(*parts(rbm), ROWS).mean() > -1.3  # independent units reach -1.69, and the best is -1.04


def test_energies_that_cannot_be_contrasted_are_refused():
    def model(direct, inside):
        with pyro.plate("rows", 4, subsample_size=2) as rows:
            data = ROWS[rows]
            v = pyro.sample("v", dist.Bernoulli(0.5).expand([3]).to_event(1), obs=data)
            if inside:
                pyro.factor("energy", (data if direct else v).prod(-1))
        if not inside:
            pyro.factor("energy", v.prod(-1).sum())

    with pytest.raises(ValueError, match="'v' has data that a factor reads directly"):
        ContrastiveDivergence().loss(model, None, True, True)
    with pytest.raises(ValueError, match="plates, scales or masks differ"):
        ContrastiveDivergence().loss(model, None, False, False)
    rbm = RBM(3, 2)
    with pytest.raises(ValueError, match="'h' is in the guide but not in the model"):
        ContrastiveDivergence().loss(rbm.marginal, rbm.guide, ROWS)
    with pytest.raises(ValueError, match="nothing to contrast"):
        ContrastiveDivergence().loss(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)), None)


def with_parameters(form):
    def model():
        weight = pyro.param("weight", torch.ones(3, 2), constraint=constraints.positive)
        with pyro.plate("rows", len(DATA), subsample_size=500) as rows:
            bias = dist.Bernoulli(logits=pyro.param("bias", torch.zeros(len(DATA), 3), event_dim=1))
            if form == "rbm":
                return pyro.sample("v", RBMDistribution(bias, 2, weight), obs=DATA[rows])
            h = pyro.sample("h", dist.Bernoulli(0.5).expand([2]).to_event(1))
            v = pyro.sample("v", bias.to_event(1), obs=DATA[rows])
            return pyro.factor("energy", (v @ weight * h).sum(-1))

    return model


@pytest.mark.parametrize("form", ["rbm", "hand-written"])
@pytest.mark.parametrize("around", ["model", "loss"])
def test_the_chains_see_a_substituted_parameter(form, around):
    weight, model = (-torch.ones(3, 2)).requires_grad_(), with_parameters(form)
    exact, substitute = (
        log_p(weight, torch.zeros(3), torch.zeros(2), DATA).sum(),
        poutine.substitute(data={"weight": weight}),
    )
    with substitute if around == "loss" else nullcontext():
        model = substitute(model) if around == "model" else model
        assert error(ContrastiveDivergence(8), model, exact, [weight]) < AGREES


@pytest.mark.parametrize("form", ["rbm", "hand-written"])
def test_torchs_modes_change_nothing(form):
    def outcome(mode, step):
        pyro.clear_param_store()
        pyro.set_rng_seed(1)
        model = with_parameters(form)
        svi = SVI(model, None, pyro.optim.SGD({"lr": 1e-3}), ContrastiveDivergence())
        svi.step()
        with mode:
            return getattr(svi, step)(), pyro.param("weight").tolist()

    assert outcome(torch.autocast("cpu", torch.bfloat16), "step") == outcome(nullcontext(), "step")
    assert outcome(torch.inference_mode(), "evaluate_loss") == outcome(nullcontext(), "evaluate_loss")


@pytest.mark.parametrize("form", ["rbm", "hand-written"])
def test_a_frozen_parameter_stays(rbm, form):
    before = [part.clone() for part in parts(rbm)]
    rbm.weight.requires_grad_(False)
    model = rbm if form == "rbm" else hand_written(rbm)
    with pytest.warns(UserWarning, match="requires_grad") if form != "rbm" else nullcontext():
        SVI(model, None, Adam({"lr": 0.1}), ContrastiveDivergence()).step(DATA)
    assert list(map(torch.equal, before, parts(rbm))) == [True, False, False]


@pytest.mark.filterwarnings("ignore")
def test_jit_tracing_is_refused(rbm):
    with pytest.raises(RuntimeError, match="ContrastiveDivergence cannot run under torch.jit.trace"):
        torch.jit.trace(lambda data: ContrastiveDivergence().differentiable_loss(rbm, None, data), DATA)
