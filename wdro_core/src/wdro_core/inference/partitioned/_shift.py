"""Shift intervals from sums over the partitions. The rule is that of a sample in memory."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from wdro_core.inference._shift._imbalance import TargetImbalance, centred_variances
from wdro_core.inference._shift._model import ShiftModel
from wdro_core.inference._shift._size import Evidence
from wdro_core.inference._shift._spread import ResidualSpreads, part_sums, row_parts, squared_spread
from wdro_core.inference.partitioned._figures import total_over
from wdro_core.inference.partitioned._method import SummedLinearisation
from wdro_core.inference.partitioned._slices import RowSlice, SlicePlan
from wdro_core.numerics import Vector
from wdro_core.tables import Table


class _SummedSpreads(ResidualSpreads):
    method: SummedLinearisation

    def _sums(self, figures: Any) -> Any:
        return figures.sums["spread"]

    def parts(self, figures: Any, mixed: Vector) -> Any:
        """Return what the workers make them from."""
        beta = self._solve((self._sums(figures)[2] @ mixed)[:, None])[:, 0]
        return figures, mixed, beta, self._overfit

    def spread_of(self, parts: Sequence[Any]) -> float:
        """Absolute values do not follow from those of the terms, so this takes a pass."""
        terms = [(figures.reader, *fit) for figures, *fit in parts]
        one_pass = partial(_part_sums, self.method.plan, terms)
        return float(np.sqrt(squared_spread(*total_over([each[0] for each in parts], one_pass))))


def _part_sums(plan: SlicePlan, terms: Sequence[tuple[Any, ...]], table: Table) -> Vector:
    parts = np.zeros((2, table.rows))
    for reader, mixed, beta, overfit in terms:
        piece, variables, _ = reader.read(table)
        parts += row_parts(piece.weights, variables @ mixed, piece.regressors @ beta, overfit)
    return part_sums(parts, RowSlice(plan, table).shares)


class SummedShiftModel(ShiftModel):
    method: SummedLinearisation

    @cached_property
    def residuals(self) -> ResidualSpreads:
        return _SummedSpreads(self.method)

    def _target_evidence(self) -> tuple[Evidence, ...]:
        method, sums = self.method, self.method.sums
        if not method.steps:
            return ()
        # The covariance is that of the columns and of a last 1.
        means, covariance = sums["columns"][0], method.plan.design.covariance(sums["chance"])
        own, cross = covariance.diagonal(), covariance[[-1]].toarray()[0]
        chance = centred_variances(own[:-1], cross[:-1], own[-1], means)
        comparison = TargetImbalance(method, method.steps[0], method.derivatives[0])
        return tuple(comparison.judged(sums["columns"], chance, [sums["moments"]]))
