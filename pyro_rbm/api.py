"""The functions that users call on a model."""

from collections.abc import Mapping
from typing import Any, overload

from torch import Tensor

from . import backends
from ._util.checks import positive_count
from ._util.distributed import Ranks
from ._util.memory import require_memory
from ._util.modes import ordinary_torch
from ._util.progress import progress_bar
from .backends import Clamp, use_backend
from .core.machine import Machine
from .data.arrays import ANYTHING, SOFT, STRICT, Allow, as_tensor, as_values, is_frame
from .models.dbn import DBN
from .models.distribution import RBMDistribution
from .models.rbm import RBM, machine_of, rows_of, single_machine, unit_of, values_of
from .partition.draws import independent_draws
from .partition.estimate import Estimate
from .partition.incomplete_rows import scorable
from .partition.likelihood import mean_free_energy, pseudo_log_likelihoods
from .partition.normalizer import PartitionMethod, estimate_log_partition
from .sampling.completion import with_noise
from .sampling.imputation import conditioned
from .training.dbn.layerwise import fit_dbn
from .training.history import History
from .training.loop import fit_rbm
from .training.options import FitOptions


def _require_chains(count: int, machine: Machine) -> None:
    size = 4 * count * sum(machine.weight.shape) * machine.weight.element_size()
    require_memory(size, machine.weight.device, f"{count:,} rows", "Ask for fewer at a time.")


@ordinary_torch()
def gibbs(
    model: RBM | RBMDistribution,
    v: Any,
    sweeps: int = 1,
    *,
    clamp: Any = None,
    backend: str | None = None,
    progress: bool = True,
) -> tuple[Tensor, Tensor]:
    """Run block Gibbs from each row of `v`. A sweep draws h given v, then v given h.

    >>> import torch
    >>> v, h = gibbs(RBM(6, 4), torch.zeros(3, 6), sweeps=10)
    >>> v.shape, h.shape
    (torch.Size([3, 6]), torch.Size([3, 4]))

    Args:
        model: The RBM.
        v: Shape `(..., units)`. It is left untouched. If it holds NaN, only those units are sampled.
        sweeps: How many to run.
        clamp: A boolean mask, which broadcasts to `v`, of the units that keep their values.
        backend: As in `use_backend`.
        progress: Whether a long run shows a progress bar.

    Returns:
        The last `(v, h)`.
    """
    machine, sweeps = machine_of(model), positive_count(sweeps, "sweeps")
    v = values_of(model, v, ANYTHING, "v")
    shape, rows = v.shape[:-1], v.reshape(-1, v.shape[-1])
    if not len(rows):
        raise ValueError(f"v is empty (shape {tuple(v.shape)}). Pass a row for each chain.")
    if machine.weight.ndim > 2 or machine.batch_shape not in ((), (1,), (len(rows),)):
        raise ValueError(
            f"This is a batch of RBMs of shape {tuple(machine.batch_shape)}, and v has {len(rows)} rows. gibbs takes "
            "one weight matrix, and biases that are shared or have one row for each chain."
        )
    _require_chains(len(rows), machine)
    mask = None if clamp is None else _mask(clamp, v).reshape(rows.shape)
    if rows.sum().isnan():
        missing = rows.isnan()
        mask = ~missing if mask is None else mask & ~missing
        rows = with_noise(machine.visible, rows)
    with use_backend(backend):
        chains = backends.start(machine, rows, clamp=Clamp(mask))
    if sweeps == 1:  # a progress bar would take longer than the sweep
        chains.run(1)
    else:
        with progress_bar(sweeps, "Sampling", "sweeps", progress) as bar:
            chains.run(sweeps, advance=bar.update)
    v, h = chains.state()
    return v.reshape(*shape, -1), h.reshape(*shape, -1)


