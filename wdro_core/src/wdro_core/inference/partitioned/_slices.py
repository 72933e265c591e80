"""Some rows of a partition, with their weights and units. All of this runs on the workers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._linearisation import WeightSums
from wdro_core.inference._steps import Step
from wdro_core.inference._sums import SumOfSquares, as_column, one_per_row, summed
from wdro_core.inference.partitioned._table import Names
from wdro_core.inference.partitioned._units import TalliedDesign
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import scaled_rows
from wdro_core.tables import Table, read_weights


class WeightReader(Protocol):
    """Gives the weights of any rows from some of their columns."""

    @property
    def names(self) -> Names: ...

    def weights(self, table: Table) -> Vector: ...


@attrs.frozen(eq=False)
class NamedWeights:
    """Weights in a column. Without a name they are all 1."""

    name: Any
    argument: str

    @property
    def names(self) -> Names:
        return () if self.name is None else (self.name,)

    def weights(self, table: Table) -> Vector:
        return read_weights(table, self.name, self.argument) if self.names else np.ones(table.rows)


@attrs.frozen(eq=False)
class ImpliedWeights:
    """Weights that follow from a design's fpc."""

    design: TalliedDesign

    @property
    def names(self) -> Names:
        return self.design.names

    def weights(self, table: Table) -> Vector:
        return self.design.stages.implied_weights().take(self.design.tally.line_of_row(table))


class StepRows(Protocol):
    """A step on some rows."""

    @property
    def weights(self) -> Vector: ...

    def matrices(self, *, classic: bool) -> Sequence[sparse.csr_array]:
        """Return the loadings, the instruments and the regressors of the step's `Derivative`."""

    def sums(self, variation: Callable[[Vector, sparse.csr_array], Any], *, classic: bool) -> Any:
        """Return what the step's coefficients need. `variation` is `RowSlice.variation`."""


class StepReader(Protocol):
    """The part of a step that travels to the workers."""

    @property
    def names(self) -> Names: ...

    @property
    def fingerprint(self) -> int: ...

    def check(self, partition: Table) -> int:
        """Refuse a partition that has changed, or return its part in the `fingerprint`."""

    def read(self, table: Table) -> StepRows: ...


class PartitionedStep(Protocol):
    """A step that was taken on a partitioned table."""

    @property
    def reader(self) -> StepReader: ...

    def summed(self, sums: Any, covariance: Callable[[Any], sparse.csr_array]) -> Step:
        """Return the step on no rows, with the coefficients of all. See `StepRows.sums`."""


@attrs.frozen(eq=False)
class SlicePlan:
    """All that makes a `RowSlice` of a partition."""

    base: WeightReader
    step: StepReader | None
    design: TalliedDesign
    scale: WeightSums
    classic: bool

    @property
    def names(self) -> Names:
        return (*(self.step or self.base).names, *self.design.names)

    @property
    def checks(self) -> list[Callable[[Table], int]]:
        return [self.step.check] if self.step else []


@attrs.frozen(eq=False, slots=False)
class RowSlice:
    plan: SlicePlan
    table: Table

    @cached_property
    def step(self) -> StepRows | None:
        return self.plan.step.read(self.table) if self.plan.step else None

    @cached_property
    def weights(self) -> Vector:
        return self.step.weights if self.step else self.plan.base.weights(self.table)

    @cached_property
    def shares(self) -> Vector:
        return np.abs(self.weights) / self.plan.scale.absolute

    @cached_property
    def ones(self) -> sparse.csr_array:
        return as_column(np.ones(self.table.rows))

    @cached_property
    def _matrices(self) -> Sequence[sparse.csr_array]:
        if self.step:
            return self.step.matrices(classic=self.plan.classic)
        return (*[sparse.csr_array((self.table.rows, 0))] * 2, self.ones)

    @property
    def instruments(self) -> sparse.csr_array:
        return self._matrices[1]

    @property
    def regressors(self) -> sparse.csr_array:
        return self._matrices[2]

    @property
    def explained(self) -> sparse.csr_array:
        return self.totals(np.ones(self.table.rows), self._matrices[0])

    @cached_property
    def _units(self) -> Codes:
        return self.plan.design.unit_of_row(self.table)

    @cached_property
    def squares(self) -> SumOfSquares:
        """Where rows are the units: these rows' part in the design's."""
        whole = self.plan.design.squares
        averaging = whole.averaging @ one_per_row(self._units, len(whole.factors)).T
        return SumOfSquares(
            whole.factors[self._units], whole.centre_of_unit[self._units], averaging
        )

    def by_line(self, weights: Vector, columns: sparse.csr_array) -> sparse.csr_array:
        """Add up within clusters, or else within strata."""
        return summed(self._units, len(self.plan.design.squares.factors), weights, columns)

    def totals(self, weights: Vector, columns: sparse.csr_array) -> sparse.csr_array:
        """Return this partition's part in the totals of all clusters, or else its rows'."""
        clustered = self.plan.design.has_clusters
        return self.by_line(weights, columns) if clustered else scaled_rows(weights, columns)

    def leverage_totals(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        return self.totals(self.shares, self.regressors), self.totals(self.shares, self.ones)

    def variation(self, weights: Vector, columns: sparse.csr_array) -> Any:
        """Return what this partition adds to the argument of `TalliedDesign.covariance`."""
        totals = self.totals(weights, columns)
        clustered = self.plan.design.has_clusters
        return totals if clustered else self.squares.cross_sums(totals, totals)
