"""What every back end must do. A subclass of `Contract` names the back end and the device."""

import numpy as np
import pytest
import torch
from oracle import FAMILIES, SIGNIFICANCE, Truth, as_numpy, chi_square, random_rbm, state_index
from scipy import stats
from scipy.special import sici

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, GaussianLayer, SpinLayer, backends
from pyro_rbm.backends import Base, Clamp, Record
from pyro_rbm.core.machine import Machine
from pyro_rbm.core.weights import Dense

PAIRINGS = [(v, h) for v in FAMILIES for h in ("bernoulli", "spin", "categorical", "gaussian")]
ODD_LAYERS = {
    "bernoulli": lambda n: BernoulliLayer(n),
    "gaussian": lambda n: GaussianLayer(n),
    "mixed": lambda n: [
        BernoulliLayer(n - 30),
        CategoricalLayer(3, [2, 21, 5]),
        SpinLayer(17),
        GaussianLayer(10),
    ],
}


def law_p_value(draws, states, probabilities):
    """Chi-square of draws against a law on `states`. Gaussian units lie on a grid there, and are binned."""
    draws = as_numpy(draws).copy()
    cells, shares = np.zeros(len(draws), int), np.ones((len(states), 1))
    for unit in range(states.shape[1]):
        grid = np.unique(states[:, unit])
        if len(grid) < 30:
            count, cell = len(grid), state_index(draws[:, [unit]], grid[:, None])
            share = states[:, [unit]] == grid
        else:
            # The density is smooth, so sinc interpolation integrates it exactly from its grid values.
            mean = probabilities @ states[:, unit] / probabilities.sum()
            edges = mean + np.sqrt(np.cov(states[:, unit], aweights=probabilities)) * np.array(
                [-1.5, -0.5, 0.5, 1.5]
            )
            below = 0.5 + sici(np.pi * (edges - states[:, [unit]]) / (grid[1] - grid[0]))[0] / np.pi
            count, cell, share = (
                5,
                np.searchsorted(edges, draws[:, unit]),
                np.diff(below, prepend=0, append=1),
            )
        cells = cells * count + cell
        shares = (shares[:, :, None] * share[:, None, :]).reshape(len(states), -1)
    return chi_square(cells, np.maximum(probabilities @ shares, 1e-12))


