"""The newsvendor with several products, a budget, and a Euclidean cost.

At power 2 the worst case splits by product. For a given λ, with r = unit² / 4λ, a product loses
under · over · r more than the plain newsvendor who orders (under − over) · r less. The best orders
are then a continuous knapsack, which leaves a convex search in λ alone.
"""

import math
from functools import cached_property

import attrs
import numpy as np

from wdro_core.estimators._engine._tolerances import CLOSE
from wdro_core.numerics import Codes, Vector

_SEARCH_STEPS = 60  # each keeps 62% of the interval of log λ
_GOLDEN = (math.sqrt(5) - 1) / 2


@attrs.frozen(eq=False, slots=False)
class Products:
    """`units` holds the change in each product's demand that the cost counts as 1."""

    demands: Vector
    weights: Vector
    units: Vector
    under: Vector
    over: Vector
    prices: Vector
    budget: float

    def _slopes(self, orders: Vector) -> Vector:
        return np.where(self.demands > orders, self.under, -self.over)

    def plain_risk(self, orders: Vector) -> float:
        return float((self.weights @ ((self.demands - orders) * self._slopes(orders))).sum())

    def _shift(self, lam: float) -> Vector:
        return (self.under - self.over) * self.units**2 / (4 * lam)

    def _bound(self, orders: Vector, rho: float, lam: float) -> float:
        spread = float((self.under * self.over) @ self.units**2) / (4 * lam)
        return lam * rho**2 + spread + self.plain_risk(orders - self._shift(lam))

    @cached_property
    def _segments(self) -> tuple[Codes, Vector, Vector]:
        """The stretches between demands over which more stock pays, the best for its price first.

        Returns their products, starts and ends.
        """
        order = np.argsort(self.demands, axis=0)
        ends = np.take_along_axis(self.demands, order, axis=0)
        starts = np.vstack([np.full(len(self.units), -np.inf), ends[:-1]])
        below = np.cumsum(self.weights[order], axis=0) - self.weights[order]
        gains = self.under - (self.under + self.over) * below
        rows, products = np.nonzero(gains > CLOSE * self.under)
        best = np.argsort(-(gains / self.prices)[rows, products], kind="stable")
        rows, products = rows[best], products[best]
        return products, starts[rows, products], ends[rows, products]

    def _fill(self, shift: Vector) -> Vector:
        products, starts, ends = self._segments
        lengths = np.maximum(ends + shift[products], 0) - np.maximum(starts + shift[products], 0)
        prices = self.prices[products]
        left = self.budget - (np.cumsum(lengths * prices) - lengths * prices)
        bought = np.clip(left / prices, 0, lengths)
        return np.bincount(products, bought, len(shift)).astype(float)

    def solve(self, rho: float, power: int) -> tuple[Vector, float, int]:
        """Return the best orders, a lower bound on their risk, and the count of steps."""
        if power == 1 or not rho or not self.units.any():
            orders = self._fill(np.zeros(len(self.units)))
            return orders, self.worst(orders, rho, power)[0], 1
        lam, bound = self._best_lam(rho, None)
        return self._fill(self._shift(lam)), bound, _SEARCH_STEPS

    def _best_lam(self, rho: float, orders: Vector | None) -> tuple[float, float]:
        """Return λ and a lower bound on the least risk, for these orders or for the best."""

        def risk(lam: float) -> float:
            return self._bound(self._fill(self._shift(lam)) if orders is None else orders, rho, lam)

        # 2λρ is the root mean square of the slopes met, which lie between these.
        low, high = (
            float(np.linalg.norm(extreme(self.under, self.over) * self.units)) * factor / (2 * rho)
            for extreme, factor in ((np.minimum, 0.5), (np.maximum, 2.0))
        )
        best = low * (high / low) ** _GOLDEN
        least = risk(best)
        for _ in range(_SEARCH_STEPS):
            far = high if high / best > best / low else low
            trial = far * (best / far) ** _GOLDEN
            if (value := risk(trial)) < least:
                best, least, trial = trial, value, best
            low, high = (trial, high) if trial < best else (low, trial)
        # The risk's slope in λ is ρ² less the cost spent, which is steepest at the ends.
        spent = float(np.maximum(self.under, self.over) ** 2 @ self.units**2) / (4 * low**2)
        return best, least - (high - low) * max(rho**2, spent)

    def worst(self, orders: Vector, rho: float, power: int) -> tuple[float, float, Vector, Vector]:
        """Return the risk, λ, and each demand's expected move and its cost, in the cost's units."""
        if not rho or not self.units.any():
            still = np.zeros_like(self.demands)
            return self.plain_risk(orders), 0.0 if rho else math.inf, still, still
        if power == 1:
            steepest = np.maximum(self.under, self.over) * self.units
            lam, rows = float(np.linalg.norm(steepest)), np.ones((len(self.weights), 1))
            direction = rows * steepest / lam
            return self.plain_risk(orders) + rho * lam, lam, rho * direction, rho * direction**2
        lam = self._best_lam(rho, orders)[0]
        moves = np.abs(self._slopes(orders - self._shift(lam))) * self.units / (2 * lam)
        # A demand at the kink is split between the two sides, so as to spend the budget exactly.
        moves *= rho / math.sqrt((self.weights @ moves**2).sum())
        return self._bound(orders, rho, lam), lam, moves, moves**2
