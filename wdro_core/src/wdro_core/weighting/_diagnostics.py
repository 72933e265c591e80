"""How well the weights meet the targets, and how uneven they are."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import attrs
import numpy as np

from wdro_core.numerics import Vector
from wdro_core.registry import accepts
from wdro_core.targets import Goal
from wdro_core.weighting._solver._blocks import Query, RowBlock
from wdro_core.weighting._solver._bounds import Bounds, WeightUnits

# Raking never reaches 0, but comes this close where the targets call for it.
_NO_WEIGHT = 1e-7
_AT_BOUND = 1e-9  # of a ratio: ADMM leaves weights this near their bounds, and not on them

FAR = 0.1
"""In standard deviations: the usual line for a standardised difference that matters."""


@attrs.frozen
class BalanceRow:
    """One number of one target, in the units in which the target was given.

    Attributes:
        column: The column, or "a × b" for an interaction.
        level: The level, a tuple for an interaction, or None for a mean or a total.
        kind: "shares", "totals", "quantiles", "mean" or "total".
        before: Its value under the base weights, scaled to the population size.
        target: The value asked for, after any rescaling.
        after: Its value under the weights.
        group: The group under `by`, or None.
        sd: The standard deviation that the differences are measured in: the population's where
            it is known and not 0, and else the sample's.
        is_target: False for a column that the weights were not asked to match.
        rows: The sample's rows in the level, or with a value; None where they were not counted.
        other_rows: Under `balance`, those of the other group, which `target` rests on.
        std_before: The standardised difference (before − target) / sd.
        std_after: Likewise, (after − target) / sd.
    """

    column: str
    level: Any
    kind: str
    before: float
    target: float
    after: float
    group: Any = None
    sd: float = math.nan
    is_target: bool = True
    rows: int | None = None
    other_rows: int | None = None
    std_before: float = attrs.field(init=False)
    std_after: float = attrs.field(init=False)

    @std_before.default
    def _before_in_sd(self) -> float:
        return (self.before - self.target) / self.sd

    @std_after.default
    def _after_in_sd(self) -> float:
        return (self.after - self.target) / self.sd


def share_sd(wanted: float, before: float) -> float:
    """Return the standard deviation of a level's indicator. It is never 0."""
    inside = (share for share in (wanted, before) if _NO_WEIGHT < share < 1 - _NO_WEIGHT)
    share = next(inside, 0.5)
    return math.sqrt(share * (1 - share))


def goal_rows(
    goal: Goal, before: Vector, after: Vector, spread: float, group: object = None
) -> list[BalanceRow]:
    """Describe a goal from its shares or mean. `spread` is a numeric column's."""
    target, unit, rows = goal.target, goal.unit, []
    figures = np.array([before, goal.wanted, after]).T.tolist()
    for level, (was, wanted, now) in zip(target.levels or (None,), figures, strict=True):
        sd = share_sd(wanted, was) if target.levels else spread or 1.0
        in_units = was * unit, wanted * unit, now * unit
        rows.append(BalanceRow(target.name, level, target.kind, *in_units, group, sd * unit))
    return rows


def with_deviations(rows: Sequence[BalanceRow], goals: Sequence[Goal]) -> list[BalanceRow]:
    """Give the row of each "sd" the deviations about the means in the row before it."""
    rows = list(rows)
    for goal, stop in zip(goals, accumulate(len(goal.wanted) for goal in goals), strict=True):
        if goal.target.kind == "sd":
            mean, own, deviation = rows[stop - 2], rows[stop - 1], goal.target.deviation
            rows[stop - 1] = attrs.evolve(
                own,
                before=deviation(own.before, mean.before),
                target=deviation(own.target, mean.target),
                after=deviation(own.after, mean.after),
            )
    return rows


def far_from_aim(goal: Goal, reached: Vector, spread: float) -> str:
    """Say where a soft target ended, if that is far off. `spread` is a numeric column's."""
    target, wanted, loss = goal.target, goal.wanted, goal.target.loss
    if isinstance(loss, str | Mapping) and not accepts("losses", loss, "fdes"):
        return ""  # it does not aim at the target's numbers
    middle = np.clip((wanted + reached) / 2, 0, 1)
    spreads = np.sqrt(middle * (1 - middle)) if target.levels else spread
    excess = np.abs(reached - wanted) - FAR * spreads
    if excess[entry := int(excess.argmax())] <= _NO_WEIGHT * spread:
        return ""
    return (
        f"The soft target on {target.name} ended far from its aim: {target.label(entry)} is "
        f"{reached[entry] * goal.unit:.6g}, against {wanted[entry] * goal.unit:.6g}."
    )


@attrs.frozen
class Spread:
    """Sums over the weights of some rows."""

    rows: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    at_bound: int = 0
    dropped: int = 0

    @classmethod
    def of(
        cls, units: WeightUnits, ratios: Vector, weights: Vector, bounds: Bounds, size: float
    ) -> Self:
        """Describe units with these ratios, each of whose rows has its entry of `weights`."""
        rows = np.rint(np.multiply(units.count, size))

        def over_rows(values: Any) -> float:
            return float(rows @ values if rows.ndim else rows * values.sum())

        least, at_bound, dropped = float(weights.min(initial=math.inf)), 0.0, 0.0
        if bounds.given or ratios.min(initial=math.inf) < _NO_WEIGHT:
            lower, upper = units.box(bounds)
            size_of = np.abs(ratios)
            none, slack = size_of < _NO_WEIGHT, _AT_BOUND * size_of
            at_bound = over_rows((ratios - slack <= lower) | (ratios + slack >= upper) | none)
            dropped = over_rows(none)
        squares = float((rows * weights) @ weights if rows.ndim else rows * (weights @ weights))
        count = rows.sum() if rows.ndim else rows * len(weights)
        most = float(weights.max(initial=-math.inf))
        return cls(
            int(count), over_rows(weights), squares, least, most, int(at_bound), int(dropped)
        )

    def __add__(self, other: Self) -> "Spread":
        return Spread(
            self.rows + other.rows,
            self.total + other.total,
            self.squares + other.squares,
            min(self.least, other.least),
            max(self.most, other.most),
            self.at_bound + other.at_bound,
            self.dropped + other.dropped,
        )


def spread_of(block: RowBlock, query: Query, size: float, out: Vector | None = None) -> Spread:
    """Describe a block's weights. If `out` is given, each unit's row weight is written there."""
    spread = Spread()
    with np.errstate(over="ignore"):
        for run in block.listed.runs(query):
            into = None if out is None else out[run.rows]
            weights = np.multiply(run.ratios, run.units.row_weight, out=into)
            spread += Spread.of(run.units, run.ratios, weights, query.bounds, size)
    return spread
