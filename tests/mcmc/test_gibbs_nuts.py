"""GibbsNUTS against quadrature."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import Truth, random_rbm
from posterior import bits, z_score
from pyro.infer import MCMC
from pyro.ops.stats import effective_sample_size

from pyro_rbm import RBM, GibbsNUTS, RBMDistribution, VectorizedMCMC


def errors(draws, expected):
    """The error of the mean of (chain, draw, ...) draws, in Monte Carlo standard errors."""
    size = effective_sample_size(draws.double()).clamp(max=draws.shape[:2].numel())
    assert size.min() > 30
    return ((draws.mean((0, 1)) - expected).abs() / (draws.std((0, 1)) / size.sqrt())).max()


class TestUnknownNoise:
    rbm, y = random_rbm(3, 2), torch.tensor([0.2, 1.4, 0.6])
    log_noise = torch.linspace(-4, 4, 801)[:, None]
    mass = dist.Normal(bits(3), log_noise.exp()[..., None]).log_prob(y).sum(-1) - log_noise**2 / 0.98
    mass = (mass + torch.tensor(Truth(rbm).log_prob).float()).flatten().softmax(0).view(-1, 8)

    def model(self):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 0.7))
        pyro.sample("y", dist.Normal(self.rbm()[0], noise).to_event(1), obs=self.y)

    def statistics(self, log_noise, v):
        """The last of these ties the two kinds of site together."""
        joint = log_noise * (v - self.y).square().sum(-1)
        return torch.stack(torch.broadcast_tensors(log_noise, log_noise**2, *v.unbind(-1), joint), -1)

    def expected(self):
        return (self.mass[..., None] * self.statistics(self.log_noise, bits(3))).sum((0, 1))

    def test_chains_from_anywhere_find_the_posterior(self):
        kernel = GibbsNUTS(self.model, max_tree_depth=3, target_accept_prob=0.9)
        mcmc = VectorizedMCMC(kernel, 450, 60, num_chains=2, disable_progbar=True)
        mcmc.run()
        draws = mcmc.get_samples(group_by_chain=True)
        assert errors(self.statistics(draws["noise"].log(), draws["v"]), self.expected()) < 4
        assert errors(draws["noise"].log(), 0.0) > 4

    def test_exact_draws_move_and_stay_exact(self):
        kernel = GibbsNUTS(self.model, max_tree_depth=3, step_size=0.4, adapt_step_size=False)
        kernel.setup(0)
        index = torch.multinomial(self.mass.flatten(), 200, replacement=True)
        starts = {"noise": self.log_noise[index // 8, 0].exp(), "v": bits(3)[index % 8]}
        draws = kernel.sampler(starts).advance(3, ["noise", "v"], warmup=False).sites
        noise = draws["noise"].log()
        assert z_score(self.statistics(noise[:, -1], draws["v"][:, -1].float()), self.expected()) < 4
        assert (noise[:, -1] != noise[:, -2]).float().mean() > 0.9

    def test_nuts_sees_the_units_that_the_last_sweep_left(self):
        kernel = GibbsNUTS(self.model, max_tree_depth=2, step_size=0.02, adapt_step_size=False)
        kernel.setup(0)
        sampler = kernel.sampler(kernel.starts(1))
        chains = sampler.chains.chains
        (nuts,) = chains.kernels
        nuts._cache(chains.z[0], torch.tensor(-1e9), nuts._z_grads_last)  # stale, it would freeze NUTS
        assert sampler.advance(10, ["noise"], warmup=False).sites["noise"].unique().numel() > 3


def test_a_small_rbms_parameter_with_missing_data():
    weight = torch.tensor([[1.0, -1.0], [0.5, 2.0], [-1.5, 0.5]])
    data = torch.tensor([[1, 1, 0], [1, torch.nan, 1], [0, 1, 0], [1, 1, torch.nan]]).repeat(3, 1)

    def model():
        rbm = RBMDistribution(3, 2, pyro.sample("gain", dist.Normal(0.0, 1.0)) * weight)
        with pyro.plate("rows", len(data)):
            pyro.sample("h", rbm.hidden_given(pyro.sample("v", rbm, obs=data)))

    mcmc = MCMC(GibbsNUTS(model, max_tree_depth=3), 300, 40, disable_progbar=True)
    mcmc.run()
    gains, fits = torch.linspace(-3, 4, 71), ~((bits(3) - data[:, None]).abs() > 0).any(-1)
    p_v = [Truth(RBM.from_weights(gain * weight, torch.zeros(3), torch.zeros(2))).p_v for gain in gains]
    mass = (torch.stack([(fits.double() @ torch.tensor(p)).log().sum() for p in p_v]) - gains**2 / 2).softmax(
        0
    )
    gain = mcmc.get_samples()["gain"][None]
    assert errors(gain, (mass * gains).sum()) < 4
    assert errors(gain**2, (mass * gains**2).sum()) < 4
    assert mcmc.get_samples()["h"].shape == (300, 12, 2)
    assert mcmc.diagnostics()["divergences"] == {"chain 0": []}


def test_continuous_sites_alone_and_a_partly_missing_one():
    def model():
        x = pyro.sample("x", dist.Gamma(3.0, 1.0).expand([2]).to_event(1), obs=torch.tensor([2.0, torch.nan]))
        pyro.sample("n", dist.Poisson(x.prod()), obs=torch.tensor(4.0))

    mcmc = MCMC(GibbsNUTS(model, max_tree_depth=3), 250, 30, disable_progbar=True)
    mcmc.run()
    x = mcmc.get_samples()["x"]
    assert (x[:, 0] == 2).all()
    assert errors(x[None, :, 1], 7 / 3) < 4


def test_a_model_with_no_continuous_site_takes_the_fast_path():
    kernel = GibbsNUTS(RBM(3, 2))
    kernel.setup(0)
    assert kernel.target is not None


@pytest.mark.parametrize("latent", ["bias", "weight"])
def test_parameters_of_a_hand_written_energy_need_its_log_z(latent):
    def model(normalised):
        x = pyro.sample(latent, dist.Normal(0.0, 1.0))
        bias, weight = (x, torch.tensor(1.0)) if latent == "bias" else (torch.tensor(0.0), x)
        with pyro.plate("rows", 4):
            v = pyro.sample("v", dist.Bernoulli(logits=bias), obs=torch.ones(4))
            pyro.factor("energy", v * weight * pyro.sample("h", dist.Bernoulli(0.5)))
            if normalised:
                pyro.factor("log Z", -(bias.sigmoid() / 2 * weight.expm1()).log1p())

    GibbsNUTS(model).setup(0, True)
    with pytest.raises(ValueError, match=f"'{latent}' is a latent parameter of the energy 'energy'"):
        GibbsNUTS(model).setup(0, False)


def test_what_nuts_cannot_follow_is_refused():
    def large():
        weight = pyro.sample("W", dist.Normal(0.0, 0.1).expand([60, 60]).to_event(2))
        pyro.sample("v", RBMDistribution(60, 60, weight), obs=torch.ones(60))

    def moving_bounds():
        x = pyro.sample("x", dist.Uniform(0.0, 1 + pyro.sample("z", dist.Bernoulli(0.5))))
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.tensor(0.0))

    with pytest.raises(
        ValueError, match=r"'v' is an RBM whose parameters depend on \['W'\].*ContrastiveDivergence"
    ):
        GibbsNUTS(large).setup(0)
    with pytest.raises(ValueError, match=r"'x' has a support that depends on \['z'\]"):
        GibbsNUTS(moving_bounds).setup(0)
    with pytest.raises(ValueError, match="'f' has a log density that is NaN"):
        MCMC(GibbsNUTS(lambda: pyro.factor("f", pyro.sample("x", dist.Gamma(1.0, 1.0)).neg().log())), 1).run()
    with pytest.raises(ValueError, match="does not take jit_compile"):
        GibbsNUTS(large, jit_compile=True)
