"""A Huber loss, with nothing but `prox`."""

import numpy as np
from numpy.typing import ArrayLike

from wdro_core.numerics import Vector, as_positive, as_vector

__all__ = ["HuberLoss"]


class HuberLoss:
    """Pulls toward a target like least squares, but no harder once the miss passes `delta`.

    It is scale · Σ h(f − fdes), with h(d) = d² / 2 for |d| ≤ delta and delta · (|d| − delta / 2)
    beyond. One doubtful target then cannot distort all the weights.

    Args:
        fdes: The desired averages.
        delta: Where the penalty turns linear, in the units of `fdes`.
        scale: A larger scale pulls harder.
    """

    def __init__(self, fdes: ArrayLike, delta: float = 0.01, scale: float = 1.0) -> None:
        self.fdes = as_vector("fdes", fdes)
        self.delta = as_positive("delta", delta)
        self.scale = as_positive("scale", scale)

    def prox(self, f: Vector, lam: float) -> Vector:
        step = lam * self.scale
        return f - step * np.clip((f - self.fdes) / (1 + step), -self.delta, self.delta)
