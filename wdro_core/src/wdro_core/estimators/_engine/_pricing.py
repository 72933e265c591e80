"""Finds the changes of category that the interior-point method has not yet listed.

This is the pricing step of column generation. It needs the loss's `value`.
"""

import attrs
import numpy as np

from wdro_core.estimators._engine._categories import Branch, level_harms, scan
from wdro_core.estimators._engine._problem import Problem
from wdro_core.numerics import Codes, Vector

_CACHED_ENTRIES = 1 << 16
_SPARE_ROWS = 50  # taken beyond the budget, so that a small radius needs no more searches


@attrs.frozen(eq=False)
class Changes:
    """Row `rows[places[k]]` changes its level in `columns[k]`. `prices` has one for each row."""

    rows: Codes
    prices: Vector
    places: Codes
    columns: Codes


@attrs.frozen(eq=False)
class CategoryPricing:
    """A branch's changes, each valued at `inflation` times the loss less `lam` times its price."""

    problem: Problem
    effects: Vector
    z: Vector
    branch: Branch
    lam: float
    inflation: float

    def above(self, bar: Vector, budget: float) -> Changes:
        """Return the rows' best changes that beat the bar, the most for their price first.

        They stop at the budget. While nothing holds λ up every row would change, which makes many
        dense scenarios, and these few push it back as surely.
        """
        rows = self._screened()
        blocks = np.array_split(rows, 1 + len(rows) * len(self.problem.movable) // _CACHED_ENTRIES)
        found = [self._best(block)[:3] for block in blocks]
        values, prices, counts = (np.concatenate(part) for part in zip(*found, strict=True))
        gains = np.where(counts > 0, values - bar[rows], 0.0)
        order = np.flatnonzero(gains > 0)
        order = order[np.argsort(-gains[order] / prices[order])]
        spent = np.cumsum(self.problem.weights[rows[order]] * prices[order])
        rows = np.sort(rows[order[: np.searchsorted(spent, budget) + _SPARE_ROWS]])
        _, prices, counts, columns = self._best(rows)
        changed = np.arange(columns.shape[1]) < counts[:, None]
        return Changes(rows, prices, np.nonzero(changed)[0], columns[changed])

    def _screened(self) -> Codes:
        """The loss is convex, so its chord over all of a row's harms bounds what any gains."""
        problem, branch = self.problem, self.branch
        harms = level_harms(problem, self.effects).reshape(2, -1)
        costs = problem.category_costs[problem.column_of]
        rises, falls = (problem.one_hot @ own for own in harms * np.isfinite(costs))
        reach = np.where(problem.signs * (branch.direction * branch.flip) < 0, falls, rises)
        start = branch.flip * self.z
        growth = problem.loss.value(start + branch.direction * reach) - problem.loss.value(start)
        return np.flatnonzero(self.inflation * growth * (harms / costs).max() > self.lam * reach)

    def _best(self, rows: Codes) -> tuple[Vector, Vector, Codes, Codes]:
        """Return each row's greatest value, its price, its count of changes, and their order."""
        loss = self.problem.loss
        order = scan(self.problem, self.effects, self.branch, self.lam / loss.lipschitz, rows)
        moved = self.branch.flip * self.z[rows, None] + order.shift
        values = self.inflation * loss.value(moved) - self.lam * order.price
        best = np.arange(len(rows)), values.argmax(axis=1)
        return values[best], order.price[best], best[1], order.columns
