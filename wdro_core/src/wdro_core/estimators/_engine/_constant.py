"""Shows when a radius is so wide that the best model is a constant.

No move changes a constant's loss. So if moves within the budget cancel the gradient of every
coefficient, no model does better. An interior-point method is at its slowest there, since all of a
row's scenarios tie. This needs the loss's `best_constant` and `slope`.
"""

import numpy as np

from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.numerics import Codes, Vector


def optimal_constant(problem: Problem, ball: Ball) -> LinearScore | None:
    """Return the best constant if it is shown to be optimal, where categories change."""
    free = len(problem.movable) == np.count_nonzero(np.diff(problem.starts) > 1)
    plain = ball.rho and not ball.epsilon and ball.label_cost is None and problem.has_intercept
    if not (plain and free and len(problem.movable) and problem.metric.all()):
        return None
    weights, signs = problem.weights, problem.signs
    if (intercept := problem.loss.best_constant(signs, problem.offsets, weights)) is None:
        return None
    constant = LinearScore(np.zeros(len(problem.metric)), np.zeros(problem.starts[-1]), intercept)
    slopes = signs * problem.loss.slope(signs * intercept + problem.offsets)
    if not (steepest := float(np.abs(slopes).max())):
        return constant
    pulls = weights * slopes
    length = np.linalg.norm(np.append(pulls @ problem.numeric / problem.metric, 0.0), ball.p)
    left = ball.budget - (length / steepest if ball.power == 1 else length**2 / (pulls @ slopes))
    gradients, costs = pulls @ problem.one_hot, problem.category_costs[problem.movable]
    surpluses = np.add.reduceat(np.abs(gradients), problem.starts[:-1])[problem.movable] / 2
    if costs @ surpluses / steepest > left:
        return None
    order = np.argsort(-np.abs(slopes))
    for column, cost, surplus in zip(problem.movable, costs, surpluses, strict=True):
        levels = problem.levels[order, column]
        left -= cost * _weight_to_move(levels, slopes[order], weights[order], gradients, surplus)
    return constant if left >= 0 else None


def _weight_to_move(
    levels: Codes, slopes: Vector, weights: Vector, gradients: Vector, surplus: float
) -> float:
    """Move rows, the steepest first, out of the levels whose gradient has their own sign."""
    useful = np.flatnonzero(slopes * gradients[levels] > 0)
    levels, slopes = levels[useful], np.abs(slopes[useful])
    pulls, by_level = weights[useful] * slopes, np.argsort(levels, kind="stable")
    totals, before = np.cumsum(pulls[by_level]) - pulls[by_level], np.empty(len(useful))
    before[by_level] = totals - totals[np.searchsorted(levels[by_level], levels[by_level])]
    pulls = np.clip(np.abs(gradients[levels]) - before, 0, pulls)
    return float(np.sum(np.clip(surplus - (np.cumsum(pulls) - pulls), 0, pulls) / slopes))
