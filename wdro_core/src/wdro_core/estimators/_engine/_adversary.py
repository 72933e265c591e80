"""The worst case against a fixed model, with no smoothing unless ε asks for it.

Every λ gives an upper bound on the risk, so the value found here is one whatever the solver did.
The best λ is a search in one dimension. A squared cost needs the loss's `under_squared_cost`, and
smoothing its `sinkhorn`.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import attrs
import numpy as np
from scipy.optimize import brentq

from wdro_core.estimators._engine._categories import branches, scan
from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.estimators._engine._quadrature import SinkhornLoss
from wdro_core.estimators._engine._tolerances import CLOSE, TINY
from wdro_core.numerics import Codes, Vector

_BRACKET = 1e-4  # relative: the solver's own λ is usually this near the best
_DESCENT = 1e3  # bisection in log λ needs a lower end, which is this far down where that is 0
# Relative differences below these come from the solver's tolerance, and from rounding.
_TIED_COEFFICIENTS, _TIED_SLOPES = 1e-6, 1e-9


@attrs.frozen(eq=False)
class Attack:
    """What the worst case does, on average over its mixture of moves.

    Attributes:
        row_costs: The price paid for each row.
        label_changes: Each row's chance of a new label, or the size of its target's change.
        numeric_moves: Each numeric column's mean absolute change, in the cost's units.
        numeric_costs: The mean cost spent on each numeric column.
        category_changes: The share of the weight that changes level in each categorical column.
        category_costs: The mean cost spent on each categorical column.
        label_cost: The mean cost spent on the labels.
    """

    risk: float
    lam: float
    row_costs: Vector
    label_changes: Vector
    numeric_moves: Vector
    numeric_costs: Vector
    category_changes: Vector
    category_costs: Vector
    label_cost: float = 0.0

    @staticmethod
    def numeric(
        problem: Problem, risk: float, lam: float, row_costs: Vector, moves: Vector, costs: Vector
    ) -> "Attack":
        """An attack that changes no label and no category."""
        none = np.zeros(len(problem.category_costs))
        return Attack(risk, lam, row_costs, np.zeros(len(row_costs)), moves, costs, none, none)


@attrs.frozen(eq=False)
class _BestResponse:
    """The adversary's best moves at one λ: a bound on the risk, and the bound's slope in λ."""

    lam: float
    bound: float
    slope: float
    row_costs: Vector
    choices: Codes
    distances: Vector


def attack(
    problem: Problem, ball: Ball, coefficients: LinearScore, guess: float | None = None
) -> Attack:
    """Find the worst case; `guess` is a λ that may be near the best."""
    if ball.rho == 0:
        rows, columns = np.zeros(len(problem.weights)), np.zeros(len(problem.metric))
        risk = problem.empirical_risk(coefficients)
        return Attack.numeric(problem, risk, math.inf, rows, columns, columns)
    if ball.epsilon:
        found = _smoothed(problem, ball, coefficients, guess)
    elif problem.room is not None:
        found = _floored(problem, ball, coefficients, problem.room, guess)
    else:
        found = _Adversary(problem, ball, coefficients).attack(guess)
    return attrs.evolve(found, risk=found.risk + problem.fixed_loss(coefficients))


def _best_lam(
    reply: Callable[[float], _BestResponse], least: float, guess: float | None
) -> list[tuple[float, _BestResponse]]:
    """Minimise the convex bound. Return one or two replies, with chances that spend the budget."""
    low = reply(least)
    if low.slope >= 0:
        return [(1.0, low)]
    centre = guess if guess and guess > least else 2 * least + 1
    if guess and (near := centre * (1 - _BRACKET)) > least and (found := reply(near)).slope < 0:
        low = found
    high = reply(centre * (1 + _BRACKET))
    while high.slope < 0:
        low, high = high, reply(4 * high.lam)
    for step in range(200):
        # The tangents cross below the minimum, which bounds the error.
        width = high.lam - low.lam
        back = (low.bound + low.slope * width - high.bound) / (low.slope - high.slope)
        best = min(low.bound, high.bound)
        if (back * high.slope <= high.bound - best + CLOSE * abs(best) and step) or width <= 0:
            break
        lam = (
            high.lam - back if step % 3 < 2 else math.sqrt(high.lam * (low.lam or width / _DESCENT))
        )
        middle = reply(min(max(lam, low.lam), high.lam))
        low, high = (middle, high) if middle.slope < 0 else (low, middle)
    chance = high.slope / (high.slope - low.slope)
    return [(chance, low), (1 - chance, high)]


def steepest_direction(problem: Problem, ball: Ball, numeric: Vector) -> Vector:
    """The sizes, column by column, of the unit move that changes the score most."""
    sizes = np.abs(problem.metric * numeric)
    if not sizes.any():
        return sizes
    if ball.p != 2:
        sizes = (
            sizes >= sizes.max() * (1 - _TIED_COEFFICIENTS) if ball.p == 1 else sizes > 0
        ).astype(float)
    return sizes / float(np.linalg.norm(sizes, ball.p))


def split_cost(problem: Problem, numeric: Vector, direction: Vector) -> Vector:
    """Each numeric column's share of a move's cost: its share of the change in the score."""
    effect = direction * np.abs(problem.metric * numeric)
    return effect / effect.sum() if effect.any() else effect


class _Adversary:
    """Holds every candidate change of label and categories, side by side for each row."""

    def __init__(self, problem: Problem, ball: Ball, coefficients: LinearScore) -> None:
        self.problem, self.ball, self.numeric = problem, ball, coefficients.numeric
        self.steepness = problem.steepness(coefficients.numeric, ball)
        loss = problem.loss
        if ball.power == 1:
            self.least = max(loss.lipschitz * self.steepness, problem.least_lam(ball))
        else:
            self.least = self.steepness**2 * (1 + CLOSE if loss.degree == 2 else TINY)
        least_ratio = self.least / loss.lipschitz
        z = problem.z(coefficients)[:, None]
        self.branches = branches(problem, ball)
        self.scans = [scan(problem, coefficients.effects, b, least_ratio) for b in self.branches]
        pairs = zip(self.branches, self.scans, strict=True)
        self.z = np.hstack([branch.flip * z + order.shift for branch, order in pairs])
        self.prices = np.hstack([order.price for order in self.scans])
        self.losses = loss.value(self.z)

    def _chosen(self, table: Vector, choices: Codes) -> Vector:
        return table[:, 0] if table.shape[1] == 1 else table[np.arange(len(table)), choices]

    def reply(self, lam: float) -> _BestResponse:
        loss, weights = self.problem.loss, self.problem.weights
        values, shifts = self.losses, None
        if self.ball.power == 2 and self.steepness:
            values, shifts = loss.under_squared_cost(self.z, self.steepness**2 / lam)
        values = values - lam * self.prices
        choices = values.argmax(axis=1)
        distances = np.zeros(len(weights))
        if shifts is not None:
            distances = np.abs(self._chosen(shifts, choices)) / self.steepness
        costs = self._chosen(self.prices, choices) + distances**2
        bound = lam * self.ball.budget + float(weights @ self._chosen(values, choices))
        slope = self.ball.budget - float(weights @ costs)
        return _BestResponse(lam, bound, slope, costs, choices, distances)

    def attack(self, guess: float | None) -> Attack:
        problem, ball, weights = self.problem, self.ball, self.problem.weights
        if problem.loss.degree == 2 and self.steepness and not len(problem.movable):
            error = math.sqrt(weights @ self.losses[:, 0])
            lam = max(self.steepness * (self.steepness + error / ball.rho), self.least)
            mixture = [(1.0, self.reply(lam))]
        else:
            mixture = _best_lam(self.reply, self.least, guess)
        best = min((reply for _, reply in mixture), key=lambda reply: reply.bound)
        costs, labels, distances = np.zeros((3, len(weights)))
        changes, numeric_cost = np.zeros(len(problem.category_costs)), 0.0
        for chance, reply in mixture:
            flipped, changed = self._discrete_moves(reply.choices)
            costs += chance * reply.row_costs
            labels += chance * flipped
            distances += chance * reply.distances
            changes += chance * changed
            numeric_cost += chance * float(weights @ reply.distances**2)
        if ball.power == 1 and len(mixture) == 1 and self.least:
            # What the discrete moves leave is spent where the loss is steepest.
            slopes = np.abs(problem.loss.slope(self._chosen(self.z, best.choices)))
            steepest = slopes >= slopes.max() * (1 - _TIED_SLOPES)
            rest = steepest * (best.slope / (weights @ steepest))
            costs += rest
            if ball.label_cost and self.least == problem.least_lam(ball):
                labels += rest / ball.label_cost
            else:
                distances, numeric_cost = rest, best.slope
        direction = steepest_direction(problem, ball, self.numeric)
        moves = direction * float(weights @ distances)
        split = split_cost(problem, self.numeric, direction)
        prices = np.where(changes > 0, problem.category_costs, 0.0)
        on_labels = float(weights @ labels) * (ball.label_cost or 0.0)
        moved = moves, numeric_cost * split, changes, changes * prices
        return Attack(best.bound, best.lam, costs, labels, *moved, on_labels)

    def _discrete_moves(self, choices: Codes) -> tuple[Vector, Vector]:
        weights = self.problem.weights
        flipped, changed = np.zeros(len(weights)), np.zeros(len(self.problem.category_costs))
        first = 0
        for branch, order in zip(self.branches, self.scans, strict=True):
            counts, first = choices - first, first + order.price.shape[1]
            taken = (counts >= 0) & (choices < first)
            flipped += taken * (branch.flip < 0)
            rows, places = np.nonzero(np.arange(order.columns.shape[1]) < (taken * counts)[:, None])
            changed += np.bincount(order.columns[rows, places], weights[rows], len(changed))
        return flipped, changed


def _floored(
    problem: Problem, ball: Ball, coefficients: LinearScore, room: Vector, guess: float | None
) -> Attack:
    """In the 1 norm each value either stays, or falls to its floor if that gains more than λ."""
    loss, weights = problem.loss, problem.weights
    slopes = np.array([loss.low, loss.high])
    gains = np.outer(slopes, problem.metric * coefficients.numeric)
    unmoved = np.outer(problem.z(coefficients) - loss.kink, slopes)

    def reply(lam: float) -> _BestResponse:
        values = unmoved + room @ np.maximum(gains - lam, 0).T
        choices = values.argmax(axis=1)
        falls = room * (gains > lam)[choices]
        costs = falls.sum(axis=1)
        bound = lam * ball.rho + float(weights @ values.max(axis=1))
        return _BestResponse(lam, bound, ball.rho - float(weights @ costs), costs, choices, falls)

    mixture = _best_lam(reply, 0.0, guess)
    best = min((found for _, found in mixture), key=lambda found: found.bound)
    falls = np.sum([chance * found.distances for chance, found in mixture], axis=0)
    moves = weights @ falls
    return Attack.numeric(problem, best.bound, best.lam, falls.sum(axis=1), moves, moves)


def _smoothed(
    problem: Problem, ball: Ball, coefficients: LinearScore, guess: float | None
) -> Attack:
    weights, z, epsilon = problem.weights, problem.z(coefficients), ball.epsilon
    size = problem.steepness(coefficients.numeric, ball)

    @lru_cache(maxsize=4)
    def loss_at(lam: float) -> SinkhornLoss:
        return problem.loss.sinkhorn(z, max(size**2 / ball.precision(lam), TINY), epsilon)

    def row_costs(lam: float) -> Vector:
        kappa = ball.precision(lam)
        return 2 * loss_at(lam).v * (size / kappa) ** 2 + epsilon * problem.dimension / kappa

    def overspent(lam: float) -> float:
        return math.sqrt(weights @ row_costs(lam)) - ball.rho

    lam = 0.0
    if problem.loss.degree == 2:
        lam = max(size**2 * (1 + CLOSE) - ball.precision(0.0) / 2, 0.0)
    high = lam + (size + epsilon) / ball.rho
    if guess and (near := (1 - 10 * _BRACKET) * guess) > lam and overspent(near) > 0:
        lam, high = near, (1 + 10 * _BRACKET) * guess
    if overspent(lam) > 0:
        while overspent(high) > 0:
            lam, high = high, 4 * high
        lam = brentq(overspent, lam, high, xtol=TINY, rtol=10 * CLOSE, maxiter=500)
    kappa = ball.precision(lam)
    g = loss_at(lam)
    risk = lam * ball.budget + float(weights @ g.value) + ball.entropy_term(problem.dimension, lam)
    direction = steepest_direction(problem, ball, coefficients.numeric)
    moves = direction * float(weights @ np.abs(g.z)) * size / kappa
    aimed = 2 * float(weights @ g.v) * (size / kappa) ** 2
    costs = aimed * direction**2 + epsilon / kappa
    return Attack.numeric(problem, risk, lam, row_costs(lam), moves, costs)
