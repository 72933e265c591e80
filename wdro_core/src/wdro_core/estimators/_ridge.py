"""Ridge fits at a penalty that the data choose. `_auto_radius` turns them into a radius."""

import math

import attrs
import numpy as np
from scipy.special import entr

from wdro_core.estimators._engine import CLOSE, ROUNDING, Logistic, Problem
from wdro_core.numerics import Vector, effective_size
from wdro_core.numerics.gram import gram

_MAX_NEWTON_STEPS = 30
_SETTLED = 0.02  # a relative change in the radius that no test loss would show
_PENALTIES = np.geomspace(1e-4, 1e4, 400)  # times the mean curvature of one observation
_NEARLY_SEPARABLE = 0.5  # the part of the loss without features that the fits leave
_AMPLE_INFORMATION = 20  # the rows' summed curvature for each column, where no penalty matters
_EASING, _MAX_EASINGS = 4, 4  # each divides the penalty by the first, and about halves the radius
_LEAST_REST = 0.02  # of 1 − leverage, which unequal weights can take below 0
_COUNTED = 1.001  # times Kish's size: a sample that is larger is a table of counts


@attrs.frozen(eq=False)
class RidgeFit:
    """`slopes` are those of the rows' losses in their scores."""

    penalty: float
    coefficients: Vector
    slopes: Vector
    scores: Vector

    @property
    def pull(self) -> float:
        """The length of the gradient that the penalty cancels."""
        return self.penalty * float(np.linalg.norm(self.coefficients))


def ridge_fits(
    features: Vector, problems: list[Problem], slopes: list[Vector], size: float
) -> list[RidgeFit]:
    """Classifiers fit the logistic loss. Others regress these slopes of their own loss."""
    if problems[0].target_unit is not None:
        return [
            _least_squares(features, *pair, size) for pair in zip(problems, slopes, strict=True)
        ]
    fits = [_logistic(features, problem, size) for problem in problems]
    return _eased(features, problems, fits, size) if _is_sharp(problems, fits, size) else fits


def _least_squares(features: Vector, problem: Problem, slopes: Vector, size: float) -> RidgeFit:
    path = _RidgePath(features, problem.weights, problem.weights * slopes, problem.has_intercept)
    penalty = path.likeliest(size, float(problem.weights @ slopes**2) - path.mass * path.mean**2)
    coefficients = path.coefficients(penalty)
    fitted = features @ coefficients + path.intercept(coefficients)
    return RidgeFit(penalty, coefficients, slopes - fitted, fitted)


def _approximation(features: Vector, problem: Problem, scores: Vector) -> "_RidgePath":
    _, slopes, curvatures = Logistic().derivatives(problem.signs * scores)
    pulls = problem.weights * (curvatures * scores - problem.signs * slopes)
    return _RidgePath(features, problem.weights * curvatures, pulls, problem.has_intercept)


def _logistic(
    features: Vector, problem: Problem, size: float, start: RidgeFit | None = None
) -> RidgeFit:
    """Newton's method, at the start's penalty or else the likeliest for each approximation."""
    rows = np.zeros(len(features))
    fit = start or RidgeFit(0.0, np.zeros(0), rows, rows)
    for _ in range(_MAX_NEWTON_STEPS):
        path = _approximation(features, problem, fit.scores)
        penalty = start.penalty if start else path.likeliest(size)
        coefficients = path.coefficients(penalty)
        scores = features @ coefficients + path.intercept(coefficients)
        slopes = Logistic().slope(problem.signs * fit.scores)
        last, fit = fit, RidgeFit(penalty, coefficients, slopes, scores)
        if abs(fit.pull - last.pull) <= _SETTLED * fit.pull:
            break
    return fit


