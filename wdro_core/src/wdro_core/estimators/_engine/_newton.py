"""The common case, logistic loss plus ρ ‖coef‖₂, which is smooth enough for Newton's method."""

import numpy as np
from scipy.optimize import brentq

from wdro_core.estimators._engine._interior import TOLERANCE
from wdro_core.estimators._engine._losses import Logistic
from wdro_core.estimators._engine._problem import Ball, Coefficients, Problem
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import gram

_MAX_STEPS = 40


def applies(problem: Problem, ball: Ball) -> bool:
    plain = ball.p == 2 and ball.label_cost is None and not ball.epsilon and ball.rho > 0
    numeric = len(problem.metric) > 0 and not len(problem.category_costs)
    # Very unequal units would cost the eigenvalues below their accuracy.
    even = numeric and problem.metric.max() < 100 * problem.metric.min()
    return plain and even and problem.has_intercept and isinstance(problem.loss, Logistic)


def proximal_newton(
    problem: Problem, rho: float, start: Coefficients | None
) -> tuple[Coefficients, float, int] | None:
    """Return the optimum, a lower bound on its risk and the steps taken; None if it stalls."""
    features, metric, weights = problem.numeric, problem.metric, problem.weights
    coef = start.numeric if start else np.zeros(len(metric))
    intercept = start.intercept if start else 0.0

    def evaluate(coef: Vector, intercept: float) -> tuple[float, Vector, Vector]:
        value, slope, bend = Logistic().derivatives(problem.signs * (features @ coef + intercept))
        risk = float(weights @ value + rho * np.linalg.norm(metric * coef))
        return risk, weights * problem.signs * slope, weights * bend

    risk, slope, bend = evaluate(coef, intercept)
    model, progress = None, np.inf
    for steps in range(1, _MAX_STEPS + 1):
        if not bend.sum() > 1e-12:
            return None
        # Near the optimum the curvature barely changes, and it is the costly part.
        if model is None or progress > 1e-4 * risk or steps % 4 == 0:
            model = _Quadratic(features, bend, metric)
        step, intercept_step, progress = model.step(coef, slope @ features, slope.sum(), rho)
        if progress <= TOLERANCE * risk:
            return (
                Coefficients(coef + step, np.zeros(0), intercept + intercept_step),
                (risk - progress),
                steps,
            )
        for length in 0.5 ** np.arange(30):
            trial = evaluate(coef + length * step, intercept + length * intercept_step)
            if trial[0] <= risk - 1e-4 * length * progress:
                break
        else:
            return None
        coef, intercept = coef + length * step, intercept + length * intercept_step
        risk, slope, bend = trial
    return None


class _Quadratic:
    """The loss's curvature in the cost's units, with the intercept solved out."""

    def __init__(self, features: Vector, bend: Vector, metric: Vector) -> None:
        self._metric, self._mass = metric, float(bend.sum())
        self._centre = bend @ features / self._mass
        spread = gram(features, bend) - self._mass * np.outer(self._centre, self._centre)
        sizes, self._axes = np.linalg.eigh(spread / np.outer(metric, metric))
        self._sizes = np.maximum(sizes, 1e-14 * sizes[-1] + 1e-300)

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
            norm = brentq(excess, 0, 2 * strength / sizes[0], xtol=1e-300, rtol=1e-15, maxiter=500)
        step = self._axes @ (pull * norm / (sizes * norm + rho)) / metric - coef
        intercept_step = -intercept_gradient / self._mass - float(self._centre @ step)
        change = gradient @ step + intercept_gradient * intercept_step
        return step, intercept_step, -float(change + rho * (norm - np.linalg.norm(metric * coef)))
