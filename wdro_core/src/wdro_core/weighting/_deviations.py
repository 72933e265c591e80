"""Shows a target for a standard deviation as one, though the solver sees an average of squares."""

from collections.abc import Sequence
from itertools import accumulate

import attrs

from wdro_core.targets import Goal
from wdro_core.weighting._diagnostics import BalanceRow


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
