r"""The covariance of a layer's statistic, from which training takes its metric and its weight decay.

The Fisher information of the weights is roughly $C_v \otimes C_h$, the Kronecker product of the two layers'
covariances (Martens and Grosse 2015). So its eigenvalues are the products of theirs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.randomness import seeded

_RANK = 256  # principal directions; more would whiten a wide layer better, at the cost of a wider product
_SMALLEST_VARIANCE = 0.01  # bounds the gain of directions in which nothing varies


class Spectrum(NamedTuple):
    """A covariance matrix by its leading eigenvectors. All other directions share the variance that is left.

    Attributes:
        vectors: (width, rank).
        variances: (width,) falling, and equal from `rank` on.
    """

    vectors: Tensor
    variances: Tensor

    @staticmethod
    def of(rows: Tensor) -> "Spectrum":
        centred, width = (rows - rows.mean(0)) / len(rows) ** 0.5, rows.shape[1]
        if width <= _RANK:
            variances, vectors = torch.linalg.eigh((centred.T @ centred).double())
            return Spectrum(vectors.flip(1).to(rows).contiguous(), variances.flip(0).clamp(min=0).to(rows))
        with seeded(0, rows.device):
            _, singular, vectors = torch.svd_lowrank(centred, min(_RANK, len(rows)), niter=1)
        left = (centred.square().sum() - singular.square().sum()).clamp(min=0) / (width - len(singular))
        return Spectrum(
            vectors.contiguous(), torch.cat([singular.square(), left.expand(width - len(singular))])
        )

    def whiten(self, rows: Tensor, weight_decay: float) -> Tensor:
        r"""`rows` times $(4C)^{-1/2}$, which leaves independent fair bits as they are.

        That is half of what Newton's method asks for. The whole of it learns more slowly, as it amplifies noise.
        """
        gains = (4 * (self.variances + max(_SMALLEST_VARIANCE, weight_decay**0.5))).rsqrt()
        leading = (rows @ self.vectors).mul_(gains[: self.vectors.shape[1]] - gains[-1])
        return torch.addmm(rows * gains[-1], leading, self.vectors.T)


def evidence_decay(weight: Tensor, visible: Spectrum, hidden: Spectrum, rows: float, decay: float) -> float:
    r"""One step towards the weight decay that maximises the evidence (MacKay 1992), from the present `decay` $d$.

    $$\gamma = \sum_{ij} \frac{a_i b_j}{a_i b_j + d}, \qquad d \leftarrow \frac{\gamma}{N \|W\|^2}$$

    Here $a$ and $b$ are the layers' variances, and $\gamma$ counts the weights that the $N$ rows determine. That
    count is too low once the rows are few enough to be learned by heart, so $d$ is raised by a factor that grows
    with the visible units for each row.
    """
    curvatures = torch.outer(visible.variances, hidden.variances)
    determined = float((curvatures / (curvatures + decay)).sum())
    caution = 1 + min(len(visible.variances) / rows, 3)
    return caution * determined / (rows * float(weight.square().sum()) + 1e-30)
