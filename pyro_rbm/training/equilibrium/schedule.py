"""When the learning rate falls, and when the run ends."""

from dataclasses import dataclass, field

_WARM_UP = 50  # updates
_SHORTEST_HOLD = 300
_HOLD, _END = 0.35, 0.9  # the shares of an open budget by which the rate starts to fall and has reached zero
_FALL = 1.5  # the length of the fall, over that of the hold
_GROWTH, _GAIN = 0.06, 0.005  # in the weights' squared norm and in the likelihood, that count as progress
_AGAIN, _AGAIN_LENGTH = 0.25, 300  # the rate and the least length of a further fall


@dataclass
class Schedule:
    """The rate rises, holds for as long as the model improves, and falls linearly to zero.

    Attributes:
        start: The update at which the fall begins.
        end: The update at which it ends.
        height: The factor on the rate at `start`.
        curve: At each survey so far, the update, the log-likelihood and the squared norm of the weights.
    """

    start: int
    end: int
    height: float = 1.0
    curve: list[list[float]] = field(default_factory=list)

    @staticmethod
    def within(budget: int, fixed: bool) -> "Schedule":
        """A `fixed` budget is spent in full. An open one keeps a part back, in case the result needs more work."""
        return Schedule(int(_HOLD * budget), budget if fixed else int(_END * budget))

    def factor(self, done: int) -> float:
        return self.height * min((done + 1) / _WARM_UP, 1, (self.end - done) / (self.end - self.start))

    def record(self, done: int, log_likelihood: float, norm: float, open_ended: bool) -> None:
        """Start the fall now if the second half of the run so far has brought no progress."""
        self.curve.append([done, log_likelihood, norm])
        earlier = [point for point in self.curve if done / 3 < point[0] <= done * 2 / 3]
        if not (open_ended and earlier and _SHORTEST_HOLD <= done < self.start):
            return
        later = [point for point in self.curve if point[0] > done * 2 / 3]
        (_, old, old_norm), (_, new, new_norm) = (
            [sum(x) / len(x) for x in zip(*part)] for part in (earlier, later)
        )
        if new_norm <= (1 + _GROWTH) * old_norm and new - old <= 0.05 + _GAIN * abs(new - self.curve[0][1]):
            self.start, self.end = done, min(int((1 + _FALL) * done), self.end)

    def extend(self, done: int, budget: int) -> None:
        """Plan another, lower fall."""
        self.start, self.end = done, min(done + max(_AGAIN_LENGTH, done // 8), budget)
        self.height = _AGAIN
