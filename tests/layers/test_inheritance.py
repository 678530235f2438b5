import math

import pyro.distributions as dist
import pytest
import torch
from custom import PoissonLayer
from torch.nn.functional import softplus

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, GaussianLayer, MixedLayer, log_partition, sample


class Steep:
    """A mixin that doubles a bit's logit."""

    def conditional(self, field):
        return dist.Bernoulli(logits=2 * self.bias + field).to_event(1)

    def log_normalizer(self, field):
        return softplus(2 * self.bias + field).sum(-1)

    def energy(self, x):
        return -2 * (self.bias * x).sum(-1)


class SteepBits(Steep, BernoulliLayer):
    pass


class Counts(BernoulliLayer):
    conditional, log_normalizer, energy = (
        PoissonLayer.conditional,
        PoissonLayer.log_normalizer,
        PoissonLayer.energy,
    )


def test_a_changed_law_gets_its_own_means_and_draws():
    layer, zero = SteepBits(1).replace(bias=torch.ones(1)), torch.zeros(20_000, 1)
    right = 1 / (1 + math.exp(-2))
    assert layer.mean(zero[0]).item() == pytest.approx(right)
    assert layer.draw(zero).mean().item() == pytest.approx(right, abs=5 * math.sqrt(0.25 / len(zero)))
    assert (layer.kernel, layer.levels) == (None, (2,))


def test_a_changed_support_is_not_enumerated_or_stored_as_the_parents():
    rbm = RBM(Counts(1), 1)
    rbm.weight.data.zero_()
    rbm.visible_bias.data.fill_(math.log(400))
    assert log_partition(rbm).value == pytest.approx(400 + math.log(2))
    assert (rbm.visible.levels, rbm.visible.storage) == (None, None)
    assert rbm.encode(sample(rbm, 10)).min() > 255
    assert rbm.visible.matching(torch.tensor([7.0])).bias.exp().item() == pytest.approx(7)


def test_a_subclass_keeps_what_it_names_and_all_if_the_law_is_the_same():
    class Named(BernoulliLayer):
        pass

    class Claimed(Steep, BernoulliLayer):
        contains = BernoulliLayer.contains

    assert (Named.mean, Named.kernel) == (BernoulliLayer.mean, None)
    assert Claimed(1).contains(torch.tensor([0.5]), soft=True).all()
    assert not SteepBits(1).contains(torch.tensor([0.5]), soft=True).any()


def test_ragged_categories_are_still_checked():
    class Warm(CategoricalLayer):
        def energy(self, x):
            return super().energy(x)

    assert Warm(2, [2, 3]).contains(torch.tensor([2.0, 2.0])).tolist() == [False, True]


def test_what_cannot_be_derived_is_refused():
    class Truncated(GaussianLayer):
        def log_normalizer(self, field):
            return super().log_normalizer(field) + torch.special.log_ndtr(self.natural + field).sum(-1)

    with pytest.raises(ValueError, match="Truncated changes its parent's law.*tempered"):
        RBM(Truncated(1), 1, temperature=2.0).machine()
    with pytest.raises(TypeError, match="Subclass a part"):

        class Joined(Steep, MixedLayer):
            pass


def test_a_redefined_class_does_not_get_the_old_ones_cached_results():
    def family(gain):
        class Shifted(BernoulliLayer):
            def log_normalizer(self, field):
                return super().log_normalizer(field + gain)

        return RBM(2, Shifted(2)).machine().map(torch.zeros_like)

    assert family(1).fingerprint() == family(1).fingerprint() != family(2).fingerprint()
