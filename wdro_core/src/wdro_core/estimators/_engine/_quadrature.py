"""The Sinkhorn-smoothed loss of a linear model, for a normal sampler and a squared cost.

With κ = 2λ + ε/σ² and v = ‖coef‖² / κ, a row's smoothed loss is

    G(z, v) − (ε d / 2) log(κ σ² / ε),   where   G(z, v) = ε log E exp(loss(z + √(ε v) u) / ε)

and u is a standard normal number. G is in closed form for squares and for two linear pieces.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, expit, log_ndtr

from wdro_core.numerics import Vector

_NODES = 24
_MAX_NODES = 2000
_NEGLIGIBLE = 26.0  # the integrand is dropped below exp(−26) of its peak
_ENTRIES_AT_ONCE = 1 << 15
_FLAT = 1e-12  # where one peak splits into two, the height has no curvature to divide by
_PEAK_TOLERANCE = 1e-3  # of the normal density's width: the peak only places the nodes
_WIDENING = 1.25  # a range that overshoots by more spreads the nodes thin


class SinkhornLoss(NamedTuple):
    """G and its derivatives."""

    value: Vector
    z: Vector
    v: Vector
    zz: Vector
    zv: Vector
    vv: Vector


def squares(z: Vector, v: float, epsilon: float) -> SinkhornLoss:
    if v >= 0.5:
        return SinkhornLoss(*np.full((6, len(z)), np.inf))
    k = 1 / (1 - 2 * v)
    return SinkhornLoss(
        k * z * z + epsilon / 2 * math.log(k),
        2 * k * z,
        2 * (k * z) ** 2 + epsilon * k,
        np.full_like(z, 2 * k),
        4 * k * k * z,
        8 * k**3 * z * z + 2 * epsilon * k * k,
    )


def two_piece(low: float, high: float, z: Vector, v: float, epsilon: float) -> SinkhornLoss:
    width = math.sqrt(epsilon * v)
    below, above = -(z + low * v) / width, (z + high * v) / width
    left = low * (z + low * v / 2) / epsilon + log_ndtr(below)
    right = high * (z + high * v / 2) / epsilon + log_ndtr(above)
    on_left, on_right = expit(left - right), expit(right - left)
    slope, jump = low * on_left + high * on_right, high - low
    # The tilted density at the kink, where all of the loss's curvature lies.
    density = math.sqrt(2 / math.pi) / width
    density = density / sum(erfcx(np.maximum(-side / math.sqrt(2), -25)) for side in (below, above))
    variance = on_left * on_right / epsilon
    drift = -(z / v + slope) / epsilon
    v_slope = (low**2 * on_left + high**2 * on_right + epsilon * jump * density) / 2
    right_z = jump * variance + density
    right_v = on_right * (high**2 / 2 - v_slope) / epsilon + density * (high - z / v) / 2
    density_v = density * ((z * z / (2 * v * v) - v_slope) / epsilon - 1 / (2 * v))
    return SinkhornLoss(
        epsilon * np.logaddexp(left, right),
        slope,
        v_slope,
        jump * right_z,
        jump * ((low + high) * right_z + epsilon * density * drift) / 2,
        jump * ((low + high) * right_v + epsilon * density_v) / 2,
    )


def logistic(z: Vector, v: float, epsilon: float) -> SinkhornLoss:
    """The midpoint rule around the peak.

    The integrand can have two peaks. But log(1 + eᵐ) − m/2 is even, so folding the line at 0
    leaves a single peak, times a factor between 1 and 2.
    """
    centre = z + v / 2
    far = np.abs(centre)
    low, high = _support(far, v, epsilon)
    # The loss bends over a length of about 1, so the nodes must be no further apart.
    nodes = int(np.clip((high - low).max(), _NODES, _MAX_NODES))
    step = max(_ENTRIES_AT_ONCE // nodes, 1)
    blocks = [slice(start, start + step) for start in range(0, len(z), step)]
    parts = [_midpoint(centre[at], low[at], high[at], nodes, v, epsilon) for at in blocks]
    return SinkhornLoss(*np.concatenate(parts, axis=1))


def _support(far: Vector, v: float, epsilon: float) -> tuple[Vector, Vector]:
    """Where the folded integrand matters, as offsets t from `far`."""

    def height(t: Vector) -> Vector:
        return t / 2 + np.log1p(np.exp(-far - t)) - t * t / (2 * v)

    # The slope of the height is concave, so Newton's method from the right cannot overshoot.
    peak, width = np.full_like(far, v / 2), math.sqrt(epsilon * v)
    for _ in range(100):
        pull = np.tanh((far + peak) / 2) / 2
        step = (v * pull - peak) / np.maximum(1 - v * (1 / 4 - pull * pull), _FLAT)
        peak += step
        if np.abs(step).max() < _PEAK_TOLERANCE * width:
            break
    floor = height(peak) - _NEGLIGIBLE * epsilon
    ends = []
    for side in (-1, 1):
        # No peak is narrower than the normal density's own.
        reach = np.full_like(far, width * math.sqrt(2 * _NEGLIGIBLE))
        for _ in range(100):
            end = np.maximum(peak + side * reach, -far)
            short = (height(end) > floor + 2 * epsilon) & (end > -far)
            if not short.any():
                break
            reach[short] *= _WIDENING
        ends.append(end)
    return ends[0], ends[1]


def _midpoint(
    centre: Vector, low: Vector, high: Vector, nodes: int, v: float, epsilon: float
) -> Vector:
    far, spacing = np.abs(centre), (high - low) / nodes
    t = low + spacing * (np.arange(nodes) + 0.5)[:, None]
    small = np.exp(-far - t)
    exponent = (t / 2 + np.log1p(small) - t * t / (2 * v)) / epsilon
    top = exponent.max(axis=0)
    near = np.exp(exponent - top)
    mirrored = near * np.exp(np.maximum(-2 * (far + t) * far / (v * epsilon), -700))
    total = (near + mirrored).sum(axis=0)
    # Completing the square in m/2 − (m − z)² / 2v leaves the constant z/2 + v/8.
    value = epsilon * (top + np.log(total * spacing / math.sqrt(2 * math.pi * epsilon * v)))
    value += (far + centre) / 2 - v / 8

    chance = np.concatenate([near, mirrored]) / total
    half = np.copysign(1 / (1 + small) - 0.5, centre)
    first = 0.5 + np.concatenate([half, -half])
    second = first * (1 - first)
    third = second * (1 - 2 * first)
    fourth = second * (1 - 6 * second)
    # By the heat equation, a derivative in v is a mean of this.
    heat = (first * first + epsilon * second) / 2
    heat_z = first * second + epsilon * third / 2
    heat_zz = second * second + first * third + epsilon * fourth / 2

    def mean(values: Vector) -> Vector:
        return np.asarray(np.einsum("ij,ij->j", chance, values))

    z_slope, v_slope = mean(first), mean(heat)
    off_z, off_v = first - z_slope, heat - v_slope
    zz = mean(second + off_z * off_z / epsilon)
    zv = mean(heat_z + off_z * off_v / epsilon)
    vv = mean(first * heat_z + epsilon * heat_zz / 2 + off_v * off_v / epsilon)
    return np.array([value, z_slope, v_slope, zz, zv, vv])
