from importlib.util import find_spec

import pytest
import torch

# pytest imports every module here to look for doctests.
collect_ignore = (
    []
    if find_spec("triton")
    else ["ahead_of_time.py", "kernel_checks.py", "interpreted.py", "test_on_gpu.py"]
)


@pytest.fixture(autouse=True)
def gpu_tests_need_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("This test needs a CUDA device, and torch finds none.", pytrace=False)
