"""Finds weak slices in one part of the rows, and tests them on the rest."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from scipy import special

from wdro_core.inference import Estimate
from wdro_core.numerics import Vector, effective_size
from wdro_core.shift._assessment._features import BinnedColumn
from wdro_core.shift._assessment._rules import Rule
from wdro_core.shift._assessment._scored import (
    Mask,
    ScoredRows,
    spread_of,
    without_outliers,
)
from wdro_core.shift._assessment._search import BinRule, RuleSearch, searched_rows

_MAX_SLICES = 8
_LEAST_ROWS = 10  # in each part
_FALSE_ALARMS = 0.025  # the most that the chance of reporting any false slice can be
_PRICE = 6.0  # in z²: about what the best of a few hundred useless conditions adds
_LEAST_CONTRAST = 12.0  # in z² too: what they seldom reach, between the rows kept and left out
_LEAST_Z = 3.0  # a rule that looks no better where it was found would only dilute the tests
# Rules are sought above the mean loss plus this much of its mean deviation: about a tenth more
# squared error, or a sixth more mistakes. With many rows, far less is real but of no use.
_MATERIAL = 0.1


@attrs.frozen
class Slice:
    """Rows on which the model does worse than overall.

    Attributes:
        rule: Which rows. `str(rule)` is readable, and `rule.matches(X)` picks them out.
        rows: How many of the labelled rows meet it.
        share: Their share of the weight.
        estimate: The metric on those of them that had no part in suggesting the rule.
        p_value: For "no worse than overall" on those rows, allowing for the number of rules tested.
        population_share: The share of the population that meets the rule, if that is known.
    """

    rule: Rule
    rows: int
    share: float
    estimate: Estimate
    p_value: float
    population_share: float | None = None

    def __repr__(self) -> str:
        return f"{self.rule} ({self.share:.1%} of the sample): {self.estimate!r}"


def weak_slices(scored: ScoredRows, features: Sequence[BinnedColumn]) -> list[Slice]:
    """Return the confirmed slices, worst first."""
    searched = scored.lots < min(0.5, searched_rows(len(features)) / len(scored))
    if not features or min(searched.sum(), (~searched).sum()) < 2 * _LEAST_ROWS:
        return []
    candidates = _suggested(scored.take(searched), [each.take(searched) for each in features])
    fresh = scored.take(~searched)
    unexplained = np.ones(len(fresh), dtype=bool)
    slices = []
    for candidate in candidates:
        inside = candidate.covers(features)
        tested = inside[~searched]
        # A rule must be weak apart from its overlap with earlier ones, or it only repeats them.
        p_value = len(candidates) * _p_value(fresh, tested & unexplained)
        if p_value <= _FALSE_ALARMS:
            unexplained &= ~tested
            share = float(np.average(inside, weights=scored.weights))
            rule, estimate = candidate.rule(features), fresh.take(tested).mean()
            slices.append(Slice(rule, int(inside.sum()), share, estimate, p_value))
    worst_first = not scored.metric.higher_is_better
    return sorted(slices, key=lambda each: each.estimate.value, reverse=worst_first)


def _suggested(scored: ScoredRows, features: Sequence[BinnedColumn]) -> list[BinRule]:
    """Find the rule with the clearest excess of loss, set its rows aside, and repeat."""
    weights, losses = scored.weights, without_outliers(scored.losses)
    if np.ptp(losses) == 0:
        return []
    excess = (losses - np.average(losses, weights=weights)) / spread_of(losses, weights)
    margin = _MATERIAL * np.average(np.abs(excess), weights=weights)
    quantities = np.array([weights * excess, weights**2, np.ones(len(weights))])
    if np.ptp(weights) == 0:
        quantities = np.array([excess, quantities[-1]])
    found: list[BinRule] = []
    while len(found) < _MAX_SLICES:
        material = quantities.copy()
        material[0] -= margin * weights * quantities[-1]
        search = RuleSearch(features, material, _squared_z, _PRICE)
        # Each condition of a real slice may show little alone, so the beam goes without the margin.
        best = search.best_guided(attrs.evolve(search, quantities=quantities))
        if best.merit < _LEAST_Z**2:
            break
        left = quantities[-1] > 0
        inside = best.covers(features) & left
        # Where losses are high they vary more, and a useless condition seems to add more.
        noise = max(spread_of(excess[inside], weights[inside]) ** 2, 1)
        best = attrs.evolve(search, price=_PRICE * noise).polished(best)
        found.append(_pruned(best, features, excess, weights * left))
        quantities = quantities * ~found[-1].covers(features)
    return found


def _pruned(
    candidate: BinRule, features: Sequence[BinnedColumn], losses: Vector, weights: Vector
) -> BinRule:
    """Drop any condition whose excluded rows are not clearly better than the rule's."""
    choices, inside = candidate.choices, candidate.covers(features)
    for choice in choices if len(choices) > 1 else ():
        rest = BinRule(tuple(other for other in choices if other is not choice))
        wider = weights * rest.covers(features)
        kept, excluded = wider * inside, wider * ~inside
        if excluded.any():
            contrast = np.average(losses, weights=kept) - np.average(losses, weights=excluded)
            chance = 1 / effective_size(kept) + 1 / effective_size(excluded)
            if contrast**2 > _LEAST_CONTRAST * chance * spread_of(losses, wider) ** 2:
                continue
        return _pruned(rest, features, losses, weights)
    return candidate


def _squared_z(totals: Vector) -> Vector:
    """From the excess, the squared weights and the rows; with equal weights, those two are one."""
    excess, squares, rows = totals[0], totals[1], totals[-1]
    merit = excess * np.abs(excess) / np.maximum(squares, np.finfo(float).tiny ** 0.5)
    return np.where(rows >= _LEAST_ROWS, merit, -np.inf)


def _p_value(fresh: ScoredRows, inside: Mask) -> float:
    """Test whether these rows have a higher mean loss than all the rows."""
    if inside.sum() < _LEAST_ROWS:
        return 1.0
    part = fresh.take(inside)
    if part.clusters is not None and len(np.unique(part.clusters)) < 2:
        return 1.0
    own = part.sample(part.losses).mean("value")
    # A few rows that are all wrong have no spread of their own.
    se = max(own.se, spread_of(fresh.losses, fresh.weights) / math.sqrt(part.effective_size))
    excess = own.value - np.average(fresh.losses, weights=fresh.weights)
    return float(special.stdtr(own.degrees_of_freedom, -excess / se)) if se > 0 else 1.0
