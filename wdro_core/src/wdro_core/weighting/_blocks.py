"""Blocks of rows. The dual method sees the data only as sums over them.

With dual variables y, the unit with columns F gets the score u = y·F and the ratio g(u), clipped
to its bounds. A pass returns the weighted column sums and their derivative in y.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import combinations
from typing import Any, Protocol, Self, TypeVar

import attrs
import numpy as np
from scipy import sparse

from wdro_core.numerics import Vector
from wdro_core.tables import Codes
from wdro_core.weighting._bounds import Bounds, Units
from wdro_core.weighting._factors import MOST_DENSE, Factor, Gram, cross_table, fits_table

T = TypeVar("T")


@attrs.frozen
class Distance:
    """A regularizer's calibration function: the hooks `ratio` and `factorises`."""

    ratio: Callable[[Vector], tuple[Vector, Vector]]
    factorises: bool = False


def _linear(u: Vector) -> tuple[Vector, Vector]:
    return 1 + u, np.ones_like(u)


def _exponential(u: Vector) -> tuple[Vector, Vector]:
    return (np.exp(u),) * 2


LINEAR = Distance(_linear)
"""For questions of feasibility, which no distance affects. It reaches bounds in finite steps."""


@attrs.frozen(eq=False)
class Query:
    """A point of the dual problem, with all that a block needs to evaluate it."""

    distance: Distance
    bounds: Bounds
    y: Vector

    @classmethod
    def at_reference(cls, size: int) -> Self:
        """The query that gives every unit the ratio 1."""
        return cls(Distance(_exponential, factorises=True), Bounds(), np.zeros(size))

    @property
    def factorises(self) -> bool:
        return self.distance.factorises and not self.bounds.given


@attrs.frozen(eq=False)
class Moments:
    """The weighted sum of each column, and its derivative in y if that was asked for."""

    means: Vector
    hessian: Any = None

    def __add__(self, other: Self) -> "Moments":
        hessian = None if self.hessian is None else self.hessian + other.hessian
        return Moments(self.means + other.means, hessian)


class Blocks(Protocol):
    """Blocks of rows, wherever they are."""

    def total(self, function: Callable[..., T], *arguments: Any) -> T:
        """Add up `function(block, *arguments)` over the blocks, with `+`."""


@attrs.frozen(eq=False)
class LocalBlocks:
    """Blocks in this process."""

    blocks: Sequence["Block | TableBlock"]

    def total(self, function: Callable[..., T], *arguments: Any) -> T:
        return reduce(operator.add, (function(block, *arguments) for block in self.blocks))


class Block(ABC):
    """Some units and their columns."""

    units: Units

    @property
    @abstractmethod
    def length(self) -> int:
        """The number of units."""

    @abstractmethod
    def scores(self, y: Vector) -> Vector:
        """Return Fᵀ y."""

    @abstractmethod
    def sums(self, weights: Vector, slopes: Vector | None) -> Moments:
        """Return F weights and, unless `slopes` is None, F diag(slopes) Fᵀ."""

    @property
    def explicit(self) -> "Block":
        """This block in a form with `units` and `scores`, which only a table of counts lacks."""
        return self

    def ratios(self, query: Query) -> tuple[Vector, Vector]:
        """Return each unit's ratio, and its derivative in the score."""
        ratios, slopes = query.distance.ratio(self.scores(query.y))
        if query.factorises:
            return ratios, slopes
        clipped = np.clip(ratios, *self.units.box(query.bounds))
        # The cap keeps a slope that overflowed beyond a bound from becoming ∞ · 0.
        slopes = np.minimum(slopes, 1e300)
        slopes *= clipped == ratios
        return clipped, slopes

    def moments(self, query: Query, hessian: bool) -> Moments:
        ratios, slopes = self.ratios(query)
        mass = self.units.mass
        weights = ratios * mass
        if not hessian:
            return self.sums(weights, None)
        return self.sums(weights, weights if slopes is ratios else slopes * mass)


def moments(block: "Block | TableBlock", query: Query, hessian: bool) -> Moments:
    """Make one pass. A trial step may overflow, which the line search then sees and rejects."""
    with np.errstate(over="ignore", invalid="ignore"):
        return block.moments(query, hessian)


@attrs.frozen(eq=False, slots=False)
class MatrixBlock(Block):
    """Any columns, as a dense or sparse matrix with a row for each column of the problem."""

    matrix: Any
    units: Units

    @property
    def length(self) -> int:
        return int(self.matrix.shape[1])

    def scores(self, y: Vector) -> Vector:
        return np.asarray(y @ self.matrix)

    def sums(self, weights: Vector, slopes: Vector | None) -> Moments:
        if slopes is None:
            return Moments(self.matrix @ weights)
        hessian = (self.matrix * slopes) @ self.matrix.T
        if sparse.issparse(hessian) and hessian.shape[0] <= MOST_DENSE:
            hessian = hessian.toarray()
        return Moments(self.matrix @ weights, hessian)


