"""The metric on the worst share of rows that the features can define.

This is the conditional value at risk of the loss's regression on the features (Subbaswamy, Adams
and Saria 2021; Li, Namkoong and Xia 2021). Rows are ranked by a cross-fitted forecast and scored by
their own losses, so a poor forecast makes the figure milder and noise cannot make it worse.
"""

import math
from collections.abc import Sequence
from numbers import Real

import attrs
import numpy as np

from wdro_core.errors import InputError
from wdro_core.inference import Estimate
from wdro_core.shift._assessment._features import BinnedColumn
from wdro_core.shift._assessment._loss_model import FOLDS, folds_of, forecast_losses
from wdro_core.shift._assessment._scored import ScoredRows, within_limits

LEAST_ROWS = 20  # fewer give no usable interval
_EDGE = 0.25  # the rows this near the cut, relative to the share, show the loss at the cut


class Ranking:
    """The rows in order of their forecast loss."""

    def __init__(self, scored: ScoredRows, features: Sequence[BinnedColumn]) -> None:
        self._scored = scored
        folds = folds_of(scored.lots)
        forecasts = forecast_losses(scored, features, folds)
        self._worse = np.empty(len(scored))  # the share of its fold that is forecast to be worse
        for fold in range(FOLDS):
            rows = np.flatnonzero(folds == fold)
            rows = rows[np.lexsort((scored.lots[rows], -forecasts[rows]))]
            weights = scored.weights[rows]
            self._worse[rows] = (weights.cumsum() - weights / 2) / weights.sum()

    def reaches(self, share: float) -> bool:
        """Say whether a share has enough rows for an estimate."""
        return bool(np.count_nonzero(self._worse <= share) >= LEAST_ROWS)

    def worst(self, share: float) -> Estimate:
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
            raise InputError(f"share must be above 0 and at most 1, like 0.1, not {share!r:.60}.")
        scored, inside = self._scored, self._worse <= share
        if not self.reaches(share):
            raise InputError(
                f"The worst {100 * share:g}% holds only {inside.sum()} of the {len(scored):,} "
                f"rows, and an estimate needs {LEAST_ROWS}. Ask for a larger share."
            )
        found = scored.take(inside).mean()
        near = np.abs(self._worse - share) <= _EDGE * share
        if inside.all() or not near.any() or not found.se > 0:
            return found
        # Other rows would have put the cut elsewhere, and traded these for rows like those at it.
        at_cut = np.average(scored.scores[near], weights=scored.weights[near])
        cut_variance = (found.value - at_cut) ** 2 * (1 - share) / (share * scored.effective_size)
        both = found + Estimate.published(0, math.sqrt(cut_variance))
        return attrs.evolve(within_limits(both, scored.metric.limits), rows=found.rows)
