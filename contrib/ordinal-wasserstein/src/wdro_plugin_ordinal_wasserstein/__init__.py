"""The Wasserstein distance between shares of ordered categories."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import lsq_linear

from wdro_core import ConvergenceError, InputError
from wdro_core.numerics import Vector, as_positive, as_vector

__all__ = ["OrdinalWassersteinLoss"]

MAX_LEVELS = 200


class OrdinalWassersteinLoss:
    """Charges for misplaced share by how far away it lies, as suits age bands or grades.

    It is scale · Σⱼ (positionⱼ₊₁ − positionⱼ) · |Σᵢ≤ⱼ (fᵢ − fdesᵢ)|.

    Args:
        fdes: The desired shares of up to 200 levels, in their order, as the target lists them.
        positions: Where each level lies on its scale; 0, 1, 2, … by default.
        scale: A larger scale pulls harder.
    """

    examples = ({"scale": 1.0}, {"positions": [0, 1, 3, 4, 9], "scale": 0.2})

    def __init__(
        self, fdes: ArrayLike, positions: ArrayLike | None = None, scale: float = 1.0
    ) -> None:
        self.fdes = as_vector("fdes", fdes, least=0)
        levels = self.fdes.size
        if not 2 <= levels <= MAX_LEVELS:
            raise InputError(
                f"This loss takes the shares of 2 to {MAX_LEVELS} ordered levels, not {levels}."
            )
        places = range(levels) if positions is None else positions
        spacings = np.diff(as_vector("positions", places, size=levels))
        if np.any(spacings <= 0):
            raise InputError("positions must increase from each level to the next.")
        self._prices = as_positive("scale", scale) * spacings
        self._cumulate = np.tri(levels - 1, levels)

    def value(self, f: Vector) -> float:
        return float(self._prices @ np.abs(self._cumulate @ (f - self.fdes)))

    def prox(self, f: Vector, lam: float) -> Vector:
        # Moreau's decomposition: subtract the projection onto the ball of the dual norm.
        limit = lam * self._prices
        fit = lsq_linear(
            self._cumulate.T,
            f - self.fdes,
            bounds=(-limit, limit),
            method="bvls",
            tol=1e-15,
            max_iter=50 * f.size,
        )
        if not fit.success:
            raise ConvergenceError(f"The ordinal Wasserstein prox failed: {fit.message}")
        return np.asarray(f - self._cumulate.T @ fit.x)
