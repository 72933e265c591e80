"""The common case, a smooth loss of bounded slope plus ρ ‖coef‖₂, by a proximal Newton method.

See Lee, Sun and Saunders (2014). It needs the loss's `derivatives`.
"""

import numpy as np
from scipy.optimize import brentq

from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.estimators._engine._tolerances import ARMIJO, CLOSE, ROUNDING, TINY, TOLERANCE
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import gram

_MAX_STEPS = 40
_NEAR = 1e-4  # of the risk: after so small a step the costly curvature has barely changed


def applies(problem: Problem, ball: Ball) -> bool:
    plain = ball.p == 2 and ball.label_cost is None and not ball.epsilon and ball.rho > 0
    numeric = len(problem.metric) > 0 and not len(problem.category_costs)
    # Very unequal units would cost the eigenvalues below their accuracy.
    even = numeric and problem.metric.max() < 100 * problem.metric.min()
    smooth = problem.loss.lipschitz == 1 and not problem.loss.piecewise
    return plain and even and smooth and problem.has_intercept


def proximal_newton(
    problem: Problem, rho: float, start: LinearScore | None
) -> tuple[LinearScore, float, int] | None:
    """Return the optimum, a lower bound on its risk and the steps taken; None if it stalls."""
    features, metric, weights = problem.numeric, problem.metric, problem.weights
    coef = start.numeric if start else np.zeros(len(metric))
    intercept = start.intercept if start else 0.0

    def evaluate(coef: Vector, intercept: float) -> tuple[float, Vector, Vector]:
        z = problem.signs * (features @ coef + intercept) + problem.offsets
        value, slope, curvature = problem.loss.derivatives(z)
        risk = float(weights @ value + rho * np.linalg.norm(metric * coef))
        return risk, weights * problem.signs * slope, weights * curvature

    risk, slope, curvature = evaluate(coef, intercept)
    model, progress = None, np.inf
    for steps in range(1, _MAX_STEPS + 1):
        if not curvature.sum() > CLOSE:
            return None
        if model is None or progress > _NEAR * risk or steps % 4 == 0:
            model = _Quadratic(features, curvature, metric)
        step, intercept_step, progress = model.step(coef, slope @ features, slope.sum(), rho)
        if progress <= TOLERANCE * risk:
            optimum = LinearScore(coef + step, np.zeros(0), intercept + intercept_step)
            return optimum, risk - progress, steps
        for length in 0.5 ** np.arange(30):
            trial = evaluate(coef + length * step, intercept + length * intercept_step)
            if trial[0] <= risk - ARMIJO * length * progress:
                break
        else:
            return None
        coef, intercept = coef + length * step, intercept + length * intercept_step
        risk, slope, curvature = trial
    return None


class _Quadratic:
    """The loss's curvature in the cost's units, with the intercept solved out."""

    def __init__(self, features: Vector, curvature: Vector, metric: Vector) -> None:
        self._metric, self._mass = metric, float(curvature.sum())
        self._centre = curvature @ features / self._mass
        spread = gram(features, curvature) - self._mass * np.outer(self._centre, self._centre)
        sizes, self._axes = np.linalg.eigh(spread / np.outer(metric, metric))
        self._sizes = np.maximum(sizes, ROUNDING * sizes[-1] + TINY)

    def step(
        self, coef: Vector, gradient: Vector, intercept_gradient: float, rho: float
    ) -> tuple[Vector, float, float]:
        """Minimise the quadratic plus the norm exactly. Also return the first-order decrease."""
        metric, sizes = self._metric, self._sizes
        reduced = (gradient - intercept_gradient * self._centre) / metric
        pull = sizes * ((metric * coef) @ self._axes) - reduced @ self._axes
        strength, norm = float(np.linalg.norm(pull)), 0.0

        def excess(norm: float) -> float:
            return 1 / float(np.linalg.norm(pull / (sizes * norm + rho))) - 1

        if strength > rho and excess(0.0) < 0:
            norm = brentq(
                excess, 0, 2 * strength / sizes[0], xtol=TINY, rtol=ROUNDING / 10, maxiter=500
            )
        step = self._axes @ (pull * norm / (sizes * norm + rho)) / metric - coef
        intercept_step = -intercept_gradient / self._mass - float(self._centre @ step)
        change = gradient @ step + intercept_gradient * intercept_step
        return step, intercept_step, -float(change + rho * (norm - np.linalg.norm(metric * coef)))
