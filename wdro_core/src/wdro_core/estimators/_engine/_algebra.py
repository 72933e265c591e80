"""Newton systems, dense while there are few unknowns and sparse for columns of many levels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from wdro_core.errors import ConvergenceError
from wdro_core.estimators._engine._tolerances import ROUNDING
from wdro_core.numerics import Codes, Vector

Matrix: TypeAlias = Any  # a dense or a sparse array
Index: TypeAlias = slice | Codes

_SPARSE_FROM_WIDTH = 600
# Rounding can leave a matrix just short of positive definite. Each diagonal entry gains a part of
# itself and then, until the matrix can be factorised, ever larger parts of the largest.
_LIFT, _JITTERS = 1e-15, (0, 1e-16, 1e-14, 1e-12, 1e-9)


def dense_if_faster(matrix: sparse.csr_array) -> Matrix:
    entries = matrix.shape[0] * matrix.shape[1]
    return matrix.toarray() if entries <= max(10 * matrix.nnz, 20_000) else matrix


class NewtonMatrix:
    """A positive definite matrix, summed from blocks."""

    def __init__(self, diagonal: Vector, *, mostly_zero: bool) -> None:
        self._positions = np.arange(len(diagonal))
        self._sparse = mostly_zero and len(diagonal) > _SPARSE_FROM_WIDTH
        self._total: Matrix = (
            sparse.diags_array(diagonal).tocsr() if self._sparse else np.diag(diagonal)
        )

    def add(self, block: Matrix, rows: Index = slice(None), columns: Index = slice(None)) -> None:
        if self._sparse:
            entries = sparse.coo_array(block)
            places = self._positions[rows][entries.row], self._positions[columns][entries.col]
            self._total += sparse.csr_array((entries.data, places), shape=self._total.shape)
            return
        place = (rows, columns) if isinstance(rows, slice) else (rows[:, None], columns)
        self._total[place] += block.toarray() if sparse.issparse(block) else block

    def add_both_ways(self, block: Matrix, rows: Index, columns: Index) -> None:
        self.add(block, rows, columns)
        self.add(block.T, columns, rows)

    def factorise(self) -> Callable[[Vector], Vector]:
        """Return a function that solves the system for the columns of its argument."""
        return self._sparse_factor() if self._sparse else self._dense_factor()

    def _dense_factor(self) -> Callable[[Vector], Vector]:
        diagonal = self._total.diagonal().copy()
        for jitter in _JITTERS:
            np.fill_diagonal(self._total, diagonal * (1 + _LIFT) + jitter * diagonal.max())
            # Not scipy's: it has a thread pool of its own, which would fight numpy's for the cores.
            with suppress(np.linalg.LinAlgError):
                factor = np.linalg.cholesky(self._total).T
                return lambda right: lapack.dpotrs(factor, right)[0]
        raise ConvergenceError(
            "The solver's equations became singular. Look for columns of extreme values, or "
            "for a radius or cost many orders of magnitude from 1."
        )

    def _sparse_factor(self) -> Callable[[Vector], Vector]:
        # Levels of one column never meet in a row, so taking the emptiest first adds no entries.
        order = np.argsort(np.diff(self._total.indptr), kind="stable")
        total = self._total + sparse.diags_array(ROUNDING * self._total.diagonal())
        factor = splu(total[order][:, order].tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)
        return lambda right: factor.solve(right[order])[np.argsort(order)]
