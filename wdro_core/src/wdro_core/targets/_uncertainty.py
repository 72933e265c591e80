"""Target numbers that are estimates, and so have a sampling error of their own."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, Self

import attrs


@attrs.frozen(eq=False)
class Uncertainty:
    """The error of one of a target's numbers.

    Attributes:
        estimate: Gives the `Estimate` that the number came from. It is called only when needed.
        is_stated: False if the number came from a table with weights that may just be counts.
    """

    estimate: Callable[[], Any]
    is_stated: bool = True


class EstimatedNumber(float):
    """A float that remembers its error, so that targets stay plain mappings of numbers."""

    uncertainty: Uncertainty

    @classmethod
    def of(cls, value: float, uncertainty: Uncertainty | None) -> Self | float:
        if uncertainty is None:
            return value
        number = cls(value)
        number.uncertainty = uncertainty
        return number


def uncertainty_of(number: object) -> Uncertainty | None:
    if isinstance(number, EstimatedNumber):
        return number.uncertainty
    return Uncertainty(lambda: number) if hasattr(number, "se") else None


def summed(parts: Iterable[Uncertainty | None]) -> Uncertainty | None:
    """Return the error of the sum of some numbers."""
    known = [each for each in parts if each]
    if len(known) < 2:
        return known[0] if known else None
    return Uncertainty(partial(_sum_of, known), all(each.is_stated for each in known))


def _sum_of(parts: Iterable[Uncertainty]) -> Any:
    return reduce(operator.add, (each.estimate() for each in parts))
