"""What `assess` returns."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from wdro_core.display import Cells, as_html, as_text, shown
from wdro_core.errors import InputError
from wdro_core.inference import Estimate
from wdro_core.numerics import Vector
from wdro_core.phrases import listed
from wdro_core.shift._assessment._blind_spots import BlindSpot
from wdro_core.shift._assessment._features import BinnedColumn, Part, binned, read_feature
from wdro_core.shift._assessment._metrics import Metric
from wdro_core.shift._assessment._scored import ScoredRows
from wdro_core.shift._assessment._slices import Slice, weak_slices
from wdro_core.shift._assessment._transfer import Transfer
from wdro_core.shift._assessment._worst_share import Ranking

_CURVE_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)
_HEADLINE_SHARE = 0.1
_DIGITS = 4


class Assessment:
    """A model's metric on a sample, in a population, and on the rows where it is worst.

    The curve and the slices describe the labelled sample, and are worked out on first use.

    Attributes:
        metric: Its `name`, and whether `higher_is_better`.
        observed: The metric on the sample.
        expected: The metric in the population, with a `shift_interval`. Like the attributes down
            to `weights`, it is None or empty if no population was given.
        unsupported_share: The share of the population that the sample cannot speak for.
        blind_spots: The rules that make up that share, largest first.
        new_levels: For each column, the levels that only the population has, with their shares.
        feature_shifts: How far each feature has moved, in standard deviations, largest first.
        shift_size: The unseen shift that the shift interval allows for, in those of a row's loss.
        weights: The weight of each row of X, calibrated to the population.
        notes: A sentence on each thing that was left out or guessed.
    """

    def __init__(
        self,
        scored: ScoredRows,
        observed: Estimate,
        sample: Part,
        names: Sequence[Hashable],
        confidence: Vector,
        transfer: Transfer | None,
        notes: Sequence[str],
    ) -> None:
        self._scored, self._sample, self._names = scored, sample, names
        self._confidence, self._transfer = confidence, transfer
        self.metric: Metric = scored.metric
        self.observed, self.notes = observed, tuple(notes)
        self.expected: Estimate | None = None
        self.unsupported_share: float | None = None
        self.blind_spots: tuple[BlindSpot, ...] = ()
        self.new_levels: dict[Hashable, dict[Any, float]] = {}
        self.feature_shifts: dict[Hashable, float] = {}
        self.shift_size: float | None = None
        self.weights: Vector | None = None
        if transfer is not None:
            overlap = transfer.overlap
            self.expected, self.unsupported_share = transfer.estimate, overlap.share
            self.blind_spots, self.new_levels = tuple(overlap.spots), overlap.new_levels
            self.feature_shifts, self.shift_size = transfer.feature_shifts, transfer.shift_size
            self.weights = np.zeros(sample.table.rows)
            self.weights[sample.rows] = transfer.weights

    def worst(self, share: float = _HEADLINE_SHARE) -> Estimate:
        """Estimate the metric on the worst `share` of rows that the features can single out."""
        return self._ranking.worst(share)

    @cached_property
    def curve(self) -> dict[float, Estimate]:
        """`worst` at shares from 1% to all, where they hold enough rows."""
        return {share: self.worst(share) for share in _CURVE_SHARES if self._ranking.reaches(share)}

    @property
    def headline_share(self) -> float:
        """The share that summaries lead with: a tenth, or more in a small sample."""
        return min(share for share in self.curve if share >= _HEADLINE_SHARE)

    @cached_property
    def slices(self) -> list[Slice]:
        """The weak slices, worst first. It is empty if none was confirmed."""
        found = weak_slices(self._scored, self._features)
        return [attrs.evolve(each, population_share=self._population_share(each)) for each in found]

    def to_dict(self) -> dict[str, Any]:
        """Return every finding, in dictionaries and lists."""
        return {
            "metric": self.metric.name,
            "higher_is_better": self.metric.higher_is_better,
            "observed": _fields(self.observed),
            "expected": self.expected and _fields(self.expected),
            "shift_size": self.shift_size,
            "feature_shifts": {str(name): size for name, size in self.feature_shifts.items()},
            "unsupported_share": self.unsupported_share,
            "blind_spots": [_fields(spot) for spot in self.blind_spots],
            "new_levels": [
                {"column": column, "level": _plain(level), "share": share}
                for column, levels in self.new_levels.items()
                for level, share in levels.items()
            ],
            "worst": [{"share": share} | _fields(each) for share, each in self.curve.items()],
            "slices": [_fields(each) for each in self.slices],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return "\n\n".join(
            as_text(cells, len(cells[0]) - 1, lines) if cells else "\n".join(lines)
            for lines, cells in self._blocks()
        )

    def _repr_html_(self) -> str:
        return "".join(as_html(cells or [[]], lines) for lines, cells in self._blocks())

    @cached_property
    def _features(self) -> list[BinnedColumn]:
        return [read_feature(name, [self._sample]) for name in self._names]

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self._scored, [*self._features, binned("", [self._confidence])])

    def _population_share(self, found: Slice) -> float | None:
        if self._transfer is None:
            return None
        population = self._transfer.population
        try:
            inside = found.rule.matches(population.part.table)
        except InputError:  # it lacks one of the rule's columns
            return None
        return float(population.shares @ inside[population.part.rows])

    def _blocks(self) -> list[tuple[list[str], Cells]]:
        """Return the summary's tables, each under its sentences."""
        name, level = self.metric.name, f"{100 * self.observed.confidence:g}%"
        share = self.headline_share
        figures = [["", name, f"{level} interval"], ["observed", *_cells(self.observed)]]
        figures.append([f"worst {share:.0%}", *_cells(self.curve[share])])
        if self.expected is not None:
            figures = [[*line, "with shift" * (line is figures[0])] for line in figures]
            shifted = _span(self.expected.shift_interval)
            figures.insert(2, ["expected", *_cells(self.expected), shifted])
        blocks = [([f"The model's {name} on {self.observed.rows:,} rows.", *self.notes], figures)]
        if self.unsupported_share is not None:
            spots = [[str(spot.rule), f"{spot.share:.1%}"] for spot in self.blind_spots]
            cells = [["blind spot", "share"], *spots] if spots else []
            blocks.append((self._overlap_sentences(self.unsupported_share), cells))
        if not self.slices:
            return [*blocks, (["No weak slice was confirmed."], [])]
        cells = [["slice", "share", name, f"{level} interval"]]
        cells += [[str(s.rule), f"{s.share:.1%}", *_cells(s.estimate)] for s in self.slices]
        return [*blocks, (["Weak slices, measured on rows that did not suggest them."], cells)]

    def _overlap_sentences(self, unsupported: float) -> list[str]:
        sentences = [
            f"The sample cannot speak for {unsupported:.1%} of the population."
            if unsupported
            else "No part of the population was found to lie outside the sample."
        ]
        for column, levels in self.new_levels.items():
            names = ["gaps" if level is None else f"{level!r:.40}" for level in levels]
            sentences.append(f"In {column}, only the population has {listed(names, 5)}.")
        return sentences


def _cells(estimate: Estimate) -> list[str]:
    return [shown(estimate.value, _DIGITS), _span(estimate.interval)]


def _span(ends: Any) -> str:
    return " to ".join(shown(end, _DIGITS) for end in ends)


def _fields(found: Estimate | Slice | BlindSpot) -> dict[str, Any]:
    if isinstance(found, Estimate):
        names = ("value", "se", "interval", "shift_interval", "confidence", "rows", "missing")
        return {name: getattr(found, name) for name in names}
    conditions = [
        {name: _plain(value) for name, value in attrs.asdict(condition).items()}
        for condition in found.rule.conditions
    ]
    fields = attrs.asdict(found, recurse=False) | {
        "rule": str(found.rule),
        "conditions": conditions,
    }
    return fields | ({"estimate": _fields(found.estimate)} if isinstance(found, Slice) else {})


def _plain(value: Any) -> Any:
    """Write dates, and any other level that JSON cannot hold, as text."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)
