"""Maximise the exact likelihood of a small model with classical optimisers."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._util.checks import positive_count
from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from .._util.progress import progress_bar
from ..core.machine import Machine
from ..models.rbm import RBM
from ..partition.enumeration import state_count
from ..partition.exact import exact_log_partition, is_small
from ..partition.incomplete_rows import free_energies, scorable, without_blanks
from .base import require_no_priors
from .centring import Centred, initial_machine
from .history import History
from .moments import Moments

_DENSE_PARAMETERS = 4000  # the most for which a Hessian, or SR1's estimate of it, is held
_OUTSIDE = 1e30  # the loss of parameters that have no density, from which a trust region shrinks
_METHODS = {"newton": "trust-exact", "sr1": "trust-ncg", "lbfgs": "L-BFGS-B"}  # SciPy's names


class _Objective:
    """Minus the mean log-likelihood plus the weight decay, of one flat float64 vector."""

    def __init__(self, rbm: RBM, data: Any, weight_decay: float) -> None:
        machine = rbm.machine()
        rows = rbm.rows(data, scorable(machine))
        gaps = any(chunk.isnan().any() for chunk in rows.chunks())
        width = sum(machine.weights.shape) + (state_count(machine.hidden) if gaps else 0)
        require_memory(32 * len(rows) * width, machine.weight.device, "An exact gradient", "Use fit().")
        v = without_blanks(torch.cat(list(rows.chunks())).double())
        distinct, counts = v.nan_to_num(math.inf).unique(dim=0, return_counts=True)  # NaN cannot be sorted
        self.rows = distinct.masked_fill(distinct.isinf(), math.nan)
        self.shares, self.weight_decay = counts.double() / len(v), weight_decay
        # Discrete units keep the plain coordinates of the textbook. Real ones are centred, to be free of their offset.
        centring, machine = bool(machine.visible.continuous_rows), machine.map(Tensor.double)
        moments = Moments.of(machine.visible, [(v, None)], rows.columns)
        machine = machine if rbm.initialized else initial_machine(rbm, machine, moments)
        self.parameters = Centred(rbm, machine, moments, centring)
        if not self.parameters.tensors:
            raise ValueError("Every parameter of this model is frozen. Call requires_grad_() on some.")
        self.start = torch.cat([x.flatten() for x in self.parameters.tensors.values()]).cpu().numpy()
        self._latest = lru_cache(1)(self._evaluate)  # the optimiser and the history ask about the same point

    def machine(self, point: Tensor) -> Machine:
        shapes = self.parameters.tensors
        pieces = point.to(self.rows).split([x.numel() for x in shapes.values()])
        coordinates = self.parameters.coordinates(
            {name: x.view_as(shapes[name]) for name, x in zip(shapes, pieces)}
        )
        # Below its floor a scale has no effect, which needs no bounds of the optimisers.
        floored = {name: coordinates[name].clamp(min=floor) for name, floor in self.parameters.floors.items()}
        return self.parameters.machine(coordinates | floored)

    def penalty(self, machine: Machine) -> Tensor:
        return self.weight_decay / 2 * machine.weight.square().sum()

    def loss(self, point: Tensor) -> Tensor:
        machine = self.machine(point)
        if not point.isfinite().all() or (machine.gaussian_coupling() or 0) >= 1:
            return point.nan_to_num().tanh().sum() + _OUTSIDE
        free_energy = self.shares @ free_energies(machine, self.rows)
        return free_energy + exact_log_partition(machine) + self.penalty(machine)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient."""
        return self._latest(point.tobytes())

    def _evaluate(self, point: bytes) -> tuple[float, np.ndarray]:
        leaf = torch.tensor(np.frombuffer(point), requires_grad=True)
        loss = self.loss(leaf)
        return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()

    def curvature(self, point: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The product of the Hessian with a vector."""
        leaf = torch.tensor(point, requires_grad=True)
        (gradient,) = torch.autograd.grad(self.loss(leaf), leaf, create_graph=True)
        return lambda x: torch.autograd.grad(gradient, leaf, torch.tensor(x).flatten(), True)[0].numpy()

    def hessian(self, point: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(self.curvature(point), 1, np.eye(len(point)))

    def critical_step(self, point: np.ndarray) -> float:
        """2 over the Hessian's largest eigenvalue: gradient steps that are longer diverge."""
        from scipy.sparse.linalg import LinearOperator, eigsh

        if len(point) == 1:  # which ARPACK does not take
            return 2 / float(self.hessian(point)[0, 0])
        operator = LinearOperator((len(point),) * 2, self.curvature(point), dtype=float)
        start = np.random.default_rng(0).standard_normal(len(point))
        return 2 / float(eigsh(operator, 1, which="LA", v0=start, ncv=min(len(point), 10), tol=1e-4)[0][0])


def _gradient_steps(objective: _Objective, step_size: float | None, tolerance: float) -> Iterator[np.ndarray]:
    """The points of gradient descent on the loss."""
    point, step = objective.start, step_size or objective.critical_step(objective.start) / 2
    while True:
        loss, gradient = objective(point)
        if np.linalg.norm(gradient) <= tolerance:
            return
        # The curvature grows on the way, so the default step is halved until it gains enough (Armijo's rule).
        gain, rounding = gradient @ gradient / 10, 1e-13 * abs(loss)
        while not step_size and objective(point - step * gradient)[0] > loss - step * gain + rounding:
            step /= 2
        point = point - step * gradient
        yield point


@ordinary_torch()
@torch.enable_grad()
def fit_exact(
    rbm: RBM,
    data: Any,
    optimizer: Literal["gradient", "newton", "sr1", "lbfgs"] = "lbfgs",
    *,
    iterations: int = 1000,
    step_size: float | None = None,
    weight_decay: float = 0.0,
    tolerance: float = 1e-8,
    progress: bool = True,
) -> History:
    r"""Train a small RBM in place on its exact log-likelihood, in float64.

    Near a strict maximum, the gradient's norm falls linearly under gradient ascent, superlinearly under SR1 and
    quadratically under Newton's method. The last two work in a trust region, since the problem is not convex.

    >>> from pyro_rbm import datasets
    >>> history = fit_exact(RBM(4, 2), datasets.bars_and_stripes(2), "newton", weight_decay=0.01)
    >>> history["gradient_norm"][-1] < 1e-6
    True

    Args:
        rbm: A model whose log Z is exact.
        data: Rows. They may have NaN if the hidden layer is small enough to sum over.
        optimizer: `"gradient"`, `"newton"`, `"sr1"` or `"lbfgs"`.
        iterations: The most steps.
        step_size: For gradient ascent. By default, half the critical step at the start, and halved
            again whenever it overshoots.
        weight_decay: The weight of the penalty ½‖W‖². Without one, the maximum is often at infinity.
        tolerance: The gradient norm at which to stop.
        progress: Whether a long run shows a progress bar.

    Returns:
        The `"log_likelihood"`, `"objective"` and `"gradient_norm"` at the start and after each step that moved,
        and the `critical_step` at the end.
    """
    from scipy import optimize

    if optimizer not in ("gradient", *_METHODS):
        raise ValueError(f"optimizer must be 'gradient', 'newton', 'sr1' or 'lbfgs', not {optimizer!r}.")
    if step_size is not None and not (optimizer == "gradient" and step_size > 0):
        raise ValueError(
            "step_size must be positive, and is for optimizer='gradient': the others choose their own."
        )
    require_no_priors(rbm)
    if not is_small(rbm.machine()):
        raise ValueError(f"fit_exact needs an exact log Z, and {rbm} is too large to enumerate. Use fit().")
    iterations, objective = positive_count(iterations, "iterations"), _Objective(rbm, data, weight_decay)
    point, history = objective.start, History()
    if optimizer in ("newton", "sr1") and len(point) > _DENSE_PARAMETERS:
        raise ValueError(
            f"{optimizer} holds a dense Hessian, so it takes at most {_DENSE_PARAMETERS:,} parameters, and this "
            f"model has {len(point):,}. Use optimizer='lbfgs'."
        )

    def accept(x: np.ndarray) -> None:
        nonlocal point
        if len(history) and np.array_equal(x, point):
            return  # the trust region shrank instead
        (loss, gradient), machine = objective(x), objective.machine(torch.tensor(x))
        if not loss < _OUTSIDE:
            raise FloatingPointError(
                "Gradient ascent diverged. The model keeps its last finite parameters. Lower step_size."
            )
        point = x.copy()
        rbm.assign(machine)
        likelihood, norm = float(objective.penalty(machine)) - loss, float(np.linalg.norm(gradient))
        history.append(iteration=len(history), log_likelihood=likelihood, objective=-loss, gradient_norm=norm)
        bar.update()

    with progress_bar(iterations + 1, "Optimising", "steps", progress) as bar:
        accept(point)
        if optimizer == "gradient":
            for x in islice(_gradient_steps(objective, step_size, tolerance), iterations):
                accept(x)
        else:
            hessian = {"newton": objective.hessian, "sr1": optimize.SR1()}.get(optimizer)
            options = {"maxiter": iterations, "gtol": tolerance}
            if optimizer == "lbfgs":  # its test is on the gradient's largest entry
                options |= {"gtol": tolerance / math.sqrt(len(point)), "ftol": 0}
            settings = {"method": _METHODS[optimizer], "hess": hessian, "options": options}
            optimize.minimize(objective, point, jac=True, callback=accept, **settings)
    converged = history["gradient_norm"][-1] <= tolerance
    history.stopped = "the tolerance" if converged else "the budget or rounding"
    history.critical_step = objective.critical_step(point)
    return history