@attrs.frozen(eq=False, slots=False)
class CodedBlock(Block):
    """Categorical columns as codes, and numeric ones as the rows of `values`, at `slots`."""

    size: int
    factors: tuple[Factor, ...]
    values: Vector
    slots: Codes
    units: Units

    @property
    def length(self) -> int:
        return int(self.values.shape[1])

    def scores(self, y: Vector) -> Vector:
        first, *others = self.factors
        scores = first.scores(y).take(first.codes)
        for factor in others:
            scores += factor.scores(y).take(factor.codes)
        if len(self.slots):
            scores += np.dot(y[self.slots], self.values)
        return scores

    def sums(self, weights: Vector, slopes: Vector | None) -> Moments:
        # Widened once here, and not again by every count below.
        factors = [attrs.evolve(f, codes=f.codes.astype(np.intp)) for f in self.factors]
        means = np.zeros(self.size)
        by_cell = [_by_cell(factor, weights) for factor in factors]
        for factor, sums in zip(factors, by_cell, strict=True):
            means[factor.slots] = factor.margins(sums)
        means[self.slots] = self.values @ weights
        if slopes is None:
            return Moments(means)
        gram = Gram(self.size)
        for factor, sums in zip(factors, by_cell, strict=True):
            gram.add_factor(factor, sums if slopes is weights else _by_cell(factor, slopes))
        for first, second in combinations(factors, 2):
            if fits_table(first, second):
                table = cross_table(first, second, slopes)
            else:
                shape = first.cells, second.cells
                table = sparse.csr_array((slopes, (first.codes, second.codes)), shape=shape)
            gram.add_block(second.slots, first.slots, second.collapse(first.collapse(table).T))
        if len(self.slots):
            scaled = self.values * slopes
            gram.add_block(self.slots, self.slots, scaled @ self.values.T, mirror=False)
            for factor in factors:
                block = np.array([factor.margins(_by_cell(factor, column)) for column in scaled])
                gram.add_block(self.slots, factor.slots, block)
        return Moments(means, gram.matrix())

    def matrix(self) -> Any:
        """Write out the columns as a sparse matrix, with a row for each."""
        rows = self.length
        parts = [factor.slots[factor.members][factor.codes] for factor in self.factors]
        slots = np.hstack([*parts, np.broadcast_to(self.slots, (rows, len(self.slots)))])
        width = slots.shape[1]
        entries = np.hstack([np.ones((rows, width - len(self.slots))), self.values.T])
        starts = np.arange(rows + 1) * width
        return sparse.csc_array((entries.ravel(), slots.ravel(), starts), shape=(self.size, rows))

    def merged(self, keep_row_weights: bool) -> "Block | TableBlock":
        """Count equal rows together where that pays, and their bounds allow it."""
        units = self.units
        weighted = np.ndim(units.row_weight) > 0
        if len(self.slots) or np.ndim(units.most_base) or (weighted and keep_row_weights):
            return self
        counts = np.asarray(units.mass) if weighted or np.ndim(units.count) else None
        each = attrs.evolve(
            units,
            row_weight=1.0 if weighted else units.row_weight,
            count=units.count if counts is None else 1.0 if weighted else 1 / units.row_weight,
        )
        if len(self.factors) == 1:
            table = np.bincount(self.factors[0].codes, counts, self.factors[0].cells)
            return _cells_of(self.size, self.factors, table.astype(np.float64), each)
        if len(self.factors) == 2 and fits_table(*self.factors):
            bare = tuple(attrs.evolve(f, codes=np.empty(0, np.intp)) for f in self.factors)
            return TableBlock(self.size, bare, cross_table(*self.factors, counts), each)
        return self


def _by_cell(factor: Factor, values: Vector) -> Vector:
    return np.asarray(np.bincount(factor.codes, values, factor.cells), dtype=np.float64)


def _cells_of(size: int, factors: Sequence[Factor], table: Vector, each: Units) -> CodedBlock:
    """Make a unit of each cell of a table that has rows."""
    filled = np.flatnonzero(table > 0)
    places = np.divmod(filled, factors[1].cells) if table.ndim == 2 else (filled,)
    listed = tuple(
        attrs.evolve(factor, codes=codes.astype(np.min_scalar_type(factor.cells)))
        for factor, codes in zip(factors, places, strict=True)
    )
    units = attrs.evolve(each, count=table.take(filled) * each.count)
    return CodedBlock(size, listed, np.empty((0, len(filled))), np.empty(0, np.intp), units)


@attrs.frozen(eq=False, slots=False)
class TableBlock:
    """Rows counted into the cross table of two factors. `each` describes a count of 1.

    In unbounded raking the ratio of cell (i, j) is aᵢ bⱼ, so a pass is a few matrix products.
    """

    size: int
    factors: tuple[Factor, ...]
    table: Vector
    each: Units

    @cached_property
    def explicit(self) -> Block:
        return _cells_of(self.size, self.factors, self.table, self.each)

    def moments(self, query: Query, hessian: bool) -> Moments:
        if not query.factorises:
            return self.explicit.moments(query, hessian)
        first, second = self.factors
        a, b = (query.distance.ratio(factor.scores(query.y))[0] for factor in self.factors)
        a = a * self.each.mass
        means, gram = np.zeros(self.size), Gram(self.size)
        by_first = a * (self.table @ b)
        if hessian:
            by_level = first.collapse(self.table, a)
            # Every cell has as many levels as the factor has columns.
            by_second = by_level.sum(axis=0) * b / first.members.shape[1]
            gram.add_factor(first, by_first)
            gram.add_factor(second, by_second)
            gram.add_block(second.slots, first.slots, second.collapse(by_level.T, b))
        else:
            by_second = (a @ self.table) * b
        means[first.slots], means[second.slots] = first.margins(by_first), second.margins(by_second)
        return Moments(means, gram.matrix() if hessian else None)
