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


def summed(codes: Codes, count: int, weights: Vector, matrix: sparse.csr_array) -> sparse.csr_array:
    """Add up the weighted rows of a matrix within each code."""
    width = matrix.shape[1]
    if has_one_per_row(matrix) and count * width <= len(codes):
        cells = codes * np.intp(width) + matrix.indices
        sums = np.bincount(cells, weights * matrix.data, count * width)
        return sparse.csr_array(sums.reshape(count, width))
    return one_per_row(codes, count, weights).T.tocsr() @ matrix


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

    def centred(self, totals: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return C and P for which the variance of a column z is factors · z² − 2 (Cz) · (Pz)."""
        return with_pulls(*self.centre_sums(totals))

    def centre_sums(self, totals: sparse.csr_array) -> tuple[Any, Any, Any]:
        """Return what `centred` needs of the units, as sums that add up over blocks of them."""
        count = self.averaging.shape[0]
        sums = summed(self.centre_of_unit, count, self.factors, totals)
        return self.averaging @ totals, sums, np.bincount(self.centre_of_unit, self.factors, count)

    def between(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        """Return the covariance of each column of `left` with each of `right`."""
        products = weighted_gram(left, self.factors, right)
        return centred_products(products, self.centred(left), self.centred(right))


def with_pulls(
    centres: sparse.csr_array, sums: sparse.csr_array, factors: Vector
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Turn `SumOfSquares.centre_sums` into `SumOfSquares.centred`."""
    return centres, sums - scaled_rows(factors / 2, centres)


def centred_products(
    products: sparse.csr_array, left: Sequence[sparse.csr_array], right: Sequence[sparse.csr_array]
) -> sparse.csr_array:
    """Take the centres out of Σ factor · left · right, given `SumOfSquares.centred` of both."""
    return products - left[0].T @ right[1] - left[1].T @ right[0]
