"""No call makes a tensor on the wrong device."""

import pytest
import torch
from device_checks import DeviceChecks
from fake_device import second_device
from oracle import random_rbm


class TestSecondDevice(DeviceChecks):
    @pytest.fixture
    def device(self):
        with second_device() as device:
            yield device

    def test_the_stand_in_refuses_what_cuda_refuses(self, device):
        here, there = torch.ones(2), torch.tensor([1.0, 2.0], device=device)
        assert (there * here[0])[here.long()].tolist() == [2, 2]
        assert there[[1, 0]].tolist() == [2, 1]
        for mistake in (lambda: here + there, lambda: here[there.long() - 1], lambda: here[0].add_(there[0])):
            with pytest.raises(RuntimeError, match="two devices"):
                mistake()


def test_models_of_one_shape_do_not_share_cached_results():
    with second_device() as device:
        one, other = (random_rbm(4, 3, seed=seed).to(device).machine() for seed in (0, 1))
        assert one.fingerprint() != other.fingerprint()
        assert one.fingerprint() == one.map(torch.Tensor.clone).fingerprint()
