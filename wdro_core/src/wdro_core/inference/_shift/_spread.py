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

from wdro_core.inference._figures import Figures
from wdro_core.inference._linearisation import Linearisation
from wdro_core.inference._statistic import quotient
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import chunks, least_norm_solver, scaled_rows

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
class ResidualSpreads:
    """The regression, under the final weights, on all that the steps fitted."""

    method: Linearisation

    @cached_property
    def _solve(self) -> Callable[[Vector], Vector]:
        gram = self.method.gram
        return least_norm_solver(gram + self.method.softness, gram.diagonal())

    @cached_property
    def _overfit(self) -> float:
        """How much smaller a residual variance is than that of the errors behind it."""
        own, softness = self.method.gram.diagonal(), self.method.softness.diagonal()
        fitted = quotient(own, own + softness, 0).sum()
        return max(1 - float(fitted) / self.method.weight_sums.rows, _LEAST_LEFT)

    def _sums(self, figures: Figures) -> tuple[Vector, Vector, Any]:
        return spread_sums(self.method.shares, *figures.factored, self.method.regressors)

    def spreads(self, figures: Figures) -> Vector:
        method, (absolute, square, moments) = self.method, self._sums(figures)
        residual = square.copy()
        for part in chunks(len(square), moments.shape[0]):
            mixed = (moments @ figures.factored[1][:, part]).toarray()
            beta = self._solve(mixed)
            residual[part] -= (beta * (2 * mixed - method.gram @ beta)).sum(axis=0)
        squared = squared_spread(residual, absolute, square) / self._overfit
        return method.weight_sums.absolute * np.sqrt(squared)

    def parts(self, figures: Figures, mixed: Vector) -> Any:
        """Return `row_parts` for a mixture of the figures' variables."""
        columns, influence = self.method.regressors, figures.factored[0] @ mixed
        beta = self._solve((columns.T @ (self.method.shares * influence))[:, None])[:, 0]
        return row_parts(self.method.weights, influence, columns @ beta, self._overfit)

    def spread_of(self, parts: Sequence[Any]) -> float:
        """Return the spread of a sum of `parts`, which may come from other weights of the rows."""
        return float(np.sqrt(squared_spread(*part_sums(sum(parts), self.method.shares))))


def row_parts(weights: Vector, influence: Vector, fitted: Vector, overfit: float) -> Vector:
    """Return each row's part in an error, before and after the regression: 2 × rows."""
    return np.abs(weights) * np.array([influence, (influence - fitted) / np.sqrt(overfit)])


def part_sums(parts: Any, shares: Vector) -> Vector:
    """Return the arguments of `squared_spread`, which add up over parts of a table."""
    square, residual = parts**2 @ quotient(1, shares, 0)
    return np.array([residual, np.abs(parts[0]).sum(), square])


def share_spreads(shares: Vector) -> Vector:
    """Return the squared spread of each of these proportions, with nothing regressed out."""
    variances = shares * (1 - shares)
    return squared_spread(variances, 2 * variances, variances)
