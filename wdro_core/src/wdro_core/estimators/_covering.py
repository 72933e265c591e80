"""The radius that covers an observed second sample."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from sklearn.base import is_classifier

from wdro_core.errors import ConvergenceError, InputError
from wdro_core.estimators._base import RobustEstimator, read_weights
from wdro_core.estimators._layout import Features, Layout, learn_layout, weighted_moments
from wdro_core.estimators._selection import unfitted_copy
from wdro_core.estimators._settings import Settings, category_costs
from wdro_core.extras import needs_extra
from wdro_core.numerics import Vector

MAX_PAIRS = 50_000_000


def covering_radius(
    estimator: RobustEstimator,
    X: Any,
    X_other: Any,
    y: Any = None,
    y_other: Any = None,
    *,
    sample_weight: ArrayLike | None = None,
    other_weight: ArrayLike | None = None,
) -> float:
    """Return the smallest radius around X that holds a second sample, under the estimator's cost.

    This is the exact Wasserstein distance. It counts sampling noise as well as real shift, so with
    many columns it is cautious. Give the labels if, and only if, the estimator has a `label_cost`.

    Raises:
        InputError: The samples have over 50 million pairs of rows, or differ in what cannot move.
    """
    model = unfitted_copy(estimator)
    settings = model._settings()
    if settings.sampled or settings.epsilon:
        raise InputError("covering_radius is for the exact problem: no epsilon, sampler or cost.")
    labelled = settings.label_cost is not None
    if (y is not None, y_other is not None) != (labelled, labelled):
        raise InputError(
            "Give y and y_other if the estimator has a label_cost, and otherwise neither: only "
            "the features can then move."
        )
    source = model._source(X, reset=True)
    weights = _shares(sample_weight, source.rows)
    model._layout, here = learn_layout(source, getattr(model, "categorical", None), weights)
    there = model._layout.read(model._source(X_other, reset=False))
    other_weights = _shares(other_weight, len(there.numeric))
    if len(weights) * len(other_weights) > MAX_PAIRS:
        raise InputError(
            f"The samples have {len(weights):,} × {len(other_weights):,} pairs of rows; the limit "
            f"is {MAX_PAIRS:,}. Pass a random part of each."
        )
    costs = _numeric_costs(model._layout, settings, here, there.numeric, other_weights)
    prices = category_costs(getattr(model, "category_cost", None), model._layout, settings)
    for price, mine, theirs in zip(prices, here.codes.T, there.codes.T, strict=True):
        np.add(costs, price, out=costs, where=mine[:, None] != theirs)
    if settings.label_cost is not None:
        mine = model._read_target(y, len(weights))[:, None]
        theirs = model._read_target(y_other, len(other_weights))
        if is_classifier(model):
            costs += settings.label_cost * (mine != theirs)
        else:
            unit = weighted_moments(mine, weights)[1][0] if settings.standardize else 1.0
            costs += settings.label_cost / (unit or 1.0) * np.abs(mine - theirs)
    return float(_transport(weights, other_weights, costs) ** (1 / settings.power))


def _shares(weights: ArrayLike | None, rows: int) -> Vector:
    checked = read_weights(weights, rows)
    return checked / float(checked.sum())


def _numeric_costs(
    layout: Layout, settings: Settings, here: Features, there: Vector, other_weights: Vector
) -> Vector:
    units = layout.spreads if settings.standardize else np.ones(len(layout.numeric))
    for column, unit, values in zip(layout.numeric, units, there.T, strict=True):
        if not unit and not np.allclose(values[other_weights > 0], column.centre, 1e-12, 0):
            raise InputError(
                f"The column {column.name!r} is constant in X and differs in X_other, so no number "
                "of standard deviations covers it. Drop it, or set standardize=False."
            )
    if not (moving := units > 0).any():
        return np.zeros((len(here.numeric), len(there)))
    mine, theirs = (values[:, moving] / units[moving] for values in (here.numeric, there))
    return np.asarray(cdist(mine, theirs, "minkowski", p=settings.p) ** settings.power)


def _transport(weights: Vector, other_weights: Vector, costs: Vector) -> float:
    with needs_extra("sklearn", "covering_radius"):
        import ot

    forbidden = np.isinf(costs)
    costs[forbidden] = 1e6 * (1 + costs.max(where=~forbidden, initial=0.0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # its log has the same text
        plan, log = ot.emd(weights, other_weights, costs, numItermax=2**31 - 1, log=True)
    if log["warning"]:
        raise ConvergenceError(f"The transport between the samples failed: {log['warning']}")
    if plan.sum(where=forbidden) > 1e-9:
        raise InputError(
            "The samples differ in the shares of a category that category_cost fixes, so no "
            "radius covers both. Give that column a price."
        )
    costs[forbidden] = 0.0
    return float(np.vdot(plan, costs))
