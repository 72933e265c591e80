"""Reconciles published tables that disagree by no more than their rounding."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from wdro_core.weighting._layout import Demand
from wdro_core.weighting._posing import Posed
from wdro_core.weighting._solver._bounds import Bounds
from wdro_core.weighting._solver._feasibility import can_meet, find_nearest

_COARSEST = 0.005
"""In shares or standard deviations. No table is taken to be coarser than whole percents."""

_FIRMEST = 1e-4
"""The most precise table still yields this much beside the coarsest, which keeps steps solvable."""

_INCLUSIVE = 1 + 1e-6  # a miss of exactly half a digit must still count as rounding


def reconciled(posed: Posed) -> Sequence[Demand] | None:
    """Return demands that agree with each other, if only rounding keeps these from doing so.

    Agreement is a matter of arithmetic, so it is judged with weights of any sign and size. Each
    table yields by the square of its last digit, and a 0 stays 0.
    """
    given, layout = posed.demands, posed.layout
    allowances = [
        min(demand.goal.rounding / place.scale, _COARSEST) * _INCLUSIVE
        for demand, place in zip(given, layout.places, strict=True)
    ]
    posed = posed.again(bounds=Bounds(floor=-math.inf))
    # A later stage is seen only once those before it agree.
    for _ in range(len(posed.stages) + 2):
        if posed.is_whole and can_meet(posed.problem):
            return None if posed.demands is given else posed.demands
        problem = posed.problem.confined()
        aims = problem.aims
        movable = (aims.lower == aims.upper) & ~aims.is_held & ~(aims.is_share & (aims.upper == 0))
        allowance = np.append(allowances, 0)[aims.owner] * movable
        loose = attrs.evolve(aims, lower=aims.lower - allowance, upper=aims.upper + allowance)
        if not allowance.any() or not can_meet(attrs.evolve(problem, aims=loose)):
            return None
        variances = ((allowance / allowance.max()) ** 2).clip(_FIRMEST) * movable
        nearest, demands = find_nearest(problem, inset=0, variances=variances), list(posed.demands)
        for owner in nearest.moved:
            demand, reached = demands[owner], layout.read(owner, nearest.means)
            if demand.goal.target.levels:
                reached = np.where(demand.upper == 0, 0, reached)
                if reached.min() < 0:
                    return None
            demands[owner] = demand.pinned(reached)
        posed = posed.again(demands)
    return None
