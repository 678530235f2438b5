"""The default method of `fit`."""

import math
import warnings
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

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
from ..positive import PositivePhase, RowsWithGaps
from .balance import misplaced_mass
from .natural_gradient import Jacobian, Metric, NaturalGradient
from .sampler import Sampler
from .schedule import Schedule
from .spectrum import Spectrum, evidence_decay

_ROWS_A_STEP = 256  # a larger batch makes several steps, since the solve is cubic in the rows
_REFERENCE_ROWS, _REFERENCE_UNITS = 2**14, 2**24  # the most data that is held to weigh the modes against
_SPECTRUM_ROWS = 2048
_REPORT_EVERY = 50, 500  # updates, at least and at most
_PRIOR_EVERY = 5  # updates for which the prior's gradient is reused
_SETBACK = 5.0, 0.25  # a loss of so many nats, and of this share of all that was gained, is undone
_SLOWEST = 0.1  # the factor on the rate that setbacks and swinging modes can lead to
_SWING = 0.3  # the distance between the regions' weights and the data's shares at which the rate is lowered
_NUMBERS = "weight_decay", "caution", "last_rate", "due", "remeasure", "log_likelihood"  # for a checkpoint
_MISPLACED = 0.08  # the share of the mass in the wrong clusters, beyond noise, that earns a warning


