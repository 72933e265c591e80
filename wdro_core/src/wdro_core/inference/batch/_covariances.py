"""The covariances of a measure's means in groups that share no row.

`LinearisedFigures` squares each unit's residual, z − explained · β. Multiplied out, that needs only
Σ factor · z², and sums that are linear in the influence. Those are one product of the measures with
a fixed matrix, so no residual is ever formed.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._design import Design
from wdro_core.inference._linearisation import GRAM_NOISE, Linearisation
from wdro_core.inference._replicates import Replicates, without_absent
from wdro_core.inference._statistic import quotient
from wdro_core.inference._sums import SumOfSquares, dense
from wdro_core.inference.batch._measures import MeasuredGroup
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import scaled_rows, weighted_gram

_SPARSE_COST = 16  # a product's cost for each stored entry, over that for an entry of a dense array


class UnitSums:
    """Sums weighted rows within sampling units.

    Attributes:
        matrix: Units × rows.
    """

    def __init__(self, matrix: Any) -> None:
        self.matrix = sparse.csc_array(matrix)
        self._parts: dict[bytes, tuple[Codes, sparse.csr_array]] = {}

    @classmethod
    def of(cls, design: Any, weights: Vector) -> Self:
        """Take the units of a design, or of one of its stages."""
        return cls(design.totals(weights, sparse.eye_array(len(weights), format="csr")))

    def within(self, rows: Codes) -> tuple[Codes, sparse.csr_array]:
        """Return the units that hold any of a group's rows, and the matrix for just those."""
        if (key := rows.tobytes()) not in self._parts:
            part = sparse.csr_array(self.matrix[:, rows])
            used = np.flatnonzero(np.diff(part.indptr))
            self._parts[key] = used, part[used]
        return self._parts[key]


def _rows_are_units(design: Design) -> bool:
    stages: Any = getattr(design, "stages", ())
    return len(stages) == 1 and stages[0].unit_of_row is None


def _products(left: Vector, right: Vector) -> Vector:
    """From two of terms × groups × measures to measures × groups × groups."""
    return np.asarray(left.transpose(2, 1, 0) @ right.transpose(2, 0, 1))


def _times(matrix: Any, stack: Vector) -> Vector:
    """Multiply a matrix with each of the vectors in terms × groups × measures."""
    flat = stack.reshape(len(stack), math.prod(stack.shape[1:]))
    return dense(matrix @ flat).reshape(matrix.shape[0], *stack.shape[1:])


@attrs.frozen(eq=False, slots=False)
class _ResidualSquares:
    """A sum of squared residuals.

    Attributes:
        by_row: Whether each row is a unit, so that groups share none.
    """

    squares: SumOfSquares
    units: UnitSums
    explained: sparse.csr_array
    by_row: bool

    @cached_property
    def _by_unit(self) -> list[sparse.csr_array]:
        """What the units' totals are summed with, for the cross terms, centres and pulls."""
        each = sparse.eye_array(len(self.squares.factors), format="csr")
        cross = scaled_rows(self.squares.factors, self.explained)
        return [cross, *(sparse.csr_array(part.T) for part in self.squares.centred(each))]

    @property
    def row_columns(self) -> list[sparse.csr_array]:
        """Where rows are units, the same for the influence itself. Clusters are summed first."""
        weights = self.units.matrix.diagonal()
        return [scaled_rows(weights, each) for each in self._by_unit] if self.by_row else []

    @cached_property
    def _fitted(self) -> tuple[sparse.csr_array, ...]:
        gram = weighted_gram(self.explained, self.squares.factors, self.explained)
        return gram, *self.squares.centred(self.explained)

    @cached_property
    def _row_factors(self) -> Vector:
        return np.asarray(self.squares.factors * self.units.matrix.diagonal() ** 2)

    def of(self, groups: Sequence[MeasuredGroup], beta: Vector, sums: Sequence[Vector]) -> Vector:
        gram, centres, pulls = (_times(each, beta) for each in self._fitted)
        if self.by_row:
            raw, sizes = self._by_rows(groups)
        else:
            raw, sums = self._by_units(groups)
            sizes = np.einsum("mgg->mg", raw)
        half = _products(beta, gram / 2 - sums[0]) - _products(sums[1] - centres, sums[2] - pulls)
        covariances = raw + half + half.transpose(0, 2, 1)
        real = np.einsum("mgg->mg", covariances) > GRAM_NOISE * sizes
        return np.asarray(covariances * (real[:, :, None] & real[:, None, :]))

    def _by_rows(self, groups: Sequence[MeasuredGroup]) -> tuple[Vector, Vector]:
        found = [group.influence_squares(self._row_factors[group.rows]) for group in groups]
        squares, sizes = np.transpose(found, (1, 2, 0))
        return squares[:, :, None] * np.eye(len(groups)), sizes

    def _by_units(self, groups: Sequence[MeasuredGroup]) -> tuple[Vector, list[Vector]]:
        sums = []
        raw = np.zeros((len(groups[0].means), len(groups), len(groups)))
        earlier: list[tuple[Codes, Vector]] = []
        for at, group in enumerate(groups):
            used, summing = self.units.within(group.rows)
            totals = np.ascontiguousarray(group.influence_sums(summing.T))
            sums.append([each[used].T @ totals for each in self._by_unit])
            totals *= np.sqrt(self.squares.factors[used])[:, None]
            raw[:, at, at] = np.einsum("um,um->m", totals, totals)
            for other, (theirs, their_totals) in enumerate(earlier):
                _, here, there = np.intersect1d(used, theirs, True, return_indices=True)
                shared = np.einsum("um,um->m", totals[here], their_totals[there])
                raw[:, at, other] = raw[:, other, at] = shared
            earlier.append((used, totals))
        return raw, [np.stack(each, axis=1) for each in zip(*sums, strict=True)]


