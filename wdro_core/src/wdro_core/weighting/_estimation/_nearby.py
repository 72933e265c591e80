"""Calibrates replicates to exact targets quickly, since each lies near the full sample's solution.

Equal rows are counted together, and the columns are whitened so that the Hessian of the dual is
close to the identity. BFGS then converges in a few steps with no line search. Any replicate on
which it does not goes to the general solver.
"""

from typing import Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.convex import Distance
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import MAX_DENSE, whitening
from wdro_core.weighting._solver._dual import TOLERANCE

_MAX_ENTRIES = 5_000_000  # distinct rows × columns; beyond it, the general solver's passes win
_MAX_PER_ROW = 40  # they also win with more entries than this for each row
_FEW_ENTRIES = 200_000  # but not below this, where setting them up costs more
_MAX_STEPS = 40
_BOUND_SLOPE = 0.01  # of its ratio, for a row at a bound: a replicate may well release it


@attrs.frozen(eq=False)
class NearbySolver:
    """The distinct rows of one calibration, at its solution.

    Attributes:
        cell_of_row: Each row's place among the distinct ones.
        columns: Columns × cells.
        whitened: Independent combinations of the columns × cells.
        root: Columns × combinations.
    """

    cell_of_row: Codes
    columns: Vector
    whitened: Vector
    root: Vector
    scores: Vector
    distance: Distance
    box: tuple[float, float]

    @classmethod
    def of(
        cls,
        columns: sparse.csr_array,
        masses: Vector,
        scores: Vector,
        distance: Distance,
        box: tuple[float, float],
    ) -> Self | None:
        if columns.shape[1] > MAX_DENSE:
            return None
        # Rows that agree in a random combination of their columns are equal.
        mixture = columns @ np.random.default_rng(0).uniform(1, 2, columns.shape[1])
        _, first, cell_of_row = np.unique(mixture, return_index=True, return_inverse=True)
        most = np.clip(_MAX_PER_ROW * len(masses), _FEW_ENTRIES, _MAX_ENTRIES)
        if len(first) * columns.shape[1] > most:
            return None
        distinct, scores = columns[first].toarray().T, scores[first]
        with np.errstate(over="ignore"):
            free, slopes = distance.ratio(scores)
        ratios = np.clip(free, *box)
        slopes = np.where(ratios == free, slopes, _BOUND_SLOPE * np.abs(ratios))
        gram = (distinct * (np.bincount(cell_of_row, masses) * slopes)) @ distinct.T
        root = whitening(sparse.csr_array(gram))
        return cls(cell_of_row, distinct, root.T @ distinct, root, scores, distance, box)

    def ratios(self, masses: Vector, wanted: Vector) -> Vector | None:
        """Return the ratios that give rows of these masses the wanted column sums, if it can."""
        counts, aim = np.bincount(self.cell_of_row, masses), wanted @ self.root
        inverse, scores = np.eye(len(aim)), self.scores
        step = last = np.zeros(len(aim))
        with np.errstate(all="ignore"):
            for _ in range(_MAX_STEPS):
                ratios = np.clip(self.distance.ratio(scores)[0], *self.box)
                miss = self.whitened @ (counts * ratios) - aim
                if not (size := np.abs(miss).max()) > TOLERANCE:
                    break
                if (curvature := step @ (change := miss - last)) > 0:
                    moved = inverse @ change / curvature
                    half = np.outer(step, (1 + change @ moved) / (2 * curvature) * step - moved)
                    inverse += half + half.T
                step, last = -(inverse @ miss), miss
                scores = scores + step @ self.whitened
            left = np.abs(self.columns @ (counts * ratios) - wanted).max()
        return ratios[self.cell_of_row] if max(size, left) <= 10 * TOLERANCE else None
