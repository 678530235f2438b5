"""Private random streams inside torch's global generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def new_seed() -> int:
    """A seed that follows from `pyro.set_rng_seed`."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def derive(*keys: int) -> int:
    """A seed for the stream that these numbers name, independent of any other's."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> np.uint64(1))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run a block from this seed, on the CPU and on `device`, and leave the caller's stream as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
