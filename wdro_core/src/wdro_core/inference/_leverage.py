"""Corrects a variance for what the weighting steps fitted.

Residuals from a regression on the targets are smaller than the errors behind them. As in Bell and
McCaffrey's CR2 (2002), each unit's squared residual is divided by the part 1 − h of its error that
remains, under errors whose variance is inverse to the weight. Units that the targets fit (almost)
exactly show nothing of their error, so they are given the others' pooled variance.

The degrees of freedom are Satterthwaite's, with a unit's error in proportion to its weight: the
cautious case of Imbens and Kolesár (2016), in which a cluster's rows err together.
"""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from wdro_core.inference._statistic import quotient
from wdro_core.inference._sums import SumOfSquares
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import CHUNK, chunks

_FITTED = 0.9  # past this leverage, inflating a residual would mostly inflate its neighbours' noise


@attrs.frozen(eq=False)
class Leverage:
    """What the steps' regressions leave of each unit's error.

    Attributes:
        plain: The design's sum of squares.
        squares: The same, with its factors corrected.
        pooled: The units that are fitted exactly.
        remaining: The share of a unit's error that is left after the fit and the centring.
    """

    plain: SumOfSquares
    squares: SumOfSquares
    pooled: NDArray[np.bool_]
    remaining: Vector

    @classmethod
    def of(
        cls,
        squares: SumOfSquares,
        totals: sparse.csr_array,
        unit_shares: sparse.csr_array,
        root: Any,
        centres: Sequence[Any] = (),
    ) -> Self:
        """Find it from the units' totals of the regressors and of 1, and their Gram's `whitening`.

        For only some of the units, `centres` has the `leverage_centres` and `centre_shares` of all.
        """
        centres = centres or (
            *leverage_centres(squares, totals, unit_shares),
            squares.centre_shares,
        )
        centre, masses = squares.centre_of_unit, unit_shares.toarray()[:, 0]
        alone = _norms(totals, root)
        fitted = alone + _centring(totals, root, centres[0], centre)
        # The variance of a unit's error less the centre, which holds the part `own` of it.
        own = centres[2][centre]
        whole = masses * (1 - 2 * own) + centres[1][centre]
        # A unit with next to no weight, such as a nonrespondent, only seems fitted once centred.
        leverage = np.minimum(quotient(fitted, whole, 0), quotient(alone, masses, 0))
        pooled = leverage > _FITTED
        left = 1 - np.clip(leverage, 0, _FITTED)
        corrected = attrs.evolve(squares, factors=np.where(pooled, 0, squares.factors / left))
        return cls(squares, corrected, pooled, left * (1 - own))

    def domain_sums(self, members: Any, units: Any = slice(None)) -> Vector:
        """Return what `pooling_of` needs, from these units' absolute weights in each domain."""
        parts, factors = members**2, self.plain.factors[units]
        shown = np.where(self.pooled[units], 0, factors)
        spread = quotient(shown**2, self.remaining[units], 0) @ parts**2
        return np.array([factors @ parts, shown @ parts, spread])


def pooling_of(domain_sums: Vector) -> tuple[Vector, Vector]:
    """Return what multiplies each domain's variances for pooling, and their freedom."""
    expected, seen, spread = domain_sums
    return np.where(expected > 0, quotient(expected, seen), 1), quotient(seen**2, spread, np.inf)


def leverage_centres(
    squares: SumOfSquares, totals: sparse.csr_array, unit_shares: sparse.csr_array
) -> tuple[sparse.csr_array, Vector]:
    """Return each centre's totals and its error's variance, which add up over blocks of units."""
    return squares.averaging @ totals, squares.averaging**2 @ unit_shares.toarray()[:, 0]


def _centring(
    totals: sparse.csr_array, root: Any, centres: sparse.csr_array, centre_of_unit: Codes
) -> Vector:
    """Return what centring adds to each unit's ‖totals · root‖², keeping `totals` sparse."""
    norms = _norms(centres, root)[centre_of_unit]
    if centres.shape[0] * totals.shape[0] <= totals.nnz:  # few strata: take every row with each
        products = totals @ (root @ (root.T @ centres.toarray().T))
        return np.asarray(norms - 2 * products[np.arange(len(norms)), centre_of_unit])
    entries = totals.tocoo()
    centre = centre_of_unit[entries.row]
    step = max(1, CHUNK // totals.shape[1])
    for start in range(0, centres.shape[0], step):
        solved = root @ (root.T @ centres[start : start + step].toarray().T)
        here = (centre >= start) & (centre < start + step) if step < centres.shape[0] else ...
        products = entries.data[here] * solved[entries.col[here], centre[here] - start]
        norms -= 2 * np.bincount(entries.row[here], products, len(norms))
    return norms


def _norms(rows: sparse.csr_array, root: Any) -> Vector:
    if sparse.issparse(root):
        return np.asarray(((rows @ root) ** 2).sum(axis=1))
    blocks = (rows[part] @ root for part in chunks(rows.shape[0], root.shape[1]))
    return np.concatenate([np.einsum("ij,ij->i", block, block) for block in blocks])
