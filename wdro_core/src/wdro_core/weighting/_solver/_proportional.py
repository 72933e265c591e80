"""Iterative proportional fitting (Deming and Stephan 1940), for plain raking to margins.

Where the margins are nearly independent, all its sweeps cost less than one Hessian and its
factorisation. Elsewhere it is slow, and gives way to Newton's method at once. It needs a
regularizer that `factorises`.
"""

import math

import numpy as np

from wdro_core.convex import Distance
from wdro_core.numerics import Vector
from wdro_core.weighting._solver._blocks import LocalBlocks
from wdro_core.weighting._solver._coded import CodedBlock
from wdro_core.weighting._solver._dual import TOLERANCE, DualProblem

_FEW_ROWS = 2**14  # up to here, a Newton step costs more in calls than in arithmetic
_SLOWEST_RATE = 0.4  # of the miss from sweep to sweep; Newton's method beats any slower one


def fit_proportionally(problem: DualProblem, distance: Distance) -> Vector | None:
    """Return the dual variables, or None to give way. All the sweeps count as one iteration."""
    aims = problem.aims
    if problem.mixing is not None or not problem.query(distance, aims.lower).factorises:
        return None
    match problem.blocks:
        case LocalBlocks([CodedBlock() as block]) if not len(block.slots) and aims.all_exact:
            if block.length <= max(_FEW_ROWS, block.size**2) and aims.lower.min() > 0:
                with np.errstate(all="ignore"):
                    return _sweep(block, aims.lower)
    return None


def _sweep(block: CodedBlock, wanted: Vector) -> Vector | None:
    multipliers, ratios = np.ones((2, block.size))
    margins = []
    for factor in block.factors:
        for slots in factor.slots[factor.members].T:
            levels = slice(slots.min(), slots.max() + 1)
            if levels.stop - levels.start > 1:
                codes = (slots - levels.start).take(factor.codes)
                margins.append((codes, wanted[levels], ratios[levels]))
    weights, miss = block.units.mass * np.ones(block.length), math.inf
    while miss > TOLERANCE:
        for codes, shares, ratio in margins:
            ratio.fill(0)
            np.add.at(ratio, codes, weights)  # a third faster than bincount
            np.divide(shares, ratio, out=ratio)
            weights *= ratio.take(codes, mode="clip")
        multipliers *= ratios
        before, miss = miss, float(np.abs(ratios - 1).max())
        if not miss < _SLOWEST_RATE * before:
            return None
    return np.log(multipliers)
