"""What a unit family may inherit. A subclass that changes its parent's law must not keep the parent's shortcuts."""

from abc import ABCMeta
from typing import Any, NoReturn

import pyro
import torch

LAW = ("conditional", "log_normalizer", "energy", "statistic")
_SHORTCUTS = ("draw", "mean", "unit_log_probs", "matching", "contains", "expects")  # all follow from the law


class Family(ABCMeta):
    """The class of `Layer` and of its subclasses.

    A method that was written higher up than the latest change of law is replaced by `Layer`'s own, which is slower
    but derives everything from the law. To keep a parent's, name it in the subclass: `mean = Parent.mean`.
    """

    def __init__(cls, *definition: Any, **options: Any) -> None:
        super().__init__(*definition, **options)
        base = [parent for parent in cls.__mro__ if isinstance(parent, Family)][-1]

        def height(*names: str) -> int:
            """How many classes up the nearest definition of any of these names is."""
            return next(i for i, parent in enumerate(cls.__mro__) if vars(parent).keys() & set(names))

        stale = [name for name in _SHORTCUTS if height(name) > height(*LAW)]
        stale += ["value"] * (height("value") > height("statistic"))
        stale += [name for name in ("quadratic", "kernel") if name not in vars(cls)]
        for name in stale:
            setattr(cls, name, getattr(base, name))
        if height(*LAW) < height("tempered") < cls.__mro__.index(base):  # so the general rule does not hold
            cls.tempered = _cannot_temper
        lawgivers = [p for p in cls.__mro__ if p is not base and vars(p).keys() & set(LAW)]
        cls._changes_law = len(lawgivers) > 1

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__call__(*args, **kwargs)
        layer.arguments = (args, kwargs)  # lets `load` rebuild a user's subclass without pickle
        if cls._changes_law:  # the parent's constructor described the parent's values
            layer.storage = None
            if layer.levels and not _levels_hold_all_mass(layer):
                layer.levels = None
        return layer


def _cannot_temper(layer: Any, temperature: float) -> NoReturn:
    raise ValueError(
        f"{type(layer).__name__} changes its parent's law, so it cannot use the parent's tempered(). Define that "
        "method, or leave the temperature at 1."
    )


def _levels_hold_all_mass(layer: Any) -> bool:
    field = torch.zeros_like(layer.bias)
    counts = torch.tensor(layer.levels, device=field.device)
    index = torch.arange(max(layer.levels), device=field.device)[:, None]
    with pyro.validation_enabled(False):
        if not hasattr(layer.conditional(field), "base_dist"):
            return False
        values = layer.from_levels(index.minimum(counts - 1))
        mass = layer.unit_log_probs(values, field).exp() * layer.contains(values) * (index < counts)
    return bool(((mass.sum(0) - 1).abs() < 1e-5).all())
