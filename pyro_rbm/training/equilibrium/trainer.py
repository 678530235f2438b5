"""The default method of `fit`."""

import math
import warnings
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import backends
from ..._util.distributed import Ranks
from ...core.machine import Landmarks, Machine
from ...models.rbm import RBM
from ...partition.estimate import Estimate
from ..base import RBMTrainer, TrainingData, group, prefixed
from ..batches import Batch
from ..centring import Centred, Tensors
from ..monitor import measure
from ..negative import Equilibrium
from ..options import FitOptions
from .balance import correction, misplaced_mass, tilted
from .mixture import mixture_start
from .natural_gradient import Jacobian, Metric, NaturalGradient
from .reference import Reference
from .sampler import Sampler
from .schedule import Point, Schedule
from .spectrum import Spectrum, evidence_decay

_ROWS_A_STEP = 256  # a larger batch makes several steps, since the solve is cubic in the rows
# With fewer rows in a batch, or in all, the rate is lowered to keep its noise down.
_FULL_BATCH, _MANY_ROWS = 100, 2000
_SURVEYED_ROWS = 2048
_REPORT_EVERY = 50, 500  # updates, at least and at most, if there is no fixed budget
_STALE = 0.01  # the share of the weights that the prior may take off before its gradient is renewed
_DIRECTIONS = 32  # in which the last correction matches the data's mean; it balances that many modes
_SETTLED, _MISPLACED = 0.01, 0.05  # shares of the mass in the wrong place, beyond noise: to stop, and to warn
_EXPLAINED = 0.9  # the share of the likelihood's gain from which the clusters alone are a fair model
_NUMBERS = "weight_decay", "last_rate", "due", "remeasure", "first_gain"  # that a checkpoint holds


