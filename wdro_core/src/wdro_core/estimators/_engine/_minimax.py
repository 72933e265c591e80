"""Minimises the worst mean loss over a divergence's weights.

Newton's method follows the minimum of a smoothed worst case as the smoothing falls. The weights
that it ends with lie in the ball, so the best plain fit under them bounds the optimum from below.
It needs the loss's `derivatives`, and the divergence's `smoothed`.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain

import attrs
import numpy as np
from scipy import sparse
from scipy.special import log_softmax

from wdro_core.convex import DivergenceBall, SmoothedWorst
from wdro_core.errors import ConvergenceError, InputError
from wdro_core.estimators._engine._algebra import NewtonMatrix
from wdro_core.estimators._engine._design import DesignMatrix
from wdro_core.estimators._engine._multinomial import solve_multinomial
from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.estimators._engine._solve import SEPARABLE, check_size, solve
from wdro_core.estimators._engine._steepness import Steepness
from wdro_core.estimators._engine._threshold import settle
from wdro_core.estimators._engine._tolerances import ACCEPTED_GAP, ROUNDING, risk_scale
from wdro_core.numerics import Vector

_SMOOTHINGS = 0.3 * 0.2 ** np.arange(14)
_MAX_STEPS = 150  # at one smoothing; about four are usual
_ROUGHLY = 0.05  # of the smoothing's own error: nearer than this, a centre is no better a start
_CLOSELY = 1e-7  # a step that promises less leaves the coefficients about six digits
_LEAST_SCALE = 1e-4  # of the smoothing, where the plain fit is nearly perfect
_NEAR = 2.5  # times √(rows · coefficients): the rows that noise in a fit moves across a threshold
_SETTLING_ROUNDS, _SHARPENING_STEPS, _WIDER_BOUNDS = 4, 3, 4
_RIDGE = 1e-15  # of the largest curvature, for columns that repeat others
_SUFFICIENT_DECREASE, _SHORTEST_CUT = 0.1, 0.1  # strict, as a step across a corner gains little
_LONGEST_STEP = 10.0  # in standardised coefficients, where a corner leaves almost no curvature


@attrs.frozen(eq=False)
class Saddle:
    """A model, with one set of coefficients for each problem, and a bound on the optimum."""

    models: list[LinearScore]
    lower_bound: float
    steps: int


@attrs.frozen(eq=False)
class _Iterate:
    """`slopes` are the losses' in each score. `curvatures` is None for the multinomial loss."""

    coef: Vector
    objective: float
    worst: SmoothedWorst
    means: Vector
    slopes: Vector
    curvatures: Vector | None
    smoothing: float


def row_losses(problems: Sequence[Problem], models: Sequence[LinearScore]) -> Vector:
    """Return each row's loss: the multinomial one, if there is a problem for each class."""
    if len(problems) == 1:
        return problems[0].loss.value(problems[0].z(models[0]))
    scores = np.array([of.signs * of.z(model) for of, model in zip(problems, models, strict=True)])
    chosen = np.array([problem.signs < 0 for problem in problems])
    return np.asarray(-(log_softmax(scores, axis=0) * chosen).sum(axis=0))


def under_weights(problem: Problem, weights: Vector) -> Problem:
    """Return the problem with other weights, which are kept above 0 for the solver's logarithms."""
    return attrs.evolve(problem, weights=np.maximum(weights, ROUNDING * problem.weights))


