"""Follows the path of tilts to a radius, or to a mean.

The least radius is a convex function of the mean, and each point of the path gives its value and
its slope. So chords between points lie above it and tangents below, and their distance proves the
accuracy. A point on a chord is a mixture of weights, which meets the targets too.
"""

import math
from collections.abc import Callable
from typing import Protocol

import attrs

from wdro_core.errors import ConvergenceError
from wdro_core.numerics import Vector

TOLERANCE = 1e-8
"""On the mean of a standardised column."""

_GROWTH = 5.0  # the most that a tilt is multiplied by at once, so that the last duals still serve
_STEEP = 1e3  # in natural tilts: a mean that stands still here has reached its extreme
_MAX_POINTS = 200
_RETREATS = 4  # shorter steps tried when a solve fails


@attrs.frozen(eq=False)
class Tilt:
    """One point of the path.

    Attributes:
        steepness: The tilt: the derivative of the radius in the mean.
        mean: z·w.
        radius: r(w).
        weights: They sum to 1.
        duals: Those of the targets, from which a nearby point starts.
    """

    steepness: float
    mean: float
    radius: float
    weights: Vector
    duals: Vector


class Tilts(Protocol):
    """Finds the weights that minimise r(w) − tilt · z·w, under constraints of its own."""

    @property
    def curvature(self) -> float:
        """Roughly the radius's second derivative in the mean of a standardised column."""

    @property
    def untilted(self) -> Tilt:
        """The start of every path. Its mean is left to the caller."""

    def at(self, values: Vector, steepness: float, start: Vector | None) -> Tilt:
        """Solve for one tilt. `start` is a guess at its duals."""


class Path:
    """The tilts toward high values of a standardised column."""

    def __init__(self, tilts: Tilts, values: Vector) -> None:
        self._tilts, self._values = tilts, values
        start = tilts.untilted
        self.start = attrs.evolve(start, mean=float(start.weights @ values))
        self._duals = [(0.0, start.duals)]

    def to_radius(self, radius: float, guess: float = 0.0) -> Tilt:
        """Return the point of greatest mean within a radius, which must reach the start's.

        `guess` is the steepness found for similar values.
        """
        least = self.start.radius
        first = guess or math.sqrt(2 * (radius - least) * self._tilts.curvature)
        # The root of the radius is nearly linear in the tilt.
        return self._follow(
            lambda point: point.radius - radius,
            lambda point: math.sqrt(max(point.radius - least, 0)) - math.sqrt(radius - least),
            lambda point: radius - point.radius <= TOLERANCE * point.steepness,
            first,
        )

    def to_mean(self, mean: float) -> Tilt:
        """Return the point of least radius with this mean, or else that of the greatest mean."""

        def excess(point: Tilt) -> float:
            return point.mean - mean

        first = -excess(self.start) * self._tilts.curvature
        return self._follow(excess, excess, lambda point: excess(point) >= -TOLERANCE, first)

    def _follow(
        self,
        excess: Callable[[Tilt], float],
        straightened: Callable[[Tilt], float],
        is_close: Callable[[Tilt], bool],
        steepness: float,
    ) -> Tilt:
        low, high, natural = self.start, None, self._tilts.curvature
        if is_close(low) and (excess(low) < 0 or steepness < 0):
            return low
        seen, gap = [(straightened(low), 0.0)], math.inf
        steepness = min(steepness or natural, natural)
        for _ in range(_MAX_POINTS):
            point = self._at(steepness, low)
            settled = point.mean - low.mean <= TOLERANCE and low.steepness > _STEEP * natural
            low, high = (low, point) if excess(point) > 0 else (point, high)
            if is_close(low) or (high is None and settled):
                return low
            seen.append((straightened(point), point.steepness))
            steepness = _root(seen[-3:])
            if high is None:
                rising = low.steepness < steepness < _GROWTH * low.steepness
                steepness = steepness if rising else _GROWTH * low.steepness
                continue
            mixed = _mixture(low, high, part := excess(low) / (excess(low) - excess(high)))
            tangent = max(p.radius + p.steepness * (mixed.mean - p.mean) for p in (low, high))
            last_gap, gap = gap, mixed.radius - tangent
            is_between = low.steepness < mixed.steepness < high.steepness
            if gap <= TOLERANCE * mixed.steepness or not is_between:
                # The answer may be all but one end, and the chord's steepness far from that end's.
                steepness = low.steepness + part * (high.steepness - low.steepness)
                duals = low.duals + part * (high.duals - low.duals)
                return attrs.evolve(mixed, steepness=steepness, duals=duals)
            if gap > last_gap / 4 or not low.steepness < steepness < high.steepness:
                steepness = mixed.steepness  # which is sure to make progress, even at a kink
        raise ConvergenceError(
            f"The bound did not settle in {_MAX_POINTS} weighings. Check that the divergence's "
            "`value` belongs to its `prox`."
        )

    def _at(self, steepness: float, low: Tilt, retreats: int = _RETREATS) -> Tilt:
        nearest = sorted(self._duals, key=lambda pair: abs(pair[0] - steepness))
        (near, start), (far, other) = nearest[0], nearest[:2][-1]
        if far != near:
            start = start + (other - start) * (steepness - near) / (far - near)
        try:
            point = self._tilts.at(self._values, steepness, start)
        except ConvergenceError:
            if not retreats:
                raise
            return self._at((steepness + 2 * low.steepness) / 3, low, retreats - 1)
        self._duals.append((steepness, point.duals))
        return point


def _root(points: list[tuple[float, float]]) -> float:
    """Return the tilt at which the polynomial through these (excess, tilt) pairs has excess 0."""
    if len({excess for excess, _ in points}) < len(points):
        return math.nan
    return sum(
        tilt * math.prod(other / (other - own) for other, _ in points if other != own)
        for own, tilt in points
    )


def _mixture(low: Tilt, high: Tilt, part: float) -> Tilt:
    """Return the point this far along the chord. Its steepness is the chord's."""
    rise, run = high.radius - low.radius, high.mean - low.mean
    weights = low.weights + part * (high.weights - low.weights)
    slope = rise / run if run > 0 else math.inf
    # The chord's steepness lies elsewhere between its ends than the point does.
    along = (slope - low.steepness) / ((high.steepness - low.steepness) or math.inf)
    duals = low.duals + (along if 0 <= along <= 1 else part) * (high.duals - low.duals)
    return Tilt(slope, low.mean + part * run, low.radius + part * rise, weights, duals)
