"""Sums over the rows of sparse matrices, and the sum of squares that makes them a variance."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.numerics import Codes, Vector

_DENSE_GAIN = 16  # a dense product does at least so many multiplications in a sparse one's time
_LEAST_PAIRS = 100  # with fewer in a row, making the rows dense costs more than it saves
_DENSE_ROWS = 8_192  # at a time, which bounds the scratch memory


def one_per_row(codes: Codes, count: int, values: Vector | None = None) -> sparse.csr_array:
    """Return the rows × count matrix with each row's value, or 1, in the column of its code."""
    values = np.ones(len(codes)) if values is None else values
    starts = np.arange(len(codes) + 1, dtype=np.int32 if len(codes) < 2**31 - 1 else np.int64)
    return sparse.csr_array((values, codes.astype(starts.dtype), starts), (len(codes), count))


def scaled_rows(scale: Vector, matrix: sparse.csr_array) -> sparse.csr_array:
    """Return diag(scale) · matrix."""
    matrix.sum_duplicates()  # the two share their indices, which SciPy may later sort in place
    repeated = scale if _has_one_per_row(matrix) else scale.repeat(np.diff(matrix.indptr))
    return sparse.csr_array((matrix.data * repeated, matrix.indices, matrix.indptr), matrix.shape)


def summed(codes: Codes, count: int, weights: Vector, matrix: sparse.csr_array) -> sparse.csr_array:
    """Add up the weighted rows of a matrix within each code."""
    width = matrix.shape[1]
    if _has_one_per_row(matrix) and count * width <= len(codes):
        cells = codes * np.intp(width) + matrix.indices
        sums = np.bincount(cells, weights * matrix.data, count * width)
        return sparse.csr_array(sums.reshape(count, width))
    return one_per_row(codes, count, weights).T.tocsr() @ matrix


def _has_one_per_row(matrix: sparse.csr_array) -> bool:
    return matrix.nnz == matrix.shape[0] and bool((matrix.indptr[1:] > matrix.indptr[:-1]).all())


def placed(
    blocks: Sequence[sparse.csr_array], rows: Sequence[Codes], length: int
) -> sparse.csr_array:
    """Put blocks side by side, each in its own rows (in rising order) of a longer matrix."""
    if len(blocks) == 1 and len(rows[0]) == length:
        return blocks[0]
    positions = np.concatenate(rows)
    return one_per_row(positions, length).T.tocsr() @ sparse.block_diag(blocks, format="csr")


def weighted_gram(
    left: sparse.csr_array, weights: Vector, right: sparse.csr_array
) -> sparse.csr_array:
    """Return left′ · diag(weights) · right."""
    rows, pairs = len(weights), left.shape[1] * right.shape[1]
    sparse_work = left.nnz * right.nnz / max(rows, 1)
    if sparse_work <= rows * max(_LEAST_PAIRS, pairs / _DENSE_GAIN):
        return scaled_rows(weights, left).T.tocsr() @ right
    gram = np.zeros((left.shape[1], right.shape[1]))
    for part in (slice(start, start + _DENSE_ROWS) for start in range(0, rows, _DENSE_ROWS)):
        block = left[part].toarray()
        gram += (block.T * weights[part]) @ (block if right is left else right[part].toarray())
    return sparse.csr_array(gram)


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
