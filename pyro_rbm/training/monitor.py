"""What is measured at each report of a run, and early stopping."""

import math

from torch import Tensor

from ..core.machine import Machine
from ..data.rows import Rows
from ..partition.ais import AIS, explore
from ..partition.estimate import Estimate
from ..partition.exact import QUICK_TERMS, exact_log_partition, within
from ..partition.incomplete_rows import sums_over_gaps
from ..partition.likelihood import mean_free_energy
from ..sampling.completion import filled
from .history import History

_EFFORT = AIS(chains=64, sweeps=2000)  # a wider interval than `log_partition` gives, in less time


def quick_log_partition(machine: Machine, rows: Rows) -> Estimate:
    """log Z at a cost that each report can bear. `rows` are like the model's own."""
    if within(machine, QUICK_TERMS):
        return Estimate.exactly(float(exact_log_partition(machine)))
    return explore(machine, filled(machine, rows.pick(512)), _EFFORT).estimate


def measure(
    machine: Machine, training: Tensor, validation: Rows | None, log_partition: Estimate | None = None
) -> dict[str, float]:
    """`training` holds the same few rows at every report, and may have missing units.

    Likelihoods are measured if the trainer knows `log_partition`, or if there are `validation` rows.
    """
    batch = training[:100]
    v = filled(machine, batch)
    field = machine.weights.downward(machine.hidden.mean(machine.hidden_field(v)))
    error = (machine.visible.mean(field) - machine.visible.statistic(v)).square()
    row = {"reconstruction_error": float(error[machine.visible.per_row(~batch.isnan())].mean())}
    if validation is not None:
        log_partition = log_partition or quick_log_partition(machine, validation)
        held_out = -mean_free_energy(machine, validation.chunks()) - log_partition
        row |= {"validation": held_out.value, "validation_error": held_out.width / 2}
    if log_partition is not None:
        rows = training if sums_over_gaps(machine) else training[~training.isnan().any(1)]
        row["log_likelihood"] = (
            (-mean_free_energy(machine, [rows]) - log_partition).value if len(rows) else math.nan
        )
    return row


def best_report(history: History) -> int:
    """The latest report whose validation likelihood is not surely below an earlier one's."""
    values, errors = history["validation"], history["validation_error"]
    bar, best = -math.inf, 0
    for report, (value, error) in enumerate(zip(values, errors)):
        if value + error >= bar:
            best = report
        bar = max(bar, value - error)
    return best


def overfits(history: History, patience: int) -> bool:
    """Whether the last reports all fit the held-out rows worse, and the training rows no worse, than the best.

    Without the second condition, the noise of a high learning rate would end runs that its decay would mend.
    """
    best, training = best_report(history), history["log_likelihood"]
    return len(history) - best > patience and not any(
        value < training[best] for value in training[-patience:]
    )
