"""What a loss or a regularizer reveals through its `prox` alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from wdro_core.errors import PluginError
from wdro_core.numerics import Vector
from wdro_core.registry import has_hooks

_FAR, _TINY = 1e30, 1e-30
"""A point beyond every finite end of a domain, and a step so short that a prox only projects."""

_ZERO_END, _OPEN_END = 1e-25, 1e20  # a projection from there leaves 0 and ∞ only about this sharp
_SAME = 1e-9  # relative: two answers of a prox that may itself iterate
_ROUNDING, _NEAR_ZERO = 1e-13, 1e-12  # the same for a mere clipping; and, of a span, absolutely
_SLOPE_STEP = 1e-10  # so short that a prox moves by the slope at its argument
_LONG_STEP = 1e6  # so long that any slope at all moves a prox off the projection
_LEAST_REACH, _LEAST_SKEW = 1e-3, 0.1  # so that every entry of a probe moves, even from 0
_PROBES = (1.0, 1e-3), (1.0, 1.0), (1e-2, 1e-4), (1e-2, 1.0)  # far and near, short steps and long
_SLOPE_RTOL, _SLOPE_ATOL = 1e-2, 1e-8  # finite differences agree no better than this
_MOST_AT_KINKS = 0.4  # the share of entries whose slopes may differ just for lying at a kink


def checked_prox(component: Any, point: Vector, lam: float) -> Vector:
    """Call a prox, and blame its component for an answer that no solver could use."""
    answer = np.asarray(component.prox(point.copy(), lam), dtype=np.float64)
    if answer.shape != point.shape:
        raise PluginError(
            f"{type(component).__name__}.prox returned the shape {answer.shape} for an argument "
            f"of shape {point.shape}."
        )
    if not np.isfinite(answer).all() and np.isfinite(point).all():
        raise PluginError(
            f"{type(component).__name__}.prox returned a value that is not finite, with "
            f"lam = {lam:.3g} and an argument between {point.min():.3g} and {point.max():.3g}."
        )
    return answer


def value_in_domain(component: Any, point: Vector) -> float:
    """Return `value` at a point, or at its projection if rounding left it just outside."""
    if np.isfinite(value := component.value(point)):
        return float(value)
    return float(component.value(checked_prox(component, point, _TINY)))


def slope_along(component: Any, point: Vector, direction: Vector) -> float:
    """Return the function's derivative in a direction."""
    return float(direction @ (point - checked_prox(component, point, _SLOPE_STEP))) / _SLOPE_STEP


def inverse_curvature(slopes: Vector, step: Vector | float, most: float = np.inf) -> Vector:
    """Return 1 / the second derivative of the function whose prox has these slopes at this step."""
    return np.asarray(step * slopes / np.maximum(1 - slopes, step / most))


def domain_of(loss: Any, size: int) -> tuple[Vector, Vector]:
    """Return the box in which a loss is finite, or an unbounded one if that set is no box."""
    if has_hooks(loss, "interval"):
        lower, upper = (np.broadcast_to(end, size).astype(np.float64) for end in loss.interval())
        return lower, upper

    def corner(direction: Vector) -> Vector:
        # As lam goes to 0, a prox becomes the projection onto the domain.
        with np.errstate(all="ignore"):
            end = np.asarray(loss.prox(_FAR * direction, _TINY), dtype=np.float64)
        end = np.where(np.abs(end) < _ZERO_END, 0.0, end)
        return np.where(np.abs(end) < _OPEN_END, end, np.copysign(np.inf, direction))

    lower, upper = corner(-np.ones(size)), corner(np.ones(size))
    # Only for a box do all far points with the same signs project to the same place.
    askew = np.resize([1.0, -1.0], size) * np.linspace(_LEAST_SKEW, 1, size)
    for direction in askew, -askew:
        if not np.allclose(corner(direction), np.where(direction > 0, upper, lower), _SAME, 0):
            return np.full(size, -np.inf), np.full(size, np.inf)
    return lower, upper


def is_interval(loss: Any, lower: Vector, upper: Vector, near: Vector) -> bool:
    """Say whether a loss does nothing but confine its averages to its domain, as its prox shows."""
    if has_hooks(loss, "interval"):
        return True
    if not (np.isfinite(lower) | np.isfinite(upper)).any():
        return False
    reach = np.random.default_rng(0).uniform(0.5, 1, len(near)) * (np.abs(near) + _LEAST_REACH)
    points = (near + sign * reach * 10**power for power in range(-4, 7, 2) for sign in (1, -1))
    return all(
        np.allclose(checked_prox(loss, point, _LONG_STEP), point.clip(lower, upper), _ROUNDING, 0)
        for point in points
    )


def is_separable(component: Any, near: Vector, span: float) -> bool:
    """Say whether a prox acts entry by entry, at points about `span` from `near`."""
    random = np.random.default_rng(0)
    positions = np.arange(len(near))
    for bit in range((len(near) - 1).bit_length()):
        for spread, lam in _PROBES:
            first, second = near + spread * span * random.normal(size=(2, len(near)))
            kept = (positions >> bit) % 2 == 0
            mixed, one, other = (
                checked_prox(component, point, lam)
                for point in (np.where(kept, first, second), first, second)
            )
            if not np.allclose(mixed, np.where(kept, one, other), _SAME, _NEAR_ZERO * span):
                return False
    return True


def prox_slope(prox: Callable[[Vector], Vector], point: Vector, step: Vector) -> Vector:
    """Differentiate a prox: a diagonal if it acts entry by entry, or else a matrix."""
    here = prox(point)

    def change(direction: Vector) -> Vector:
        return prox(point + direction) - here

    diagonal = change(step) / step
    if len(point) > 1:
        uneven = step * np.random.default_rng(0).uniform(0.5, 1, len(point))
        agrees = np.isclose(change(uneven) / uneven, diagonal, _SLOPE_RTOL, _SLOPE_ATOL)
        if np.mean(~agrees) > _MOST_AT_KINKS:
            columns = [change(step * (np.arange(len(step)) == i)) for i in range(len(step))]
            matrix = np.array(columns).T / step
            values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
            return np.asarray((vectors * values.clip(0, 1)) @ vectors.T)
    return diagonal.clip(0, 1)
