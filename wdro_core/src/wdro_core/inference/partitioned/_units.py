"""The sampling units of a partitioned table: clusters, which may span partitions, or else rows.

A partition's totals of each cluster add up to the clusters' own, which the client then holds. Rows
are too many for that, so each partition returns its part in their sums of squares.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._design import Stages, filled, read_stages, support_of
from wdro_core.inference._sums import SumOfSquares, centred_products, summed, with_pulls
from wdro_core.inference.partitioned._table import Names, PartitionedTable
from wdro_core.inference.partitioned._tally import Tally, without_row_numbers
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import weighted_gram
from wdro_core.tables import Table


@attrs.frozen(eq=False, slots=False)
class TalliedDesign:
    """A design of one stage, read from a line for each cluster, or else for each stratum."""

    arguments: tuple[Any, ...]
    tally: Tally
    stages: Stages

    @classmethod
    def read(
        cls, table: PartitionedTable, cluster: Any, strata: Any, fpc: Any, lonely: Any
    ) -> Self:
        groups = table.columns(strata, "strata") + table.columns(cluster, "cluster")
        sizes = table.columns(fpc, "fpc") if isinstance(fpc, str) else ()
        tally = table.total([groups + sizes], partial(_tally_units, groups, sizes))
        with without_row_numbers():
            stages = read_stages(tally.table({}), cluster, strata, fpc, lonely, None, tally.counts)
        return cls((cluster, strata, fpc, lonely), tally, stages)

    @property
    def names(self) -> Names:
        return self.tally.names

    @property
    def has_clusters(self) -> bool:
        return self.arguments[0] is not None

    @property
    def squares(self) -> SumOfSquares:
        """For each cluster; or for each line, standing for any one of its rows."""
        return self.stages.squares

    @property
    def freedom(self) -> int:
        return self.stages.freedom

    @cached_property
    def parts(self) -> Vector:
        """Each unit's part in each centre that it belongs to."""
        return np.asarray(self.squares.averaging.max(axis=1).toarray()).ravel()

    def equals(self, other: object) -> bool:
        return isinstance(other, TalliedDesign) and self.arguments == other.arguments

    def unit_of_row(self, table: Table) -> Codes:
        """Return each row's position in `squares`."""
        units: Codes = self.stages.stages[0].by_row(np.arange(len(self.squares.factors)))
        return units.take(self.tally.line_of_row(table))

    def support_from(self, present: sparse.csr_array) -> tuple[Codes, Codes]:
        """Return `Design.support`, from the rows of each domain at each position in `squares`."""
        stage = self.stages.stages[0]
        in_strata = summed(stage.stratum_of_unit, len(stage.scale), np.ones(stage.units), present)
        return support_of(filled(present) if self.has_clusters else present.sum(axis=0), in_strata)

    def covariance(self, found: Any) -> sparse.csr_array:
        """Return the covariance of some columns, from the sum of each `Piece.variation`."""
        if self.has_clusters:
            return self.squares.between(found, found)
        variation = Variation.of(found)
        return centred_products(variation.products, variation.left, variation.right)


def _tally_units(groups: Names, sizes: Names, table: Table) -> Tally:
    # Only here can a message give the row of a gap, or of a size that is no number.
    for name in groups:
        table.groups(name)
    for name in sizes:
        table.numbers(name)
    return Tally.of(table, groups + sizes)


def variation_sums(
    squares: SumOfSquares, left: sparse.csr_array, right: sparse.csr_array
) -> tuple[Any, ...]:
    """Return what a block of units adds to a `Variation`."""
    own = squares.centre_sums(left)
    other = own if right is left else squares.centre_sums(right)
    return weighted_gram(left, squares.factors, right), own, other


@attrs.frozen(eq=False)
class Variation:
    """`SumOfSquares.between` in factors, which stay sparse where their product would not."""

    products: sparse.csr_array
    left: Sequence[sparse.csr_array]
    right: Sequence[sparse.csr_array]

    @classmethod
    def of(cls, sums: tuple[Any, ...]) -> Self:
        return cls(sums[0], with_pulls(*sums[1]), with_pulls(*sums[2]))

    def between(self, left: Vector, right: Vector) -> Vector:
        """Return the covariance of mixtures of the left columns with mixtures of the right."""
        centred = [each @ left for each in self.left], [each @ right for each in self.right]
        return np.asarray(centred_products(left.T @ (self.products @ right), *centred))
