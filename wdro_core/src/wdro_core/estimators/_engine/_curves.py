"""A scenario's loss after its numeric move, as a function of z and the program's scalars."""

import math
from functools import partial

import numpy as np

from wdro_core.estimators._engine._problem import Ball, Problem
from wdro_core.estimators._engine._rows import Curve, Partials
from wdro_core.estimators._engine._tolerances import TINY
from wdro_core.numerics import Vector


def curve_for(problem: Problem, ball: Ball) -> Curve:
    if ball.rho and ball.epsilon:
        return partial(_sinkhorn, problem, ball)
    if problem.loss.piecewise:  # each piece is a scenario, whose z includes the slope
        return lambda z, *_: Partials(z, 1.0)
    if ball.rho and problem.loss.degree == 2:
        return partial(_inflated_squares, ball.rho)
    return lambda z, *_: Partials(*problem.loss.derivatives(z))


def _inflated_squares(rho: float, z: Vector, scalars: Vector, mu: float) -> Partials:
    """z² / (1 − v), the worst that a squared cost allows."""
    inflation = 1 / (1 - rho * scalars[1])
    value, slope = z * z * inflation, 2 * z * inflation
    rate = np.array([0, rho * inflation])
    ss = np.multiply.outer(np.outer(rate, rate), 2 * value)
    zz = np.full_like(z, 2 * inflation)
    return Partials(value, slope, zz, np.outer(rate, value), np.outer(rate, slope), ss)


def _sinkhorn(problem: Problem, ball: Ball, z: Vector, scalars: Vector, mu: float) -> Partials:
    """The smoothed loss as a function of z, λρ and ‖coef‖, in which it is jointly convex.

    A tiny ε or tiny coefficients leave it all but kinked, so the solver's μ rounds it further.
    """
    loss, lam, size = problem.loss, scalars[0] / ball.rho, scalars[1]
    kappa, epsilon = ball.precision(lam), max(ball.epsilon, mu)
    v, rate = size**2 / kappa, 2 / (ball.rho * kappa)
    g = loss.sinkhorn(z, max(v + loss.piecewise * mu * mu / epsilon, TINY), epsilon)
    if not np.isfinite(g.value[0]):
        return Partials(g.value, 0.0)
    if loss.degree == 1:
        # Away from its kink G is all but flat, and Newton's step would have no bound.
        width = math.sqrt(epsilon * v + mu * mu) if loss.piecewise else 1.0 if v < 4 else epsilon
        lean = (loss.low + loss.high) / 2
        extra = mu / ((z - loss.kink + lean * v) ** 2 + width**2) / 10
        g = g._replace(zz=g.zz + extra, zv=g.zv + lean * extra, vv=g.vv + lean**2 * extra)
    first = np.array([-v * rate, 2 * size / kappa])
    second = np.array([[2 * v * rate**2, -rate * first[1]], [-rate * first[1], 2 / kappa]])
    s = np.outer(first, g.v)
    ss = np.multiply.outer(np.outer(first, first), g.vv) + np.multiply.outer(second, g.v)
    dimensions = problem.dimension - 1 + epsilon / ball.epsilon
    s[0] -= ball.epsilon * dimensions / 2 * rate
    ss[0, 0] += ball.epsilon * dimensions / 2 * rate**2
    value = g.value + ball.entropy_term(dimensions, lam)
    return Partials(value, g.z, g.zz, s, np.outer(first, g.zv), ss)
