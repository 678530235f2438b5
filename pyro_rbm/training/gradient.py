r"""The gradient of the log-likelihood: a positive phase minus a negative phase.

$$\frac{\partial \log p(v)}{\partial W}
  = \langle t(v)\, t(h)^\top \rangle_\text{data} - \langle t(v)\, t(h)^\top \rangle_\text{model}$$

The biases have the same form, with $t(v)$ or $t(h)$ alone. The first average is over the rows and $p(h \mid v)$. The
second is over $p(v, h)$ and has to be sampled. CD-k (Hinton 2002) takes its samples from k Gibbs sweeps that start
at the rows; `negative.py` has that method and the others.
"""

from torch import Tensor

from ..core.machine import Machine
from .batches import Batch
from .negative import NegativePhase, State
from .positive import PositivePhase, Samples

Offsets = tuple[Tensor | float, Tensor | float]  # subtracted from t(v) and from t(h), as centring does


def likelihood_gradient(
    machine: Machine,
    batch: Batch,
    positive: PositivePhase,
    negative: NegativePhase,
    chains: State,
    offsets: Offsets = (0.0, 0.0),
) -> tuple[dict[str, Tensor], Samples, Samples]:
    """An estimate of the gradient in the weights and the two biases, and the samples of the two phases.

    >>> import torch
    >>> from pyro_rbm import CD, RBM
    >>> gradient, _, _ = likelihood_gradient(RBM(6, 4).machine(), (torch.eye(6), None), PositivePhase(), CD(1), {})
    >>> gradient["weight"].shape
    torch.Size([6, 4])
    """
    data = positive.sample(machine, *batch)
    model = negative.sample(machine, data.v, chains)
    gradient = averages(machine, data, offsets)
    for name, average in averages(machine, model, offsets).items():
        gradient[name] -= average
    return gradient, data, model


def averages(machine: Machine, samples: Samples, offsets: Offsets) -> dict[str, Tensor]:
    r"""$\langle t(v)\, t(h)^\top \rangle$, $\langle t(v) \rangle$ and $\langle t(h) \rangle$ over the samples."""
    visible = machine.visible.statistic(samples.v) - offsets[0]
    hidden = (samples.h - offsets[1]).div_(len(visible))
    return {
        "weight": machine.weights.gradient(visible, hidden),
        "visible": visible.mean(0),
        "hidden": hidden.sum(0),
    }
