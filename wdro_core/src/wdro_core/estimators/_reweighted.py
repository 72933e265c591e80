"""The linear estimators against a divergence, with or without moves of the numeric columns."""

from collections.abc import Sequence
from typing import Any

import attrs

from wdro_core.convex import Divergence
from wdro_core.errors import InputError
from wdro_core.estimators._engine import (
    Attack,
    Ball,
    Coefficients,
    Minimax,
    Problem,
    Solution,
    Squares,
    attack,
    attack_multinomial,
    certified,
    row_losses,
    under_weights,
)
from wdro_core.estimators._pairing import paired_rows
from wdro_core.estimators._task import Task
from wdro_core.tables import read_groups


def with_divergence(task: Task, divergence: Divergence | None, X: Any, y: Any, groups: Any) -> Task:
    """Give a task the weights that its divergence allows."""
    if divergence is None:
        if groups is not None:
            raise InputError('groups need a divergence, such as divergence="worst-group".')
        return task
    sample, codes = task.sample, None
    if groups is not None:
        codes = read_groups(paired_rows(X, y, sample.given), groups).codes[sample.positions]
    return attrs.evolve(task, shares=divergence.around(sample.weights, codes))


def _parts(task: Task, ball: Ball) -> list[slice]:
    """Return the problems that share a worst case, once sure that moves only add a norm to it."""
    problem = task.problems[0]
    power = 2 if isinstance(problem.loss, Squares) else 1
    adds_norm = (ball.p, ball.power, ball.label_cost) == (2, power, None)
    if ball.rho and (task.joint or len(problem.movable) or not adds_norm):
        raise InputError(
            "Beside a divergence, rho above 0 needs p=2, the default power, no label_cost, "
            'category_cost="one-hot" or None, and with more than two classes multi_class="ovr". '
            "Set rho=0, or use robustify, which combines any cost with a divergence."
        )
    return [slice(None)] if task.joint else [slice(k, k + 1) for k in range(len(task.problems))]


def _attacks(
    task: Task, problems: Sequence[Problem], ball: Ball, models: list[Coefficients]
) -> list[Attack]:
    assert task.shares is not None
    shares = task.shares.worst(task.shares.means(row_losses(problems, models)))
    weighted = [under_weights(problem, task.shares.row_weights(shares)) for problem in problems]
    if task.joint:
        return attack_multinomial(weighted, ball, models)
    return [attack(weighted[0], ball, models[0])]


def attack_reweighted(task: Task, ball: Ball, models: list[Coefficients]) -> list[Attack]:
    """Return the worst case of each problem: its worst weights, and the moves around those."""
    parts = _parts(task, ball)
    return [each for at in parts for each in _attacks(task, task.problems[at], ball, models[at])]


def solve_reweighted(task: Task, ball: Ball) -> list[Solution]:
    assert task.shares is not None
    solutions = []
    for part in _parts(task, ball):
        saddle = Minimax(task.problems[part], ball, task.shares).solve()
        attacks = _attacks(task, task.problems[part], ball, saddle.models)
        risk, steps = sum(each.risk for each in attacks), saddle.steps
        gap = certified(risk, saddle.lower_bound)
        for model, found in zip(saddle.models, attacks, strict=True):
            solutions.append(Solution(model, found, gap, steps))
            gap, steps = 0.0, 0  # a joint problem's are counted once
    return solutions
