import os
from importlib.util import find_spec

import matplotlib
import pyro
import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("contract")
matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")

# pytest imports every module to look for doctests.
NEED_TRITON = ["ahead_of_time.py", "kernel_checks.py", "interpreted.py", "test_on_gpu.py"]
collect_ignore = [] if find_spec("triton") else [f"backends/cuda/{name}" for name in NEED_TRITON]


@pytest.fixture(autouse=True)
def gpu_tests_need_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("This test needs a CUDA device, and torch finds none.", pytrace=False)


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(int(os.environ.get("TEST_SEED", 0)))  # the tests must hold for any random stream
