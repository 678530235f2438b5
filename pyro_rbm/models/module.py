"""What the ready-made Pyro modules have in common."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import Any, Self

import pyro
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn

from ..layers import Layer


class Module(PyroModule):
    """A `PyroModule` whose parameters never collide with another object's in Pyro's global store."""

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
        return (
            nullcontext() if data is None or data.ndim == 1 else pyro.plate(self.site("data"), data.shape[-2])
        )

    def _pyro_get_fullname(self, name: str) -> str:
        # Pyro would hand the second owner of a name the first one's tensor, so that SVI trains the wrong
        # model. The second owner's name gets a number instead.
        fullname, parameter = super()._pyro_get_fullname(name), self._parameters.get(name)
        if parameter is None:
            return fullname
        stored, prefix = pyro.get_param_store()._params, fullname.removesuffix(f".{name}")
        candidates = (fullname if n == 1 else f"{prefix}_{n}.{name}" for n in count(1))
        return next(candidate for candidate in candidates if stored.get(candidate, parameter) is parameter)

    @contextmanager
    def visible_to_pyro(self) -> Iterator[None]:
        """Under a Pyro handler, make the parameters that are read inside the block `pyro.param` sites."""
        with self._pyro_context if am_i_wrapped() else nullcontext():
            yield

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
