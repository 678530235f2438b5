"""A family with two parameters a unit gets compiled kernels from one new file in each back end."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pyro.distributions as dist
import torch
from scipy import stats

import pyro_rbm
from pyro_rbm import BernoulliLayer, Layer, backends
from pyro_rbm.core.machine import Machine
from pyro_rbm.core.weights import Dense

FILES = {
    "cpu": """
from ..launch import inline
from ..simd import full_like, parameter, sqrt
from . import gaussian

UNIFORMS = 2

@inline
def draw(x, uniform, spare, parameters):
    noise = gaussian.draw(full_like(x, 0), uniform, spare, parameters)
    return x / parameter(parameters, 1) + noise / sqrt(parameter(parameters, 1))

@inline
def log_normalizer(field, parameters):
    return field * (parameter(parameters, 0) + field * 0.5) / parameter(parameters, 1), full_like(field, 1)

@inline
def energy(t, parameters):
    return t * (t * parameter(parameters, 1) * 0.5 - parameter(parameters, 0))
""",
    "cuda": """
import torch
import triton
import triton.language as tl
from .gaussian import normal

@triton.jit
def draw(x, u, parameters):
    return x / parameters[1] + normal(u) / tl.sqrt(parameters[1])

@triton.jit
def log_normalizer(field, parameters):
    return field * (parameters[0] + field * 0.5) / parameters[1]

@triton.jit
def energy(t, parameters):
    return t * (t * parameters[1] * 0.5 - parameters[0])

def expected(x, u, parameters):
    return x / parameters[1] + torch.special.ndtri(u) / parameters[1].sqrt()
""",
}


class QuadraticLayer(Layer):
    """Real units with energy precision × x² / 2 - bias × x."""

    continuous, kernel = True, "quadratic"

    def __init__(self, size):
        super().__init__(size)
        self.parameters = {"bias": torch.randn(size), "precision": 0.5 + 3 * torch.rand(size)}

    @property
    def kernel_parameters(self):
        return self.bias, self.parameters["precision"]

    def conditional(self, field):
        precision = self.parameters["precision"]
        return dist.Normal((self.bias + field) / precision, precision**-0.5).to_event(1)

    def energy(self, x):
        return (x * (self.parameters["precision"] * x / 2 - self.bias)).sum(-1)

    def log_normalizer(self, field):
        precision = self.parameters["precision"]
        return ((self.bias + field) ** 2 / precision + (2 * torch.pi / precision).log()).sum(-1) / 2


def check(backend):
    torch.manual_seed(0)
    own, record = QuadraticLayer(21), backends.Record(energies=True)
    for hidden in (own, pyro_rbm.MixedLayer([own, BernoulliLayer(3)])):
        machine = Machine(BernoulliLayer(5), hidden, Dense(torch.randn(5, hidden.width)))
        v = torch.rand(100, 5).round()
        with backends.use_backend(backend):
            chains = backends.start(machine, v)
        kept = chains.run(1, record=record)
        law = own.conditional(machine.hidden_field(v)[:, :21]).base_dist
        assert stats.kstest(law.cdf(chains.state()[1][:, :21]).flatten(), "uniform").pvalue > 1e-4
        for name, value in backends.observe(machine, *chains.state(), None, record).items():
            torch.testing.assert_close(kept[name][:, 0], value, rtol=1e-5, atol=1e-4)


def test_one_file_in_each_back_end_is_enough(tmp_path):
    shutil.copytree(Path(pyro_rbm.__file__).parent, tmp_path / "pyro_rbm", ignore=lambda *_: ["__pycache__"])
    for backend, source in FILES.items():
        (tmp_path / f"pyro_rbm/backends/{backend}/families/quadratic.py").write_text(source)
    names = ["numba", "triton"] if find_spec("triton") else ["numba"]
    setting = {"PYTHONPATH": str(tmp_path), "TRITON_INTERPRET": "1", "NUMBA_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, __file__, *names], env=os.environ | setting, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check(name)
