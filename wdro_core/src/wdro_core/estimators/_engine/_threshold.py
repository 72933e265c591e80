"""Finishes a fit against a box of weights, such as CVaR's, on the rows near its threshold.

Near the optimum, a row far from the threshold keeps its weight, so all such rows are one quadratic.
The few others go to Mehrotra's (1992) predictor-corrector method. The caller checks the answer on
all the rows. It needs the `derivatives` of a smooth loss.
"""

import numpy as np
from scipy.linalg import lapack

from wdro_core.convex import Box
from wdro_core.estimators._engine._problem import Problem
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import gram

_MAX_STEPS = 30  # about eight are usual
_TO_BOUNDARY = 0.995  # the corrector keeps the point central, so steps can be bold
_RIDGE = 1e-12  # of the largest curvature, for columns that repeat others
_OPPOSED = np.array([[1.0], [-1.0]])


def settle(
    problem: Problem, matrix: Vector, box: Box, coef: Vector, count: int, tolerance: float
) -> tuple[Vector, Vector, int] | None:
    """Let `count` rows change weight. Return the coefficients, the weights and the steps taken."""
    loss, signs = problem.loss, problem.signs
    z = signs * (matrix @ coef) + problem.offsets
    values, slopes, curvatures = loss.derivatives(z)
    threshold = box.threshold(values)
    # How far a row's score is from the threshold, to first order.
    distances = np.abs(values - threshold) / (
        np.abs(slopes) + np.sqrt(curvatures * threshold) + _RIDGE
    )
    near = np.argpartition(distances, min(count, len(z) - 1))[:count]
    filled = box.room * (values > threshold)
    filled[near] = 0.0
    room, spare, weights = box.room[near], box.spare - filled.sum(), box.lower + filled
    if not 0 < spare < room.sum():
        return None
    held = np.flatnonzero(weights)
    columns = matrix.T.take(held, axis=1)
    fixed_gradient = np.append(columns @ (weights * signs * slopes)[held], spare)
    fixed_hessian = np.zeros((len(coef) + 1,) * 2)
    fixed_hessian[:-1, :-1] = gram(columns.T, (weights * curvatures)[held])

    # The unknowns are the changes in the coefficients and, last, in the threshold.
    columns, start, x = matrix.T.take(near, axis=1) * signs[near], z[near], np.zeros(len(coef) + 1)
    excess = values[near] - threshold
    # The filled and the empty part of each row's room, and how far it lies below and above.
    parts = np.outer([spare, room.sum() - spare], np.full(len(near), 1 / room.sum()))
    slacks = np.maximum(-_OPPOSED * excess, 0) + np.abs(excess).mean() / 2 + tolerance
    for steps in range(1, _MAX_STEPS + 1):
        values, slopes, curvatures = loss.derivatives(start + x[:-1] @ columns)
        excess, ratios = values - (threshold + x[-1]), slacks / parts
        yields = 1 / (ratios[0] + ratios[1])
        stiffness, own = room * yields, room * parts[0]
        hessian = fixed_hessian.copy()
        hessian[:-1, :-1] += (
            columns * (own * curvatures + stiffness * slopes * slopes)
        ) @ columns.T
        hessian[-1, :-1] = hessian[:-1, -1] = -(columns @ (stiffness * slopes))
        hessian[-1, -1] = stiffness.sum()
        hessian.flat[:: len(x) + 1] += _RIDGE * hessian.diagonal().max()
        factor, failed = lapack.dpotrf(hessian)
        if failed:
            return None
        gradient, gap = fixed_gradient + fixed_hessian @ x, float((parts * slacks).sum(0) @ room)
        aims = np.zeros_like(parts)
        for predicting in (True, False):
            residual = excess + aims[0] - aims[1]
            pull = own + stiffness * residual
            right = gradient.copy()
            right[:-1] += columns @ (pull * slopes)
            right[-1] -= pull.sum()
            step = -lapack.dpotrs(factor, right)[0]
            moves = _OPPOSED * (yields * (residual + slopes * (step[:-1] @ columns) - step[-1]))
            changes = aims - slacks - ratios * moves
            length = -1 / min(-_TO_BOUNDARY, (moves / parts).min(), (changes / slacks).min())
            if predicting:
                cross = moves * changes
                left = max(1 - length + length**2 * float(cross.sum(0) @ room) / gap, 0.0)
                aims = (left**3 * gap / (2 * room.sum()) - cross) / parts
        length *= _TO_BOUNDARY
        x, parts, slacks = x + length * step, parts + length * moves, slacks + length * changes
        if float((parts * slacks).sum(0) @ room) <= tolerance:
            weights[near] += room * parts[0]
            return coef + x[:-1], weights / weights.sum(), steps
    return None
