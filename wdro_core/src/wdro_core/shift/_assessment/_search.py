"""A beam search for the short rule whose rows score highest (subgroup discovery)."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import attrs
import numpy as np

from wdro_core.numerics import Codes, Vector
from wdro_core.shift._assessment._features import BinnedColumn
from wdro_core.shift._assessment._rules import Rule, condition_of
from wdro_core.shift._assessment._scored import Mask

_MAX_CONDITIONS = 3  # longer rules are not read
_MAX_NAMED_LEVELS = 4  # likewise
_BEAM = 5
_EXTRA_TERM = 0.5  # the length of a range's second end, or a further level, in conditions
_SEARCHED_CELLS = 3_000_000  # rows × features; it keeps one search under a second
_LEAST_SEARCHED_ROWS = 10_000

Merit = Callable[[Vector], Vector]
"""From the totals of some candidates, quantities × candidates, to the merit of each."""


def searched_rows(features: int) -> int:
    """Return the most rows to search. A longer table is sampled."""
    return max(_SEARCHED_CELLS // max(features, 1), _LEAST_SEARCHED_ROWS)


@attrs.frozen(eq=False)
class Choice:
    """Some bins of one feature, and the length of the condition that names them."""

    feature: int
    bins: Mask
    length: float


@attrs.frozen(eq=False)
class BinRule:
    """A rule in terms of bins."""

    choices: tuple[Choice, ...] = ()
    merit: float = -np.inf

    def penalised(self, price: float) -> float:
        return self.merit - price * sum(choice.length for choice in self.choices)

    def covers(self, features: Sequence[BinnedColumn]) -> Mask:
        inside = np.ones(len(features[0].codes), dtype=bool)
        for choice in self.choices:
            inside &= choice.bins.take(features[choice.feature].codes)
        return inside

    def rule(self, features: Sequence[BinnedColumn]) -> Rule:
        ordered = sorted(self.choices, key=lambda choice: choice.feature)
        return Rule(tuple(condition_of(features[each.feature], each.bins) for each in ordered))


@attrs.frozen(eq=False)
class RuleSearch:
    """A search among some rows.

    Attributes:
        features: The columns that rules may use.
        quantities: Quantities × rows. A rule is judged by their totals over its rows.
        merit: Judges those totals.
        price: The merit that each condition must add.
        least_width: Of a range with two ends, in the feature's standard deviations.
    """

    features: Sequence[BinnedColumn]
    quantities: Vector
    merit: Merit
    price: float
    least_width: float = 0.0

    def best(self) -> BinRule:
        return max((self.polished(beam[0]) for beam in self._beams()), key=self._penalised)

    def best_guided(self, guide: "RuleSearch") -> BinRule:
        """Return the best of the rules that a search with other quantities finds promising."""
        rules = (guide.polished(each) for beam in guide._beams() for each in beam)
        return max(map(self.polished, rules), key=self._penalised)

    def _beams(self) -> Iterator[list[BinRule]]:
        """Yield the best few rules of each length, best first."""
        beam = [BinRule()]
        for _ in range(min(_MAX_CONDITIONS, len(self.features))):
            found: dict[frozenset[int], BinRule] = {}
            children = [child for parent in beam for child in self._children(parent)]
            for child in sorted(children, key=self._penalised, reverse=True):
                found.setdefault(frozenset(choice.feature for choice in child.choices), child)
            yield (beam := list(found.values())[:_BEAM])

    def polished(self, candidate: BinRule) -> BinRule:
        """Choose each condition again, given the others, and drop those that do not pay."""
        candidate = self._judged(candidate.choices)
        for feature in 2 * [choice.feature for choice in candidate.choices]:
            others = tuple(choice for choice in candidate.choices if choice.feature != feature)
            if len(others) < len(candidate.choices):
                rest = self._judged(others) if others else BinRule()
                options = [rest] * bool(others) + [candidate, *self._children(rest, [feature])]
                candidate = max(options, key=self._penalised)
        return candidate

    def _judged(self, choices: tuple[Choice, ...]) -> BinRule:
        totals = self.quantities @ BinRule(choices).covers(self.features)
        return BinRule(choices, float(self.merit(totals[:, None])[0]))

    def _penalised(self, candidate: BinRule) -> float:
        return candidate.penalised(self.price)

    def _children(self, parent: BinRule, only: Sequence[int] | None = None) -> list[BinRule]:
        """Return the best rule that adds a condition on each feature not yet used."""
        rows = np.flatnonzero(parent.covers(self.features))
        quantities = self.quantities.take(rows, axis=1)
        used = {choice.feature for choice in parent.choices}
        children = []
        for index in only or [i for i in range(len(self.features)) if i not in used]:
            feature = self.features[index]
            codes = feature.codes.take(rows).astype(np.intp)
            totals = np.array(
                [np.bincount(codes, each, feature.size) for each in quantities], float
            )
            options, lengths = (
                self._level_sets(totals) if feature.cuts is None else _ranges(feature.size)
            )
            merits = self.merit(totals @ options)
            if self.least_width and feature.cuts is not None:
                merits[_widths(feature) < self.least_width] = -np.inf
            pick = int(np.argmax(merits - self.price * lengths))
            choice = Choice(index, options[:, pick] > 0, float(lengths[pick]))
            children.append(BinRule((*parent.choices, choice), float(merits[pick])))
        return children

    def _level_sets(self, totals: Vector) -> tuple[Vector, Vector]:
        """Return bins × options: the few most promising levels, or all but the few least."""
        size = totals.shape[1]
        nameable: Codes = np.delete(np.arange(size), size - 2)
        alone = totals[:, nameable]
        best = nameable[np.argsort(-self.merit(alone), kind="stable")]
        worst = nameable[
            np.argsort(-self.merit(totals.sum(axis=1)[:, None] - alone), kind="stable")
        ]
        count = min(_MAX_NAMED_LEVELS, len(nameable))
        options = np.zeros((size, 2 * count))
        options[:, count:] = 1
        for i in range(count):
            options[best[i], i:count], options[worst[i], count + i :] = 1, 0
        lengths = 1 + _EXTRA_TERM * np.arange(count)
        # Of two ways to say one thing, "is" reads better than "is not".
        return options, np.concatenate([lengths, lengths + _EXTRA_TERM / 10])


def _widths(feature: BinnedColumn) -> Vector:
    """Return the width of each of `_ranges`, in standard deviations."""
    assert feature.cuts is not None
    first, last = _runs(feature.size)
    ends = np.concatenate([[-np.inf], feature.cuts, [np.inf]])
    return np.append(np.inf, (ends[last + 1] - ends[first]) / feature.spread)


@cache
def _runs(size: int) -> tuple[Codes, Codes]:
    first, last = np.triu_indices(size - 1)
    return first, last


@cache
def _ranges(size: int) -> tuple[Vector, Vector]:
    """Return bins × options, which are the missing and each run of other bins, and lengths."""
    first, last = _runs(size)
    bins = np.arange(size)[:, None]
    runs = (first <= bins) & (bins <= last)
    ends = (first > 0).astype(int) + (last < size - 2)
    lengths = 1 + _EXTRA_TERM * ((ends == 2) & (first < last)) + _EXTRA_TERM / 10 * ends
    return np.column_stack([bins == size - 1, runs]).astype(float), np.append(1.0, lengths)