def _mask(clamp: Any, v: Tensor) -> Tensor:
    mask = as_tensor(clamp, v, "clamp")
    fits = 0 < mask.ndim <= v.ndim and all(m in (1, n) for m, n in zip(mask.shape[::-1], v.shape[::-1]))
    if not fits or ((mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"clamp must be a boolean mask that broadcasts to v's shape {tuple(v.shape)}, not a list of units."
        )
    return mask.bool().expand(v.shape)


@ordinary_torch()
def sample(
    model: RBM | RBMDistribution | DBN,
    count: int,
    *,
    given: Any = None,
    sweeps: int | None = None,
    tempering: bool = False,
    data: Any = None,
    progress: bool = True,
) -> Any:
    """Independent draws from p(v), with shape `(count, units)`. A model of a table returns a DataFrame.

    They are exact for a small model. For a large one they come from Gibbs chains if those pass the burn-in test,
    and otherwise from annealing in each of the model's modes, or failing that from parallel tempering.

    >>> sample(RBM(6, 4), 2, given={0: 1})[:, 0]
    tensor([1., 1.])

    Args:
        model: An RBM or a DBN.
        count: How many.
        given: For an RBM, units to condition on: `{unit or column name: value}`, or a row with NaN in the rest.
        sweeps: Run just this many sweeps, with no test.
        tempering: Do not try plain Gibbs chains first. With `sweeps`, run parallel tempering in their place.
        data: Rows for some of the chains to start from.
        progress: Whether a long run shows a progress bar.

    Raises:
        NotConvergedError: If no method has passed its test when its budget ends.
    """
    count, ranks = positive_count(count, "count"), Ranks.current()
    sweeps = None if sweeps is None else positive_count(sweeps, "sweeps")
    share, progress = -(-count // ranks.size), progress and not ranks.rank
    if isinstance(model, DBN):
        if given is not None:
            raise ValueError(
                "given= takes an RBM. Condition a DBN with pyro.condition, and sample it with BlockGibbs."
            )
        with ranks.own_stream(next(model.parameters()).device):
            v = model.draws(share, sweeps, progress, tempering, data)
        return model.decode(ranks.join(v)[:count])
    machine = single_machine(model)
    _require_chains(count, machine)
    row = None if given is None else _given_row(model, given, machine)
    with ranks.own_stream(machine.weight.device):
        starts = None if data is None else rows_of(model, data, SOFT).pick(max(share, 256))
        if row is not None:
            starts = machine.known_states() if starts is None and sweeps is None else starts
            machine = conditioned(machine, row.to(machine.weight))
        v = independent_draws(machine, share, sweeps, progress, tempering, starts)
    v = ranks.join(v)[:count]
    if not (isinstance(model, RBM) and model.schema):
        return v if row is None else row.to(v).where(~row.isnan(), v)
    return model.decode(v if row is None else row.where(~row.isnan(), v.double()))


def _given_row(model: RBM | RBMDistribution, given: Any, machine: Machine) -> Tensor:
    schema = model.schema if isinstance(model, RBM) else None
    if isinstance(given, Mapping):
        row = [float("nan")] * machine.visible.size
        for key, value in given.items():
            unit = unit_of(model, key)
            row[unit] = schema.columns[unit].encode_one(value) if schema else float(value)
        given = row
    elif is_frame(given) and schema:
        given = schema.encode(given)
    # In float64, so that a table gets the given cells back as they came.
    layer = machine.visible.map(Tensor.double)
    values = as_values(given, layer, Allow(missing=True), "given", schema.names if schema else ())
    if values.numel() != machine.visible.size:
        raise ValueError(
            "given must be one row. For a different condition on each row, use impute(..., draw=True)."
        )
    return values.flatten()


@ordinary_torch()
def log_partition(
    model: RBM | RBMDistribution, method: PartitionMethod = "auto", *, data: Any = None, progress: bool = True
) -> Estimate:
    r"""$\log Z = \log \sum_{v, h} \exp(-E(v, h) / T)$.

    >>> import torch
    >>> print(log_partition(RBM.from_weights(torch.zeros(2, 1), [0, 0], [0])))
    2.079442 (exact)

    Args:
        model: The RBM.
        method: `"exact"`, `"ais"`, an `AIS(...)` with its own effort, or `"auto"`: exact if that takes seconds.
        data: Rows like the model's own. Annealing fits its base model to them, and starts its reverse runs there.
        progress: Whether a long run shows a progress bar.
    """
    machine = single_machine(model)
    return estimate_log_partition(
        machine, method, None if data is None else rows_of(model, data, SOFT), progress
    )


@ordinary_torch()
def log_likelihood(
    model: RBM | RBMDistribution | DBN,
    data: Any,
    method: PartitionMethod = "auto",
    *,
    progress: bool = True,
    **options: Any,
) -> Estimate:
    r"""The mean of $\log p(v)$ over the rows of `data`, in nats. For a DBN, a lower bound on it.

    The interval is that of log Z: it says nothing of how the rows were sampled. `method` is as in
    `log_partition`, and a DBN takes the `options` of `DBN.log_likelihood`. If an RBM's hidden layer is small
    enough to sum over, rows may have NaN, and score $\log p$ of their known units.

    >>> import torch
    >>> print(log_likelihood(RBM.from_weights(torch.zeros(2, 1), [0, 0], [0]), [[0, 1]]))
    -1.386294 (exact)
    """
    if isinstance(model, DBN):
        return model.log_likelihood(data, method, progress=progress, **options)
    if options:
        raise TypeError(f"log_likelihood of an RBM has no option {next(iter(options))!r}.")
    machine = single_machine(model)
    rows = rows_of(model, data, scorable(machine))
    score = -mean_free_energy(machine, rows.chunks())
    return score - estimate_log_partition(machine, method, rows, progress)


@ordinary_torch()
def pseudo_log_likelihood(model: RBM | RBMDistribution, data: Any) -> float:
    r"""The mean over the rows of $\sum_i \log p(v_i \mid v_{-i})$, exactly, for discrete visible units.

    It needs no log Z. It is blind to the relative weight of distant modes, so prefer `log_likelihood`.

    >>> import torch
    >>> round(pseudo_log_likelihood(RBM.from_weights(torch.zeros(2, 1), [0, 0], [0]), [[0, 1]]), 4)
    -1.3863
    """
    machine, rows = single_machine(model), rows_of(model, data, STRICT)
    return sum(float(pseudo_log_likelihoods(machine, chunk).double().sum()) for chunk in rows.chunks()) / len(
        rows
    )


@overload
def fit(model: RBM, data: Any, **options: Any) -> History: ...
@overload
def fit(model: DBN, data: Any, **options: Any) -> list[History]: ...
def fit(model: RBM | DBN, data: Any, **options: Any) -> History | list[History]:
    """Train a model in place by maximum likelihood. With no options, this is the best recipe that we know.

    >>> import torch
    >>> from pyro_rbm import CD
    >>> history = fit(RBM(6, 4), torch.eye(6), method=CD(k=1), epochs=10)
    >>> history["epoch"][-1]
    10.0

    Args:
        model: An RBM, or a DBN, which is trained one layer at a time. A trained one carries on from where it is.
        data: A tensor, array, memory map, sparse matrix, DataFrame or `DataLoader`. NaN marks a missing unit.
        **options: The fields of `FitOptions`.

    Returns:
        The history, or one for each of a DBN's layers.
    """
    if isinstance(model, DBN):
        return fit_dbn(model, data, **options)
    if not isinstance(model, RBM):
        raise TypeError(
            f"fit takes an RBM or a DBN, not {type(model).__name__}. Train any other Pyro model with "
            "SVI(..., loss=ContrastiveDivergence())."
        )
    return fit_rbm(model, data, FitOptions.of(options))
