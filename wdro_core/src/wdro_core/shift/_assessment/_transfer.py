"""Carries the metric from the labelled rows to a population that has no labels."""

import math
from collections.abc import Hashable, Sequence

import attrs
import numpy as np
from scipy import special

from wdro_core.inference import Estimate, survey
from wdro_core.numerics import Vector, effective_size
from wdro_core.shift._assessment._blind_spots import Overlap, find_overlap
from wdro_core.shift._assessment._features import BinnedColumn, Part, UnlabelledRows
from wdro_core.shift._assessment._loss_model import folds_of, forecast_losses
from wdro_core.shift._assessment._margins import calibrated, compare
from wdro_core.shift._assessment._metrics import Metric
from wdro_core.shift._assessment._scored import (
    ScoredRows,
    interval_around,
    spread_of,
    within_limits,
)

_MAX_SLOPE = 2.0  # boosting shrinks its forecasts, but seldom by more than half

# The unseen shift, in standard deviations of the loss about its forecast, is supposed to be like
# the features' (Jin, Egami and Rothenhäusler 2024). The median is taken because one or two features
# often move far for reasons of their own. The first two constants were tuned on the "tuning" tasks
# of contrib/benchmarks/assessment.py.
_LEAST_SHIFT = 0.03  # even where no feature has moved
_OF_MEDIAN_SHIFT = 0.7
_BLIND_PENALTY = 1.0  # how much worse the loss may be in a blind spot


@attrs.frozen(eq=False)
class Transfer:
    """The metric in the population.

    Attributes:
        estimate: The doubly robust estimate, with its shift interval.
        weights: The labelled rows' weights, calibrated to the population.
        feature_shifts: How far each feature has moved, in standard deviations.
        shift_size: The unseen shift that was allowed for.
    """

    population: UnlabelledRows
    overlap: Overlap
    estimate: Estimate
    weights: Vector
    feature_shifts: dict[Hashable, float]
    shift_size: float


def transfer(
    scored: ScoredRows,
    sample: Part,
    population: UnlabelledRows,
    features: Sequence[BinnedColumn],
    predictions: Sequence[BinnedColumn],
    size: float | None,
) -> Transfer:
    """Add the population's mean forecast to the calibrated sample's mean residual.

    The features and the predictions run over the sample and then the population.
    """
    count, shares, everything = len(scored), population.shares, [*features, *predictions]
    lots = np.concatenate([scored.lots, population.lots])
    margins = [compare(feature, scored.weights, shares) for feature in everything]
    weighed = attrs.evolve(scored, weights=calibrated(scored.weights, [m for m in margins if m]))
    forecasts = _forecast_scores(weighed, everything, lots)
    residuals = scored.scores - forecasts[:count]
    estimate = weighed.sample(residuals).mean("value")
    estimate += survey({"forecast": forecasts[count:]}, shares).mean("forecast")
    estimate = attrs.evolve(within_limits(estimate, scored.metric.limits), rows=count)
    spread = spread_of(residuals, weighed.weights)
    if scored.metric.is_rate and (spread == 0 or estimate.value in scored.metric.limits):
        estimate = weighed.mean()  # whose interval knows that no mistake seen is not none made
        spread = math.sqrt(estimate.interval[1] - estimate.interval[0])
    shifts = {f.name: m.shift for f, m in zip(features, margins, strict=False) if m}
    if size is None:
        typical = float(np.median([*shifts.values()] or [0]))
        size = math.hypot(_LEAST_SHIFT, _OF_MEDIAN_SHIFT * typical)
    overlap = find_overlap(features, sample, population, lots)
    # The population's own labels, once they come, are a sample too.
    deviation = spread * math.sqrt(size**2 + 1 / effective_size(shares))
    ends = _widened(estimate, scored.metric, deviation, _BLIND_PENALTY * overlap.share * spread)
    estimate = attrs.evolve(estimate, shift_interval=ends)
    ranked = dict(sorted(shifts.items(), key=lambda each: -each[1]))
    return Transfer(population, overlap, estimate, weighed.weights, ranked, size)


def _forecast_scores(scored: ScoredRows, features: Sequence[BinnedColumn], lots: Vector) -> Vector:
    """Trust the forecast as far as it proves right, so that one which is noise adds none."""
    forecasts = forecast_losses(scored, features, folds_of(lots))
    moments = np.cov(forecasts[: len(scored)], scored.losses, aweights=scored.weights, ddof=0)
    slope = np.clip(moments[0, 1] / moments[0, 0], 0, _MAX_SLOPE) if moments[0, 0] > 0 else 0.0
    return forecasts * (-slope if scored.metric.higher_is_better else slope)


def _widened(
    estimate: Estimate, metric: Metric, deviation: float, penalty: float
) -> tuple[float, float]:
    """Allow for a bias with this standard deviation, and for a penalty on the worse side."""
    value, (least, most), level = estimate.value, metric.limits, (1 + estimate.confidence) / 2
    sampling = special.stdtrit(estimate.degrees_of_freedom, level) * estimate.se
    margin = math.hypot(sampling, special.ndtri(level) * deviation)
    lower, upper = interval_around(value, margin, metric.limits)
    if metric.higher_is_better:
        lower = max(value - math.hypot(value - lower, penalty), least)
    else:
        upper = min(value + math.hypot(upper - value, penalty), most)
    return min(lower, estimate.interval[0]), max(upper, estimate.interval[1])