class Contract:
    backend: str
    device = "cpu"
    dtype = torch.float32
    chains = 20_000
    burn_in = 30

    def rbm(self, *layers, **options):
        return random_rbm(*layers, dtype=self.dtype, **options).to(self.device)

    def tensor(self, values):
        return torch.as_tensor(values).to(self.device, self.dtype)

    def start(self, machine, *state, **options):
        with backends.use_backend(self.backend):
            chains = backends.start(machine, *state, **options)
        assert chains.name == self.backend
        return chains

    def at(self, state):
        return self.tensor(state).expand(self.chains, -1)

    def zeros(self, layer, count):
        return layer.draw(self.tensor(torch.zeros(count, layer.width))).detach()

    @pytest.mark.parametrize(("visible", "hidden"), PAIRINGS)
    def test_one_sweep_and_the_stationary_law(self, visible, hidden):
        rbm = self.rbm(visible, hidden, spread=0.5, temperature=1.3)
        truth = Truth(rbm, points=57)
        origin = truth.p_v.argmax()
        chains = self.start(rbm.machine(), self.at(truth.v[origin]))
        chains.run(1)
        v, h = chains.state()
        h_given_v = truth.joint[origin] / truth.p_v[origin]
        assert law_p_value(h, truth.h, h_given_v) > SIGNIFICANCE
        assert law_p_value(v, truth.v, (truth.joint / truth.p_h) @ h_given_v) > SIGNIFICANCE
        chains.run(self.burn_in)
        v, h = chains.state()
        assert v.dtype == h.dtype == self.dtype
        assert law_p_value(v, truth.v, truth.p_v) > SIGNIFICANCE
        assert law_p_value(h, truth.h, truth.p_h) > SIGNIFICANCE

    @pytest.mark.parametrize("visible", ["bernoulli", "gaussian"])
    def test_a_wrong_sampler_fails_the_same_test(self, visible):
        rbm = self.rbm(visible, "bernoulli", spread=0.5, temperature=1.3)
        truth = Truth(rbm, points=57)
        forgets_the_temperature = rbm.machine().tempered(1 / 1.3 if self.chains >= 20_000 else 0.5)
        chains = self.start(forgets_the_temperature, self.at(truth.v[truth.p_v.argmax()]))
        chains.run(self.burn_in)
        assert law_p_value(chains.state()[0], truth.v, truth.p_v) < SIGNIFICANCE

    def test_every_unit_of_an_odd_sized_model_follows_its_conditional(self):
        rbm = self.rbm(131, 77, spread=0.2)
        machine, count = rbm.machine(), self.chains // 10
        chains = self.start(machine, self.zeros(machine.visible, count))
        chains.run(2)
        before = chains.state()[0]
        chains.run(1)
        v, h = chains.state()
        weight, b, c = (as_numpy(p) for p in (rbm.weight, rbm.visible_bias, rbm.hidden_bias))
        for drawn, field in ((h, as_numpy(before) @ weight + c), (v, as_numpy(h) @ weight.T + b)):
            p = 1 / (1 + np.exp(-field))
            residual = (as_numpy(drawn) - p) / np.sqrt((p * (1 - p)).mean(0))
            assert stats.chi2.sf((residual.sum(0) ** 2).sum() / count, p.shape[1]) > SIGNIFICANCE
            between_units = np.triu(residual.T @ residual / np.sqrt(count), 1)
            assert np.abs(between_units).max() < 6

    def test_clamped_units_stay_and_the_rest_follow_the_conditional(self):
        rbm = self.rbm("mixed", "bernoulli")
        truth = Truth(rbm)
        mask = torch.zeros(self.chains, 3, dtype=torch.bool, device=self.device)
        mask[0::2, 1] = mask[1::2, 2] = True
        clamp = Clamp(mask, torch.tensor([True, False, False], device=self.device))
        chains = self.start(rbm.machine(), self.at([1.0, 2.0, -1.0]), self.at([1.0, 0.0, 0.0]), clamp=clamp)
        chains.run(self.burn_in)
        v, h = chains.state()
        assert (h[:, 0] == 1).all()
        law = truth.joint[:, truth.h[:, 0] == 1].sum(1)
        assert chi_square(state_index(v[0::2], truth.v), law * (truth.v[:, 1] == 2)) > SIGNIFICANCE
        assert chi_square(state_index(v[1::2], truth.v), law * (truth.v[:, 2] == -1)) > SIGNIFICANCE

    def test_clamped_real_values_come_back_to_the_bit(self):
        machine = self.rbm("gaussian", "bernoulli").machine()
        v = self.tensor(torch.randn(50, 2) * 100)
        chains = self.start(machine, v, clamp=Clamp(torch.tensor([True, False], device=self.device)))
        kept = chains.run(2, record=Record(visible=True))["visible"]
        assert torch.equal(chains.state()[0][:, 0], v[:, 0])
        assert torch.equal(kept[:, 0, 0], v[:, 0])

    def test_each_chain_has_its_own_bias_and_beta(self):
        rbm = self.rbm("bernoulli", "categorical", spread=1.5)
        machine = rbm.machine()
        base = Base(self.tensor([1.0, -1.0, 0.5]), self.tensor([0.0, 1.0, -1.0, 0.5, 0.0]))
        odd = self.tensor(torch.arange(self.chains) % 2)
        shifted = Machine(machine.visible.tilted(odd[:, None].expand(-1, 3)), machine.hidden, machine.weights)
        chains = self.start(shifted, self.at([0.0, 0.0, 0.0]), base=base)
        chains.run(self.burn_in, betas=(0.25 + 0.5 * odd)[None])
        for parity, beta in enumerate((0.25, 0.75)):
            visible = machine.visible.tilted(parity + (1 - beta) * base.visible)
            hidden = machine.hidden.tilted((1 - beta) * base.hidden)
            truth = Truth(RBM.from_machine(Machine(visible, hidden, Dense(beta * machine.weight))))
            assert law_p_value(chains.state()[0][parity::2], truth.v, truth.p_v) > SIGNIFICANCE

    def test_each_sweep_has_its_own_beta(self):
        rbm = RBM.from_weights(torch.full((1, 1), 60.0), [-30.0], [30.0]).to(self.device, self.dtype)
        chains = self.start(rbm.machine(), self.tensor(torch.zeros(9, 1)))
        kept = chains.run(4, self.tensor([[1.0], [0.0], [0.0], [1.0]]), Record(visible=True))
        assert kept["visible"][..., 0].tolist() == [[1, 0, 0, 1]] * 9

    @pytest.mark.parametrize(
        ("visible", "hidden"), [("bernoulli",) * 2, ("gaussian", "bernoulli"), ("mixed",) * 2]
    )
    def test_records_describe_the_recorded_states(self, visible, hidden):
        machine = self.rbm(ODD_LAYERS[visible](83), ODD_LAYERS[hidden](45), spread=0.7).machine()
        widths = machine.visible.width, machine.hidden.width
        base = Base(*(self.tensor(torch.randn(width)) for width in widths))
        probes = tuple(self.tensor(torch.randn(count, width)) for count, width in zip((3, 2), widths))
        record = Record(every=2, visible=True, hidden=True, energies=True, slope=True, probes=probes)
        chains = self.start(machine, self.zeros(machine.visible, 19), base=base)
        kept = chains.run(6, self.tensor([[0.9]]), record)
        assert kept["visible"].shape == (19, 3, machine.visible.size)
        assert kept["visible"].dtype == (machine.visible.storage or self.dtype)
        v, h = kept["visible"].double(), kept["hidden"].double()
        assert torch.equal(v[:, -1], chains.state()[0].double())
        assert torch.equal(h[:, -1], chains.state()[1].double())
        exact = machine.map(torch.Tensor.double)
        t_v, t_h = exact.visible.statistic(v), exact.hidden.statistic(h)
        expected = {
            "energy": exact.energy(v, h),
            "free_energy": exact.free_energy(v),
            "slope": (t_v @ exact.weight * t_h).sum(-1)
            - t_v @ base.visible.double()
            - t_h @ base.hidden.double(),
            "probes": torch.cat([t_v @ probes[0].double().T, t_h @ probes[1].double().T], -1),
        }
        for name, value in expected.items():
            rounding = 100 * torch.finfo(self.dtype).eps * value.abs().max().item()
            torch.testing.assert_close(kept[name].double(), value, rtol=0, atol=rounding, msg=name)

    def test_weights_keep_their_accuracy(self):
        machine = self.rbm(150, 70, spread=1.0).machine()
        chains = self.start(machine, self.zeros(machine.visible, 9))
        chains.run(5)
        exact = chains.state()[0].double() @ machine.weight.double()
        rounding = 30 * torch.finfo(self.dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(chains.hidden_field().double(), exact, rtol=0, atol=rounding)

    def test_a_grey_start_is_used_as_it_is(self):
        rbm = RBM.from_weights(torch.full((1, 1), 200.0), [0.0], [-60.0]).to(self.device, self.dtype)
        chains = self.start(rbm.machine(), self.at([0.3]))
        chains.run(1)
        assert stats.binomtest(int(chains.state()[1].sum()), self.chains).pvalue > SIGNIFICANCE

    def test_saturated_units_never_flip(self):
        signs = torch.tensor([1.0, -1.0]).repeat(10)
        rbm = RBM.from_weights(60 * signs[:, None].expand(20, 9), -60 * 8 * signs, torch.zeros(9))
        chains = self.start(rbm.to(self.device, self.dtype).machine(), self.at((signs + 1) / 2))
        chains.run(3)
        v, h = chains.state()
        assert torch.equal(v, self.at((signs + 1) / 2))
        assert (h == 1).all()

    def test_the_seed_alone_decides_and_the_input_is_untouched(self):
        machine = self.rbm(37, 21).machine()
        v = self.zeros(machine.visible, 11)
        original, ends = v.clone(), []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            chains = self.start(machine, v)
            chains.run(3)
            ends.append(chains.state()[0])
        assert torch.equal(v, original)
        assert torch.equal(ends[0], ends[1])
        assert not torch.equal(ends[0], ends[2])

    def test_a_run_can_be_split_and_old_states_stay(self):
        machine = self.rbm(37, 21, spread=0.3).machine()
        v = self.zeros(machine.visible, 11)
        torch.manual_seed(1)
        whole = self.start(machine, v).run(4, record=Record(visible=True))["visible"]
        torch.manual_seed(1)
        chains = self.start(machine, v)
        chains.run(1)
        first = chains.state()[0]
        chains.run(3)
        assert torch.equal(first, whole[:, 0].to(first))
        assert torch.equal(chains.state()[0], whole[:, 3].to(first))
