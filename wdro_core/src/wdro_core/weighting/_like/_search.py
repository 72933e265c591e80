"""Finds the shapes and interactions that stay off once the margins are met, and how hard to pull.

A term's imbalance, less what the targets explain of it, is z standard errors. Terms enter one at a
time while z² exceeds 2 log(m / k), for the k-th of m candidates: George and Foster's (2000)
empirical-Bayes threshold. The share 1 − 1 / z² of the imbalance is then taken for real.

Removing an imbalance d costs an outcome the variance d² / n, and saves it the squared bias τ² d²,
if τ is its typical coefficient on such a term. So no more than the share nτ² / (1 + nτ²) goes.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from wdro_core.inference.steps import least_norm_solver, weighted_gram
from wdro_core.numerics import Vector, effective_size
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._like._terms import Feature, Term, product_means, term_values
from wdro_core.weighting._shared._covariate import Side

TYPICAL_EFFECT = 0.15
"""τ, in standard deviations of what the margins leave of an outcome."""

_LEAST_SQUARE = 4.0  # the threshold on z², however few the candidates
_SHORTLIST = 32  # the terms whose covariances are worked out in one round
_MOST_TERMS = 40
_ROWS_PER_TERM = 20  # of effective sample size
_EXPLAINED = 0.02  # a term with less of its variance left could be moved only by a few rows


@attrs.frozen(eq=False)
class Pull:
    """A term that is balanced softly.

    Attributes:
        values: The term in each row of the sample, with NaN for gaps.
        wanted: Its mean in the population.
        z: Its imbalance when it entered, in standard errors.
        firmness: c in the penalty c · imbalance² / 2, beside the weights' divergence.
    """

    term: Term
    values: Vector
    wanted: float
    z: float
    firmness: float

    def miss(self, weights: Vector) -> float:
        return _mean(self.values, weights) - self.wanted


def expected_error(weights: Vector, pulls: Sequence[Pull]) -> float:
    """Return a typical outcome's squared error, from chance and from these terms' imbalance."""
    return 1 / effective_size(weights) + sum((TYPICAL_EFFECT * p.miss(weights)) ** 2 for p in pulls)


class TermSearch:
    """`given` names the columns whose own distribution the user has set."""

    def __init__(self, features: Sequence[Feature], population: Side, given: Any) -> None:
        self._population = population
        self._crossing = [each for each in features if each.crosses]
        self._shapes = [f for f in features if f.kind != "level" and f.covariate.name not in given]
        self._known: dict[tuple[Term, Feature], float] = {}

    def further(
        self, calibration: Calibration, weights: Vector, chosen: Sequence[Pull]
    ) -> list[Pull]:
        """Return the terms to add to those `chosen`, which are among the calibration's targets."""
        rows, effective = calibration.rows, effective_size(weights)
        shares, columns = weights[rows].clip(0) / weights.clip(0).sum(), calibration.columns()
        gram = weighted_gram(columns, shares, columns)
        solve = least_norm_solver(gram, gram.diagonal())
        # What the soft targets were left to miss is no evidence for the terms that resemble them.
        met = np.zeros(len(weights))
        met[rows] = shares * (1 + columns @ solve(calibration.shortfalls()[1][:, None])[:, 0])
        chance = 1 / effective + 1 / self._population.effective_rows
        terms, sizes = self._shortlist(met, chosen, chance)
        if not terms:
            return []
        values = [term_values(term, False) for term in terms]
        wanted = [_mean(term_values(term, True), self._population.weights) for term in terms]
        misses = np.array([_mean(x, met) for x in values]) - wanted
        centred = np.column_stack([_centred(x[rows], shares) for x in values])
        moments = columns.T @ (weighted := shares[:, None] * centred)
        covariance = centred.T @ weighted
        least = _EXPLAINED * np.maximum(covariance.diagonal(), 1)
        covariance -= moments.T @ solve(moments)
        entered, found = Counter(_family(pull.term) for pull in chosen), []
        for _ in range(min(_MOST_TERMS, int(effective / _ROWS_PER_TERM)) - len(chosen)):
            left = covariance.diagonal()
            squares = np.where(left > least, misses**2 / (chance * np.maximum(left, least)), 0)
            bars = [_threshold(sizes[f], entered[f]) for f in map(_family, terms)]
            if (excess := squares - bars)[at := int(excess.argmax())] <= 0:
                break
            firmness = min((squares[at] - 1) / left[at], TYPICAL_EFFECT**2 / chance)
            z = math.copysign(math.sqrt(squares[at]), misses[at])
            found.append(Pull(terms[at], values[at], wanted[at], z, float(firmness)))
            entered[_family(terms[at])] += 1
            slopes = covariance[at] / left[at]
            misses = misses - slopes * misses[at]
            covariance = covariance - np.outer(slopes, covariance[at])
        return found

    def _shortlist(
        self, weights: Vector, chosen: Sequence[Pull], chance: float
    ) -> tuple[list[Term], Counter[Any]]:
        """Return the terms that seem furthest off, and the number of candidates in each family."""
        pairs = [pull.term for pull in chosen if len(pull.term) == 2]
        parents = [*((each,) for each in self._crossing), *pairs]
        squares: dict[Term, float] = {}
        seen = {_identity(pull.term) for pull in chosen}
        for own, features in ([()], self._shapes), (parents, self._crossing):
            for term, square in self._screened(own, features, weights):
                if _is_sensible(term) and (identity := _identity(term)) not in seen:
                    seen.add(identity)
                    squares[term] = square / chance
        sizes = Counter(map(_family, squares))
        # What the targets explain of a term's variance is not yet known, and may be most of it.
        hope = {term: x / _threshold(sizes[_family(term)], 0) for term, x in squares.items()}
        return sorted(hope, key=hope.__getitem__, reverse=True)[:_SHORTLIST], sizes

    def _screened(
        self, parents: Sequence[Term], features: Sequence[Feature], weights: Vector
    ) -> Iterator[tuple[Term, float]]:
        """Yield each product, and its squared imbalance over its variance."""
        if not parents or not features:
            return
        if new := [each for each in parents if (each, features[0]) not in self._known]:
            wanted = product_means(new, features, self._population.weights, True)[0].tolist()
            for parent, row in zip(new, wanted, strict=True):
                self._known.update(zip(((parent, each) for each in features), row, strict=True))
        means, squares = product_means(parents, features, weights, False)
        variances = np.maximum(squares - means**2, _EXPLAINED).tolist()
        for parent, own, spreads in zip(parents, means.tolist(), variances, strict=True):
            for feature, mean, variance in zip(features, own, spreads, strict=True):
                yield (*parent, feature), (mean - self._known[parent, feature]) ** 2 / variance


def _threshold(candidates: int, entered: int) -> float:
    return max(2 * math.log(candidates / (entered + 1)), _LEAST_SQUARE)


def _family(term: Term) -> tuple[int, bool]:
    """Terms with cuts are many, so they compete apart, and do not raise the bar for the others."""
    return len(term), any(feature.kind == "cut" for feature in term)


def _identity(term: Term) -> tuple[int, ...]:
    return tuple(sorted(map(id, term)))


def _is_sensible(term: Term) -> bool:
    """Only a score is worth multiplying by itself."""
    last = term[-1]
    return all(
        f.covariate is not last.covariate or f.kind == last.kind == "score" for f in term[:-1]
    )


def _mean(values: Vector, weights: Vector) -> float:
    present = ~np.isnan(values)
    whole = weights @ present
    return float(weights @ np.where(present, values, 0) / whole) if whole else 0.0


def _centred(values: Vector, shares: Vector) -> Vector:
    """Scaled so that the mean over all rows varies as that over the rows with a value does."""
    present = ~np.isnan(values)
    whole = shares @ present or 1.0
    return np.asarray(np.where(present, values - _mean(values, shares), 0) / whole)
