"""Categories that move as numbers do: by a continuous change of their one-hot code."""

import attrs
import numpy as np

from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.limits import MAX_DENSE_ENTRIES, check_limit


@attrs.frozen(eq=False)
class OneHotCode:
    """The centred 0/1 columns of all levels. A move keeps the sum of each column's entries.

    Attributes:
        starts: Where each column's entries start, with one more in a column with unseen levels.
        known: Whether each entry is a level met in training. The others cannot move.
        metric: The change in each entry that counts as a distance of 1.
        shares: Each entry's weighted mean.
        p: The norm of a move.
    """

    starts: Codes
    known: np.ndarray
    metric: Vector
    shares: Vector
    p: float

    @staticmethod
    def of(
        levels: Codes, starts: Codes, counts: Codes, weights: Vector, lengths: Vector, p: float
    ) -> "OneHotCode":
        """`counts` of each column's levels are known, and a change between two has its length."""
        entries, subject = len(levels) * int(starts[-1]), "With every level one-hot, X has"
        check_limit(subject, entries, "entries", MAX_DENSE_ENTRIES, "Merge rare levels.")
        columns = np.repeat(np.arange(len(counts)), np.diff(starts))
        known = np.arange(starts[-1]) - starts[columns] < counts[columns]
        shares = np.bincount(levels.ravel(), np.repeat(weights, len(counts)), starts[-1])
        metric = known * (2 ** (1 / p) / lengths)[columns]
        return OneHotCode(starts, known, metric, shares.astype(float), p)

    def beside(self, numeric: Vector, levels: Codes) -> Vector:
        """Return the numeric columns, then the code."""
        rows, width = numeric.shape
        table = np.empty((rows, width + len(self.shares)))
        table[:, :width], table[:, width:] = numeric, -self.shares
        table[np.arange(rows)[:, None], width + levels] += 1
        return table

    def by_column(self, values: Vector) -> Vector:
        return np.add.reduceat(values, self.starts[:-1])

    def effects(self, coefficients: Vector) -> Vector:
        """Each level's effect on the score."""
        means = self.by_column(self.shares * coefficients)
        return coefficients - np.repeat(means, np.diff(self.starts))

    def groups(self, first: int) -> tuple[Codes, ...]:
        """Each column's known entries, if the code starts at this position."""
        parts = np.split(np.arange(len(self.known)), self.starts[1:-1])
        return tuple(first + part[self.known[part]] for part in parts)
