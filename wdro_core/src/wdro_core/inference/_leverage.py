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

from wdro_core.inference._design import Design
from wdro_core.inference._statistic import quotient
from wdro_core.inference._steps import Derivative
from wdro_core.inference._sums import SumOfSquares, one_per_row
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import CHUNK, weighted_gram, whitening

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
    def of(cls, design: Design, weights: Vector, derivatives: Sequence[Derivative]) -> Self:
        shares, squares = np.abs(weights) / np.abs(weights).sum(), design.squares
        columns, softness = joint_regressors(derivatives)
        root = whitening(weighted_gram(columns, shares, columns) + softness)
        ones = one_per_row(np.zeros(len(shares), dtype=np.intp), 1)
        totals, masses = design.totals(shares, columns), design.totals(shares, ones)
        parts = quotient(1, np.diff(squares.averaging.indptr), 0)
        centres = leverage_centres(squares, totals, masses)
        return cls.of_units(squares, totals, masses, root, centres, parts)

    @classmethod
    def of_units(
        cls,
        squares: SumOfSquares,
        totals: sparse.csr_array,
        unit_shares: sparse.csr_array,
        root: Any,
        centres: Sequence[Any],
        parts: Vector,
    ) -> Self:
        """Find it for some of the units, from their totals of the regressors and of 1.

        `centres` are the `leverage_centres` of all units, and `parts` a unit's part in each.
        """
        centre, masses = squares.centre_of_unit, unit_shares.toarray()[:, 0]
        alone = _norms(totals, root)
        fitted = alone + _centring(totals, root, centres[0], centre)
        # The variance of a unit's error less the centre, which holds the part `own` of it.
        own = parts[centre]
        whole = masses * (1 - 2 * own) + centres[1][centre]
        # A unit with next to no weight, such as a nonrespondent, only seems fitted once centred.
        leverage = np.minimum(quotient(fitted, whole, 0), quotient(alone, masses, 0))
        pooled = leverage > _FITTED
        left = 1 - np.clip(leverage, 0, _FITTED)
        corrected = attrs.evolve(squares, factors=np.where(pooled, 0, squares.factors / left))
        return cls(squares, corrected, pooled, left * (1 - own))

    def domain_sums(self, members: sparse.csr_array) -> Vector:
        """Return what `pooling_of` needs, from the units' absolute weights in each domain."""
        parts, factors = members**2, self.plain.factors
        shown = np.where(self.pooled, 0, factors)
        spread = quotient(shown**2, self.remaining, 0) @ parts**2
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


def joint_regressors(
    derivatives: Sequence[Derivative],
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return all the columns that the steps fit, and their softness."""
    parts = [each.regressors for each in derivatives]
    softness = [
        sparse.csr_array((part.shape[1],) * 2) if each.softness is None else each.softness
        for each, part in zip(derivatives, parts, strict=True)
    ]
    columns = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
    return columns, sparse.block_diag(softness, format="csr")


def _centring(
    totals: sparse.csr_array, root: Any, centres: sparse.csr_array, centre_of_unit: Codes
) -> Vector:
    """Return what centring adds to each unit's ‖totals · root‖², keeping `totals` sparse."""
    norms = _norms(centres, root)[centre_of_unit]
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
    step = max(1, CHUNK // max(root.shape[1], 1))
    blocks = (rows[start : start + step] @ root for start in range(0, rows.shape[0], step))
    return np.concatenate([np.einsum("ij,ij->i", block, block) for block in blocks])
