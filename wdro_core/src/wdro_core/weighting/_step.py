"""The Newton step of the dual method. It works on m numbers, and never touches the rows."""

import math
from collections.abc import Callable

import attrs
import numpy as np

from wdro_core.numerics import Vector
from wdro_core.weighting._aims import Aims
from wdro_core.weighting._curvature import Curvature

# Adding ‖z − f‖² / (2σ) to the losses makes their conjugate smooth, with the prox as its
# gradient. The term vanishes at the optimum, and with σ this many times the Hessian it changes a
# step by about one part in as many.
_SMOOTHING = 1e4


def line_search(slope_at: Callable[[float], float], initial: float, flat: float) -> float:
    """Return a step of at most 1 along a convex function, given only its slope.

    The step is 1 if the function still falls there. Otherwise its slope is at most `flat` times
    the initial one in size. It is the last step tried, or 0 if none would do.
    """
    low, high, at_low, at_high = 0.0, 1.0, initial, math.inf
    step = 1.0
    for tries in range(60):
        slope = slope_at(step)
        if flat * initial <= slope <= -0.1 * flat * initial or (step == 1 and slope <= 0):
            return step
        if slope < 0:
            low, at_low = step, slope
        else:
            high, at_high = step, slope
        crossing = at_low / (at_low - at_high) if math.isfinite(at_high) else 0.0
        if low == 0 and tries:
            step = high * max(min(crossing, 0.2), 0.01)
        elif high > 4 * low > 0:
            step = math.sqrt(low * high)
        else:
            step = low + (high - low) * (0.5 if tries % 3 == 2 else min(max(crossing, 0.1), 0.9))
        if high - low <= 1e-10 * high:
            break
    if low:
        slope_at(low)
    return low


@attrs.frozen(eq=False)
class Model:
    """The dual near y: quadratic in the rows' part, and exact in the losses'.

    A step d moves the averages f to f + (H + damping) d. The best step is the one after which the
    losses' prox asks for those same averages.
    """

    aims: Aims
    y: Vector
    f: Vector
    curvature: Curvature
    damping: Vector

    def moved(self, step: Vector) -> Vector:
        return self.curvature.times(step) + self.damping * step

    def best_step(self, tolerance: Vector) -> Vector:
        aims = self.aims
        if aims.all_exact:
            return self.curvature.solver(self.damping)(aims.lower - self.f)
        sigma = aims.even(_SMOOTHING * np.maximum(self.curvature.diagonal, aims.typical))
        if (aims.is_hard & (aims.lower < aims.upper)).any():
            step = self._by_active_sets(sigma, tolerance)
            if step is not None:
                return step
        return self._by_descent(sigma, tolerance)

    def _point(self, step: Vector, sigma: Vector) -> Vector:
        return self.f - sigma * (self.y + step)

    def _gradient(self, step: Vector, sigma: Vector) -> Vector:
        return self.f + self.moved(step) - self.aims.prox(self._point(step, sigma), sigma)

    def _newton(self, step: Vector, sigma: Vector, gradient: Vector) -> Vector:
        diagonal, blocks = self.aims.slope(self._point(step, sigma), sigma)
        blocks = [(rows, sigma[rows.start] * block) for rows, block in blocks]
        return -self.curvature.solver(self.damping + sigma * diagonal, blocks)(gradient)

    def _by_active_sets(self, sigma: Vector, tolerance: Vector) -> Vector | None:
        """Take whole steps, which settle many intervals at once, but may cycle."""
        lower, upper = self.aims.lower, self.aims.upper
        width = np.minimum(upper - lower, 1e-6)
        step = np.zeros_like(self.y)
        for _ in range(12):
            gradient = self._gradient(step, sigma)
            if (np.abs(gradient) <= tolerance).all():
                return step
            before = self._point(step, sigma)
            step = step + self._newton(step, sigma, gradient)
            after = self._point(step, sigma)
            # Between one end of an interval binding and the other, try neither.
            rose = (before <= lower) & (after >= upper) & (width > 0)
            fell = (before >= upper) & (after <= lower) & (width > 0)
            inside = np.select([rose, fell], [lower + width / 2, upper - width / 2], after)
            step += (after - inside) / sigma
        return None

    def _by_descent(self, sigma: Vector, tolerance: Vector) -> Vector:
        step = np.zeros_like(self.y)
        least, stalls = math.inf, 0
        for _ in range(300):
            gradient = self._gradient(step, sigma)
            size = float(np.max(np.abs(gradient) / tolerance))
            if size <= 1 or stalls > 3:
                break
            direction = self._newton(step, sigma, gradient)
            length = self._length(step, direction, sigma, float(gradient @ direction))
            if not length:
                break
            step = step + length * direction
            # Only rounding keeps whole steps from helping.
            stalls += length > 0.1 and size > 0.9 * least and size < 1e4
            least = min(least, size)
        return step

    def _length(self, step: Vector, direction: Vector, sigma: Vector, initial: float) -> float:
        if not initial < 0:
            return 0.0
        start, rate = self.f + self.moved(step), self.moved(direction)

        def slope_at(length: float) -> float:
            wanted = self.aims.prox(self._point(step + length * direction, sigma), sigma)
            return float((start + length * rate - wanted) @ direction)

        return line_search(slope_at, initial, flat=0.05)
