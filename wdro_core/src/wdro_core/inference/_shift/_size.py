"""Learns the size of the unseen shift from how far off the known figures were.

As in Jin, Egami and Rothenhäusler (2024), what was not weighed on is taken to be off at random,
and the targets are witnesses to how much. The constants were set on the development studies of
contrib/benchmarks/shift_intervals.py, and fixed before its other studies were run.
"""

from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np
from scipy import special
from scipy.optimize import brentq

from wdro_core.numerics import Vector

TYPICAL_SIZE = 0.1
"""The usual shift, in spreads, where one place or period stands in for the whole."""

_SIZES = np.append(0, np.geomspace(1e-3, 3, 60))  # 0 is a sample with no shift at all
_PRIOR_CHANCE = 0.25  # of any shift; with more, the intervals of probability samples get too wide
_FEW_NUMBERS = 2.0  # so few can hardly rule a shift out, and start from half that chance
_LEAST_CHANCE = 0.1  # what targets leave of it for benchmarks to judge, since quotas can fake them
_TARGETS_RANGE = 1.0  # the sd of the logarithm of the targets' shift, between studies
_UNSEEN_RANGE = 0.35  # likewise of the unseen shift, given the targets'
_CARRY_OVER = 1 / 3  # the unseen shift grew as this power of the targets', not in proportion
_MOST_FREEDOM = 10.0  # known figures are correlated, and none is just like the outcome
_TAIL = 0.025  # the size is matched to the ends of a 95% interval
_ROOT_TOLERANCE = 1e-14  # the size is a small difference of squares, which loses digits
_ROUNDING = 1e-12  # a squared imbalance this small is 0, as in a stratum that is also a target


@attrs.frozen
class Evidence:
    """How far off the sample was on one target before weighting, or on one benchmark after it.

    Attributes:
        name: The target's or the benchmark's.
        kind: "target" or "benchmark".
        imbalance: The root mean square of the misses of its numbers, in spreads.
        chance: What chance alone would make of that, under the design.
        degrees_of_freedom: The numbers in it that are free to differ.
    """

    name: str
    kind: Literal["target", "benchmark"]
    imbalance: float
    chance: float
    degrees_of_freedom: float


@attrs.frozen
class PooledImbalance:
    """A mean squared imbalance, distributed as (size² + chance) · χ² / freedom."""

    observed: float
    chance: float
    freedom: float

    @classmethod
    def of(cls, evidence: Sequence[Evidence]) -> "PooledImbalance":
        """Let each piece count alike, however many levels it has, unless chance drowns it."""
        rows = [(each.imbalance**2, each.chance**2, each.degrees_of_freedom) for each in evidence]
        observed, chance, freedom = np.transpose(rows)
        shares = 1 / (TYPICAL_SIZE**2 + chance)
        shares /= shares.sum()
        expected = shares * (max(shares @ (observed - chance), 0) + chance + _ROUNDING)
        joint = expected.sum() ** 2 / (expected**2 / freedom).sum()
        return cls(float(shares @ observed), float(shares @ chance), min(joint, _MOST_FREEDOM))

    def updated(self, prior: Vector) -> Vector:
        """Return the probability of each of the sizes, given this."""
        variances = _SIZES**2 + self.chance + _ROUNDING
        deviances = np.log(variances) + self.observed / variances
        with np.errstate(divide="ignore"):
            scores = np.log(prior) - self.freedom / 2 * deviances
        return np.asarray(special.softmax(scores))


def _prior(chance_of_shift: float, median: float, log_sd: float) -> Vector:
    shifted = special.softmax(-((np.log(_SIZES[1:] / median) / log_sd) ** 2) / 2)
    return np.append(max(1 - chance_of_shift, 0), chance_of_shift * shifted)


def learnt_size(
    targets: Sequence[Evidence], benchmarks: Sequence[Evidence], rows: float
) -> tuple[float, float]:
    """Return the size of the unseen shift, and the probability that there is any.

    The size is uncertain, so the error is a mixture of normals. The one size returned gives a mean
    of this many rows the same 95% interval as that mixture does.
    """
    chances = _prior(0, TYPICAL_SIZE, _TARGETS_RANGE)
    sizes = TYPICAL_SIZE * (_SIZES / TYPICAL_SIZE) ** _CARRY_OVER
    if targets:
        pooled = PooledImbalance.of(targets)
        chance = _PRIOR_CHANCE * pooled.freedom / (pooled.freedom + _FEW_NUMBERS)
        chances = pooled.updated(_prior(chance, TYPICAL_SIZE, _TARGETS_RANGE))
    elif not benchmarks:
        return 0.0, 0.0
    if benchmarks:
        shifted = chances[1:].sum()
        guess = np.exp(chances[1:] @ np.log(sizes[1:]) + chances[0] * np.log(TYPICAL_SIZE))
        prior = _prior(max(shifted, _LEAST_CHANCE), guess, _UNSEEN_RANGE)
        chances, sizes = PooledImbalance.of(benchmarks).updated(prior), _SIZES
    deviations, critical = np.sqrt(1 / rows + sizes**2), -special.ndtri(_TAIL)

    def excess(deviation: float) -> float:
        return float(chances @ special.ndtr(-critical * deviation / deviations)) - _TAIL

    matched = brentq(excess, deviations[0] / 2, 2 * deviations[-1], xtol=_ROOT_TOLERANCE)
    return float(np.sqrt(max(matched**2 - 1 / rows, 0))), float(1 - chances[0])