class _RowBlocks:
    """Matrices with a line for each row. The fuller ones are multiplied as one dense array."""

    def __init__(self, blocks: Sequence[sparse.csr_array]) -> None:
        is_full = [each.nnz * _SPARSE_COST > each.shape[0] * each.shape[1] for each in blocks]
        self._order = np.argsort(is_full, kind="stable")
        self._ends = np.cumsum([blocks[at].shape[1] for at in self._order])[:-1]
        self._parts = []
        for full in sorted(set(is_full)):
            own = [each for each, kind in zip(blocks, is_full, strict=True) if kind == full]
            joined = sparse.hstack(own, format="csr")
            self._parts.append(joined.toarray() if full else joined)

    def influence_sums(self, groups: Sequence[MeasuredGroup]) -> list[Vector]:
        """Return, for each block, its columns × groups × measures."""
        if not self._parts:
            return []
        by_group = [np.vstack([g.influence_sums(p[g.rows]) for p in self._parts]) for g in groups]
        found = np.split(np.stack(by_group, axis=1), self._ends)
        return [found[at] for at in np.argsort(self._order)]


class LinearisedCovariances:
    """Covariances by linearisation.

    Attributes:
        height: The numbers that are held for each measure in each group.
    """

    def __init__(self, method: Linearisation) -> None:
        self._method, design, weights = method, method.design, method.weights
        squares = method.squares
        by_row, each_row = _rows_are_units(design), UnitSums(sparse.diags_array(weights))
        self._forms = [
            _ResidualSquares(squares, UnitSums.of(design, weights), method.explained, by_row),
            *(_ResidualSquares(own, each_row, fit, True) for _, own, fit in method.responses),
        ]
        blocks = [scaled_rows(weights, each.instruments) for each in method.derivatives]
        blocks += [block for form in self._forms for block in form.row_columns]
        self._blocks = _RowBlocks(blocks)
        self.height = sum(block.shape[1] for block in blocks) + (not by_row) * len(squares.factors)

    def of(self, groups: Sequence[MeasuredGroup], pooling: Vector) -> list[Vector]:
        """Return independent parts, the sample's own first, each measures × groups × groups."""
        method, steps = self._method, len(self._method.steps)
        sums = iter(self._blocks.influence_sums(groups))
        beta = effects = np.zeros((0, *pooling.T.shape))
        if moments := [each.reshape(len(each), pooling.size) for each in islice(sums, steps)]:
            found = method.fit(moments)
            beta, effects = (each.reshape(len(each), *pooling.T.shape) for each in found)
        own, *responses = (
            form.of(groups, beta, list(islice(sums, 3 * form.by_row))) for form in self._forms
        )
        roots = np.sqrt(pooling)
        return [
            own * roots[:, :, None] * roots[:, None, :] + sum(responses),
            *(_products(effects, _times(each, effects)) for _, each in method.target_covariances),
        ]


class ReplicatedCovariances:
    def __init__(self, replicates: Replicates) -> None:
        self._weights = np.ascontiguousarray(replicates.weights)
        self._coefficients = replicates.coefficients
        self.height = len(replicates)

    def of(self, groups: Sequence[MeasuredGroup], pooling: Vector) -> list[Vector]:
        stack = np.stack([self._deviations(group) for group in groups], axis=1)
        return [_products(stack, self._coefficients[:, None, None] * stack)]

    def _deviations(self, group: MeasuredGroup) -> Vector:
        deviations = quotient(*group.sums(self._weights[group.rows])) - group.means
        return without_absent(deviations.T, self._coefficients).T
