"""The Sinkhorn-smoothed loss of a linear model, for a normal sampler and a squared cost.

With κ = 2λ + ε/σ² and v = ‖coef‖² / κ, a row's smoothed loss is

    G(z, v) − (ε d / 2) log(κ σ² / ε),   where   G(z, v) = ε log E exp(loss(z + √(ε v) u) / ε)

and u is a standard normal number. G is in closed form for squares and for two linear pieces.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, expit, log_ndtr

from wdro_core.estimators._engine._losses import Logistic, RowLoss, Squares, TwoPiece
from wdro_core.estimators._engine._problem import Ball
from wdro_core.estimators._engine._rows import Bend
from wdro_core.numerics import Vector

_NODES = 24
_MAX_NODES = 2000
_NEGLIGIBLE = 26.0  # the integrand is dropped below exp(−26) of its peak
_ENTRIES_AT_ONCE = 1 << 15


class Smoothed(NamedTuple):
    """G and its derivatives."""

    value: Vector
    z: Vector
    v: Vector
    zz: Vector
    zv: Vector
    vv: Vector


def smoothed_loss(loss: RowLoss, z: Vector, v: float, epsilon: float) -> Smoothed:
    v = max(v, 1e-30)
    if isinstance(loss, Logistic):
        return _logistic(z, v, epsilon)
    if isinstance(loss, TwoPiece):
        return _two_piece(loss, z - loss.kink, v, epsilon)
    return _squares(z, v, epsilon)


def precision(ball: Ball, lam: float) -> float:
    """κ."""
    return 2 * lam + ball.epsilon / ball.sigma**2


def entropy_term(ball: Ball, dimension: float, lam: float) -> float:
    return -ball.epsilon * dimension / 2 * math.log1p(2 * lam * ball.sigma**2 / ball.epsilon)


def smoothed_curve(
    loss: RowLoss, ball: Ball, dimension: int, z: Vector, scalars: Vector, mu: float
) -> Bend:
    """The smoothed loss as a function of z, λρ and ‖coef‖, in which it is jointly convex.

    A tiny ε or tiny coefficients leave it all but kinked, so the solver's μ rounds it further.
    """
    lam, size = scalars[0] / ball.rho, scalars[1]
    kappa, epsilon = precision(ball, lam), max(ball.epsilon, mu)
    v, rate = size**2 / kappa, 2 / (ball.rho * kappa)
    kinked = isinstance(loss, TwoPiece)
    g = smoothed_loss(loss, z, v + kinked * mu * mu / epsilon, epsilon)
    width = math.sqrt(epsilon * v + mu * mu) if kinked else 1.0 if v < 4 else epsilon
    g = _stiffened(g, loss, z, v, width, mu)
    first = np.array([-v * rate, 2 * size / kappa])
    second = np.array([[2 * v * rate**2, -rate * first[1]], [-rate * first[1], 2 / kappa]])
    if not np.isfinite(g.value[0]):
        return Bend(g.value, 0.0)
    s = np.outer(first, g.v)
    ss = np.multiply.outer(np.outer(first, first), g.vv) + np.multiply.outer(second, g.v)
    dimensions = dimension - 1 + epsilon / ball.epsilon
    s[0] -= ball.epsilon * dimensions / 2 * rate
    ss[0, 0] += ball.epsilon * dimensions / 2 * rate**2
    value = g.value + entropy_term(ball, dimensions, lam)
    return Bend(value, g.z, g.zz, s, np.outer(first, g.zv), ss)


def _stiffened(
    g: Smoothed, loss: RowLoss, z: Vector, v: float, width: float, mu: float
) -> Smoothed:
    """Away from its kink G is all but flat, and Newton's step would have no bound."""
    if isinstance(loss, Squares):
        return g
    kink, lean = (
        (0.0, 0.5) if isinstance(loss, Logistic) else (loss.kink, (loss.low + loss.high) / 2)
    )
    extra = mu / ((z - kink + lean * v) ** 2 + width**2) / 10
    return g._replace(zz=g.zz + extra, zv=g.zv + lean * extra, vv=g.vv + lean**2 * extra)


def _squares(z: Vector, v: float, epsilon: float) -> Smoothed:
    if v >= 0.5:
        return Smoothed(*np.full((6, len(z)), np.inf))
    k = 1 / (1 - 2 * v)
    return Smoothed(
        k * z * z + epsilon / 2 * math.log(k),
        2 * k * z,
        2 * (k * z) ** 2 + epsilon * k,
        np.full_like(z, 2 * k),
        4 * k * k * z,
        8 * k**3 * z * z + 2 * epsilon * k * k,
    )


def _two_piece(loss: TwoPiece, z: Vector, v: float, epsilon: float) -> Smoothed:
    low, high, width = loss.low, loss.high, math.sqrt(epsilon * v)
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
    return Smoothed(
        epsilon * np.logaddexp(left, right),
        slope,
        v_slope,
        jump * right_z,
        jump * ((low + high) * right_z + epsilon * density * drift) / 2,
        jump * ((low + high) * right_v + epsilon * density_v) / 2,
    )


def _logistic(z: Vector, v: float, epsilon: float) -> Smoothed:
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
    return Smoothed(*np.concatenate(parts, axis=1))


def _support(far: Vector, v: float, epsilon: float) -> tuple[Vector, Vector]:
    """Where the folded integrand matters, as offsets t from `far`."""

    def height(t: Vector) -> Vector:
        return t / 2 + np.log1p(np.exp(-far - t)) - t * t / (2 * v)

    # The slope of the height is concave, so Newton's method from the right cannot overshoot.
    peak, width = np.full_like(far, v / 2), math.sqrt(epsilon * v)
    for _ in range(100):
        pull = np.tanh((far + peak) / 2) / 2
        step = (v * pull - peak) / np.maximum(1 - v * (0.25 - pull * pull), 1e-12)
        peak += step
        if np.abs(step).max() < 1e-3 * width:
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
            reach[short] *= 1.25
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
