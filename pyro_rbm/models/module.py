"""What the ready-made Pyro modules have in common: owning parameters, and sharing them with Pyro."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, count
from typing import Any, Self
from weakref import WeakValueDictionary

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn
from torch.distributions import transform_to
from torch.distributions.constraints import Constraint, real

from .._util import private
from .._util.modes import untraced
from ..layers import Layer

_owned: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # what our models have put in Pyro's store


class Module(PyroModule):
    """A `PyroModule` whose parameters obey Pyro's handlers, and are never shared with another model."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name or type(self).__name__.lower())
        self.name = name

    def config(self) -> dict[str, Any]:
        """All that `from_config` needs to build a model of this shape: JSON values and layers."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        raise NotImplementedError

    def site(self, name: str) -> str:
        """The full name of one of this model's sample sites."""
        return f"{self.name}.{name}" if self.name else name

    def plate(self, data: Any) -> AbstractContextManager[Any]:
        """The plate over the rows of `data`, if it has rows."""
        if data is None or data.ndim == 1:
            return nullcontext()
        return pyro.plate(self.site("data"), data.shape[-2])

    # Owning parameters

    def own(self, prefix: str, layer: Layer) -> None:
        """Hold a copy of each of the layer's tensors as the parameter `prefix_name`."""
        for name, value in layer.parameters.items():
            self.hold(f"{prefix}_{name}", value, trainable=name not in layer.fixed)

    def hold(self, name: str, value: Tensor, trainable: bool = True) -> None:
        copy = value.detach().clone().contiguous()
        if trainable:
            self.register_parameter(name, nn.Parameter(copy))
        else:
            self.register_buffer(name, copy)

    def bound(self, prefix: str, layer: Layer) -> Layer:
        """The layer with the current values of the parameters that `own` made for it."""
        return layer.replace(**{name: getattr(self, f"{prefix}_{name}") for name in layer.parameters})

    def leaves(self) -> dict[str, Tensor]:
        """The tensor that is stored for each parameter. For a `PyroParam` it is the unconstrained one."""
        named = chain(self.named_parameters("", False, False), self.named_buffers(recurse=False))
        return {name.removesuffix(private.UNCONSTRAINED): tensor for name, tensor in named}

    def frozen(self) -> set[str]:
        """The parameters that training leaves alone: a layer's fixed ones, and any that need no gradient."""
        return {name for name, tensor in self.leaves().items() if not tensor.requires_grad}

    def constraints(self) -> dict[str, Constraint]:
        """The constraint of each `PyroParam` that has one. It binds the parameter, not its tempered value."""
        return {name: rule for name, rule in private.pyro_param_constraints(self).items() if rule is not real}

    def priors(self) -> list[str]:
        """The parameters that a `PyroSample` has replaced."""
        return private.pyro_sample_names(self)

    @torch.no_grad()
    def write(self, values: Mapping[str, Tensor]) -> None:
        """Set these parameters in place, through their constraints. If one is refused, none changes."""
        leaves, rules, raw = self.leaves(), self.constraints(), dict(values)
        for name, value in values.items():
            if name not in leaves:
                raise ValueError(f"{name} has a prior, so it has no value to set. Train the model with SVI.")
            if name in rules:
                transform = transform_to(rules[name])
                raw[name] = transform.inv(value).nan_to_num(torch.nan)
                if not torch.allclose(transform(raw[name]), value, rtol=1e-4, atol=1e-5):
                    raise ValueError(f"The new value of {name} breaks its constraint, {rules[name]}.")
        for name, value in raw.items():
            leaves[name].copy_(value)

    # Sharing them with Pyro

    @contextmanager
    def visible_to_pyro(self) -> Iterator[None]:
        """Under a Pyro handler, make the parameters that are read inside the block `pyro.param` sites."""
        with private.pyro_context(self) if am_i_wrapped() else nullcontext():
            yield

    def __getattr__(self, name: str) -> Any:
        # PyroModule announces a plain parameter but drops the handlers' answer, so that `substitute`, `lift` and
        # `replay` would have no effect.
        parameter = private.own_parameters(self).get(name)
        if parameter is None or name.endswith(private.UNCONSTRAINED) or not private.pyro_context(self).active:
            return super().__getattr__(name)
        trainable = parameter.requires_grad
        value = pyro.param(self._pyro_get_fullname(name), parameter)
        if parameter.requires_grad != trainable:  # the store thaws whatever it is given
            parameter.requires_grad_(trainable)
        # A traced ELBO replays its parameters as inputs. NUTS freezes them and traces them as constants, and the
        # JIT fails once a constant is thawed again.
        replayed = (getattr(handler, "params", None) for handler in private.active_handlers())
        if torch.jit.is_tracing() and value is parameter and not trainable and not any(replayed):
            with untraced():
                return parameter.detach()
        return value

    def _pyro_get_fullname(self, name: str) -> str:
        """The parameter's name in Pyro's store, from which it takes any value that was restored there.

        Pyro would hand the second owner of a name the first one's tensor, so that SVI trains the wrong model.
        The second owner's name gets a number instead, as in `"rbm_2.weight"`.
        """
        plain, known = super()._pyro_get_fullname(name), vars(self).setdefault("_store_names", {})
        parameters = private.own_parameters(self)
        leaf = parameters.get(name, parameters.get(name + private.UNCONSTRAINED))
        if leaf is None:  # a prior's site, or a parameter that is being deleted
            return known.pop(name, plain)
        store, stored = pyro.get_param_store(), private.stored_parameters()
        prefix = plain.removesuffix(f".{name}")
        numbered = (f"{prefix}_{n}.{name}" for n in count(2))
        for fullname in chain([known[name]] if known.get(name) in stored else [], [plain], numbered):
            other = stored.get(fullname, leaf)
            if other is leaf or id(other) not in _owned:
                break
        if other is not leaf:
            if other.shape != leaf.shape:
                raise ValueError(
                    f"Pyro's store has {fullname!r} with shape {tuple(other.shape)}, and this model needs "
                    f"{tuple(leaf.shape)}. Give the model another name, or call pyro.clear_param_store()."
                )
            self.write({name: store[fullname]})
            del store[fullname]
        known[name], _owned[id(leaf)] = fullname, leaf
        return fullname