class Minimax:
    """One problem, or one for each class of a multinomial model, against a ball of weights.

    Rows may also move in their numeric columns, where that adds a Euclidean norm to the risk.
    """

    def __init__(self, problems: Sequence[Problem], ball: Ball, shares: DivergenceBall) -> None:
        self._problems, self._problem, self._ball = problems, problems[0], ball
        self._shares, self._steps, self._steepness = shares, 0, 0.0
        problem = problems[0]
        check_size(problem)
        self._design = DesignMatrix(problem)
        self._chosen = np.array([each.signs < 0 for each in problems])
        self._norm = Steepness(problem.metric, len(problems))
        self._rooted = bool(ball.rho) and problem.loss.degree == 2
        self._price = ball.rho and ball.rho * (1.0 if self._rooted else problem.loss.lipschitz)

    def solve(self) -> Saddle:
        """Return a model whose risk is within the accepted gap of the bound."""
        coef, scale = self._start()
        gap, error, last = math.inf, float(_SMOOTHINGS[0]), coef
        bound, wider = -math.inf, deque[_Iterate](maxlen=_WIDER_BOUNDS)
        for number, smoothing in enumerate(scale * _SMOOTHINGS):
            if (number > 1 or scale < 1) and (saddle := self._settled(coef)):
                return saddle
            starts = [coef, coef + (coef - last) * _SMOOTHINGS[1] / _SMOOTHINGS[0]]
            tried = (self._at(start, smoothing) for start in starts[: 1 + (number > 1)])
            point = min(tried, key=lambda point: point.objective)
            point, decrease = self._centred(point, _ROUGHLY * min(error, smoothing) / 25)
            last, coef = coef, point.coef
            losses = row_losses(self._problems, self._models(coef))
            mean = self._with_moves(float(point.worst.shares @ self._shares.means(losses)), coef, 0)
            error, accepted = point.objective - mean, ACCEPTED_GAP * risk_scale(mean)
            if error > accepted / 4:
                wider.appendleft(point)
                continue
            if decrease > (tolerance := _CLOSELY * (smoothing / _SMOOTHINGS[0] / scale)):
                point, _ = self._centred(point, tolerance)
            coef, risk = point.coef, point.objective ** (1 + self._rooted)
            # Any weights give a bound, and rounding spoils those of a wider smoothing less.
            for each in chain([point], map(self._sharpened, [point, *wider])):
                bound = max(bound, self._lower_bound(each))
                if abs(gap := risk - bound) <= ACCEPTED_GAP * risk_scale(risk):
                    return Saddle(self._models(coef), bound, self._steps)
            wider.clear()
        raise ConvergenceError(
            f"The fitted model's worst-case risk is {gap:.2g} from the bound on the optimum. Look "
            "for columns of extreme values."
        )

    def risk(self, mean: float, models: list[LinearScore]) -> float:
        """Add the rows' moves to a model's mean loss under some weights."""
        coef = np.array([model.numeric for model in models])
        return self._with_moves(mean, coef, 0.0) ** (1 + self._rooted)

    def _start(self) -> tuple[Vector, float]:
        """Return first coefficients, the plain fit for squares, and the size of their losses."""
        problem, matrix = self._problem, self._design.matrix
        if problem.loss.degree != 2 or self._price:
            return np.zeros((len(self._problems), matrix.shape[1])), 1.0
        pulls = (problem.weights * problem.signs * problem.offsets) @ matrix
        coef = -_solver(self._gram(problem.weights))(pulls)
        error = float(problem.weights @ problem.offsets**2 + pulls @ coef)
        return coef[None], min(max(error, _LEAST_SCALE), 1 - _LEAST_SCALE)

    def _settled(self, start: Vector) -> Saddle | None:
        """Under a box on the rows' weights, try to finish on those near its threshold."""
        problem, matrix, box = self._problem, self._design.matrix, self._shares.box
        smooth = len(start) == 1 and not (self._price or problem.loss.piecewise)
        if box is None or self._shares.codes is not None or not smooth or sparse.issparse(matrix):
            return None
        coef, gap, count = start[0], math.inf, _NEAR * math.sqrt(matrix.size)
        for _ in range(_SETTLING_ROUNDS):
            if not (found := settle(problem, matrix, box, coef, int(count), ACCEPTED_GAP / 100)):
                break
            coef, weights, steps = found
            self._steps += steps
            losses, slopes, curvatures = self._losses((matrix @ coef)[None], 0.0)
            worst = SmoothedWorst(self._shares.risk(losses), weights, weights, at_radius=False)
            point = _Iterate(coef[None], worst.bound, worst, losses, slopes, curvatures, 0.0)
            bound = self._lower_bound(point)
            if abs(worst.bound - bound) <= ACCEPTED_GAP * risk_scale(worst.bound) / 4:
                return Saddle(self._models(point.coef), bound, self._steps)
            if not worst.bound - bound < gap / 10:
                break
            gap, count = worst.bound - bound, max(count / 2, 4 * len(coef))
        return None

    def _models(self, coef: Vector) -> list[LinearScore]:
        count, effects = len(self._problem.metric), np.zeros((len(coef), self._problem.starts[-1]))
        effects[:, self._problem.free_levels] = coef[:, count + 1 :]
        if len(coef) > 1:  # only differences between the classes matter
            coef, effects = coef - coef.mean(axis=0), effects - effects.mean(axis=0)
        return [
            LinearScore(own[:count], levels, float(own[count]))
            for own, levels in zip(coef, effects, strict=True)
        ]

    def _with_moves(self, risk: float, coef: Vector, smoothing: float) -> float:
        norm = self._price and self._norm.value(coef, smoothing)
        return (math.sqrt(risk) if self._rooted else risk) + self._price * norm

    def _losses(self, scores: Vector, smoothing: float) -> tuple[Vector, Vector, Vector | None]:
        if len(scores) > 1:
            logs = log_softmax(scores, axis=0)
            return -(logs * self._chosen).sum(axis=0), np.exp(logs) - self._chosen, None
        loss, signs = self._problem.loss, self._problem.signs
        value, slope, curvature = loss.derivatives(
            signs * scores[0] + self._problem.offsets, smoothing
        )
        return value, (signs * slope)[None], curvature

    def _at(self, coef: Vector, smoothing: float) -> _Iterate:
        losses, slopes, curvatures = self._losses((self._design.matrix @ coef.T).T, smoothing)
        means = self._shares.means(losses)
        worst = self._shares.smoothed(means, smoothing, self._steepness)
        self._steepness = worst.steepness
        objective = self._with_moves(worst.bound, coef, smoothing)
        return _Iterate(coef, objective, worst, means, slopes, curvatures, smoothing)

    def _centred(self, point: _Iterate, tolerance: float) -> tuple[_Iterate, float]:
        """Also return the decrease that the last step promised."""
        for _ in range(_MAX_STEPS):
            gradient, hessian = self._derivatives(point)
            step = -_solver(hessian)(gradient)
            decrease, self._steps = -float(gradient @ step), self._steps + 1
            if decrease <= ROUNDING:
                break
            step, length = step.reshape(point.coef.shape), min(1.0, _LONGEST_STEP / abs(step).max())
            while length * decrease > ROUNDING:
                trial = self._at(point.coef + length * step, point.smoothing)
                rise = trial.objective - point.objective
                if rise <= -_SUFFICIENT_DECREASE * length * decrease:
                    break
                # The minimum of the parabola through what is known, within reason.
                length *= max(_SHORTEST_CUT, length * decrease / (2 * (rise + length * decrease)))
            else:
                break
            point = trial
            if decrease <= tolerance:
                break
        return point, decrease

    def _sharpened(self, point: _Iterate) -> _Iterate:
        """Take steps too small for the objective to show, which at a corner move the weights."""
        for _ in range(_SHARPENING_STEPS):
            gradient, hessian = self._derivatives(point)
            step = _solver(hessian)(gradient).reshape(point.coef.shape)
            trial, self._steps = self._at(point.coef - step, point.smoothing), self._steps + 1
            if not trial.objective <= point.objective + ROUNDING:
                break
            point = trial
        return point

    def _gradient(self, point: _Iterate, row_weights: Vector) -> Vector:
        return np.ravel((point.slopes * row_weights) @ self._design.matrix)

    def _gram(self, weights: Vector) -> Vector:
        if weights.min() < 0:
            return self._gram(weights.clip(0)) - self._gram((-weights).clip(0))
        product = self._design.gram(weights)
        return np.asarray(product.toarray() if sparse.issparse(product) else product)

    def _curvature(self, point: _Iterate, weights: Vector, outer: Vector | float) -> Vector:
        """Sum the rows' Hessians under `weights`, and their gradients' squares under `outer`."""
        slopes = point.slopes
        if point.curvatures is not None:
            return self._gram(weights * point.curvatures + outer * slopes[0] ** 2)
        chances, classes = slopes + self._chosen, range(len(slopes))
        blocks = {
            (k, j): self._gram(
                weights * chances[k] * ((k == j) - chances[j]) + outer * slopes[k] * slopes[j]
            )
            for k in classes
            for j in range(k + 1)
        }
        return np.block([[blocks[max(k, j), min(k, j)] for j in classes] for k in classes])

    def _derivatives(self, point: _Iterate) -> tuple[Vector, Vector]:
        shares, slopes = self._shares, point.worst.slopes
        weights = shares.row_weights(point.worst.shares)
        gradient = self._gradient(point, weights)
        hessian = self._curvature(point, weights, slopes if shares.codes is None else 0.0)
        if shares.codes is not None:
            places = shares.codes, np.arange(len(weights))
            sums = (sparse.csr_array((own * shares.within, places)) for own in point.slopes)
            of_groups = [sparse.csr_array(each @ self._design.matrix) for each in sums]
            stacked = shares.of_units(sparse.hstack(of_groups).toarray())
            hessian += (stacked.T * slopes) @ stacked
        if slopes.any():  # the shares keep their sum, and at the radius their divergence too
            centred = point.means - slopes @ point.means / slopes.sum()
            for kept in (np.ones(len(slopes)), centred)[: 1 + point.worst.at_radius]:
                pull = self._gradient(point, shares.row_weights(slopes * kept))
                hessian -= np.outer(pull, pull) / (slopes @ kept**2 or math.inf)
        if self._rooted:
            root = math.sqrt(point.worst.bound) or ROUNDING
            gradient = gradient / (2 * root)
            hessian = hessian / (2 * root) - np.outer(gradient, gradient) / root
        if self._price:
            slope, curvature = self._norm.derivatives(point.coef, point.smoothing)
            gradient, hessian = gradient + self._price * slope, hessian + self._price * curvature
        return gradient, hessian

    def _lower_bound(self, point: _Iterate) -> float:
        """Bound the best risk under the iterate's own weights."""
        problem, weights = self._problem, self._shares.row_weights(point.worst.shares)
        if self._price or problem.loss.piecewise:
            weighted = [under_weights(each, weights) for each in self._problems]
            if len(weighted) > 1:
                parts = solve_multinomial(weighted, self._ball)
            else:
                parts = [solve(weighted[0], self._ball)]
            return sum(part.attack.risk - part.gap for part in parts)
        # Every row's own class then has a chance above a half.
        if not problem.loss.attains_minimum and np.abs(point.slopes).max() < 0.5:
            raise InputError(SEPARABLE)
        gradient = self._gradient(point, weights)
        decrease = float(gradient @ _solver(self._curvature(point, weights, 0.0))(gradient))
        return float(point.worst.shares @ point.means) - decrease


def _solver(hessian: Vector) -> Callable[[Vector], Vector]:
    ridge = _RIDGE * max(float(hessian.diagonal().max()), 100.0)
    curvature = NewtonMatrix(np.full(len(hessian), ridge), mostly_zero=False)
    curvature.add(hessian)
    return curvature.factorise()
