"""How far a shift of size 1 moves a figure: its spread.

For the mean of a bell-shaped column, that is the standard deviation of its residual on the targets.
Taken alone, this would have a small group, or a rare answer, move by many times its own variation.
Shifts do not act so: they change a row's chance of being in the sample by some factor, which moves
a figure in proportion to its mean absolute influence. So the spread is reduced where the influence
lies in few rows. A group's mean then moves as far as anyone's, and a rare share by a like factor.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._leverage import joint_regressors
from wdro_core.inference._statistic import quotient
from wdro_core.inference._steps import Derivative
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import CHUNK, least_norm_solver, scaled_rows, weighted_gram

_SKEW_ALLOWED = 1.5  # an sd counts in full up to this many mean absolute deviations; normal is 1.25
_EXPLAINED = 1e-9  # a residual variance this small, beside the whole, is rounding error
_LEAST_LEFT = 0.1  # of the rows' degrees of freedom, however many columns were fitted


def squared_spread(residual: Vector, absolute: Vector, square: Vector) -> Vector:
    """Combine an influence's residual variance, mean absolute value and mean square."""
    evenness = np.minimum(quotient((_SKEW_ALLOWED * absolute) ** 2, square, 0), 1)
    return np.where(residual > _EXPLAINED * square, residual * evenness, 0)


def spread_sums(
    row_shares: Vector,
    variables: sparse.csr_array,
    mixing: sparse.csc_array,
    regressors: sparse.csr_array,
) -> tuple[Vector, Vector, Any]:
    """Return all that spreads need of the rows, as sums that also add up over parts of a table.

    They are each influence's mean absolute value and mean square, and the variables' moments.
    """
    count = mixing.shape[1]
    own, below = variables[:, :count].tocoo(), mixing[count:]
    # A figure's influence is its offset in all of its domain, plus its own entries.
    offsets = np.asarray(below.sum(axis=0))
    domains = (row_shares @ variables[:, count:]) @ (below != 0)
    shares, partners = row_shares[own.row], offsets[own.col]
    absolute, square = (
        domains * power(offsets)
        + np.bincount(own.col, shares * (power(own.data + partners) - power(partners)), count)
        for power in (np.abs, np.square)
    )
    return absolute, square, (scaled_rows(row_shares, variables).T.tocsr() @ regressors).T


@attrs.frozen(eq=False, slots=False)
class Residuals:
    """The regression, under the final weights, on all that the steps fitted."""

    weights: Vector
    derivatives: Sequence[Derivative]

    @cached_property
    def total(self) -> float:
        return float(np.abs(self.weights).sum())

    @cached_property
    def shares(self) -> Vector:
        return np.abs(self.weights) / self.total

    @property
    def _rows(self) -> int:
        return int(np.count_nonzero(self.weights))

    @cached_property
    def _regressors(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        if self.derivatives:
            return joint_regressors(self.derivatives)
        return sparse.csr_array(np.ones((len(self.weights), 1))), sparse.csr_array((1, 1))

    @cached_property
    def _gram(self) -> sparse.csr_array:
        return weighted_gram(self._regressors[0], self.shares, self._regressors[0])

    @cached_property
    def _solve(self) -> Callable[[Vector], Vector]:
        return least_norm_solver(self._gram + self._regressors[1], self._gram.diagonal())

    @cached_property
    def _overfit(self) -> float:
        """How much smaller a residual variance is than that of the errors behind it."""
        own, softness = self._gram.diagonal(), self._regressors[1].diagonal()
        fitted = quotient(own, own + softness, 0).sum()
        return max(1 - float(fitted) / self._rows, _LEAST_LEFT)

    def spreads(self, variables: sparse.csr_array, mixing: sparse.csc_array) -> Vector:
        """Return the spread of each figure, from `Statistic.factored`."""
        sums = spread_sums(self.shares, variables, mixing, self._regressors[0])
        return self._from_sums(*sums, mixing)

    def _from_sums(
        self, absolute: Vector, square: Vector, moments: Any, mixing: sparse.csc_array
    ) -> Vector:
        count = mixing.shape[1]
        residual, step = square.copy(), max(1, CHUNK // moments.shape[0])
        for start in range(0, count, step):
            part = (moments @ mixing[:, start : start + step]).toarray()
            beta = self._solve(part)
            residual[start : start + step] -= (beta * (2 * part - self._gram @ beta)).sum(axis=0)
        return self.total * np.sqrt(squared_spread(residual, absolute, square) / self._overfit)

    def parts(self, influence: Vector) -> Vector:
        """Return each row's part in a figure's error, before and after the regression: 2 × rows."""
        columns = self._regressors[0]
        beta = self._solve((columns.T @ (self.shares * influence))[:, None])[:, 0]
        return row_parts(self.weights, influence, columns @ beta, self._overfit)

    def spread_of(self, parts: Vector) -> float:
        """Return the spread of a sum of `parts`, which may come from other weights of the rows."""
        return float(np.sqrt(squared_spread(*part_sums(parts, self.shares))))


def row_parts(weights: Vector, influence: Vector, fitted: Vector, overfit: float) -> Vector:
    return np.abs(weights) * np.array([influence, (influence - fitted) / np.sqrt(overfit)])


def part_sums(parts: Vector, shares: Vector) -> Vector:
    """Return the arguments of `squared_spread`, which add up over parts of a table."""
    square, residual = parts**2 @ quotient(1, shares, 0)
    return np.array([residual, np.abs(parts[0]).sum(), square])


def share_spreads(shares: Vector) -> Vector:
    """Return the squared spread of each of these proportions, with nothing regressed out."""
    variances = shares * (1 - shares)
    return squared_spread(variances, 2 * variances, variances)
