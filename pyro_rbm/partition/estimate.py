"""A number with its uncertainty."""

from dataclasses import dataclass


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
    """

    value: float
    lower: float
    upper: float
    exact: bool
    bound: bool = False

    @staticmethod
    def exactly(value: float) -> "Estimate":
        return Estimate(value, value, value, exact=True)

    def __float__(self) -> float:
        return self.value

    def __rsub__(self, number: float) -> "Estimate":
        return Estimate(number - self.value, number - self.upper, number - self.lower, self.exact, self.bound)

    def __str__(self) -> str:
        if self.exact:
            return f"{self.value:.6f} (exact)"
        text = f"{self.value:.3f} (between {self.lower:.3f} and {self.upper:.3f})"
        return f"a lower bound of {text}" if self.bound else text
