import os

import matplotlib
import pyro
import pytest
from hypothesis import settings

pytest.register_assert_rewrite("contract")
matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(int(os.environ.get("TEST_SEED", 0)))  # the tests must hold for any random stream
