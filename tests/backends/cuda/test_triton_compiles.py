"""Every kernel builds for Ampere, Hopper and Blackwell, as the back end would launch it."""

import re

import pytest
import torch
from oracle import random_rbm

from pyro_rbm import BernoulliLayer, CategoricalLayer, GaussianLayer, SpinLayer, gibbs
from pyro_rbm.backends import Base, Clamp, Record
from pyro_rbm.core.machine import Machine

triton = pytest.importorskip("triton")

from ahead_of_time import chained_products, compiling, most_products_in_a_loop, resources  # noqa: E402

from pyro_rbm.backends.cuda.chains import TritonChains  # noqa: E402

SMALLEST_SHARED_MEMORY = 99 * 1024  # of a program, on compute capability 8.6 and 8.9
KERNELS = {
    "pack_weight",
    "pack_state",
    "half_sweep",
    "pick",
    "hidden_field",
    "resident_sweeps",
    "summary_terms",
}


def on_meta(visible, hidden):
    return random_rbm(visible, hidden).machine().map(lambda tensor: tensor.to("meta"))


def plain(machine, count):
    chains = TritonChains(machine, machine.weight.new_empty(count, machine.visible.size))
    chains.run(2)
    return chains


def with_every_option(machine, count):
    layers, rows = (machine.visible, machine.hidden), machine.weight.new_empty
    fields = [rows(count, layer.width) for layer in layers]
    values = [rows(count, layer.size) for layer in layers]
    machine = Machine(*(layer.tilted(field) for layer, field in zip(layers, fields)), machine.weights)
    chains = TritonChains(machine, *values, Clamp(*(x > 0 for x in values)), Base(*fields))
    chains.run(2, rows(2, count), Record(1, True, True, True, True, tuple(field[:3] for field in fields)))


def mixed(size, categories):
    return [GaussianLayer(size), CategoricalLayer(2, [3, categories]), SpinLayer(size), BernoulliLayer(size)]


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_kernels_build_on_tensor_cores_without_spills(capability, tmp_path):
    with compiling(capability) as kernels:
        plain(on_meta(784, 500), 131_072)
        plain(on_meta(784, 500), 4).hidden_field()
        plain(on_meta(32, 32), 131_072)
        plain(on_meta(GaussianLayer(128), 64), 1000)
        with_every_option(on_meta(mixed(100, 70), 500), 131_072)
        with_every_option(on_meta(mixed(5, 2), 12), 100)
    assert {kernel.name for kernel in kernels.values()} == KERNELS
    for kernel in kernels.values():
        registers, stack = resources(kernel, tmp_path)
        assert stack == 0, f"{kernel.name} spills, with {registers} registers"
        assert kernel.metadata.shared <= SMALLEST_SHARED_MEMORY
        products = re.findall(r"mma(?:_async)?\.sync\.aligned\S+|tcgen05\.mma\S+", kernel.asm["ptx"])
        assert products or kernel.name not in {"half_sweep", "hidden_field", "resident_sweeps"}
        assert all(re.search(r"\.f32\.f16\.f16|kind::f16", product) for product in products)  # never tf32
        assert kernel.name != "resident_sweeps" or not chained_products(kernel)
        assert most_products_in_a_loop(kernel) <= 1
    for instruction, generation in (("wgmma", 90), ("tcgen05.mma", 100)):
        assert any(instruction in kernel.asm["ptx"] for kernel in kernels.values()) == (
            capability == generation
        )


def test_cpu_tensors_are_refused_outside_the_interpreter():
    with pytest.raises(RuntimeError, match="runs on CUDA devices, and the model is on cpu"):
        gibbs(random_rbm(3, 2), torch.zeros(1, 3), backend="triton")


class Custom(BernoulliLayer):
    pass


@pytest.mark.parametrize(
    ("visible", "dtype", "capability", "version", "reason"),
    [
        (3, torch.float32, (8, 0), "3.10.0", None),
        (3, torch.float64, (9, 0), "3.6.0", "the model is torch.float64"),
        (3, torch.float32, (7, 5), "3.6.0", "this GPU has 7.5"),
        (3, torch.float32, (9, 0), "3.5.1", "3.5.1 is installed"),
        (Custom(3), torch.float32, (9, 0), "3.6.0", "no kernel for Custom"),
    ],
)
def test_obstacles_on_a_gpu(monkeypatch, visible, dtype, capability, version, reason):
    machine = random_rbm(visible, 2, dtype=dtype).machine()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(triton, "__version__", version)
    obstacle = TritonChains.obstacle(machine)
    assert obstacle is None if reason is None else reason in obstacle
