"""The regularizer that selects k rows."""

import numpy as np

from wdro_core import InputError
from wdro_core.numerics import Vector, as_count, indicator

__all__ = ["BooleanRegularizer"]


class BooleanRegularizer:
    """Allows only a weight of 1/k on exactly k rows.

    It is not convex, so ADMM is a heuristic with it. `select` finds better sets of rows.

    Args:
        k: The number of rows to keep.
    """

    examples = ({"k": 3},)

    def __init__(self, k: int) -> None:
        self.k = as_count("k", k, least=1)

    def prox(self, w: Vector, lam: float) -> Vector:
        if self.k > len(w):
            raise InputError(f"k is {self.k}, but there are only {len(w)} rows.")
        kept = np.zeros(len(w))
        kept[np.argpartition(w, -self.k)[-self.k :]] = 1 / self.k
        return kept

    def value(self, w: Vector) -> float:
        nearest = self.prox(w, 1.0)
        return indicator(w, nearest, nearest)

    def convex(self) -> bool:
        return False
