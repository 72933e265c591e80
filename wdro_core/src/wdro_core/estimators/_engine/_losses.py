"""Convex losses of one number z: a negated margin, a residual or a shortfall."""

from typing import ClassVar, TypeAlias

import attrs
import numpy as np
from scipy.special import expit

from wdro_core.numerics import Vector


@attrs.frozen
class Logistic:
    """log(1 + exp(z))."""

    lipschitz: ClassVar[float] = 1.0
    directions: ClassVar[tuple[int, ...]] = (1,)

    def value(self, z: Vector) -> Vector:
        return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))

    def slope(self, z: Vector) -> Vector:
        return np.asarray(expit(z))

    def derivatives(self, z: Vector) -> tuple[Vector, Vector, Vector]:
        """The value, the slope and the curvature, from one exponential."""
        small = np.exp(-np.abs(z))
        large = 1 / (1 + small)
        value = np.maximum(z, 0) - np.log(large)
        return value, 0.5 + np.copysign(large - 0.5, z), small * large * large


@attrs.frozen
class TwoPiece:
    """max(low · (z − kink), high · (z − kink)): the hinge, pinball and CVaR losses."""

    low: float
    high: float
    kink: float = 0.0

    @property
    def lipschitz(self) -> float:
        return max(-self.low, self.high)

    @property
    def directions(self) -> tuple[int, ...]:
        """The directions in which moving z can raise the loss."""
        return (1, -1) if self.low < 0 else (1,)

    def value(self, z: Vector) -> Vector:
        return (z - self.kink) * self.slope(z)

    def slope(self, z: Vector) -> Vector:
        return np.where(z > self.kink, self.high, self.low)

    def under_squared_cost(self, z: Vector, reach: float) -> tuple[Vector, Vector]:
        """The maximum over t of loss(z + t) − t² / reach, and the t that attains it."""
        slope = self.slope(z + (self.low + self.high) * reach / 4)
        return slope * (z - self.kink + slope * reach / 4), slope * reach / 2


@attrs.frozen
class Squares:
    """z²."""

    lipschitz: ClassVar[float] = np.inf
    directions: ClassVar[tuple[int, ...]] = (1, -1)

    def value(self, z: Vector) -> Vector:
        return z * z

    def slope(self, z: Vector) -> Vector:
        return 2 * z

    def derivatives(self, z: Vector) -> tuple[Vector, Vector, Vector]:
        return z * z, 2 * z, np.full(len(z), 2.0)

    def under_squared_cost(self, z: Vector, reach: float) -> tuple[Vector, Vector]:
        """As for `TwoPiece`, given reach < 1."""
        return z * z / (1 - reach), z * (reach / (1 - reach))


RowLoss: TypeAlias = Logistic | TwoPiece | Squares
