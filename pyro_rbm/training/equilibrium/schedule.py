"""When the learning rate falls, when a run goes back, and when it ends."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

_WARM_UP = 50  # updates
_SHORTEST_HOLD = 400
_HOLD, _END = 0.35, 0.9  # the shares of an open budget by which the rate starts to fall and has reached zero
_FALL = 1.5  # the length of the fall, over that of the hold
_PROGRESS = 0.05, 0.003  # a rise by less than so many nats, plus this share of all so far, does not count
_SETBACK = 5.0, 0.08  # a loss of so many nats, and of this share of all that was gained, is undone
_SWING = 0.3  # the distance between the regions' weights and the data's shares at which the rate is lowered
_SLOWEST = 0.1  # the factor on the rate that setbacks and swings can lead to
_AGAIN, _AGAIN_LENGTH = 0.25, 300  # the rate and the least length of a further fall


class Point(NamedTuple):
    """What a survey found."""

    update: float
    gain: float  # the log-likelihood, less that of independent units
    norm: float  # of the weights, squared
    decay: float

    def loss_from(self, other: "Point") -> float:
        """How much lower the penalised likelihood is here than there, at this point's weight decay."""
        return other.gain - self.gain + self.decay * (self.norm - other.norm) / 2


@dataclass
class Schedule:
    """The rate rises, holds for as long as the model improves, and falls linearly to zero.

    Attributes:
        start: The update at which the fall begins.
        end: The update at which it ends.
        open_ended: Whether those may be brought forward. A fixed budget is spent in full.
        height: The factor on the rate at `start`.
        caution: A further factor, which is lowered while the modes' weights swing.
        error: The share of the mass that was misplaced at the last `end`.
        curve: The surveys so far.
        best: The place of the best among them.
    """

    start: int
    end: int
    open_ended: bool
    height: float = 1.0
    caution: float = 1.0
    error: float = math.inf
    best: int = 0
    curve: list[Point] = field(default_factory=list)

    @staticmethod
    def within(budget: int, open_ended: bool) -> "Schedule":
        """An open budget keeps a part back, in case the result needs more work."""
        return Schedule(int(_HOLD * budget), int(_END * budget) if open_ended else budget, open_ended)

    def factor(self, done: int) -> float:
        shape = min((done + 1) / _WARM_UP, 1, (self.end - done) / (self.end - self.start))
        return self.height * self.caution * shape

    def record(self, point: Point, swing: float) -> bool:
        """Take in a survey, and say whether its model is the best so far."""
        self.caution = min(max(self.caution * (0.8 if swing > _SWING else 1.15), _SLOWEST), 1)
        self.curve.append(point)
        done, earlier = (
            point.update,
            [x for x in self.curve if point.update / 3 < x.update <= point.update * 2 / 3],
        )
        if self.open_ended and earlier and _SHORTEST_HOLD <= done < self.start:
            later = [x for x in self.curve if x.update > done * 2 / 3]
            old, new = (Point(*map(median, zip(*part))) for part in (earlier, later))
            # At a high rate, noise can hide the likelihood's rise. It still shows in the penalty that the weights pay.
            rising = new.gain - old.gain > _PROGRESS[0] + _PROGRESS[1] * abs(new.gain)
            if not rising and point.decay * (new.norm - old.norm) / 2 <= _PROGRESS[0]:
                self.start, self.end = int(done), min(int((1 + _FALL) * done), self.end)
        if len(self.curve) == 1 or point.loss_from(self.curve[self.best]) <= 0:
            self.best = len(self.curve) - 1
        return self.best == len(self.curve) - 1

    def is_setback(self, point: Point) -> bool:
        """Whether this survey lies far below the best, or well below it for a second time."""
        best = self.curve[self.best]
        allowed = max(_SETBACK[0], _SETBACK[1] * best.gain)
        # A model that was trained before loses some of its likelihood to noise, for as long as the rate is high.
        repeated = best.update > 0 and self.curve[-1].loss_from(best) > allowed
        return not point.loss_from(best) <= allowed * (1 if repeated else 3)

    def go_back(self) -> float:
        """Start the curve afresh from the best survey's model, at half the rate, and return its weight decay."""
        decay, self.curve, self.caution = self.curve[self.best].decay, [], max(self.caution / 2, _SLOWEST)
        return decay

    def extend(self, done: int, budget: int, error: float) -> bool:
        """Plan another, lower fall, unless the budget has ended or the last one hardly lowered the `error`."""
        if done >= budget or error > 0.8 * self.error:
            return False
        self.start, self.end = done, min(done + max(_AGAIN_LENGTH, done // 4), budget)
        self.height, self.error = _AGAIN, error
        return True
