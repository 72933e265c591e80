"""Shares that may be anything between two limits, as under a regularizer with an `interval`."""

import math

import attrs
import numpy as np

from wdro_core.convex._bins import BINS, bin_of
from wdro_core.convex._simplex import balancing_level
from wdro_core.numerics import Vector

_FAR = 1e8  # in smoothings: beyond it, a smoothed step is 0 or 1 to rounding
_MAX_EXPONENT = 700.0  # just short of overflow
_NO_CHOICE = 1e-12  # with so little weight to give out, or to hold back, the box is a point
_SOME = 1e-300  # stands in for no weight, so that an entry with room is still reached


@attrs.frozen(eq=False)
class Box:
    """Weights from `lower` to `lower + room`, of which `spare` is still to be given out."""

    lower: Vector
    room: Vector
    spare: float

    def threshold(self, values: Vector) -> float:
        """Return the least value that gets any of the spare weight. Long lists are not sorted."""
        room, spare = self.room, self.spare
        while len(values) > BINS and (span := float(np.ptp(values))) > 0:
            bins = bin_of(values, float(values.min()), span)
            last, above = _filled(np.asarray(np.bincount(bins, room), dtype=np.float64), spare)
            kept = np.flatnonzero(bins == last)
            values, room, spare = values[kept], room[kept], spare - above
        order = np.argsort(values)
        return float(values[order[_filled(room[order], spare)[0]]])

    def worst(self, values: Vector) -> Vector:
        """Fill the highest values first. Those tied at the threshold share what is left."""
        threshold = self.threshold(values)
        weights = self.room * (values > threshold)
        tied = np.flatnonzero(values == threshold)
        if (room := self.room[tied]).any():
            weights[tied] = room * np.clip((self.spare - weights.sum()) / room.sum(), 0, 1)
        weights += self.lower
        return weights

    def smoothed(self, values: Vector, smoothing: float) -> tuple[float, Vector, Vector]:
        """Return a smooth upper bound on the worst mean, its weights, and their own slopes."""
        if not _NO_CHOICE < self.spare < self.room.sum() - _NO_CHOICE:
            weights = self.worst(values)
            return float(weights @ values), weights, np.zeros(len(values))
        scores = (values - self.threshold(values)) / smoothing
        filled = slopes = nearness = scores

        def total(level: float) -> tuple[float, float]:
            nonlocal filled, slopes, nearness
            above = scores - level
            nearness = 1 / np.sqrt(1 + above * above)
            filled, slopes = (1 + above * nearness) / 2, nearness * nearness * nearness / 2
            return float(self.room @ filled) / self.spare, float(self.room @ slopes) / self.spare

        balancing_level(total, float(scores.min()) - _FAR, float(scores.max()) + _FAR, 0.0)
        weights = self.lower + self.room * filled * (self.spare / (self.room @ filled))
        bound = float(weights @ values + smoothing * (self.room @ nearness) / 2)
        return bound, weights, self.room * slopes / smoothing

    def nearest(self, logarithms: Vector) -> Vector:
        """Scale the weights with these logarithms until, held within the limits, they sum to 1."""
        weights = logarithms

        def total(level: float) -> tuple[float, float]:
            nonlocal weights
            free = np.exp(np.minimum(logarithms - level, _MAX_EXPONENT))
            weights = free.clip(self.lower, self.lower + self.room)
            return float(weights.sum()), float(weights @ (weights == free))

        highest = float(logarithms.max()) + math.log(len(logarithms)) + _MAX_EXPONENT
        balancing_level(total, float(logarithms.min()), highest, 0.0)
        return np.asarray(weights / weights.sum())


def _filled(room: Vector, spare: float) -> tuple[int, float]:
    """Fill from the end. Return the last entry reached, and the room in those after it."""
    totals = room[::-1].cumsum()
    full = int(np.searchsorted(totals, min(max(spare, _SOME), totals[-1])))
    return len(room) - 1 - full, float(totals[full - 1]) if full else 0.0
