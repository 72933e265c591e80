"""What a sample supposes about the shift that its weights leave, and the intervals that follow."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from wdro_core.display import MAX_ROWS, Cells, as_html, as_text, left_out, shown
from wdro_core.inference._errors import Terms, coefficients_of, same_rows
from wdro_core.inference._estimate import rows_key
from wdro_core.inference._figures import Figures
from wdro_core.inference._linearisation import Linearisation
from wdro_core.inference._shift._imbalance import target_evidence
from wdro_core.inference._shift._size import Evidence, learnt_size
from wdro_core.inference._shift._spread import ResidualSpreads
from wdro_core.inference._statistic import quotient
from wdro_core.numerics import Vector
from wdro_core.tables import Table

# Groups mostly shift together: their difference was off by no more than either, not by the sum.
_LEFT_IN_COMPARISON = 0.5

_SAMPLING = "The sampling interval allows for chance in who was sampled"
_UNSEEN = f"{_SAMPLING}; the shift interval also allows for bias from what was not weighed on"


@attrs.frozen(repr=False)
class Shift:
    """How far a sample may differ from its population in what was not weighed on, and why.

    Attributes:
        size: The standard deviation of the bias that is allowed for, in an outcome's spreads. For
            most means, a spread is the standard deviation that the targets leave unexplained.
        basis: What the size comes from: "targets", "benchmarks" or "given"; or "nothing" where
            the targets show no shift beyond chance, and so cannot tell a quota sample from a
            random one.
        probability: That there is any shift, going by the evidence; NaN for a given size.
        evidence: A record for each target, and each benchmark.
    """

    size: float
    basis: Literal["targets", "benchmarks", "given", "nothing"]
    probability: float
    evidence: tuple[Evidence, ...]

    @property
    def sentence(self) -> str:
        """What each interval allows for, in plain words."""
        if self.basis == "nothing":
            return (
                f"{_SAMPLING}; the shift interval could learn nothing more, since the sample was "
                "within chance of what it was weighed to, so unless it was drawn at random (quotas "
                "look the same), give benchmarks or a size of shift."
            )
        reasons = {
            "targets": "judged by how far the sample was from what it was weighed to",
            "benchmarks": "judged by how far the weighted sample is from its benchmarks",
            "given": "as was given",
        }
        return (
            f"{_UNSEEN}, typically of {self.size:.2g} standard deviations, {reasons[self.basis]}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and the sentence, as plain numbers and text."""
        records = [attrs.asdict(each) for each in self.evidence]
        return attrs.asdict(self) | {"evidence": records, "sentence": self.sentence}

    def _cells(self) -> Cells:
        rows = [
            [each.kind, each.name, shown(each.imbalance, 2), shown(each.chance, 2)]
            for each in self.evidence[:MAX_ROWS]
        ]
        return [["evidence", "on", "off by", "by chance"], *rows, *left_out(len(self.evidence), 4)]

    def __repr__(self) -> str:
        return as_text(self._cells(), 2, [self.sentence]) if self.evidence else self.sentence

    def _repr_html_(self) -> str:
        return as_html(self._cells(), [self.sentence])


Benchmark: TypeAlias = Evidence | Callable[["ShiftModel"], Evidence]
"""Its evidence, or a way to find that under a model's design."""


@attrs.frozen
class ShiftAssumptions:
    """What the user has added to the targets' evidence."""

    benchmarks: tuple[Benchmark, ...] = ()
    size: float | None = None


@attrs.frozen(eq=False, slots=False)
class ShiftModel:
    """One sample's shift, under one design. Nothing is computed until it is asked for."""

    method: Linearisation
    assumed: ShiftAssumptions

    @cached_property
    def residuals(self) -> ResidualSpreads:
        return ResidualSpreads(self.method)

    @property
    def effective_rows(self) -> float:
        return float(self.method.weight_sums.absolute**2 / self.method.weight_sums.squares)

    def _target_evidence(self) -> tuple[Evidence, ...]:
        return tuple(target_evidence(self.method))

    @cached_property
    def shift(self) -> Shift:
        targets = self._target_evidence()
        benchmarks = tuple(
            each(self) if callable(each) else each for each in self.assumed.benchmarks
        )
        if self.assumed.size is not None:
            return Shift(self.assumed.size, "given", np.nan, targets + benchmarks)
        size, probability = learnt_size(targets, benchmarks, self.effective_rows)
        if benchmarks:
            return Shift(size, "benchmarks", probability, targets + benchmarks)
        return Shift(size, "targets" if probability > 1 / 2 else "nothing", probability, targets)

    @property
    def size(self) -> float:
        return self.shift.size if self.assumed.size is None else self.assumed.size

    def spreads(self, figures: Figures) -> Vector:
        """Return each figure's spread, on the scale of its influence."""
        if figures.statistic.has_influence:
            return self.residuals.spreads(figures) * _uncancelled(figures)
        # The spread that would give its standard error, had the rows been drawn one by one.
        return np.sqrt(figures.variances * self.effective_rows)

    @staticmethod
    def deviation_of(terms: Terms, size: float | None = None) -> float:
        """Return the standard deviation of a combination's bias, from all the samples in it.

        Each has a shift of its own size, unless one is given for all.
        """
        variance = 0.0
        samples: list[_OneSample] = []
        for figures, coefficients in coefficients_of([terms]).items():
            if not isinstance(figures, Figures) or not isinstance(figures.shift_model, ShiftModel):
                continue
            model = figures.shift_model
            own = coefficients[:, 0] * (model.size if size is None else size)
            if not figures.statistic.has_influence:
                variance += float(own**2 @ figures.spreads**2)
                continue
            table = model.method.table
            if not (sample := next((s for s in samples if same_rows(s.table, table)), None)):
                samples.append(sample := _OneSample(table, model.residuals))
            sample.add(figures, model.residuals, own * figures.se_ratios)
        return float(np.sqrt(variance + sum(sample.deviation**2 for sample in samples)))


def _uncancelled(figures: Figures) -> Vector:
    return np.where(figures.statistic.compares, _LEFT_IN_COMPARISON, 1.0)


@attrs.define(eq=False)
class _OneSample:
    """The terms of a combination that come from one set of rows, under whatever weights."""

    table: Table
    _residuals: ResidualSpreads
    _parts: list[Any] = attrs.Factory(list)
    _biases: dict[object, dict[object, float]] = attrs.Factory(
        lambda: defaultdict(lambda: defaultdict(float))
    )

    def add(self, figures: Figures, residuals: ResidualSpreads, coefficients: Vector) -> None:
        mixing, statistic = figures.factored[1], figures.statistic
        self._parts.append(
            residuals.parts(figures, mixing @ (coefficients * _uncancelled(figures)))
        )
        each = len(coefficients) // len(statistic.domains)
        for at in np.flatnonzero(coefficients).tolist():
            by_group = self._biases[statistic.title, at % each]
            by_group[rows_key(figures, at)] += coefficients[at] * figures.spreads[at]

    @property
    def deviation(self) -> float:
        """The spread of the sum, less what cancels where one figure is compared between groups."""
        biases = [list(by_group.values()) for by_group in self._biases.values()]
        net = sum(abs(sum(each)) for each in biases)
        gross = sum(np.abs(each).sum() for each in biases)
        left = max(float(quotient(net, gross, 1)), _LEFT_IN_COMPARISON)
        return left * self._residuals.spread_of(self._parts)
