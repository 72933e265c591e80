"""Blocks of rows. The dual method sees the data only as sums over them.

With dual variables y, the unit with columns F gets the score u = y·F and the ratio g(u), clipped
to its bounds. A pass returns the weighted column sums and their derivative in y.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, Protocol, Self, TypeVar

import attrs
import numpy as np
from scipy import sparse

from wdro_core.convex import Distance
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import MAX_DENSE, gram
from wdro_core.weighting._solver._bounds import Bounds, WeightUnits

T = TypeVar("T")

HUGE = 1e300  # stands in for an overflow, since ∞ · 0 is NaN


@attrs.frozen(eq=False)
class Query:
    """A point of the dual problem, with all that a block needs to evaluate it."""

    distance: Distance
    bounds: Bounds
    y: Vector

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

    blocks: Sequence["RowBlock"]

    def total(self, function: Callable[..., T], *arguments: Any) -> T:
        return reduce(operator.add, (function(block, *arguments) for block in self.blocks))


class RowBlock(Protocol):
    """Some rows and their columns."""

    @property
    def listed(self) -> "UnitBlock":
        """The same rows in a form that lists its units, as only a table of counts does not."""

    def moments(self, query: Query, hessian: bool) -> Moments:
        """Return F w and, if asked, F diag(dw/du) Fᵀ."""


@attrs.frozen(eq=False)
class UnitRun:
    """Consecutive units of a block, with their ratios and the derivatives of those."""

    rows: slice
    units: WeightUnits
    ratios: Vector
    slopes: Vector

    @classmethod
    def at(cls, rows: slice, units: WeightUnits, scores: Vector, query: Query) -> Self:
        ratios, slopes = query.distance.ratio(scores)
        if query.factorises:
            return cls(rows, units, ratios, slopes)
        clipped = np.clip(ratios, *units.box(query.bounds))
        slopes = np.minimum(slopes, HUGE)
        slopes *= clipped == ratios
        return cls(rows, units, clipped, slopes)


class UnitBlock(RowBlock):
    """A block that lists its units."""

    units: WeightUnits

    @property
    def listed(self) -> "UnitBlock":
        return self

    @property
    @abstractmethod
    def length(self) -> int:
        """The number of units."""

    @abstractmethod
    def scores(self, y: Vector) -> Vector:
        """Return Fᵀ y."""

    @abstractmethod
    def runs(self, query: Query) -> Iterator[UnitRun]:
        """Evaluate the units in order, a few at a time."""

    def row_weights(self, query: Query) -> Vector:
        """Return the weight of the rows of each unit."""
        with np.errstate(over="ignore"):
            return np.concatenate([run.ratios * run.units.row_weight for run in self.runs(query)])


def moments(block: RowBlock, query: Query, hessian: bool) -> Moments:
    """Make one pass. A trial step may overflow, which the line search then sees and rejects."""
    with np.errstate(over="ignore", invalid="ignore"):
        return block.moments(query, hessian)


@attrs.frozen(eq=False, slots=False)
class MatrixBlock(UnitBlock):
    """Any columns, as a dense or sparse matrix with a row for each column of the problem."""

    matrix: Any
    units: WeightUnits

    @property
    def length(self) -> int:
        return int(self.matrix.shape[1])

    def scores(self, y: Vector) -> Vector:
        return np.asarray(y @ self.matrix)

    def runs(self, query: Query) -> Iterator[UnitRun]:
        yield UnitRun.at(slice(0, self.length), self.units, self.scores(query.y), query)

    def moments(self, query: Query, hessian: bool) -> Moments:
        (run,), mass = self.runs(query), self.units.mass
        means = self.matrix @ (run.ratios * mass)
        return Moments(means, self.gram(run.slopes * mass) if hessian else None)

    def gram(self, slopes: Vector) -> Any:
        """Return F diag(slopes) Fᵀ."""
        found = gram(self._by_unit, slopes)
        return found.toarray() if sparse.issparse(found) and found.shape[0] <= MAX_DENSE else found

    @cached_property
    def _by_unit(self) -> Any:
        return sparse.csr_array(self.matrix.T) if sparse.issparse(self.matrix) else self.matrix.T
