"""The radius that `rho="auto"` picks.

A radius cancels any gradient of the loss smaller than itself. In the Euclidean norm the fits at all
radii are those of ridge regression, so the radius is that of the ridge penalty with the highest
marginal likelihood. Elsewhere, at the model with no features, let `signal` be the
gradient's size and `noise` that of its standard errors. The radius noise² / signal shrinks the
coefficients by the James-Stein factor 1 − (noise / signal)².
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import pdist

from wdro_core.estimators._engine import CLOSE, Problem
from wdro_core.estimators._ridge import RidgeFit, ridge_fits
from wdro_core.estimators._settings import Settings
from wdro_core.estimators._task import Sample, Task
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import gram

_MAX_REGRESSED = 2000  # columns or rows, whichever are fewer: the work grows with their cube
# In a table of counts, most combinations of features have a row for most values of y.
_FILLED_CELLS = 0.6
_ROWS_PER_TABULATED_PATTERN = 1.5
_MAX_SMALLEST_COUNT = 1000
_MAX_COUNT_RATIO = 1e9  # beyond it, any weights look like whole numbers
_RIDGE = 0.1  # times columns / rows, so that noise in a flat direction is not taken for signal


def auto_radius(task: Task, reference_slopes: Callable[[Problem], Vector]) -> float:
    size, first, settings = observations(task.sample), task.problems[0], task.settings
    euclidean = settings.p == 2 and len(first.metric) and first.metric.all()
    regressed = not len(first.category_costs) and min(first.numeric.shape) <= _MAX_REGRESSED
    slopes = [reference_slopes(problem) for problem in task.problems]
    pairs = list(zip(task.problems, slopes, strict=True))
    if euclidean and regressed and not first.allocation and size > 2:
        fits = ridge_fits(_in_cost_units(first), task.problems, slopes, size)
        radii = np.array([_matching_radius(first, fit, settings.power) for fit in fits])
        models = np.array([fit.coefficients for fit in fits])
        radius = float(radii.mean())
        if task.joint and (steepest := pdist(models).max()):
            # The penalty that does as much work against these coefficients as the separate ones.
            radius = float(radii @ np.linalg.norm(models, axis=1) / steepest)
    else:
        radius = float(np.mean([_james_stein(*pair, size, settings) for pair in pairs]))
    return radius if radius > CLOSE else 1 / math.sqrt(size)


def _in_cost_units(problem: Problem) -> Vector:
    """The columns, or if the rows are fewer, columns with the same products between rows."""
    features = problem.numeric if (problem.metric == 1).all() else problem.numeric / problem.metric
    rows, columns = features.shape
    return features if columns <= rows else np.asarray(np.linalg.qr(features.T, mode="r")).T


def _matching_radius(problem: Problem, fit: RidgeFit, power: int) -> float:
    if power == 2:
        return fit.pull / (math.sqrt(problem.weights @ fit.slopes**2) or 1.0)
    return fit.pull / min(problem.loss.lipschitz, 1.0)


def _james_stein(problem: Problem, slopes: Vector, size: float, settings: Settings) -> float:
    """Return the radius, given each row's slope of the loss at a reference model."""
    p, power = settings.p, settings.power
    weights, movable = problem.weights, problem.metric > 0
    steepest = problem.loss.lipschitz
    if power == 2 or problem.loss.degree == 2:
        steepest = math.sqrt(weights @ slopes**2) or 1.0
    first, second = weights * slopes / steepest, weights * (slopes / steepest) ** 2 / size
    errors = np.sqrt(np.einsum("i,ij,ij->j", second, problem.numeric, problem.numeric))
    if p == np.inf:
        errors *= math.sqrt(2 * math.log(2 * max(len(errors), 1)))  # the largest of so many

    def length(values: Vector) -> float:
        return float(np.linalg.norm(np.append(values[movable] / problem.metric[movable], 0.0), p))

    gradient = first @ problem.numeric
    noise, signal = length(errors), length(gradient)
    if not problem.allocation and 1 < len(gradient) < min(size, _MAX_REGRESSED):
        # Columns that nearly cancel, like age and age², need coefficients far above their slopes.
        ridge = _RIDGE * len(gradient) / size * np.eye(len(gradient))
        coefficients = np.linalg.solve(gram(problem.numeric, weights) + ridge, gradient)
        signal = max(signal, length(coefficients))
    if len(problem.movable):
        # Moving a share of the rows between two levels changes the gradient of both.
        costs = np.where(np.isfinite(problem.category_costs), problem.category_costs, 0.0)
        prices = np.minimum(costs, 1.0)[problem.column_of] / 2
        noise += float(prices @ np.sqrt(second @ problem.one_hot))
        signal += float(prices @ np.abs(first @ problem.one_hot))
    return noise * noise / signal if signal > noise and not problem.allocation else noise


def observations(sample: Sample) -> float:
    """The effective sample size or, for a table of counts, the least total that they can have."""
    ratios = sample.weights / sample.weights.min()
    if ratios.max() == 1 or ratios.max() > _MAX_COUNT_RATIO or not _is_tabulated(sample):
        return sample.size
    for smallest in range(1, _MAX_SMALLEST_COUNT + 1):
        counts = smallest * ratios
        if np.allclose(counts, np.round(counts), rtol=CLOSE, atol=0):
            return float(np.round(counts).sum())
    return sample.size


def _is_tabulated(sample: Sample) -> bool:
    """Whether the features repeat with different values of y, but never with the same."""
    random, features = np.random.default_rng(0), sample.features
    parts = features.numeric.T, features.codes.T
    fingerprints = sum(random.random() * column for part in parts for column in part)
    patterns = np.unique(fingerprints, return_inverse=True)[1]
    rows, distinct = len(patterns), patterns.max() + 1
    if rows < _ROWS_PER_TABULATED_PATTERN * distinct:
        return False
    values = np.unique(sample.target, return_inverse=True)[1]
    filled = rows >= _FILLED_CELLS * distinct * (values.max() + 1)
    return bool(filled and len(np.unique(patterns + distinct * values)) == rows)
