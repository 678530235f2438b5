"""A number with its uncertainty."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Estimate:
    """A log partition function or a mean log-likelihood, in nats.

    >>> print(Estimate(451.3, 451.0, 451.9, exact=False))
    451.300 (between 451.000 and 451.900)

    Attributes:
        value: The best estimate.
        lower: The low end of its interval.
        upper: The high end. Both equal `value` if it is exact.
        exact: Whether it was computed by enumeration or in closed form.
        bound: Whether the quantity estimated is only a lower bound on the likelihood, as for a DBN.
        forward: After annealing, what the forward runs alone say. It tends to flatter a likelihood.
        reverse: What the reverse runs alone say, as a mean of logs. It tends to understate a likelihood.
    """

    value: float
    lower: float
    upper: float
    exact: bool
    bound: bool = False
    forward: float | None = field(default=None, repr=False)
    reverse: float | None = field(default=None, repr=False)

    @staticmethod
    def exactly(value: float) -> "Estimate":
        return Estimate(value, value, value, exact=True)

    @property
    def width(self) -> float:
        return self.upper - self.lower

    def __float__(self) -> float:
        return self.value

    def __rsub__(self, number: float) -> "Estimate":
        directions = (None if x is None else number - x for x in (self.forward, self.reverse))
        ends = number - self.upper, number - self.lower
        return Estimate(number - self.value, *ends, self.exact, self.bound, *directions)

    def __str__(self) -> str:
        if self.exact:
            return f"{self.value:.6f} (exact)"
        text = f"{self.value:.3f} (between {self.lower:.3f} and {self.upper:.3f})"
        return f"a lower bound of {text}" if self.bound else text
