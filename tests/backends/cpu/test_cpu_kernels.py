"""The CPU kernels, as this processor runs them. test_cpu_processes.py repeats them for AVX2."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from contract import ODD_LAYERS, Contract
from hypothesis import given
from hypothesis import strategies as st
from oracle import random_rbm

from pyro_rbm import RBM, BernoulliLayer, backends, gibbs
from pyro_rbm.backends import Chains, Record, base
from pyro_rbm.backends.cpu import chains as cpu
from pyro_rbm.backends.cpu import enumeration, launch, philox, products, simd
from pyro_rbm.backends.cpu.backend import NumbaBackend, SkippingZeros


@pytest.mark.skipif(not products.HAS_AVX512, reason="A chain in each vector lane needs AVX-512.")
class TestNumbaInLanes(Contract):
    backend = "numba"
    chains = 100_000


class TestNumbaInRows(Contract):
    """What a processor without AVX-512, or a larger model, runs."""

    backend = "numba"

    @pytest.fixture(autouse=True)
    def no_lanes(self, monkeypatch):
        monkeypatch.setattr(cpu.lanes, "suits", lambda machine: False)


class TestNumbaDouble(Contract):
    backend = "numba"
    dtype = torch.float64


@numba.njit
def philox_words(counter, seed, out):
    zero = simd.counters(0) & 0
    words = philox.philox(zero + counter[0], zero + counter[1], zero + counter[2], zero + counter[3], seed)
    for i in range(4):
        simd.store(out, 16 * i, simd.low_words(simd.load(out, 0), words[i]))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known-answer vectors of Random123
        ((0, 0, 0, 0), 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((0xFFFFFFFF,) * 4, -1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            0x299F31D0A4093822,
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_matches_its_published_vectors(counter, key, expected):
    out = np.empty(64)
    philox_words(counter, key, out)
    assert tuple(out[::16].astype(int)) == expected


@numba.njit
def elementary(x, out):
    for j in range(0, len(x), 16):
        simd.store(out[0], j, simd.exp2(simd.load(x, j) * 200.0))
        simd.store(out[1], j, simd.log(simd.absolute(simd.load(x, j))))
        simd.store(out[2], j, simd.sin_pi(simd.load(x, j)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_are_accurate_to_rounding(dtype):
    x = np.linspace(-0.5, 0.5, 4096, dtype=dtype)
    out = np.empty((3, len(x)), dtype)
    elementary(x, out)
    exact = np.exp2((x * 200).astype(float)), np.log(np.abs(x.astype(float))), np.sin(np.pi * x.astype(float))
    np.testing.assert_allclose(out, exact, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("family", "hidden"), [("bernoulli", 90), *((name, 250) for name in ODD_LAYERS)])
def test_draws_do_not_depend_on_how_the_chains_are_shared_out(family, hidden, monkeypatch):
    machine = random_rbm(ODD_LAYERS[family](150), hidden, spread=0.5).machine()
    v, results = machine.visible.draw(torch.zeros(71, machine.visible.width)), []
    for workers in (1, 2, 5, 71):

        def in_turn(job, count, *arguments):
            for worker in range(count):
                job((worker, count, 0), *arguments)

        monkeypatch.setattr(cpu, "workers_for", lambda *_, workers=workers: workers)
        if workers > numba.config.NUMBA_NUM_THREADS:
            monkeypatch.setattr(cpu, "launch", in_turn)
        torch.manual_seed(0)
        results.append(
            backends.start(machine, v).run(150, record=Record(every=50, visible=True, energies=True))
        )
    for other in results[1:]:
        assert all(torch.equal(other[name], value) for name, value in results[0].items())


def test_running_fields_do_not_drift_over_a_million_sweeps():
    rbm = random_rbm(70, 50, spread=0.6)
    chains = backends.start(rbm.machine(), torch.zeros(1, 70))
    chains.run(999_900)
    flips = chains.run(99, record=Record(visible=True))["visible"].float().diff(dim=1).abs().sum(-1).mean()
    assert 1 < flips < 0.4 * 70  # so the fields were being updated, not recomputed
    exact = chains.state()[0].double() @ rbm.weight.double()
    assert (chains.hidden_field() - exact).abs().max() < 3e-5


@given(st.integers(1, 70), st.integers(1, 150), st.integers(16, 200), st.booleans())
def test_the_sparse_product_is_a_product(rows, inner, columns, transposed):
    left = torch.randn(rows, inner) * (torch.rand(rows, inner) < torch.rand(rows, 1))
    left, right = left.T.contiguous().T if transposed else left, torch.randn(inner, columns)
    torch.testing.assert_close(products.product(left, right), left @ right, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ODD_LAYERS)
def test_the_table_of_log_normalizers(family):
    layer = random_rbm(ODD_LAYERS[family](1100), 2, dtype=torch.float64).machine().visible
    first, second = (30 * torch.randn(n, layer.width, dtype=torch.float64) for n in (3, 5))
    expected = Chains.log_normalizers(layer, first, second)
    torch.testing.assert_close(
        NumbaBackend.log_normalizers(layer, first, second), expected, rtol=1e-12, atol=0
    )


@pytest.mark.parametrize("spread", [1, 40, 400])
def test_the_table_of_many_bits_does_not_overflow(spread):
    layer = BernoulliLayer(300).replace(bias=torch.randn(300).double())
    first, second = (spread * torch.randn(count, 300).double() for count in (9, 20))
    first[0], second[0] = first.max(), second.max()
    expected = layer.log_normalizer(first[:, None] + second)
    torch.testing.assert_close(
        NumbaBackend.log_normalizers(layer, first, second), expected, rtol=1e-13, atol=0
    )


def test_records_stay_in_place_past_two_to_the_31_elements():
    pattern = torch.rand(64, 1024) < 0.5  # a row of saturated biases for each chain
    machine = RBM(1024, 1).machine()
    machine = replace(machine, visible=machine.visible.replace(bias=120 * pattern - 60.0))
    kept = backends.start(machine, torch.zeros(64, 1024)).run(33_500, record=Record(visible=True))["visible"]
    assert kept[:-1].numel() > 2**31
    assert all(torch.equal(kept[:, draw].bool(), pattern) for draw in (0, 20_000, -1))


def test_a_weight_changed_behind_autograd_is_noticed():
    rbm = RBM.from_weights(torch.zeros(40, 35), torch.zeros(40), torch.full((35,), -30.0))
    assert not gibbs(rbm, torch.ones(1, 40))[1].any()
    for row, column in ((39, 34), (3, 5)):
        rbm.weight.detach().numpy()[row, column] = 60
        assert gibbs(rbm, torch.ones(1, 40))[1][0, column] == 1


def test_the_sparse_product_has_a_products_gradients():
    rows = (torch.rand(100, 300) < 0.2).double().requires_grad_()
    matrix, upstream = torch.randn(300, 170).double().requires_grad_(), torch.randn(100, 170).double()
    ours, plain = (
        torch.autograd.grad(product(rows, matrix).sigmoid(), (rows, matrix), upstream)
        for product in (SkippingZeros.multiply, torch.matmul)
    )
    torch.testing.assert_close(ours, plain)


@pytest.fixture
def short_launches(monkeypatch):
    """Call it to cut all further work into the smallest pieces. It returns the list of launches."""

    def shorten():
        launches = []
        for module in (base, launch):
            monkeypatch.setattr(module, "LONGEST_LAUNCH", 1)
        for module in (cpu, enumeration, products):
            monkeypatch.setattr(module, "workers_for", lambda *_: 1)
            monkeypatch.setattr(module, "launch", lambda *given: launches.append(launch.launch(*given)))
        return launches

    return shorten


@pytest.mark.parametrize("family", ODD_LAYERS)
def test_one_long_sweep_is_cut_between_chains(family, short_launches):
    machine, betas = random_rbm(ODD_LAYERS[family](40), 20, spread=0.3).machine(), torch.rand(2, 70)

    def records():
        torch.manual_seed(0)
        chains = backends.start(machine, machine.visible.draw(torch.zeros(70, machine.visible.width)))
        return chains.run(2, betas, Record(visible=True, energies=True, slope=True))

    whole, launches = records(), short_launches()
    torch.testing.assert_close(records(), whole, rtol=0, atol=0)
    assert len(launches) == 2 * 5


@pytest.mark.parametrize("family", ODD_LAYERS)
def test_a_long_enumeration_is_cut(family, short_launches):
    layer, launches = random_rbm(ODD_LAYERS[family](40), 2).machine().detach().visible, short_launches()
    first, second = torch.randn(9, layer.width), torch.randn(8, layer.width)
    expected = layer.log_normalizer(first[:, None] + second)
    torch.testing.assert_close(NumbaBackend.log_normalizers(layer, first, second), expected)
    assert len(launches) == 9


def test_a_long_product_is_cut(short_launches):
    left, right, launches = torch.randn(70, 50), torch.randn(50, 20), short_launches()
    for rows in (left, left.T.contiguous().T):
        torch.testing.assert_close(products.product(rows, right), left @ right, rtol=0, atol=1e-4)
    assert len(launches) == 2 * 3
