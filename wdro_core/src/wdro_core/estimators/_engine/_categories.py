"""The worst changes of category for a fixed model, without enumerating their combinations.

The loss is convex in the score, so the best set of columns to change is always the first few in
order of harm per unit of cost (Belbasi, Selvi and Wiesemann 2023).
"""

import attrs
import numpy as np

from wdro_core.estimators._engine._problem import Ball, Problem
from wdro_core.numerics import Codes, Vector


@attrs.frozen
class Branch:
    """Push each row's z in a direction, after changing its label if `flip` is −1."""

    direction: int
    flip: int
    price: float


def branches(problem: Problem, ball: Ball) -> list[Branch]:
    kept = [Branch(direction, 1, 0.0) for direction in problem.loss.directions]
    flip_cost = problem.flip_cost(ball)
    return kept if flip_cost is None else [*kept, Branch(1, -1, flip_cost)]


@attrs.frozen(eq=False)
class Scan:
    """Each row's columns in order of harm. `shift[:, k]` and `price[:, k]` sum the first k."""

    columns: Codes
    shift: Vector
    price: Vector


def level_harms(problem: Problem, effects: Vector) -> Vector:
    """How far the score can rise from each level, followed by how far it can fall."""
    if not len(effects):
        return effects
    highest = np.maximum.reduceat(effects, problem.starts[:-1])[problem.column_of]
    lowest = np.minimum.reduceat(effects, problem.starts[:-1])[problem.column_of]
    return np.concatenate([highest - effects, effects - lowest])


def scan(
    problem: Problem,
    effects: Vector,
    branch: Branch,
    least_ratio: float,
    rows: Codes | slice = slice(None),
) -> Scan:
    """Order the changes, leaving out those whose harm per unit of cost is `least_ratio` or less."""
    harms = level_harms(problem, effects)
    columns = np.tile(problem.column_of, 2)
    costs = problem.category_costs[columns]
    ratios = harms / costs
    useful = np.flatnonzero(ratios > least_ratio)
    useful = useful[np.argsort(-ratios[useful], kind="stable")]
    # Ranking the levels once leaves each row a sort of small integers.
    ranks = np.full(len(harms), len(useful), dtype=np.int32)
    ranks[useful] = np.arange(len(useful))
    falls = problem.signs[rows] * (branch.direction * branch.flip) < 0
    in_play = problem.levels[rows].take(np.unique(columns[useful]), axis=1)
    in_play += len(effects) * falls[:, None]
    order = ranks.take(in_play)
    order.sort(axis=1)
    places = np.ascontiguousarray(order.T)
    places = places[: np.count_nonzero(places.min(axis=1, initial=len(useful)) < len(useful))]

    def running_total(values: Vector, start: float) -> Vector:
        totals, steps = np.full((len(places) + 1, len(order)), start), np.append(values[useful], 0)
        for count, place in enumerate(places):  # whole columns add faster than `cumsum` along rows
            np.add(totals[count], steps.take(place), out=totals[count + 1])
        return totals.T

    return Scan(
        np.append(columns[useful], -1).take(places).T,
        running_total(branch.direction * harms, 0.0),
        running_total(costs, float(branch.price)),
    )
