"""What the Triton back end promises beyond the contract. It runs in the interpreter and on a GPU."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from fake_graphs import NoHostTraffic
from oracle import SIGNIFICANCE, chi_square, random_rbm
from scipy import stats

from pyro_rbm import (
    CD,
    PCD,
    BernoulliLayer,
    CategoricalLayer,
    GaussianLayer,
    SpinLayer,
    fit,
    sample,
    use_backend,
)
from pyro_rbm.backends import Base, Clamp, Record, observe
from pyro_rbm.backends.cuda import chains as chains_module
from pyro_rbm.backends.cuda import noise, tiles
from pyro_rbm.backends.cuda.chains import TritonChains
from pyro_rbm.backends.cuda.engines import Resident, Tiled
from pyro_rbm.backends.cuda.families import bernoulli, gaussian
from pyro_rbm.core.machine import Machine
from pyro_rbm.core.weights import Dense

EVERYTHING = Record(every=2, visible=True, hidden=True, energies=True, slope=True)


@triton.jit
def first_words(clock, out, FIRST: tl.constexpr, LAYER: tl.constexpr):
    chains = tl.load(clock + 2) + tl.arange(0, 1)
    bits = noise.words(tl.load(clock), tl.load(clock + 1), chains, tl.full((), FIRST, tl.int64), LAYER, 16)
    tl.store(out + tl.arange(0, 16)[None, :], bits.to(tl.int64))


@triton.jit
def transforms(bits, out, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    u = noise.uniform(tl.load(bits + at).to(tl.uint32))
    tl.store(out + at, u)
    tl.store(out + COUNT + at, gaussian.normal(u))
    tl.store(out + 2 * COUNT + at, noise.gumbel(u))
    tl.store(out + 3 * COUNT + at, bernoulli.is_on(tl.full((COUNT,), 17.0, tl.float32), u).to(tl.float32))
    tl.store(out + 4 * COUNT + at, bernoulli.is_on(tl.full((COUNT,), -17.0, tl.float32), u).to(tl.float32))


def discrete(size):
    return [BernoulliLayer(size), CategoricalLayer(3, [2, 19, 5]), SpinLayer(7)]


def tiled(monkeypatch, tile=None):
    monkeypatch.setattr(tiles, "fits_on_chip", lambda *sizes: False)
    if tile:
        monkeypatch.setattr(
            tiles, "product_tile", lambda chains, inner, columns, extras=0: tile.within(inner, columns)
        )


TRAININGS = {
    "cd": ("bernoulli", "bernoulli", CD(1), False),
    "pcd on a table with gaps": ("table", "bernoulli", PCD(2, restart=0.3), True),
    "gaussian hidden units": ("spin", "gaussian", PCD(1, chains=3), False),
}


def trained(name, device):
    """The parameters after updates on batches of two sizes, at a falling rate."""
    visible, hidden, method, gaps = TRAININGS[name]
    torch.manual_seed(0)
    rbm = random_rbm(visible, hidden, spread=0.3)
    data = sample(rbm, 11, progress=False)
    if gaps:
        data[::3, 0] = torch.nan
    with use_backend("triton"):
        fit(rbm.to(device), data, method=method, epochs=5, batch_size=6, learning_rate=0.05, progress=False)
    return rbm.state_dict()


class KernelChecks:
    device: str

    def machine(self, visible, hidden, spread=0.3):
        return random_rbm(visible, hidden, spread).to(self.device).machine()

    def loaded(self, machine, count, clamp_hidden=True):
        """Chains with a bias, a base and a clamp of their own, from a fixed seed."""
        torch.manual_seed(1)
        layers = machine.visible, machine.hidden
        fields = [torch.randn(count, layer.width, device=self.device) for layer in layers]
        masks = [torch.rand(count, layer.size, device=self.device) < 0.3 for layer in layers]
        return TritonChains(
            Machine(*(layer.tilted(field) for layer, field in zip(layers, fields)), machine.weights),
            *(layer.draw(field) for layer, field in zip(layers, fields)),
            Clamp(masks[0], masks[1] if clamp_hidden else None),
            Base(fields[0].flip(0), fields[1][0]),
        )

    @pytest.mark.parametrize(
        ("counter", "key", "expected"),
        [  # Random123's known answers for Philox4x32-10
            ((0, 0, 0, 0), 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
            ((0xFFFFFFFF,) * 4, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
            (
                (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
                0x299F31D0A4093822,
                [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
            ),
        ],
    )
    def test_philox_gives_the_published_words(self, counter, key, expected):
        group, chain, low, high = counter
        clock = torch.tensor([key, high // 2 << 32 | low, chain], device=self.device)
        out = clock.new_zeros(16)
        first_words[(1,)](clock, out, group // 4 * 16, high % 2, **tiles.FUSED)
        assert out.view(2, 4, 2)[:, group % 4].flatten().tolist() == expected

    def test_noise_is_right_up_to_the_last_word(self):
        ends = torch.logspace(0, 31, 255, base=2, dtype=torch.float64).long()
        bits = torch.cat([ends - 1, 2**32 - ends, torch.randint(2**32, (514,))]).to(self.device)
        out = torch.empty(5, 1024, device=self.device)
        transforms[(1,)](bits, out, 1024, **tiles.FUSED)
        u, normal, gumbel, sure, never = out.double().cpu()
        assert (u.min(), u.max()) == (2**-24, 1 - 2**-24)
        assert abs(normal.numpy() - stats.norm.ppf(u)).max() < 5e-6
        assert abs(gumbel.numpy() - stats.gumbel_r.ppf(u)).max() < 5e-6
        assert sure.all()
        assert not never.any()

    def test_draws_depend_on_neither_tile_nor_kernel_nor_chain_count(self, monkeypatch):
        machine = self.machine(discrete(20), discrete(9))
        # Weights on a binary grid sum exactly in any order, so that no rounding can tip a draw.
        machine = Machine(machine.visible, machine.hidden, Dense((machine.weight * 64).round() / 64))
        v = machine.visible.draw(machine.weight.new_zeros(40, machine.visible.width))

        def draws(count, engine):
            torch.manual_seed(0)
            chains = TritonChains(machine, v[:count])
            assert isinstance(chains.engine, engine)
            chains.run(2)
            return torch.cat(chains.state(), 1)

        expected = draws(40, Resident)
        for count, tile in [(40, (64, 64, 64)), (40, (32, 32, 16)), (7, (16, 16, 32))]:
            tiled(monkeypatch, tiles.Tile(*tile, 4, 2))
            assert torch.equal(draws(count, Tiled), expected[:count])

    @pytest.mark.parametrize("clamp_hidden", [False, True])
    @pytest.mark.parametrize("hidden", [discrete(55), [BernoulliLayer(55), SpinLayer(20)]])
    def test_records_describe_the_state_across_tiles(self, monkeypatch, hidden, clamp_hidden):
        tiled(monkeypatch, tiles.Tile(16, 64, 64, 4, 2))
        machine = self.machine([GaussianLayer(22), *discrete(31)], hidden)
        chains = self.loaded(machine, 19, clamp_hidden)
        record = replace(EVERYTHING, every=1, probes=(machine.weight.T[:3], machine.weight[:0]))
        kept = chains.run(2, torch.rand(2, 19, device=self.device), record)
        for name, value in observe(chains.machine, *chains.state(), chains.base, record).items():
            torch.testing.assert_close(kept[name][:, 1], value, rtol=1e-5, atol=1e-4)

    @pytest.mark.parametrize("resident", [False, True])
    def test_a_run_can_be_cut_anywhere(self, monkeypatch, resident):
        if not resident:
            tiled(monkeypatch)
        machine, betas = self.machine("mixed", "spin"), torch.rand(7, 5, device=self.device)
        whole, cut = self.loaded(machine, 5), self.loaded(machine, 5)
        expected = whole.run(7, betas, EVERYTHING)
        monkeypatch.setattr(chains_module, "_TAPED", 1)
        first, second = cut.run(2, betas[:2], EVERYTHING), cut.run(5, betas[2:], EVERYTHING)
        torch.testing.assert_close({k: torch.cat([first[k], second[k]], 1) for k in first}, expected)
        torch.testing.assert_close(cut.state(), whole.state())

    @pytest.mark.parametrize("weight", [0.0, 1e-20, 1e-6, 60.0, 1e7])
    @pytest.mark.parametrize("start", ["bits", "grey", 1e-3, 5e3, 1e7, 1e10])
    def test_fields_keep_float32_accuracy(self, weight, start):
        machine = self.machine(150 if isinstance(start, str) else GaussianLayer(150), 9, weight)
        v = torch.rand(5, 150, device=self.device)
        v = v.round() if start == "bits" else v if start == "grey" else start * (v - 0.5)
        t, w = machine.visible.statistic(v).double(), machine.weight.double()
        # Statistics near zero have an absolute error, like the unit noise that is added to them.
        bound = 2.0**-20 * (t.abs() + 2.0**-4) @ w.abs()
        assert ((TritonChains(machine, v).hidden_field() - t @ w).abs() <= bound).all()
        one_limb = (w.frexp().mantissa.half() * 2.0 ** w.frexp().exponent.double()).double()
        assert weight == 0 or start == 1e-3 or ((t @ one_limb - t @ w).abs() > bound).any()

    def test_a_huge_weight_leaves_small_ones_their_digits(self):
        machine = self.machine(20, 9, 1e-3)
        machine.weight[0, 0] = 60
        field = TritonChains(machine, torch.eye(20, device=self.device)).hidden_field()
        torch.testing.assert_close(field, machine.weight, rtol=2**-21, atol=60 * 2**-38)

    @pytest.mark.parametrize("resident", [False, True])
    @pytest.mark.parametrize("mean", [5e3, 1e5, 1e10])
    def test_gaussian_units_far_from_zero(self, monkeypatch, resident, mean):
        if not resident:
            tiled(monkeypatch)
        visible = GaussianLayer(2).replace(bias=torch.tensor([mean, 0.0]))
        hidden = BernoulliLayer(1).replace(bias=torch.tensor([-100.0]))
        machine = Machine(visible, hidden, Dense(torch.tensor([[130 / mean], [0.0]]))).map(
            lambda t: t.to(self.device)
        )
        chains = TritonChains(machine, machine.weight.new_zeros(60, 2))
        chains.run(2)
        v, h = chains.state()
        assert h.all()
        assert (v[:, 0] - mean).abs().max() < 6 + mean * 2**-22
        assert stats.kstest(v[:, 1].cpu(), "norm").pvalue > SIGNIFICANCE

    def test_a_unit_with_more_categories_than_a_tile(self, monkeypatch):
        tiled(monkeypatch, tiles.Tile(128, 64, 16, 8, 2))
        monkeypatch.setattr(
            tiles, "pick_tile", lambda units, most: {"ROWS": 128, "UNITS": 1, "CATEGORIES": 64, "MOST": most}
        )
        machine = self.machine(CategoricalLayer(1, 150), 2, spread=0.0)
        draws = TritonChains(machine, machine.weight.new_zeros(1024, 1)).run(2, record=Record(visible=True))
        index, law = draws["visible"].flatten().cpu().numpy(), machine.visible.bias.double().softmax(0).cpu()
        assert chi_square(index, law.numpy()) > SIGNIFICANCE
        assert chi_square(index, law.roll(1).numpy()) < SIGNIFICANCE

    @pytest.mark.parametrize("resident", [False, True])
    def test_a_warm_run_has_no_traffic_with_the_host(self, monkeypatch, resident):
        if not resident:
            tiled(monkeypatch)
        warm = self.loaded(self.machine("table", "mixed"), 5)
        betas = torch.rand(2, 5, device=self.device)
        with NoHostTraffic():
            chains = TritonChains(warm.machine, *warm.state(), warm.clamp, warm.base)
            kept = chains.run(2, betas, EVERYTHING)
            v, field = chains.state()[0], chains.hidden_field()
        torch.testing.assert_close(v, kept["visible"][:, 0])
        torch.testing.assert_close(field, warm.machine.hidden_field(v))
