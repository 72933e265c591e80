"""Bounds on the weights, and what they mean for each row."""

import math
from typing import Any, TypeAlias

import attrs
import numpy as np

from wdro_core.convex import OPEN, Pair
from wdro_core.errors import Argument, InputError, Message
from wdro_core.numerics import Vector

PerUnit: TypeAlias = Vector | float
"""A number for each unit, or one that serves them all."""


@attrs.frozen
class Bounds:
    """Every limit on the weights.

    Attributes:
        ratio: On weight / base weight.
        weight: On the weight itself.
        limits: The regularizer's own, on weight / reference weight.
        floor: 0, or −∞ where weights may be negative.
    """

    ratio: Pair = OPEN
    weight: Pair = OPEN
    limits: Pair = OPEN
    floor: float = 0.0

    @property
    def given(self) -> dict[str, Pair]:
        """The pairs that ask for more than the floor does, by attribute."""
        pairs = {"ratio": self.ratio, "weight": self.weight, "limits": self.limits}
        return {
            name: (lower, upper)
            for name, (lower, upper) in pairs.items()
            if lower > self.floor or upper < math.inf
        }

    @property
    def written(self) -> Message:
        """The bounds as the arguments that would set them."""
        parts: list[object] = []
        for at, (name, pair) in enumerate(self.given.items(), 1):
            ends = ", ".join(f"{end:.10g}" if np.isfinite(end) else "None" for end in pair)
            argument = Argument(f"{name}_bounds", pair, f"{name}_bounds=({ends})")
            parts += [" and " if at == len(self.given) else ", "]
            parts += [f"the regularizer's limits ({ends})" if name == "limits" else argument]
        return Message(*parts[1:] or ["no bounds"])

    def within(self, limits: Pair) -> "Bounds":
        """Add a regularizer's own limits."""
        floor = max(self.floor, 0.0) if limits[0] >= 0 else self.floor
        return attrs.evolve(self, limits=limits, floor=floor)


def read_bounds(name: str, pair: Any, allow_negative: bool) -> Pair:
    """Check a user's (lower, upper), either of which may be None."""
    if pair is None:
        return OPEN
    try:
        ends = zip(() if isinstance(pair, str) else pair, OPEN, strict=True)
        lower, upper = (default if end is None else float(end) for end, default in ends)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair (lower, upper), not {pair!r:.80}.") from None
    if not (lower <= upper and upper > 0 and lower < math.inf):
        raise InputError(f"{name} needs lower ≤ upper, with upper above 0, not {pair!r}.")
    if -math.inf < lower < 0 and not allow_negative:
        raise InputError(
            f"The lower end of {name} is negative, which needs ",
            Argument("allow_negative", True),
            ".",
        )
    return lower, upper


@attrs.frozen(eq=False)
class WeightUnits:
    """The unknowns of a block: its rows, or sets of rows that share one ratio.

    The ratio of a unit is its weight over the regularizer's reference weight.

    Attributes:
        row_weight: The weight of each of the unit's rows at ratio 1.
        count: The unit's number of rows, divided by the population size.
        least_base: The least base weight among its rows, divided by `row_weight`.
        most_base: The greatest, likewise.
    """

    row_weight: PerUnit
    count: PerUnit
    least_base: PerUnit = 1.0
    most_base: PerUnit = 1.0

    @property
    def mass(self) -> PerUnit:
        """The share of the population that each unit has at ratio 1."""
        if isinstance(self.row_weight, float) and self.row_weight == 1:
            return self.count
        return self.row_weight * self.count

    def part(self, rows: slice) -> "WeightUnits":
        fields = self.row_weight, self.count, self.least_base, self.most_base
        return WeightUnits(
            *(each[rows] if isinstance(each, np.ndarray) else each for each in fields)
        )

    def box(self, bounds: Bounds) -> tuple[PerUnit, PerUnit]:
        """Return the least and the greatest ratio that the bounds allow."""
        lower: PerUnit = max(bounds.floor, bounds.limits[0])
        upper: PerUnit = bounds.limits[1]
        if bounds.ratio != OPEN:
            least, most = bounds.ratio
            lower = np.maximum(lower, least * (self.most_base if least > 0 else self.least_base))
            upper = np.minimum(upper, most * self.least_base)
        if bounds.weight != OPEN:
            lower = np.maximum(lower, bounds.weight[0] / self.row_weight)
            upper = np.minimum(upper, bounds.weight[1] / self.row_weight)
        return lower, upper
