"""The loss of a target that must be met exactly."""

from numpy.typing import ArrayLike

from wdro_core.numerics import Vector, as_vector, indicator

__all__ = ["EqualityLoss"]


class EqualityLoss:
    """Meets a target exactly: 0 at `fdes`, and infinite elsewhere.

    Args:
        fdes: The desired averages.
    """

    def __init__(self, fdes: ArrayLike) -> None:
        self.fdes = as_vector("fdes", fdes)

    def prox(self, f: Vector, lam: float) -> Vector:
        return self.fdes.copy()

    def value(self, f: Vector) -> float:
        return indicator(f, self.fdes, self.fdes)

    def conjugate(self, y: Vector) -> float:
        return float(y @ self.fdes)

    def interval(self) -> tuple[Vector, Vector]:
        return self.fdes, self.fdes
