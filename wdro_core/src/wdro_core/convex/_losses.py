"""A loss's domain, values and tangents, worked out from whichever hooks it has."""

from typing import Any

import numpy as np

from wdro_core.convex._prox import checked_prox, domain_of, is_separable
from wdro_core.errors import PluginError
from wdro_core.numerics import Vector
from wdro_core.registry import has_hooks

_TINY, _SMALL, _HUGE = 1e-15, 1e-8, 1e12  # steps for prox: a projection, a slope, a minimiser
_OUTSIDE_PRICE, _INSIDE = 1e6, 1e-9  # for each unit of distance from the domain, beyond rounding
_LEAST_SPAN = 1e-6  # of its size: how far a constant column is probed
_BARRIER = 1e100  # a barrier is infinite on the very edge of its box


def _quadrature(points: int = 32) -> tuple[Vector, Vector]:
    """Gauss's rule on (0, 1), crowded toward the ends, where slopes such as ln f blow up."""
    nodes, weights = np.polynomial.legendre.leggauss(points)
    t = (nodes + 1) / 2
    return t**2 * (3 - 2 * t), weights * 3 * t * (1 - t)


_NODES, _WEIGHTS = _quadrature()


class ProbedLoss:
    """A loss as a box that must hold and a finite value inside it.

    Attributes:
        anchor: The point of the loss's domain that is nearest to the target.
        separable: Whether the loss is a sum over its entries.
        flat: Whether the loss is known to be 0 throughout its box.
    """

    def __init__(self, loss: Any, wanted: Vector, least: float, greatest: float) -> None:
        """Probe a loss whose arguments will lie between `least` and `greatest`."""
        self._loss = loss
        self.flat = has_hooks(loss, "interval")
        self._valued = has_hooks(loss, "value")
        span = max(greatest - least, abs(greatest) * _LEAST_SPAN) or 1.0
        self.separable = self.flat or is_separable(loss, wanted, span)
        endless = np.full(len(wanted), np.inf)
        box = domain_of(loss, len(wanted)) if self.separable else (-endless, endless)
        self.lower: Vector = box[0]
        self.upper: Vector = box[1]
        self.anchor = np.clip(wanted if self.separable else self.prox(wanted, _TINY), *box)

    def prox(self, f: Vector, lam: float) -> Vector:
        return checked_prox(self._loss, f, lam)

    def distance(self, f: Vector) -> float:
        """Return how far a point of the box lies outside a domain that is not a box."""
        if self.separable or (self._valued and np.isfinite(self._loss.value(f))):
            return 0.0
        distance = float(np.linalg.norm(f - self.prox(f, _TINY)))
        return distance if distance > _INSIDE else 0.0

    def value(self, f: Vector) -> float:
        """Return the loss at the box's nearest point, rising steeply outside any other domain."""
        if self.flat:
            return 0.0
        f = np.clip(f, self.lower, self.upper)
        if distance := self.distance(f):
            f = self.prox(f, _TINY)
        value = float(self._loss.value(f)) if self._valued else self._integrated(f)
        if np.isnan(value):
            raise PluginError(f"{type(self._loss).__name__}.value returned NaN.")
        return min(value, _BARRIER) + _OUTSIDE_PRICE * distance

    def _integrated(self, f: Vector) -> float:
        """Return l(f) − l(anchor) from prox alone, by integrating the slope along the way."""
        way = f - self.anchor
        points = self.anchor + _NODES[:, None] * way
        return float(_WEIGHTS @ [way @ (x - self.prox(x, _SMALL)) for x in points] / _SMALL)

    def tangent(self, near: Vector, lam: float = _HUGE) -> tuple[Vector, float, Vector]:
        """Return a point, the loss there and a subgradient; by default, at the loss's minimum."""
        point = self.prox(near, lam)
        return point, self.value(point), (near - point) / lam
