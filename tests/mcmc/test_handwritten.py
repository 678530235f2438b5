"""Energies written with ordinary sites and pyro.factor."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import SIGNIFICANCE
from posterior import bits, fit_of, joined, run, z_score
from pyro import poutine
from pyro.infer import MCMC

from pyro_rbm import BlockGibbs, VectorizedMCMC, to_arviz
from pyro_rbm.mcmc.metropolis.chains import MetropolisChains

W = torch.tensor([[1.5, -1.0], [-2.0, 0.7], [0.8, 1.2]])
B, C = torch.tensor([0.3, -0.5, 0.1]), torch.tensor([-0.4, 0.6])
STATES = bits(5)


def tied(factor):
    def model():
        v = pyro.sample("v", dist.Bernoulli(logits=B).to_event(1))
        h = pyro.sample("h", dist.Bernoulli(logits=C).to_event(1))
        pyro.factor("energy", factor(v, h))

    return model


def log_mass(factor):
    return torch.stack([s[:3] @ B + s[3:] @ C + factor(s[:3], s[3:]) for s in STATES])


def bilinear(v, h):
    return v @ W @ h


def written_in_place(v, h):
    total = torch.zeros(2)
    total[0] = v @ W @ h
    return total.sum()


FACTORS = {
    "bilinear": bilinear,
    "cubic": lambda v, h: v @ W @ h + 3 * v.prod() - 2 * v[0] * v[1] * h[1],
    "sum of all": lambda v, h: -((v.sum() + h.sum() - 2) ** 2),
    "no derivative": lambda v, h: W.flatten()[(v.sum() + h.sum()).long()[None]].sum(),
    "misleading slope": lambda v, h: v @ W @ h + 30 * torch.sin(2 * torch.pi * v).sum(),
    "forbidden states": lambda v, h: torch.where(v[0] * v[1] + v[2] * h[0] > 0, -torch.inf, v @ W @ h),
}


@pytest.mark.parametrize("name", FACTORS)
def test_any_factor_is_sampled_rightly(name):
    _, draws = run(tied(FACTORS[name]), sweeps=50)
    assert fit_of(joined(draws, "v", "h"), STATES, log_mass(FACTORS[name])) > SIGNIFICANCE


def test_the_same_proposals_fail_without_the_correction(monkeypatch):
    decide = MetropolisChains.accept_or_reject
    monkeypatch.setattr(
        MetropolisChains,
        "accept_or_reject",
        lambda chains, new, ratio: decide(chains, new, 1e9 * torch.is_tensor(ratio)),
    )
    _, draws = run(tied(FACTORS["sum of all"]))
    assert fit_of(joined(draws, "v", "h"), STATES, log_mass(FACTORS["sum of all"])) < SIGNIFICANCE


def test_a_bilinear_energy_moves_as_block_gibbs_does():
    kernel = BlockGibbs(tied(bilinear))
    kernel.setup(0)
    start = torch.tensor([1.0, 0.0])
    draws = kernel.sampler({"v": torch.zeros(4000, 3), "h": start.expand(4000, 2)}).advance(
        1, ["v", "h"], False
    )
    v, h = STATES[:, :3], STATES[:, 3:]
    one_sweep = dist.Bernoulli(logits=B + W @ start).log_prob(v).sum(1)
    one_sweep += dist.Bernoulli(logits=C + v @ W).log_prob(h).sum(1)
    assert fit_of(joined(draws.sites, "v", "h"), STATES, one_sweep) > SIGNIFICANCE
    assert draws.stats["acceptance_rate"].min() > 0.9999
    v, h = draws.sites["v"][:, 0].float(), draws.sites["h"][:, 0].float()
    assert (draws.series["energy"][:, 0] + v @ B + h @ C + (v @ W * h).sum(1)).std() < 1e-5


def test_a_term_that_random_probes_miss_is_honoured():
    def model():
        v = pyro.sample("v", dist.Bernoulli(logits=torch.zeros(12)).to_event(1))
        pyro.factor("rare", -50 * v.prod() + 3 * v.sum())

    _, draws = run(model, chains=1000, sweeps=40)
    states = bits(12)
    mass = (-50 * states.prod(1) + 3 * states.sum(1)).softmax(0)
    assert draws["v"].sum(1).max() < 12
    assert z_score(draws["v"].sum(1), mass @ states.sum(1)) < 4


@pytest.mark.parametrize(
    "factor",
    [
        lambda v, h: v @ W @ h if v[0] > 0.5 else h.sum(),
        written_in_place,
        lambda v, h: torch.tensor(v.tolist()) @ W @ h,
    ],
)
def test_a_model_that_cannot_be_vectorised_runs_chain_by_chain(factor):
    _, draws = run(tied(factor), chains=100, sweeps=6)
    mass = log_mass(factor).softmax(0)
    assert z_score(joined(draws, "v", "h"), mass @ STATES) < 4


def test_a_site_that_comes_and_goes_is_refused():
    def model():
        if pyro.sample("switch", dist.Bernoulli(0.5)):
            pyro.factor("sometimes", torch.tensor(1.0))

    with pytest.raises(ValueError, match="'sometimes' comes and goes"):
        run(model, chains=16)


def test_three_layers():
    top = torch.tensor([[1.0, -1.5], [2.0, 0.5]])

    def model():
        layers = [
            pyro.sample(n, dist.Bernoulli(0.5).expand([k]).to_event(1)) for n, k in zip("abc", (3, 2, 2))
        ]
        pyro.factor("lower", layers[0] @ W @ layers[1])
        pyro.factor("upper", layers[1] @ top @ layers[2])

    kernel, draws = run(model)
    s = bits(7)
    mass = (s[:, :3] @ W * s[:, 3:5]).sum(1) + (s[:, 3:5] @ top * s[:, 5:]).sum(1)
    assert fit_of(joined(draws, *"abc"), s, mass) > SIGNIFICANCE
    assert kernel.stats["acceptance_rate"].min() > 0.9999


def ring(size, coupling, in_plate=False):
    def model():
        with pyro.plate("spins", size):
            s = 2 * pyro.sample("x", dist.Bernoulli(0.5)) - 1
            if in_plate:
                pyro.factor("bonds", coupling * s * s.roll(1))
        if not in_plate:
            pyro.factor("bonds", coupling * s @ s.roll(1))

    return model


@pytest.mark.parametrize("in_plate", [False, True])
def test_couplings_inside_one_site_even_against_a_plate(in_plate):
    _, draws = run(ring(5, 0.5, in_plate), sweeps=50)
    s = 2 * bits(5) - 1
    assert fit_of(draws["x"], bits(5), 0.5 * (s * s.roll(1, 1)).sum(1)) > SIGNIFICANCE


def test_warm_up_shrinks_a_block_that_is_rarely_accepted():
    kernel = BlockGibbs(ring(200, 0.5))
    kernel.setup(0)
    sampler = kernel.sampler(kernel.starts(16))
    assert sampler.advance(10, (), warmup=False).stats["acceptance_rate"][::4].median() < 0.01
    sampler.advance(40, (), warmup=True)
    draws = sampler.advance(20, ["x"], warmup=False)
    assert 0.4 < draws.stats["acceptance_rate"].mean() < 0.8
    s = 2 * draws.sites["x"].float() - 1
    assert z_score((s * s.roll(1, -1)).mean((1, 2)), torch.tensor(0.5).tanh()) < 4.5


def test_gaussian_and_one_hot_layers():
    scale, logits = torch.tensor([0.5, 2.0]), torch.tensor([[0.2, -0.3, 0.0], [0.0, 0.5, -1.0]])
    weight = 0.6 * torch.randn(2, 6)

    def model():
        x = pyro.sample("x", dist.Normal(C, scale).to_event(1))
        z = pyro.sample("z", dist.OneHotCategorical(logits=logits).to_event(1))
        pyro.factor("energy", x / scale @ weight @ z.flatten())

    kernel, draws = run(model)
    states = torch.stack([torch.eye(3)[list(k)].flatten() for k in itertools.product(range(3), repeat=2)])
    field = states @ weight.T
    mass = states @ logits.flatten() + (field * (C / scale + field / 2)).sum(1)
    assert fit_of(joined(draws, "z"), states, mass) > SIGNIFICANCE
    noise = (draws["x"] - C) / scale - joined(draws, "z") @ weight.T
    assert z_score(noise, 0.0) < 4
    assert z_score(noise**2, 1.0) < 4
    assert kernel.stats["acceptance_rate"].min() > 0.999


def test_a_real_site_that_is_not_gaussian_matches_quadrature():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 3.0))
        k = pyro.sample("k", dist.Categorical(logits=B))
        pyro.factor("well", -((x**2 - 1) ** 2) + x * W[k[None], 0].sum() / 2)

    _, draws = run(model, sweeps=60)
    x = torch.linspace(-4, 4, 801)[:, None]
    mass = (-(x**2) / 18 + B - (x**2 - 1) ** 2 + x * W[:, 0] / 2).flatten().softmax(0).view(-1, 3)
    assert fit_of(draws["k"][:, None], torch.arange(3.0)[:, None], mass.sum(0).log()) > SIGNIFICANCE
    assert max(z_score(draws["x"] ** p, (mass * x**p).sum()) for p in (1, 2, 4)) < 4


def test_plates_conditioning_missing_units_masks_and_scales():
    data = torch.tensor([[1.0, torch.nan, 0.0], [torch.nan, torch.nan, 1.0], [0.0, 1.0, 1.0]])
    scale, mask = torch.tensor([1.0, 0.5, 2.0]), torch.tensor([True, True, False])

    def model():
        with pyro.plate("rows", 3), poutine.scale(scale=scale):
            v = pyro.sample("v", dist.Bernoulli(logits=B).to_event(1))
            h = pyro.sample("h", dist.Bernoulli(logits=C).to_event(1))
            with poutine.mask(mask=mask):
                pyro.factor("energy", (v @ W * h).sum(-1))

    _, draws = run(pyro.condition(model, {"v": data}))
    for row in range(3):
        mass = scale[row] * log_mass(lambda v, h, row=row: mask[row] * bilinear(v, h))
        mass[((STATES[:, :3] - data[row]).abs() > 0).any(1)] = -torch.inf
        assert fit_of(torch.cat([draws["v"][:, row], draws["h"][:, row]], 1), STATES, mass) > SIGNIFICANCE


def test_effects_with_no_derivative_are_measured_so_that_whole_blocks_are_accepted():
    table = 3 * torch.randn(30, 4)

    def model():
        with pyro.plate("rows", 2):
            k = pyro.sample("k", dist.Categorical(torch.ones(30, 4)).to_event(1))
            pyro.factor("lookup", table[torch.arange(30), k].sum(-1))

    kernel, draws = run(model, chains=500, sweeps=2)
    assert kernel.stats["acceptance_rate"].min() > 0.999
    assert z_score(table[torch.arange(30), draws["k"].long()].sum(-1), (table.softmax(1) * table).sum()) < 4


@pytest.mark.parametrize("driver", [MCMC, VectorizedMCMC])
def test_the_acceptance_rate_reaches_arviz(driver):
    mcmc = driver(BlockGibbs(tied(FACTORS["cubic"])), 20, 5, disable_progbar=True)
    mcmc.run()
    rate = to_arviz(mcmc).sample_stats["acceptance_rate"]
    assert rate.shape == (1, 20)
    assert 0.3 < rate.mean() < 1


def test_stock_mcmc_reports_the_acceptance_rate():
    mcmc = MCMC(BlockGibbs(tied(FACTORS["cubic"])), 40, 10, disable_progbar=True)
    mcmc.run()
    assert 0.3 < mcmc.diagnostics()["acceptance rate"]["chain 0"] < 1
    assert len(mcmc.diagnostics()["acceptance_rate"]["chain 0"]) == 40


@pytest.mark.parametrize(
    ("fn", "message"),
    [(dist.Poisson(1.0), "'odd' has latent Poisson"), (dist.Gamma(1.0, 1.0), "'odd'.*Use GibbsNUTS")],
)
def test_other_families_are_refused_by_name(fn, message):
    with pytest.raises(ValueError, match=message):
        run(lambda: pyro.factor("f", -pyro.sample("odd", fn)))


def test_an_energy_that_is_nan_random_or_improper_is_refused():
    with pytest.raises(ValueError, match="'energy' has a log density that is NaN"):
        run(tied(lambda v, h: v.sum() * torch.nan), chains=2, sweeps=2)
    with pytest.raises(ValueError, match="'energy' depends on random numbers"):
        run(tied(lambda v, h: v @ torch.randn(3, 2) @ h))

    def improper():
        pyro.factor(
            "f", 2 * pyro.sample("x", dist.Normal(0.0, 1.0)) * pyro.sample("y", dist.Normal(0.0, 1.0))
        )

    with pytest.raises(ValueError, match="runs off to infinity"):
        run(improper, chains=4, sweeps=60)
