"""The private attributes of Pyro, torch and numba that we need and that have no public form.

No other file names one, apart from hooks that a subclass overrides or inherits. `tests/_util/test_private.py` checks
each of both kinds, so a new release that changes one fails there first.
"""

import sys
from typing import Any

import pyro
import torch
from pyro.distributions import MaskedDistribution
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

# numba

NO_REFERENCE_COUNTING = {"_nrt": False}  # options of `njit`, for a function that allocates nothing

# torch


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def swap_jit_state(state: Any) -> Any:
    """Give the JIT's tracer this state, of which None switches it off, and return the one that it had."""
    before = torch._C._get_tracing_state()
    torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
    return before


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters by name, read without `__getattr__`."""
    return vars(module).get("_parameters", {})


def declines_validation(fn: Distribution) -> bool:
    """Whether the distribution was made with `validate_args=False`."""
    return not vars(fn).get("_validate_args", True)


# Pyro's models

UNCONSTRAINED = "_unconstrained"  # the suffix under which a PyroModule keeps the tensor behind a PyroParam


def active_handlers() -> list[Messenger]:
    """The effect handlers in force, from the outermost to the innermost."""
    return _PYRO_STACK


def stored_parameters() -> dict[str, Tensor]:
    """The unconstrained tensors in Pyro's parameter store, by name. This is not a copy."""
    return pyro.get_param_store()._params


def pyro_param_constraints(module: PyroModule) -> dict[str, Constraint]:
    """The constraint of each of the module's `PyroParam`s, which is `real` if it was given none."""
    return {name: constraint for name, (constraint, _) in module._pyro_params.items()}


def pyro_sample_names(module: PyroModule) -> list[str]:
    """The module's attributes that are `PyroSample`s."""
    return list(module._pyro_samples)


def pyro_context(module: PyroModule) -> Any:
    """The context manager in which a module's attributes are Pyro sites. Its `active` says if it is open."""
    return module._pyro_context


def mask_of(fn: MaskedDistribution) -> Tensor | bool:
    return fn._mask


def is_deterministic(msg: Any) -> bool:
    """Whether a sample message comes from `pyro.deterministic`."""
    return bool(msg["infer"].get("_deterministic"))


# Pyro's MCMC


def has_run(mcmc: Any) -> bool:
    return mcmc._samples is not None


def model_arguments(mcmc: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments of the last call of `run`."""
    return mcmc._args, mcmc._kwargs


def chain_diagnostics(mcmc: Any) -> list[dict[str, Any]]:
    """What the kernel's `diagnostics` returned at the end of each chain."""
    return mcmc._diagnostics


def chain_of_caller() -> int:
    """In a kernel's setter of `initial_params`: the parallel chain whose worker is calling, or else 0."""
    return getattr(sys._getframe(2).f_locals.get("self"), "chain_id", 0)


def end_adaptation(nuts: Any) -> None:
    """End a NUTS kernel's warm-up now, though its `setup` was told of a longer one."""
    nuts._warmup_steps = min(nuts._warmup_steps, nuts._t)


def divergence_count(nuts: Any) -> int:
    """The divergent steps since warm-up. The public `diagnostics` divides by zero until there has been a step."""
    return len(nuts._divergences)
