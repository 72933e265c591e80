"""Variables to take means of, written as mixtures of a few sparse columns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from wdro_core.inference._statistic import quotient
from wdro_core.inference._sums import dense, one_per_row
from wdro_core.numerics import Codes, Vector

Mask = NDArray[np.bool_]


@attrs.frozen(eq=False, slots=False)
class Measures:
    """Each measure has a base, the rows that it is a mean over, and is 0 outside it.

    One pass over the atoms serves every measure that is mixed from them: the levels of a
    question give their nets and the mean of their scores at no further cost.

    Attributes:
        atoms: Rows × atoms.
        values: Atoms × measures: the mixture that gives each measure, less its offset.
        squares: Likewise for its square.
        ones: Likewise for the indicator of its base.
        offsets: Taken off before summing, so that a large mean costs no digits.
        is_share: Whether each measure is 0 or 1 in every row.
    """

    atoms: sparse.csr_array
    values: Any
    squares: Any
    ones: Any
    offsets: Vector
    is_share: Mask

    @classmethod
    def of_levels(cls, codes: Codes, scores: Vector) -> Self:
        """Score each row by its level. `scores` is levels × measures, and NaN outside the base."""
        present: Any = codes >= 0  # as true and false, since every question's are held at once
        atoms = one_per_row(np.maximum(codes, 0), len(scores), present)
        ones, values = (~np.isnan(scores)).astype(float), np.nan_to_num(scores)
        is_share = np.asarray(np.isin(values, (0, 1)).all(axis=0))
        offsets = np.where(is_share, 0, quotient(values.sum(axis=0), ones.sum(axis=0), 0))
        values = values - offsets * ones
        return cls(atoms, values, values**2, ones, offsets, is_share)

    @classmethod
    def of_flags(cls, flags: Mask, base: Mask) -> Self:
        """Take rows × measures of true and false, which share a base."""
        count = flags.shape[1]
        atoms = sparse.csr_array(np.column_stack([flags & base[:, None], base]))
        values, ones = np.eye(count + 1, count), np.zeros((count + 1, count))
        ones[-1] = 1
        return cls(atoms, values, values, ones, np.zeros(count), np.ones(count, dtype=bool))

    @classmethod
    def of_numbers(cls, numbers: Vector) -> Self:
        """Take one measure, with NaN outside its base."""
        base = ~np.isnan(numbers)
        is_share = bool(np.isin(numbers[base], (0, 1)).all())
        offset = 0.0 if is_share else float(numbers[base].mean())
        centred = np.where(base, numbers - offset, 0)
        atoms = sparse.csr_array(np.column_stack([centred, centred**2, base]))
        values, squares, ones = np.eye(3)[:, :, None]
        return cls(atoms, values, squares, ones, np.array([offset]), np.array([is_share]))

    @classmethod
    def joined(cls, parts: Sequence["Measures"]) -> Self:
        values, squares, ones = (
            sparse.csr_array(sparse.block_diag([getattr(part, name) for part in parts]))
            for name in ("values", "squares", "ones")
        )
        return cls(
            sparse.hstack([part.atoms for part in parts], format="csr").astype(float),
            values,
            squares,
            ones,
            np.concatenate([part.offsets for part in parts]),
            np.concatenate([part.is_share for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.offsets)

    @cached_property
    def bases(self) -> tuple[Mask, Codes]:
        """Rows × the distinct bases, and each measure's place among them."""
        mixtures, mixture_of = np.unique(dense(self.ones), axis=1, return_inverse=True)
        masks = (self.atoms @ mixtures) != 0
        keys = [each.tobytes() for each in np.packbits(masks, axis=0).T]
        kept, base_of = np.unique([keys.index(key) for key in keys], return_inverse=True)
        return np.ascontiguousarray(masks[:, kept]), base_of[mixture_of.ravel()]

    def column(self, measure: int) -> Vector:
        """Return one measure in each row, with NaN outside its base."""
        values, ones = (self.atoms @ dense(each)[:, measure] for each in (self.values, self.ones))
        return np.where(ones != 0, values + self.offsets[measure], np.nan)


@attrs.frozen(eq=False, slots=False)
class MeasuredGroup:
    """The measures in the rows of one group, all of which have a weight."""

    measures: Measures
    rows: Codes
    all_weights: Vector

    @cached_property
    def _atoms(self) -> sparse.csc_array:
        """Atoms × rows."""
        return self.measures.atoms[self.rows].T

    @cached_property
    def _plain_sums(self) -> tuple[Vector, Vector]:
        weights = self.all_weights[self.rows]
        return self.sums(np.column_stack([np.ones(len(weights)), weights, weights**2]))

    def sums(self, columns: Any) -> tuple[Vector, Vector]:
        """Return two of columns × measures: each column's sum with the measure, and its base."""
        by_atom = dense(self._atoms @ columns)
        return (self.measures.values.T @ by_atom).T, (self.measures.ones.T @ by_atom).T

    @property
    def counts(self) -> Vector:
        """The rows that each share counts."""
        return np.asarray(self._plain_sums[0][0])

    @property
    def base_sums(self) -> Vector:
        """The rows of each base, the sum of their weights, and that of the weights' squares."""
        return self._plain_sums[1]

    @cached_property
    def means(self) -> Vector:
        """Without the offsets, and 0 where the base is empty."""
        rows, sizes, _ = self.base_sums
        whole = self.measures.is_share & (self.counts == rows) & (rows > 0)
        return np.where(whole, 1, quotient(self._plain_sums[0][1], sizes, 0))

    def influence_sums(self, columns: Any) -> Vector:
        """Return columns × measures: the sum of each column times each mean's influence."""
        above, below = self.sums(columns)
        return quotient(above - self.means * below, self.base_sums[1], 0)

    def influence_squares(self, factors: Vector) -> tuple[Vector, Vector]:
        """Return Σ factor · influence², and the size of its terms, by which rounding is judged."""
        measures, by_atom = self.measures, self._atoms @ factors
        squares, values, ones = (
            each.T @ by_atom for each in (measures.squares, measures.values, measures.ones)
        )
        apart, scale = squares + self.means**2 * ones, self.base_sums[1] ** 2
        return quotient(apart - 2 * self.means * values, scale, 0), quotient(apart, scale, 0)
