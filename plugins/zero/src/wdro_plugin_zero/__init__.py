"""The regularizer that adds nothing."""

import numpy as np

from wdro_core.numerics import Vector

__all__ = ["ZeroRegularizer"]


class ZeroRegularizer:
    """Leaves the weights to the losses alone: 0. Many sets of weights may then be optimal."""

    def prox(self, w: Vector, lam: float) -> Vector:
        return np.array(w, dtype=np.float64)

    def value(self, w: Vector) -> float:
        return 0.0