def _is_sharp(problems: list[Problem], fits: list[RidgeFit], size: float) -> bool:
    """Whether few rows lie near the boundaries, so that Laplace's approximation fails."""
    if not all(fit.penalty for fit in fits):
        return False
    left, whole, information = 0.0, 0.0, math.inf
    for problem, fit in zip(problems, fits, strict=True):
        share = float(problem.weights @ (problem.signs > 0))
        losses, _, curvatures = Logistic().derivatives(problem.signs * fit.scores)
        left += float(problem.weights @ losses)
        whole += float(entr(share) + entr(1 - share))
        curvature = float(problem.weights @ curvatures)
        information = min(information, size * curvature / len(fit.coefficients))
    return left < _NEARLY_SEPARABLE * whole and information < _AMPLE_INFORMATION


def _eased(
    features: Vector, problems: list[Problem], fits: list[RidgeFit], size: float
) -> list[RidgeFit]:
    """Lower the penalties while the leave-one-out loss falls by more than its standard error."""
    weights, losses = problems[0].weights, _left_out(features, problems, fits, size)
    for _ in range(_MAX_EASINGS):
        starts = (attrs.evolve(fit, penalty=fit.penalty / _EASING) for fit in fits)
        pairs = zip(problems, starts, strict=True)
        eased = [_logistic(features, problem, size, start) for problem, start in pairs]
        lower = _left_out(features, problems, eased, size)
        gain = float(weights @ (gains := losses - lower))
        if not gain > math.sqrt(weights @ (gains - gain) ** 2 / size):
            break
        fits, losses = eased, lower
    return fits


def _left_out(
    features: Vector, problems: list[Problem], fits: list[RidgeFit], size: float
) -> Vector:
    """Each row's loss after one Newton step away from it."""
    margins = []
    for problem, fit in zip(problems, fits, strict=True):
        z = problem.signs * fit.scores
        _, slopes, curvatures = Logistic().derivatives(z)
        # In a table of counts, one observation leaves and not the whole row.
        own = 1 / size if size > _COUNTED * effective_size(problem.weights) else problem.weights
        reach = own * _approximation(features, problem, fit.scores).variances(features, fit.penalty)
        margins.append(z + slopes * reach / np.maximum(1 - curvatures * reach, _LEAST_REST))
    return np.asarray(Logistic().value(np.array(margins)).sum(axis=0))


class _RidgePath:
    """Weighted least squares at every ridge penalty. `pulls` are the weights times the target."""

    def __init__(self, features: Vector, weights: Vector, pulls: Vector, centred: bool) -> None:
        self.mass, self._centred = float(weights.sum()), centred
        self.mean = centred * float(pulls.sum()) / self.mass
        self._centre = centred * (weights @ features) / self.mass
        spread = gram(features, weights) - self.mass * np.outer(self._centre, self._centre)
        sizes, axes = np.linalg.eigh(spread)
        kept = sizes > max(CLOSE * sizes[-1], 0.0)
        self._sizes, self._axes = sizes[kept], axes[:, kept]
        self._pulls = (pulls @ features - self.mass * self.mean * self._centre) @ self._axes

    def coefficients(self, penalty: float) -> Vector:
        return np.asarray(self._axes @ (self._pulls / (self._sizes + penalty)))

    def variances(self, features: Vector, penalty: float) -> Vector:
        """Return xᵀH⁻¹x for each row x, where H is the penalised curvature."""
        spread = np.square((features - self._centre) @ self._axes) @ (1 / (self._sizes + penalty))
        return np.asarray(spread + self._centred / self.mass)

    def intercept(self, coefficients: Vector) -> float:
        return self.mean - float(self._centre @ coefficients)

    def likeliest(self, size: float, total: float | None = None) -> float:
        """`total` is the target's variance. Without it, the weights are the rows' precisions."""
        if not len(self._sizes) or (total is not None and total <= 0):
            return 0.0
        penalties = _PENALTIES * self._sizes.mean() / size
        inverses = 1 / (self._sizes + penalties[:, None])
        explained = inverses @ self._pulls**2
        fit = size * explained
        if total is not None:
            fit = -(size - 1) * np.log(np.maximum(total - explained, ROUNDING * total))
        # A prior on the degrees of freedom keeps the penalty finite.
        prior = np.log(inverses @ self._sizes)
        best = np.argmax(fit + np.log(penalties[:, None] * inverses).sum(axis=1) + prior)
        return float(penalties[best])
