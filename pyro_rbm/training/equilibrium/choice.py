"""When `fit` trains in equilibrium, and when it takes plain gradient steps."""

from dataclasses import replace

from ...models.rbm import RBM
from ..negative import Equilibrium
from ..options import FitOptions


def with_default_method(rbm: RBM, options: FitOptions) -> FitOptions:
    """Choose `Equilibrium` if no method is given and nothing asks for plain gradient steps."""
    needs = {
        "optimizer": options.optimizer is not None,
        "a schedule": options.schedule != "linear",
        "centring=False": not options.centring,
        "sparsity": options.sparsity is not None,
        "observed hidden values": options.hidden is not None,
        "a constrained parameter": bool(rbm.constraints()),
        "a frozen weight": "weight" in rbm.frozen(),
        "hidden units with parameters to learn besides a bias": any(
            len(part.parameters.keys() - part.fixed) > 1 and not part.quadratic
            for part in rbm.machine().hidden.parts
        ),
    }
    obstacles = [name for name, present in needs.items() if present]
    if isinstance(options.method, Equilibrium) and obstacles:
        raise ValueError(
            f"Equilibrium takes natural gradient steps, which do not go with {obstacles[0]}. Leave method out, "
            "or pass Redrawn(), PCD(k) or CD(k)."
        )
    if options.method is None and options.learning_rate is None and not obstacles:  # a rate alone is Adam's
        return replace(options, method=Equilibrium())
    return options