def with_default_method(rbm: RBM, options: FitOptions) -> FitOptions:
    """Choose `Equilibrium` if no method is given and nothing asks for plain gradient steps."""
    hidden = rbm.machine().hidden
    needs = {
        "optimizer": options.optimizer is not None,
        "a schedule": options.schedule != "linear",
        "centring=False": not options.centring,
        "sparsity": options.sparsity is not None,
        "observed hidden values": options.hidden is not None,
        "a constrained parameter": bool(rbm.constraints()),
        "a frozen weight": "weight" in rbm.frozen(),
        "hidden units with parameters to learn besides a bias": any(
            len(part.parameters.keys() - part.fixed) > 1 and not part.quadratic for part in hidden.parts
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


class EquilibriumTrainer(RBMTrainer):
    """Natural gradient steps against weighted chains, with a survey of the model's regions every so often.

    A survey measures log Z and each region's probability by annealing. It renews the chains, gives the history its
    likelihood, and tells the schedule how the run is going. After the last one the modes are balanced and checked.
    """

    def __init__(
        self, rbm: RBM, machine: Machine, data: TrainingData, options: FitOptions, ranks: Ranks
    ) -> None:
        super().__init__(rbm, data, options, ranks)
        assert isinstance(options.method, Equilibrium)
        moments, self.open_ended = data.moments, options.open_ended
        self.positive = RowsWithGaps(moments.independent) if moments.missing else PositivePhase()
        self.parameters = Centred(rbm, machine, moments, centring=True)
        self.weights = machine.weights
        self.optimizer = NaturalGradient(self.parameters.tensors)
        self.schedule = Schedule.within(self.updates, fixed=not self.open_ended)
        self.backend, self.every = backends.choose(machine), self.report_every(data.batches.per_epoch)
        self.rows = data.batches.head(
            data.seed, min(_REFERENCE_ROWS, max(_REFERENCE_UNITS // machine.visible.width, 1000))
        )
        self.sampler = Sampler(options.method, machine, self.positive.complete(machine, data.sample))

        # The pull of the two imagined rows that keep the bias of a constant unit finite.
        self.smoothing = moments.independent.mean(torch.zeros_like(machine.visible.bias)) - moments.mean.to(
            machine.weight
        )
        self.smoothing[machine.visible.continuous_rows] = 0
        self.weight_decay = (
            min(4 / moments.rows, 0.05) if options.weight_decay is None else options.weight_decay
        )
        self.caution, self.last_rate, self.due, self.remeasure = 1.0, 0.0, 0, 0
        self.log_partition, self.log_likelihood = Estimate.exactly(0.0), -math.inf
        self.good: Tensors = {}
        self.prior: Tensors = {}

    def machine(self) -> Machine:
        return self.parameters.machine()

    def report_every(self, per_epoch: int) -> int:
        if not self.options.open_ended:
            return super().report_every(per_epoch)
        return min(per_epoch * -(-_REPORT_EVERY[0] // per_epoch), _REPORT_EVERY[1])

    def update(self, batch: Batch, done: int) -> None:
        if not done:
            self._survey(0)
        rate = self.rate * self.caution * self.schedule.factor(done)
        rate *= min(
            self.data.batches.size * self.ranks.size / min(self.data.moments.rows, 100), 1
        )  # for its noise
        for rows in batch[0].chunk(-(-len(batch[0]) // _ROWS_A_STEP)):
            self._step(rows, rate, done)
        done += 1
        if done == self.schedule.end:
            self._conclude(done)
        elif done >= self.due or done % self.every == 0:
            self._survey(done)

    def _step(self, rows: Tensor, rate: float, done: int) -> None:
        parameters, coordinates = self.parameters, self.parameters.coordinates()
        machine = self.backend.accelerated(parameters.machine(coordinates))
        data = self.positive.sample(machine, rows)
        model = self.sampler.sample(machine, data.v)
        v, h = map(torch.cat, zip(data, model))
        jacobian = Jacobian(self.weights, parameters.row_gradients(machine, coordinates, v, h))

        chains = self.sampler.chains
        if chains.regions:
            chains.follow(self.last_rate * jacobian.times(self.optimizer.velocity)[len(rows) :])
        positive, negative = rows.new_full((len(rows),), 1 / len(rows)), chains.log_weights.exp()
        signs = torch.cat([positive, -negative])
        curvature = torch.cat([positive, negative.clamp(min=1 / len(negative))]) / 2
        if done % _PRIOR_EVERY == 0 or not self.prior:
            self.prior = self._prior(machine)
        for (
            name,
            floor,
        ) in parameters.floors.items():  # a parameter that is pressed against its floor cannot move
            free = (parameters.tensors[name] > floor) | (signs @ jacobian.parts[name] > 0)
            jacobian.parts[name].mul_(free)
            self.optimizer.velocity[name].mul_(free)
        stiffness = self.schedule.factor(max(done, 50)) ** -STIFF
        velocity = self.optimizer.step(jacobian, signs, curvature, self.prior, self.metric, stiffness)

        activity = data.h.mean(0)
        self.ranks.average([*velocity.values(), activity])
        rate *= stiffness
        for name, x in velocity.items():
            parameters.tensors[name].add_(x, alpha=rate)
        parameters.keep_proper()
        parameters.follow(activity)
        self.last_rate = rate
        if chains.regions:
            chains.spread_out()

    def _prior(self, machine: Machine) -> Tensors:
        """The gradient of the log prior, times the metric."""
        whiten = self.metric.whiten
        weight = whiten("hidden", whiten("visible", machine.weights.matrix().T).T)
        return {"weight": -self.weight_decay * weight, "visible": whiten("visible", self.smoothing[None])[0]}

    def _survey(self, done: int) -> None:
        machine = self.machine()
        finite = all(x.isfinite().all() for x in machine.tensors().values())
        if finite:
            rows = self._complete_rows(machine, _SPECTRUM_ROWS)
            survey = self.sampler.survey(machine, rows, done)
            log_likelihood = self._log_likelihood(machine, rows, survey.log_partition.value)
            log_likelihood, swing, interval = self.ranks.broadcast(
                (log_likelihood, survey.distance, survey.interval)
            )
            gained = self.log_likelihood - self.schedule.curve[0][1] if done else 0
        if self.good and not (
            finite and log_likelihood >= self.log_likelihood - max(_SETBACK[0], _SETBACK[1] * gained)
        ):
            return self._go_back(done)
        if not finite:
            raise FloatingPointError
        self.log_partition, self.log_likelihood, self.due = (
            survey.log_partition,
            log_likelihood,
            done + interval,
        )
        self.caution = min(max(self.caution * (0.8 if swing > _SWING else 1.15), _SLOWEST), 1)
        self._remember()
        self.schedule.record(done, log_likelihood, float(machine.weight.square().sum()), self.open_ended)
        if done >= self.remeasure and done < (self.schedule.start + 3 * self.schedule.end) / 4 + 1:
            self._measure_spectra(machine, rows, done)
        if DEBUG:
            print(
                f"{done} ll {log_likelihood:.2f} K {survey.regions and len(survey.regions)} w {bool(self.sampler.chains.regions)} S {self.sampler.sweeps} sd {survey.draws.spread:.2f} ess {survey.draws.effective:.0f} tv {swing:.2f} caution {self.caution:.2f} d {self.weight_decay:.2g} W2 {self.schedule.curve[-1][2]:.0f} {self.schedule.start}",
                flush=True,
            )
        return None

    def _go_back(self, done: int) -> None:
        """Return to the last survey's model, at half the rate. The chains stay to watch the mode that broke out."""
        if DEBUG:
            print(done, "setback")
        self.parameters.restore(self.good)
        for x in self.optimizer.velocity.values():
            x.zero_()
        self.optimizer.gain.nan_to_num_(0, 0, 0)
        self.good, self.prior, self.caution = {}, {}, max(self.caution / 2, _SLOWEST)
        self._survey(done)

    def _measure_spectra(self, machine: Machine, rows: Tensor, done: int) -> None:
        hidden = Spectrum.of(machine.hidden.mean(machine.hidden_field(rows)))
        changes = not done or self.parameters.learned["visible"] or self.data.moments.missing
        visible = Spectrum.of(machine.visible.statistic(rows)) if changes else self.metric.visible
        if self.options.weight_decay is None:
            for _ in range(1 if done else 4 * self.data.initialized):
                wanted = evidence_decay(
                    machine.weight, visible, hidden, self.data.moments.rows, self.weight_decay
                )
                self.weight_decay = min(max(wanted, self.weight_decay / 2, 1e-7), 2 * self.weight_decay, 1)
            self.weight_decay = self.ranks.broadcast(self.weight_decay)
        self.metric, self.prior, self.remeasure = (
            Metric(visible, hidden, self.weight_decay),
            {},
            done + done // 10,
        )

    def _complete_rows(self, machine: Machine, count: int) -> Tensor:
        return self.positive.complete(machine, self.rows[:count])

    def _log_likelihood(self, machine: Machine, rows: Tensor, log_partition: float) -> float:
        return -float(machine.free_energy(rows).double().mean()) - log_partition

    def _conclude(self, done: int) -> None:
        """Balance the modes and check them. If they are still off, train on, or say so if the budget has ended."""
        self._survey(done)
        rows = self._complete_rows(self.machine(), len(self.rows))
        for attempt in range(3):
            survey = self.sampler.survey(self.machine(), rows, done, thorough=True)
            field = survey.correction() if "visible" in self.parameters.tensors else None
            settled, field = self.ranks.broadcast((survey.balanced, None if field is None else field.cpu()))
            if DEBUG:
                print(
                    f"final K {survey.regions and len(survey.regions)} S {self.sampler.sweeps} sd {survey.draws.spread:.2f} ess {survey.draws.effective:.0f} tv {survey.distance:.3f} {settled}"
                )
            if field is None or attempt == 2 or not self.rate:
                break
            self.parameters.tensors["visible"] += field.to(rows.device)
            survey = survey.tilted(field.to(rows.device))
            if settled := self.ranks.broadcast(survey.balanced and survey.draws.effective > 200):
                break
        self.log_partition = survey.log_partition
        self._remember()
        misplaced = self.ranks.broadcast(
            misplaced_mass(self.machine(), survey.draws, rows, self.data.moments.rows)
        )
        if DEBUG:
            print("misplaced", misplaced)
        if not settled and done < self.updates:
            return self.schedule.extend(done, self.updates)
        if self.open_ended and settled:
            self.finished = "convergence"
        if (
            misplaced > _MISPLACED
            and survey.regions
            and len(survey.regions) > 1
            and survey.draws.effective > 100
            and not self.ranks.rank
        ):
            remedy = "Give it more hidden units." if self.finished else "Train it for more updates."
            warnings.warn(
                f"The model's modes do not have the data's weights: at least {misplaced:.0%} of its mass lies in the "
                f"wrong clusters. {remedy} compare(data, sample(rbm, 1000)) shows which.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None

    def write(self) -> None:
        super().write()
        if self.rate and self.sampler.landmarks is not None:
            layer = self.model.visible
            v = self.sampler.landmarks.to("cpu", layer.storage or layer.bias.dtype)
            self.model.landmarks = Landmarks(v, Landmarks.key_of(self.model.machine()))

    def report(self) -> dict[str, float]:
        return measure(self.machine(), self.data.sample, self.data.validation, self.log_partition)

    def state(self) -> Tensors:
        """A survey comes just before each checkpoint, so `good` and `prior` follow from the rest."""
        numbers = {name: getattr(self, name) for name in _NUMBERS} | asdict(self.schedule)
        own = self.sampler.state() | {"gain": self.optimizer.gain}
        for side in ("visible", "hidden"):
            own |= prefixed(side, getattr(self.metric, side)._asdict())
        return (
            prefixed("parameters", self.parameters.state())
            | prefixed("velocity", self.optimizer.velocity)
            | prefixed("numbers", {name: torch.from_numpy(np.array(x)) for name, x in numbers.items()})
            | prefixed("chains", own)
        )

    def restore(self, state: Tensors) -> None:
        numbers = {name: x.tolist() for name, x in group("numbers", state).items()}
        vars(self).update({name: numbers.pop(name) for name in _NUMBERS})
        self.schedule = Schedule(**numbers)
        state = {name: x.to(self.rows.device) for name, x in state.items()}
        self.parameters.restore(group("parameters", state))
        own = group("chains", state)
        self.optimizer.velocity = {name: state[f"velocity/{name}"] for name in self.optimizer.velocity}
        self.optimizer.gain = own["gain"]
        self.metric = Metric(
            Spectrum(**group("visible", own)), Spectrum(**group("hidden", own)), self.weight_decay
        )
        self.sampler.restore(own, self.machine())
        self._remember()

    def _remember(self) -> None:
        self.good, self.prior = {name: x.clone() for name, x in self.parameters.state().items()}, {}


DEBUG, STIFF = 0, 0.0
