"""What takes a process of its own: forks, the disk cache, and another instruction set."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from llvmlite.binding import get_host_cpu_features

import pyro_rbm
from pyro_rbm import RBM, gibbs
from pyro_rbm.backends.cpu.products import HAS_AVX512


def long_run(seed):
    torch.manual_seed(seed)
    return gibbs(RBM(200, 100), torch.zeros(64, 200), 20)[0].sum().item()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_survive_a_parent_that_has_used_its_threads(method):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = long_run(3)
        assert torch.get_num_threads() == 2
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply_async(long_run, (3,)).get(timeout=120) == expected
    finally:
        torch.set_num_threads(threads)


def test_an_install_with_nowhere_to_cache_still_runs():
    code = (
        "import torch, pyro_rbm.backends.cpu.products as p;"
        " print(p.product(torch.ones(1, 2), torch.ones(2, 16)).sum())"
    )
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | nowhere, capture_output=True, text=True
    )
    assert result.stdout.strip() == "tensor(32.)", result.stderr


def test_a_change_to_a_helper_in_another_file_reaches_the_cached_kernel(tmp_path):
    shutil.copytree(Path(pyro_rbm.__file__).parent, tmp_path / "pyro_rbm", ignore=lambda *_: ["__pycache__"])
    code = (
        "import torch, pyro_rbm.backends.cpu.lanes as lanes; table = torch.zeros(1, 1, 4, 16).numpy();"
        " lanes.fill_table(torch.ones(1, 4, 64).numpy(), table, lanes.BITS);"
        " print(table.max(), len(lanes.fill_table.stats.cache_hits))"
    )

    def largest_sum_and_cache_hits():
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()

    assert largest_sum_and_cache_hits() == ["4.0", "0"]
    assert largest_sum_and_cache_hits() == ["4.0", "1"]
    with open(tmp_path / "pyro_rbm/backends/cpu/simd.py", "a") as helpers:
        helpers.write("fma = _lanewise(lambda b, x, y, z: b.fmul(x, y))\n")
    assert largest_sum_and_cache_hits() == ["1.0", "0"]


def test_a_kernel_on_several_threads_is_cached_too(tmp_path):
    code = (
        "import torch, pyro_rbm.backends.cpu.packing as p; from pyro_rbm.backends.cpu.launch import _on_threads;"
        " torch.set_num_threads(2); up, down = p.pack(torch.ones(640, 640));"
        " print(up.sum(), down.sum(), len(_on_threads(p._pack).stats.cache_hits))"
    )
    env = os.environ | {"NUMBA_NUM_THREADS": "2", "NUMBA_CACHE_DIR": str(tmp_path)}
    for hits in "01":
        output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert output.split() == ["409600.0", "409600.0", hits]


@pytest.mark.skipif(not get_host_cpu_features().get("avx2"), reason="This processor has no AVX2.")
@pytest.mark.skipif(not HAS_AVX512, reason="There is no AVX-512, so every other test runs the AVX2 kernels.")
def test_the_kernels_as_a_processor_without_avx512_runs_them():
    """The float32 kernels, on one thread. `make test-avx2` runs the whole suite so."""
    folder = Path(__file__).parent
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_NUM_THREADS": "1"}
    tests = folder / "test_cpu_kernels.py", folder / "test_compiled_update.py"
    options = "-rs", "-p", "no:cacheprovider", "-k", "not (Double or two_to_the_31)"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests],
        env=os.environ | avx2,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "needs AVX-512" in result.stdout
