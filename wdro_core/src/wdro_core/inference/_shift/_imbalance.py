"""How far off the sample was on what it was weighed to, and how far chance alone would put it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from wdro_core.inference._linearisation import Linearisation
from wdro_core.inference._shift._size import Evidence
from wdro_core.inference._shift._spread import share_spreads
from wdro_core.inference._statistic import quotient
from wdro_core.inference._steps import Derivative, Margins, Step
from wdro_core.inference._sums import SumOfSquares, one_per_row
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import chunks, scaled_rows, weighted_gram

_CONSTANT = 1e-12  # a variance this small, beside the mean square, is rounding error


def target_evidence(method: Linearisation) -> Iterator[Evidence]:
    """Compare the sample, under its design weights, with the targets of each step."""
    incoming = method.design_weights
    for step, derivative in zip(method.steps, method.derivatives[::-1], strict=True):
        yield from TargetImbalance(method, step, derivative).evidence(incoming)
        incoming = step.weights


def column_sums(columns: sparse.csr_array, start: Vector, end: Vector) -> Vector:
    """Return the columns' means under both shares, their mean squares, and their entries that no
    share could have. Like the variances and moments below, these add up over parts of a table.
    """
    squares, outside = columns**2, (columns.data < 0) | (columns.data > 1 + _CONSTANT)
    strays = np.bincount(columns.indices[outside], minlength=columns.shape[1])
    return np.array([start @ columns, end @ columns, start @ squares, end @ squares, strays])


def centred_variances(own: Vector, cross: Vector, of_size: Vector, means: Vector) -> Vector:
    """Return the variance of a column's total less mean · size, from those of the two."""
    return np.asarray((own - 2 * means * cross + means**2 * of_size).clip(0))


class TargetImbalance:
    """The columns that one step fitted, whose means are each taken within its population."""

    def __init__(self, method: Linearisation, step: Step, derivative: Derivative) -> None:
        self._method, self._step, self._columns = method, step, derivative.regressors
        self._derivative = derivative
        rows, width = self._columns.shape
        if hasattr(step, "margins"):
            self._margins: Margins = step.margins()
        else:
            first = np.zeros(width, dtype=np.intp)
            of_row = np.zeros(rows, dtype=np.intp)
            self._margins = Margins([step.description], first, first, of_row, np.zeros(width))
        of_row = self._margins.population_of_row
        self._members = one_per_row(of_row, int(of_row.max(initial=0)) + 1)

    def _shares(self, weights: Vector) -> Vector:
        sizes = weights @ self._members
        return quotient(weights, sizes[self._margins.population_of_row], 0)

    def evidence(self, incoming: Vector) -> Iterator[Evidence]:
        design_weights, outgoing = self._method.design_weights, self._step.weights
        is_response, known = self._derivative.response is not None, self._derivative.miss_variances
        if is_response:  # the respondents are compared with all who were asked
            start, end = self._shares(incoming * (outgoing != 0)), self._shares(incoming)
        else:
            start, end = self._shares(design_weights * (incoming != 0)), self._shares(outgoing)
        sums = column_sums(self._columns, start, end)
        varying = start - end * is_response
        chance = known() if known else self._chance(varying, start, sums[0])
        both = (self._columns, self._members)
        moments = (
            [weighted_gram(d.instruments, end, each) for each in both]
            for d in self._method.derivatives
        )
        return self.judged(sums, chance, moments)

    def judged(self, totals: Vector, chance: Vector, moments: Iterable[Any]) -> Iterator[Evidence]:
        """Judge by `column_sums`, the variances by chance, and each step's instruments' moments."""
        margins, (before, after, squares_before, squares_after, strays) = self._margins, totals
        wanted = after + margins.shortfalls
        chance = chance + self._target_variances(moments, after)

        # Variances are taken midway between sample and target: either alone can be near 0.
        middle, own, is_share = (before + wanted) / 2, squares_before - before**2, strays == 0
        variances = (own + np.abs(squares_after - after**2)) / 2 + (wanted - before) ** 2 / 4
        variances = np.where(is_share, middle * (1 - middle), variances)
        spreads = np.where(is_share, share_spreads(middle), variances)
        used = (margins.target_of_column >= 0) & (variances > _CONSTANT) & (spreads > 0)

        def by_target(values: Vector) -> Any:
            standardised = values[used] / variances[used]
            return np.bincount(margins.target_of_column[used], standardised, len(margins.names))

        sums = map(by_target, ((wanted - before) ** 2, chance, spreads, variances))
        for name, observed, expected, scale, count in zip(margins.names, *sums, strict=True):
            if count:
                imbalance, by_chance = np.sqrt(np.array([observed, expected]) / scale).tolist()
                yield Evidence(name, "target", imbalance, by_chance, max(round(count) - 1, 1))

    def _chance(self, varying: Vector, start: Vector, means: Vector) -> Vector:
        """Return the variance of Σ varying · (column − mean), with that from nonresponse."""
        design, both = self._method.design, (self._columns, self._members)
        columns, members = (design.totals(varying, each) for each in both)
        variances = self._variances(design.squares, columns, members, means)
        for _, squares, _ in self._method.responses:
            columns, members = (scaled_rows(start, each) for each in both)
            variances += self._variances(squares, columns, members, means)
        return variances

    def _variances(
        self, squares: SumOfSquares, columns: Any, members: Any, means: Vector
    ) -> Vector:
        population = self._margins.population_of_column
        cross = squares.between(members, columns)[population, np.arange(len(means))]
        of_size = squares.of_columns(members)[population]
        return centred_variances(squares.of_columns(columns), cross, of_size, means)

    def _target_variances(self, moments: Iterable[Any], means: Vector) -> Vector:
        """Return the variance of each column's wanted mean, where targets are estimates."""
        method, count = self._method, len(means)
        variances = np.zeros(count)
        if not self._step.estimated_targets:
            return variances
        at = (self._margins.population_of_column, np.arange(count))
        centres = sparse.csc_array((means, at), (self._members.shape[1], count))
        moments, later = list(moments), method.steps[::-1].index(self._step)
        for part in chunks(count, method.loadings.shape[1]):
            centred = [
                (own[:, part] - whole @ centres[:, part]).toarray() for own, whole in moments
            ]
            # These means were taken before the later steps, which so have no part in them.
            effects = method.fit([each * (at >= later) for at, each in enumerate(centred)])[1]
            variances[part] = sum(method.target_variances(effects))
        return variances
