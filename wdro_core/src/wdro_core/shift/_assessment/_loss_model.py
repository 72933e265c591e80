"""Learns the loss from the features, so that no row's forecast has seen the row's own loss."""

from collections.abc import Sequence

import numpy as np

from wdro_core.extras import needs_extra
from wdro_core.numerics import Codes, Vector
from wdro_core.shift._assessment._features import BinnedColumn
from wdro_core.shift._assessment._scored import ScoredRows, without_outliers
from wdro_core.shift._assessment._search import searched_rows

FOLDS = 5
_TREES = 40
_TREES_OF_MANY_ROWS, _MANY_ROWS = 16, 20_000  # many rows can take longer steps, which saves time
_TOTAL_STEP = 4.0  # trees × learning rate
_LEAST_LEAF_ROWS = 10
_LEAVES = (4, 24)  # the range of a tree's leaves
_ROWS_A_LEAF = 200  # within that range
_LEVEL_PRIOR_ROWS = 20  # pulls a rare level's mean loss toward the overall one


def folds_of(lots: Vector) -> Codes:
    return (lots * FOLDS).astype(np.intp)


def forecast_losses(scored: ScoredRows, features: Sequence[BinnedColumn], folds: Codes) -> Vector:
    """Forecast the loss of each row of the features, of which the scored rows come first.

    Each fold is forecast by boosted trees fitted to the next two. With the usual four, any two
    folds would have taught each other, which correlates their errors and shortens intervals.
    """
    with needs_extra("sklearn", "Assessing a model"):
        from sklearn.ensemble import HistGradientBoostingRegressor
    forecasts = np.zeros(len(folds))
    for fold in range(FOLDS):
        rows = np.flatnonzero((folds[: len(scored)] - fold - 1) % FOLDS < FOLDS // 2)
        rows = rows[:: 2 * len(rows) // searched_rows(len(features)) + 1]
        own = np.flatnonzero(folds == fold)
        if len(rows) < 2 * _LEAST_LEAF_ROWS or not len(own) or not features:
            continue
        losses = without_outliers(scored.losses[rows])
        unit = losses.std() or 1.0
        losses = (losses - losses.mean()) / unit
        values = [_bin_values(feature.take(rows), losses) for feature in features]
        taught, asked = (
            np.array([v.take(f.codes[each]) for f, v in zip(features, values, strict=True)]).T
            for each in (rows, own)
        )
        count = _TREES if len(rows) < _MANY_ROWS else _TREES_OF_MANY_ROWS
        trees = HistGradientBoostingRegressor(
            max_iter=count,
            learning_rate=_TOTAL_STEP / count,
            max_leaf_nodes=int(np.clip(len(rows) // _ROWS_A_LEAF, *_LEAVES)),
            min_samples_leaf=_LEAST_LEAF_ROWS,
            early_stopping=False,
            random_state=0,
        )
        forecasts[own] = unit * trees.fit(taught, losses).predict(np.ascontiguousarray(asked))
    return forecasts


def _bin_values(feature: BinnedColumn, losses: Vector) -> Vector:
    """Put the bins in an order that trees can split: levels go by their mean loss."""
    if feature.cuts is not None:
        return np.arange(feature.size, dtype=float)
    return feature.totals(losses) / (feature.totals() + _LEVEL_PRIOR_ROWS)
