"""The multinomial logistic loss, for a cost that is a norm to the power 1.

The loss rises at most as fast as the largest dual norm of the difference between two classes'
coefficients, and far enough away it does rise that fast. So λ bounds every such norm, and each row
takes the label whose loss, less λ times its price, is highest.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.special import log_softmax

from wdro_core.errors import InputError
from wdro_core.estimators._engine._adversary import Attack, split_cost, steepest_direction
from wdro_core.estimators._engine._algebra import NewtonMatrix
from wdro_core.estimators._engine._cones import Cone, Inequalities, SecondOrder
from wdro_core.estimators._engine._design import DesignMatrix
from wdro_core.estimators._engine._interior import ConeProgram, minimise
from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.estimators._engine._rows import Partials, RowState, ScenarioRows, Scenarios
from wdro_core.estimators._engine._solve import MAX_DENSE_UNKNOWNS, SEPARABLE, RobustFit, row_space
from wdro_core.estimators._engine._tolerances import certified
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import gram

MAX_JOINT_CLASSES = 100  # each pair of classes is a constraint


def _labels(problems: Sequence[Problem]) -> Codes:
    return np.asarray(np.argmin([problem.signs for problem in problems], axis=0))


class _SoftmaxRows(ScenarioRows):
    """A scenario is a row with one label. x starts with the coefficients of classes 1, 2, …

    Class 0's scores are held at 0. A state's `partials.zz` holds each row's probabilities.
    """

    def __init__(self, problem: Problem, labels: Codes, classes: int, ball: Ball) -> None:
        changes = np.arange(classes if ball.rho and ball.label_cost else 1)
        rows = np.tile(np.arange(len(labels)), len(changes))
        prices = np.where(np.repeat(changes, len(labels)), ball.label_cost or 0.0, 0.0)
        linear = -prices[None, :][: int(ball.rho > 0)]
        scenarios = Scenarios(rows, np.ones(len(rows)), np.zeros(len(rows)), linear)
        super().__init__(DesignMatrix(problem), problem.weights, self._losses, scenarios)
        self._classes = classes
        self._places = rows, ((labels + changes[:, None]) % classes).ravel()

    def _scores(self, x: Vector) -> Vector:
        coefficients = x[: (self._classes - 1) * self._base].reshape(-1, self._base)
        return np.asarray(self.design.matrix @ np.vstack([np.zeros(self._base), coefficients]).T)

    def _arguments(self, x: Vector) -> Vector:
        return self._scores(x)

    def _losses(self, scores: Vector, scalars: Vector, mu: float) -> Partials:
        logs = log_softmax(scores, axis=1)
        return Partials(-logs[self._places], 1.0, np.exp(logs))

    def _by_label(self, values: Vector) -> Vector:
        table = np.zeros((self._count, self._classes))
        table[self._places] = values
        return table

    def _pulled_back(self, slopes: Vector) -> Vector:
        return np.asarray(slopes[:, 1:].T @ self.design.matrix).ravel()

    def change(self, state: RowState, step: Vector) -> Vector:
        scores = self._scores(step)
        mean = self.spread(np.einsum("ik,ik->i", np.asarray(state.partials.zz), scores))
        return np.asarray(mean - scores[self._places] + self._scalars(step) @ state.scalar_slopes)

    def gradient(self, state: RowState, chances: Vector, width: int) -> Vector:
        mass, result = self.scenario_weights * chances, np.zeros(width)
        slopes = self.total(mass)[:, None] * np.asarray(state.partials.zz) - self._by_label(mass)
        result[: (self._classes - 1) * self._base] = self._pulled_back(slopes)
        result[width - len(state.scalar_slopes) :] = state.scalar_slopes @ mass
        return result

    def add_curvature(
        self, hessian: NewtonMatrix, state: RowState, chances: Vector, width: int
    ) -> None:
        # Both the loss's curvature and the spread over a row's labels are multinomial covariances.
        # As sums over pairs of classes they suffer no cancellation.
        probabilities = np.asarray(state.partials.zz)
        stiffness = self.scenario_weights * chances / state.slack
        stiff, total = self._by_label(stiffness), self.total(stiffness)
        for pair in combinations(range(self._classes), 2):
            weights = self.weights * probabilities[:, pair].prod(axis=1)
            block = gram(self.design.matrix, weights + stiff[:, pair].prod(axis=1) / total)
            spans = [slice((k - 1) * self._base, k * self._base) for k in pair if k]
            for span in spans:
                hessian.add(block, span, span)
            if len(spans) == 2:
                hessian.add_both_ways(-block, *spans)
        if self.alternatives:
            (prices,) = state.scalar_slopes
            centred = prices - self.spread(self.total(stiffness * prices) / total)
            cross = -self._pulled_back(self._by_label(stiffness * centred))
            lam = slice(width - 1, width)
            hessian.add_both_ways(cross[None, :], lam, slice(len(cross)))
            hessian.add(np.array([[stiffness @ centred**2]]), lam, lam)


def _program(problem: Problem, labels: Codes, classes: int, ball: Ball) -> ConeProgram:
    """The unknowns are the coefficients, for the ∞ norm the sizes of their differences, then λ."""
    columns, movable = len(problem.metric) + 1, np.flatnonzero(problem.metric)
    metric, pairs = problem.metric[movable], list(combinations(range(classes), 2))
    count = (classes - 1) * columns
    auxiliaries = len(pairs) * len(movable) if ball.rho and ball.p == np.inf else 0
    unknowns = count + auxiliaries
    if classes > MAX_JOINT_CLASSES or unknowns > MAX_DENSE_UNKNOWNS:
        raise InputError(
            f"The multinomial model has {classes:,} classes and {unknowns:,} unknowns; the "
            f"limits are {MAX_JOINT_CLASSES} and {MAX_DENSE_UNKNOWNS:,}. Merge rare classes or "
            'levels, or fit each class against the rest with multi_class="ovr".'
        )
    rows, lam = _SoftmaxRows(problem, labels, classes, ball), unknowns
    if not ball.rho:
        return ConeProgram(np.zeros(count), [], rows, np.zeros(count), np.zeros(count), floor=0.0)
    start, linear = np.zeros((2, lam + 1))
    start[lam], linear[lam] = 1 / (1 + ball.rho), ball.rho
    start[count:lam] = start[lam] / (len(movable) + 1)
    cones: list[Cone] = []
    inequalities = Inequalities()
    inequalities.add((lam, 1))
    for at, pair in enumerate(pairs if len(movable) else []):
        first, second = ((k - 1) * columns + movable if k else 0 * movable - 1 for k in pair)
        if ball.p == 2:
            matrix = np.diag(np.r_[1.0, metric])
            matrix = np.hstack([matrix, -matrix[:, 1:]]) if pair[0] else matrix
            cones.append(SecondOrder(np.r_[lam, second, first[first >= 0]], matrix))
            continue
        sizes = count + at * len(movable) + np.arange(len(movable))
        for sign in (metric, -metric):
            inequalities.add((sizes if auxiliaries else lam, 1), (first, sign), (second, -sign))
        if auxiliaries:
            inequalities.add((lam, 1), *((size, -1) for size in sizes))
    cones.append(inequalities.cone(len(start)))
    return ConeProgram(linear, cones, rows, start, np.zeros(len(start)), floor=0.0)


def solve_multinomial(
    problems: Sequence[Problem], ball: Ball, previous: RobustFit | None = None
) -> list[RobustFit]:
    """Solve jointly the problems of each class against the rest, which have only numeric columns.

    Each class's solution has its own coefficients, and an equal part of the risk and the gap.
    """
    labels, classes = _labels(problems), len(problems)
    reduced, basis = row_space(problems[0], ball)
    optimum = minimise(_program(reduced, labels, classes, ball), previous and previous.warm)
    table = optimum.x[: (classes - 1) * (len(reduced.metric) + 1)].reshape(classes - 1, -1)
    table = np.vstack([np.zeros(table.shape[1]), table])
    models = [
        LinearScore(row[:-1] if basis is None else basis @ row[:-1], np.zeros(0), float(row[-1]))
        for row in table - table.mean(axis=0)
    ]
    if not ball.rho and (_scores(problems[0], models).argmax(axis=1) == labels).all():
        raise InputError(SEPARABLE)
    attacks = attack_multinomial(problems, ball, models)
    gap = certified(classes * attacks[0].risk, optimum.lower_bound) / classes
    steps = [optimum.steps] + [0] * (classes - 1)
    return [
        RobustFit(model, part, gap, taken, optimum.waypoint)
        for model, part, taken in zip(models, attacks, steps, strict=True)
    ]


def _scores(problem: Problem, models: Sequence[LinearScore]) -> Vector:
    slopes = np.column_stack([model.numeric for model in models])
    return np.asarray(problem.numeric @ slopes + [model.intercept for model in models])


def attack_multinomial(
    problems: Sequence[Problem], ball: Ball, models: Sequence[LinearScore]
) -> list[Attack]:
    """Return the joint worst case once for each class, with an equal part of its risk and λ."""
    problem, labels, count = problems[0], _labels(problems), len(models)
    weights, losses = problem.weights, -log_softmax(_scores(problem, models), axis=1)
    own, flips = losses[np.arange(len(labels)), labels], np.zeros(len(labels))
    if not ball.rho:
        still = np.zeros(len(problem.metric))
        risk = float(weights @ own) / count
        return [Attack.numeric(problem, risk, math.inf, flips, still, still)] * count
    pairs = list(combinations(range(count), 2))
    slopes = (problem.shortest(models[j].numeric - models[k].numeric, ball.p) for j, k in pairs)
    differences = dict(zip(pairs, slopes, strict=True))
    pair = max(differences, key=lambda pair: problem.steepness(differences[pair], ball))
    lam, price, harms = problem.steepness(differences[pair], ball), 0.0, np.zeros(len(labels))
    if ball.label_cost:
        # The budget buys the most harmful changes of label, while they beat a numeric move.
        price, harms = ball.label_cost, losses.max(axis=1) - own
        order = np.argsort(-harms)
        order = order[(harms[order] > lam * price) & (weights[order] > 0)]
        left = ball.rho / price - (np.cumsum(weights[order]) - weights[order])
        flips[order] = np.clip(left / weights[order], 0, 1)
        if (unbought := order[flips[order] < 1]).size:
            lam = float(harms[unbought[0]]) / price
    risk = lam * ball.rho + float(weights @ (own + np.maximum(harms - lam * price, 0)))
    on_labels = price * float(weights @ flips)
    rest = max(ball.rho - on_labels, 0.0) if lam else 0.0
    # What is left goes on the rows of the steepest pair of classes, or else on all.
    moved = np.isin(labels, pair) | (not np.isin(labels, pair).any())
    direction = steepest_direction(problem, ball, differences[pair])
    costs = price * flips + moved * (rest / float(weights @ moved))
    numeric = rest * direction, rest * split_cost(problem, differences[pair], direction)
    none = np.zeros(0)
    return [
        Attack(risk / count, lam / count, costs, flips, *numeric, none, none, on_labels)
    ] * count