class EquilibriumTrainer(RBMTrainer):
    """Natural gradient steps against weighted chains, with a survey of the model's regions every so often.

    A survey measures log Z and each region's probability by annealing. It renews the chains, gives the history its
    likelihood, and tells the schedule how the run is going. After the last one the modes are balanced and checked.

    Attributes:
        clusters: How many hidden units began as clusters of the data. Their weights do not decay.
        mixture: The parameters at that start, whose likelihood exceeds independent units' by `first_gain`.
        best: The parameters with the highest likelihood so far, to go back to after a setback.
        due: The update of the next survey.
        remeasure: The update from which a survey also renews the metric and the weight decay.
    """

    metric: Metric

    def __init__(
        self, rbm: RBM, machine: Machine, data: TrainingData, options: FitOptions, ranks: Ranks
    ) -> None:
        super().__init__(rbm, data, options, ranks)
        assert isinstance(options.method, Equilibrium)
        self.backend, self.weights = backends.choose(machine), machine.weights
        self.every, self.reference = (
            self.report_every(data.batches.per_epoch),
            Reference(data, machine.visible),
        )
        self.reported = self.reference.drawn(data.sample)

        rows, self.clusters = self.reference.rows(machine), 0
        fixed = {f"visible_{name}" for name in machine.visible.fixed}
        if self.rate and not data.initialized and rbm.frozen() <= fixed:
            start, clusters = mixture_start(machine, rows)
            tensors, self.clusters = ranks.broadcast((start.map(Tensor.cpu).tensors(), clusters))
            machine = machine.with_tensors(tensors).map(lambda x: x.to(rows.device))
        self.sampler = Sampler(options.method, machine, rows)
        self.parameters = Centred(rbm, machine, data.moments, centring=True)
        self.best, self.mixture = self._snapshot(), self._snapshot() if self.clusters else {}

        count, batch = data.moments.rows, data.batches.size * ranks.size
        self.optimizer = NaturalGradient(self.parameters.tensors, coverage=min(batch / count, 1))
        self.quietening = min(count / _MANY_ROWS, 1) ** 0.5 * min(batch / min(count, _FULL_BATCH), 1)
        self.schedule = Schedule.within(self.updates, options.open_ended)
        self.schedule.height = 0.5 if self.clusters else 1.0  # a mixture has less left to learn
        self.weight_decay = min(4 / count, 0.5) if options.weight_decay is None else options.weight_decay
        self.first_gain, self.last_rate, self.due, self.remeasure, self.stale = 0.0, 0.0, 0, 0, 0
        self.log_partition = Estimate.exactly(math.nan)

    def _snapshot(self) -> Tensors:
        return {name: x.clone() for name, x in self.parameters.state().items()}

    def machine(self) -> Machine:
        return self.parameters.machine()

    def report_every(self, per_epoch: int) -> int:
        if not self.options.open_ended:
            return super().report_every(per_epoch)
        return min(per_epoch * -(-_REPORT_EVERY[0] // per_epoch), _REPORT_EVERY[1])

    def update(self, batch: Batch, done: int) -> None:
        if not done:
            self._survey(0)
        steps = -(-self.data.batches.size // _ROWS_A_STEP)  # the same on every rank
        for rows in batch[0].tensor_split(min(steps, len(batch[0]))):
            self._step(rows, self.rate * self.quietening * self.schedule.factor(done), done)
        done += 1
        if done == self.schedule.end:
            self._conclude(done)
        elif done >= self.due or done % self.every == 0:
            self._survey(done)

    # A step

    def _step(self, rows: Tensor, rate: float, done: int) -> None:
        parameters, coordinates, chains = self.parameters, self.parameters.coordinates(), self.sampler.chains
        machine = self.backend.accelerated(parameters.machine(coordinates))
        data = self.reference.positive.sample(machine, self.reference.drawn(rows))
        v, h = map(torch.cat, zip(data, self.sampler.sample(machine, data.v)))
        jacobian = Jacobian(self.weights, parameters.row_gradients(machine, coordinates, v, h))
        if chains.regions:
            labels = chains.follow(self.last_rate * jacobian.times(self.optimizer.velocity)[len(rows) :])

        positive, negative = rows.new_full((len(rows),), 1 / len(rows)), chains.log_weights.exp()
        signs = torch.cat([positive, -negative])
        curvature = torch.cat([positive, negative.clamp(min=1 / len(negative))]) / 2
        for (
            name,
            floor,
        ) in parameters.floors.items():  # a parameter that is pressed against its floor cannot move
            free = (parameters.tensors[name] > floor) | (signs @ jacobian.parts[name] > 0)
            jacobian.parts[name].mul_(free)
            self.optimizer.velocity[name].mul_(free)
        if done >= self.stale:
            self._renew_prior(machine, rate, done)
        velocity = self.optimizer.step(jacobian, signs, curvature, self.prior, self.metric)

        activity = data.h.mean(0)
        self.ranks.average([*velocity.values(), activity])
        for name, x in velocity.items():
            parameters.tensors[name].add_(x, alpha=rate)
        parameters.keep_proper()
        parameters.follow(activity)
        self.last_rate = rate
        if chains.regions:
            chains.resample(labels, len(labels))

    def _renew_prior(self, machine: Machine, rate: float, done: int) -> None:
        """The log prior's gradient, times the metric. That is costly, so it is reused while it cannot overshoot."""
        whiten = self.metric.whiten
        weight = pad(machine.weights.matrix()[:, self.clusters :], (self.clusters, 0))
        weight = whiten("hidden", whiten("visible", weight.T).T)
        self.prior = {
            "weight": -self.weight_decay * weight,
            "visible": whiten("visible", self.reference.smoothing[None])[0],
        }
        pull = rate * float(self.optimizer.gain.nan_to_num()) * self.weight_decay**0.5 / 4
        self.stale = done + int(_STALE / max(pull, _STALE / 10))

    # A survey

    def _survey(self, done: int, last: bool = False, again: bool = False) -> None:
        machine, gain, swing, spread = self.machine(), -math.inf, 0.0, 0.0
        if all(x.isfinite().all() for x in machine.tensors().values()):
            rows, independent = self.reference.rows(machine, _SURVEYED_ROWS), self.data.moments.independent
            survey = self.sampler.survey(machine, rows, done)
            self.log_partition, swing, spread = survey.log_partition, survey.distance, survey.draws.spread
            gain = float((independent.energy(rows) - machine.free_energy(rows)).double().mean())
            gain += (
                float(independent.log_normalizer(torch.zeros_like(independent.bias)))
                - survey.draws.log_partition
            )
        gain, swing, spread, interval = self.ranks.broadcast((gain, swing, spread, self.sampler.interval))
        point = Point(done, gain, float(machine.weight[:, self.clusters :].square().sum()), self.weight_decay)
        self.first_gain = self.first_gain if done else gain
        if done and not again:
            # At the end no noise is left, so any loss beyond the survey's own error is a setback.
            spoiled = last and point.loss_from(self.schedule.curve[self.schedule.best]) > 1 + 3 * spread
            if spoiled or self.schedule.is_setback(
                point
            ):  # the chains stay, to watch the mode that broke out
                return self._go_back(self.best, done)
        if self.schedule.record(point, swing):
            self.best = self._snapshot()
        if again or self.remeasure <= done <= (self.schedule.start + 3 * self.schedule.end) / 4:
            self._measure_spectra(machine, rows, done)
        self.due, self.stale = done + interval, 0
        return None

    def _go_back(self, parameters: Tensors, done: int) -> None:
        self.parameters.restore(parameters)
        self.optimizer.halt()
        self.sampler.wary, self.weight_decay = True, self.schedule.go_back()
        self._survey(done, again=True)

    def _measure_spectra(self, machine: Machine, rows: Tensor, done: int) -> None:
        h = machine.hidden.mean(machine.hidden_field(rows))
        hidden, weight = Spectrum.of(h), machine.weight[:, self.clusters :]
        changes = not done or self.parameters.learned["visible"] or self.data.moments.missing
        visible = Spectrum.of(machine.visible.statistic(rows)) if changes else self.metric.visible
        if self.options.weight_decay is None and weight.numel():
            free = Spectrum.of(h[:, self.clusters :]) if self.clusters else hidden
            for _ in range(1 if done else 8 * self.data.initialized):
                wanted = evidence_decay(weight, visible, free, self.data.moments.rows, self.weight_decay)
                self.weight_decay = min(max(wanted, self.weight_decay / 2, 1e-7), 2 * self.weight_decay, 1)
            self.weight_decay = self.ranks.broadcast(self.weight_decay)
        self.metric, self.remeasure = Metric(visible, hidden, self.weight_decay), done + done // 10

    # The end

    def _conclude(self, done: int) -> None:
        """Balance the modes and check them. If they are still off, train on, or say so if that does not help."""
        self._survey(done, last=True)
        error, gain = self._balance(done), self.schedule.curve[self.schedule.best].gain
        if error > _MISPLACED and self.mixture and self.first_gain > _EXPLAINED * gain:
            self._go_back(self.mixture, done)  # training has let in more stray modes than it could keep down
            error = self._balance(done)
        elif error > _SETTLED and self.schedule.extend(done, self.updates, error):
            return
        if self.options.open_ended and (error <= _SETTLED or done < self.updates):
            self.finished = "convergence"
        if error > _MISPLACED and not self.ranks.rank:
            remedy = (
                "Give it more hidden units."
                if self.finished
                else "Give it more updates, or more hidden units."
            )
            warnings.warn(
                f"The model's modes do not have the data's weights: at least {error:.0%} of its mass is misplaced. "
                f"{remedy} compare(data, sample(rbm, 1000)) shows where.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _balance(self, done: int) -> float:
        """Correct the visible bias against a thorough survey, and return the share of the mass that is misplaced."""
        rows = self.reference.rows(self.machine())
        for _ in range(3):  # a large correction leaves few effective draws, and needs a new survey
            machine = self.machine()
            survey = self.sampler.survey(machine, rows, done, thorough=True)
            if not (self.rate and "visible" in self.parameters.tensors):
                break
            mean, before = (
                machine.visible.statistic(rows).mean(0) + self.reference.smoothing,
                survey.draws.effective,
            )
            field = correction(machine, survey.draws, mean, self.metric.visible.vectors[:, :_DIRECTIONS])
            field *= before > 2 * _DIRECTIONS
            self.ranks.average([field])
            survey = replace(
                survey, draws=replace(survey.draws, log_weights=tilted(machine, survey.draws, field))
            )
            self.parameters.tensors["visible"] += field
            if self.ranks.broadcast(survey.draws.effective > before / 2):
                break
        self.log_partition = survey.log_partition
        misplaced = misplaced_mass(self.machine(), survey.draws, rows, self.data.moments.rows)
        clustered = survey.weighed or (len(survey.regions) > 1 and survey.draws.effective > 100)
        return self.ranks.broadcast(max(misplaced, survey.excess) if clustered else 0.0)

    # For the loop

    def write(self) -> None:
        super().write()
        if self.rate and self.sampler.landmarks is not None:
            v = self.sampler.landmarks.to("cpu", self.model.visible.storage or self.reported.dtype)
            self.model.landmarks = Landmarks(v, Landmarks.key_of(self.model.machine()))

    def report(self) -> dict[str, float]:
        return measure(self.machine(), self.reported, self.data.validation, self.log_partition)

    def state(self) -> Tensors:
        numbers = {name: getattr(self, name) for name in _NUMBERS} | asdict(self.schedule)
        own = self.sampler.state() | {"gain": self.optimizer.gain}
        for side in ("visible", "hidden"):
            own |= prefixed(side, getattr(self.metric, side)._asdict())
        return (
            prefixed("parameters", self.parameters.state())
            | prefixed("best", self.best)
            | prefixed("velocity", self.optimizer.velocity)
            | prefixed("numbers", {name: torch.from_numpy(np.array(x)) for name, x in numbers.items()})
            | prefixed("chains", own)
        )

    def restore(self, state: Tensors) -> None:
        numbers = {name: x.tolist() for name, x in group("numbers", state).items()}
        vars(self).update({name: numbers.pop(name) for name in _NUMBERS})
        curve = [Point(*point) for point in numbers.pop("curve")]
        self.schedule = Schedule(**numbers, curve=curve)
        state = {name: x.to(self.reported.device) for name, x in state.items()}
        self.parameters.restore(group("parameters", state))
        own, self.best = group("chains", state), group("best", state)
        self.optimizer.velocity = {name: state[f"velocity/{name}"] for name in self.optimizer.velocity}
        self.optimizer.gain = own["gain"]
        self.metric = Metric(
            Spectrum(**group("visible", own)), Spectrum(**group("hidden", own)), self.weight_decay
        )
        self.sampler.restore(own, self.machine())
