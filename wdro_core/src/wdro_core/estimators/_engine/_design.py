"""The columns that multiply a model's coefficients: numbers, a constant, then free levels."""

import numpy as np
from scipy import sparse

from wdro_core.estimators._engine._algebra import Matrix, dense_if_faster
from wdro_core.estimators._engine._problem import Problem
from wdro_core.estimators._engine._tolerances import CLOSE
from wdro_core.factors import Indicators, SecondMoments, pack
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import MAX_DENSE, gram

_CACHED_ENTRIES = 1_000_000


class DesignMatrix:
    """The matrix, in whichever form is quickest, and its weighted Gram matrix."""

    def __init__(self, problem: Problem) -> None:
        (rows, numeric), free_levels = problem.numeric.shape, problem.free_levels
        # Against a column of zeros, the solver's ridge holds the intercept at 0.
        self.matrix: Matrix = np.empty((rows, numeric + 1), order="F")  # rows scale fastest so
        self.matrix[:, :-1], self.matrix[:, -1] = problem.numeric, problem.has_intercept
        self._factors = None
        if not len(free_levels):
            return
        blocks = [sparse.csr_array(self.matrix), problem.one_hot[:, free_levels]]
        self.matrix = sparse.hstack(blocks, format="csr")
        width = self.matrix.shape[1]
        self._size = numeric + 1 + int(problem.starts[-1])
        if rows * width < _CACHED_ENTRIES or 2 * numeric > width:
            self.matrix = dense_if_faster(self.matrix)
        elif self._size <= MAX_DENSE:
            # Counting pairs of cells is several times quicker than multiplying 0/1 columns.
            columns = zip(problem.levels.T, problem.starts, np.diff(problem.starts), strict=False)
            levels = [
                Indicators(at - start, numeric + 1 + int(start), int(n)) for at, start, n in columns
            ]
            self._factors = pack([Indicators(None, numeric, 1), *levels], rows)
            self._codes: list[Codes] = [factor.codes.astype(np.intp) for factor in self._factors]
            self._values = np.ascontiguousarray(problem.numeric.T)
            self._kept = np.r_[: numeric + 1, numeric + 1 + free_levels]

    @property
    def counts_levels(self) -> bool:
        """Whether `level_grams` can be used."""
        return self._factors is not None

    def gram(self, weights: Vector) -> Matrix:
        if not self.counts_levels:
            return gram(self.matrix, weights)
        return self._moments(weights)[np.ix_(self._kept, self._kept)]

    def level_grams(self, weights: Vector) -> tuple[Vector, Vector]:
        """Return the products of every level's 0/1 column with the others, and with the matrix."""
        of_levels = self._moments(weights)[len(self._values) + 1 :]
        return of_levels[:, len(self._values) + 1 :], of_levels[:, self._kept]

    def _moments(self, weights: Vector) -> Matrix:
        assert self._factors is not None
        moments = SecondMoments(self._size, self._factors, np.arange(len(self._values)))
        moments.add(self._codes, self._values, weights)
        return moments.matrix()


def squares_factor(problem: Problem) -> Vector:
    """For numeric columns, return F such that ‖F · (coef, intercept, 1)‖² is the mean of z²."""
    numeric, weights, target = problem.numeric, problem.weights, problem.signs * problem.offsets
    if numeric.size < _CACHED_ENTRIES:
        table = np.column_stack([DesignMatrix(problem).matrix, target])
        return np.asarray(np.linalg.qr(np.sqrt(weights)[:, None] * table, mode="r"))

    def products(values: Vector) -> Vector:
        pulls = weights * values
        return np.append(pulls @ numeric, problem.has_intercept * pulls.sum())

    # Products are several times quicker. Taken about the plain fit, a close fit keeps its digits.
    moments = np.zeros((numeric.shape[1] + 2,) * 2)
    moments[:-2, :-2] = gram(numeric, weights)
    moments[-2, :-1] = moments[:-1, -2] = problem.has_intercept * products(np.ones(len(weights)))
    plain = np.linalg.pinv(moments[:-1, :-1], CLOSE, hermitian=True) @ products(target)
    errors = target - numeric @ plain[:-1] - problem.has_intercept * plain[-1]
    moments[-1, :-1] = moments[:-1, -1] = products(errors)
    moments[-1, -1] = weights @ errors**2
    scales = np.sqrt(np.where(moments.diagonal() > 0, moments.diagonal(), 1.0))
    sizes, axes = np.linalg.eigh(moments / np.outer(scales, scales))
    factor: Vector = np.sqrt(sizes.clip(0))[:, None] * axes.T * scales
    factor[:, -1] += factor[:, :-1] @ plain
    return factor
