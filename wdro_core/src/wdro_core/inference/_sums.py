"""Sums over the rows of sparse matrices, and the sum of squares that makes them a variance."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import has_one_per_row, scaled_rows, weighted_gram


def one_per_row(codes: Codes, count: int, values: Vector | None = None) -> sparse.csr_array:
    """Return the rows × count matrix with each row's value, or 1, in the column of its code."""
    values = np.ones(len(codes)) if values is None else values
    starts = np.arange(len(codes) + 1, dtype=np.int32 if len(codes) < 2**31 - 1 else np.int64)
    return sparse.csr_array((values, codes.astype(starts.dtype), starts), (len(codes), count))


def as_column(values: Vector) -> sparse.csr_array:
    return one_per_row(np.zeros(len(values), dtype=np.intp), 1, values)


def dense(matrix: Any) -> Vector:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def summed(codes: Codes, count: int, weights: Vector, matrix: sparse.csr_array) -> sparse.csr_array:
    """Add up the weighted rows of a matrix within each code."""
    width = matrix.shape[1]
    if has_one_per_row(matrix) and count * width <= len(codes):
        cells = codes * np.intp(width) + matrix.indices
        sums = np.bincount(cells, weights * matrix.data, count * width)
        return sparse.csr_array(sums.reshape(count, width))
    summing = one_per_row(codes, count, weights).T
    if matrix.nnz == len(codes) * width > count * width and matrix.has_canonical_format:
        return sparse.csr_array(summing @ matrix.data.reshape(-1, width))  # no entry is absent
    return summing.tocsr() @ matrix


def placed(
    blocks: Sequence[sparse.csr_array], rows: Sequence[Codes], length: int
) -> sparse.csr_array:
    """Put blocks side by side, each in its own rows (in rising order) of a longer matrix."""
    if len(blocks) == 1 and len(rows[0]) == length:
        return blocks[0]
    positions = np.concatenate(rows)
    return one_per_row(positions, length).T.tocsr() @ sparse.block_diag(blocks, format="csr")


@attrs.frozen(eq=False)
class SumOfSquares:
    """The variance Σ factor · (z − centre)² of a total, from its units' parts z.

    Attributes:
        factors: One for each unit.
        centre_of_unit: The row of `averaging` that each unit is compared with.
        averaging: Centres × units.
    """

    factors: Vector
    centre_of_unit: Codes
    averaging: sparse.csr_array

    @classmethod
    def uncentred(cls, factors: Vector) -> Self:
        units = len(factors)
        return cls(factors, np.zeros(units, dtype=np.intp), sparse.csr_array((1, units)))

    def of(self, totals: Vector) -> Vector:
        """Return the variance for each column of a dense units × figures array."""
        centres = (self.averaging @ totals)[self.centre_of_unit]
        return np.asarray(self.factors @ (totals - centres) ** 2)

    def of_columns(self, totals: sparse.csr_array) -> Vector:
        """Do likewise for a sparse one, which stays sparse."""
        centres, pulls = self.centred(totals)
        return np.asarray(self.factors @ totals**2 - 2 * (centres * pulls).sum(axis=0))

    def between(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        """Return the covariance of each column of `left` with each of `right`."""
        return CrossProducts.of(self.cross_sums(left, right)).covariance()

    def shared_with(self, other: Self) -> Self:
        """Return that for covariances between two corrections of the same units."""
        return attrs.evolve(self, factors=np.sqrt(self.factors * other.factors))

    @property
    def centre_shares(self) -> Vector:
        """For each centre, the part that any one of its units has in it."""
        return dense(self.averaging.max(axis=1)).ravel()

    def centred(self, totals: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return C and P for which the variance of a column z is factors · z² − 2 (Cz) · (Pz)."""
        return _centred(*self._centre_sums(totals))

    def cross_sums(self, left: sparse.csr_array, right: sparse.csr_array) -> tuple[Any, ...]:
        """Return what `CrossProducts` needs, as sums that add up over blocks of units."""
        own = self._centre_sums(left)
        other = own if right is left else self._centre_sums(right)
        return weighted_gram(left, self.factors, right), own, other

    def _centre_sums(self, totals: sparse.csr_array) -> tuple[Any, Any, Any]:
        count = self.averaging.shape[0]
        sums = summed(self.centre_of_unit, count, self.factors, totals)
        return self.averaging @ totals, sums, np.bincount(self.centre_of_unit, self.factors, count)


def _centred(centres: Any, sums: Any, factors: Vector) -> tuple[sparse.csr_array, sparse.csr_array]:
    return centres, sums - scaled_rows(factors / 2, centres)


@attrs.frozen(eq=False)
class CrossProducts:
    """Σ factor · left · right, and `SumOfSquares.centred` of both: a covariance in sparse parts."""

    products: Any
    left: Sequence[Any]
    right: Sequence[Any]

    @classmethod
    def of(cls, sums: tuple[Any, ...]) -> Self:
        return cls(sums[0], _centred(*sums[1]), _centred(*sums[2]))

    def mixed(self, left: Vector, right: Vector) -> Self:
        """Return those of mixtures of the left columns with mixtures of the right."""
        centred = [each @ left for each in self.left], [each @ right for each in self.right]
        return type(self)(left.T @ (self.products @ right), *centred)

    def covariance(self) -> Any:
        return self.products - self.left[0].T @ self.right[1] - self.left[1].T @ self.right[0]
