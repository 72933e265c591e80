"""What the worst case does to the rows and columns, in the user's units."""

from typing import Literal

import attrs
import numpy as np

from wdro_core.estimators._engine import Attack
from wdro_core.estimators._task import Task
from wdro_core.numerics import Codes, Vector

_UNMOVED = 1e-9  # of the costliest move: less is rounding in the mixture of worst cases


@attrs.frozen
class ColumnMove:
    """How the worst case changes one column.

    Attributes:
        column: The column's name; "(label)" for the label or target.
        kind: "numeric", "categorical" or "label".
        change: For numbers, the mean absolute change, in the column's own unit. For categories
            and class labels, the share of the weight that changes.
        budget_share: The share of the cost spent that goes on this column.
    """

    column: str
    kind: Literal["numeric", "categorical", "label"]
    change: float
    budget_share: float


@attrs.frozen(eq=False)
class LinearWorstCase:
    """The worst distribution within the radius, summarised.

    Attributes:
        risk: The expected loss under it.
        lam: The price of the budget: how fast the risk grows with ρ^power.
        columns: Every column that may move, the largest share of the budget first.
        row_costs: For each row of X, the expected cost of its move.
        label_changes: For each row of X, the chance that its label changes, or the expected
            change in its numeric target.
    """

    risk: float
    lam: float
    columns: tuple[ColumnMove, ...]
    row_costs: Vector = attrs.field(repr=False)
    label_changes: Vector = attrs.field(repr=False)

    @property
    def rows(self) -> Codes:
        """The positions in X of the rows that move, the costliest move first."""
        order = np.argsort(-self.row_costs, kind="stable")
        return order[: np.count_nonzero(self.row_costs > _UNMOVED * self.row_costs.max())]


def describe(task: Task, attacks: list[Attack], label_cost: float | None) -> LinearWorstCase:
    """Sum the classes' parts of the risk, and mix their worst cases equally."""
    sample, units = task.sample, task.units

    def mixed(field: str) -> Vector:
        return np.asarray(np.mean([getattr(attack, field) for attack in attacks], axis=0))

    row_costs, label_changes = np.zeros((2, sample.given))
    row_costs[sample.positions] = mixed("row_costs")
    label_changes[sample.positions] = mixed("label_changes")
    changes, costs = np.zeros((2, len(units.distances)))
    changes[units.kept], code_moves = np.split(mixed("numeric_moves"), [len(units.kept)])
    costs[units.kept], code_costs = np.split(mixed("numeric_costs"), [len(units.kept)])
    moves = [
        ColumnMove(column.name, "numeric", change, cost)
        for column, change, cost in zip(
            units.layout.numeric, (changes * units.distances).tolist(), costs.tolist(), strict=True
        )
    ]
    shares, spent_on = mixed("category_changes").tolist(), mixed("category_costs").tolist()
    if code := units.code:
        shares = code.by_column(code_moves * code.metric / 2).tolist()
        spent_on = code.by_column(code_costs).tolist()
    moves += [
        ColumnMove(column.name, "categorical", share, cost)
        for column, share, cost in zip(units.layout.categorical, shares, spent_on, strict=True)
    ]
    if label_cost is not None or label_changes.any():
        if (target_unit := task.problems[0].target_unit) is not None:
            label_changes *= target_unit * units.score_scale
        changed = float(sample.weights @ label_changes[sample.positions])
        moves.append(ColumnMove("(label)", "label", changed, float(mixed("label_cost"))))
    spent = sum(move.budget_share for move in moves) or 1.0
    moves.sort(key=lambda move: -move.budget_share)
    return LinearWorstCase(
        units.loss_unit * sum(attack.risk for attack in attacks),
        units.loss_unit * sum(attack.lam for attack in attacks),
        tuple(attrs.evolve(move, budget_share=move.budget_share / spent) for move in moves),
        row_costs,
        label_changes,
    )
