"""The worst case that is reported spends the budget, and explains the risk."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_regressor

from wdro_core.estimators import (
    RobustLinearRegression,
    RobustLogisticRegression,
    RobustQuantileRegressor,
    RobustSVC,
)


@pytest.mark.parametrize(
    ("model", "power"),
    [
        (RobustLogisticRegression(0.05, label_cost=2, category_cost=0.3), 1),
        (RobustSVC(0.05, p=1), 1),
        (RobustSVC(0.2, power=2, label_cost=3), 2),
        (RobustSVC(0.2, epsilon=1e-3, category_cost=None), 2),
        (RobustLinearRegression(0.3, category_cost=0.5), 2),
        (RobustQuantileRegressor(0.1, label_cost=0.2), 1),
    ],
)
def test_the_budget_is_spent_and_priced(model, power, table):
    X, y, weights = table(0, 120, 2, (3, 2), is_regressor(model))
    weights[:5] = 0
    worst = model.fit(X, y, weights).worst_case_
    assert np.average(worst.row_costs, weights=weights) == pytest.approx(model.rho**power)
    assert sum(move.budget_share for move in worst.columns) == pytest.approx(1)
    assert worst.rows.min() >= 5
    assert worst.row_costs[worst.rows[0]] == worst.row_costs.max()
    radii = model.rho * np.array([0, 0.999, 1, 1.001])
    curve = model.risk_curve(X, y, radii, weights)
    assert curve[[0, 2]] == pytest.approx([model.empirical_risk_, model.robust_risk_])
    if not model.epsilon:  # the default sigma would change with the radius
        steeper, flatter = np.diff(curve[1:]) / np.diff(radii[1:] ** power)
        assert steeper * (1 + 1e-5) >= model.lam_ >= flatter * (1 - 1e-5)


def test_least_squares_moves_rows_in_proportion_to_their_residuals(table):
    X, y, _ = table(1, 50, 3, regression=True)
    model = RobustLinearRegression(0.2).fit(X, y)
    residuals, spreads = y - model.predict(X), X.std(ddof=0).to_numpy()
    direction = model.coef_ * spreads / np.linalg.norm(model.coef_ * spreads)
    moves = -np.outer(0.2 * residuals / np.sqrt(np.mean(residuals**2)), direction * spreads)
    assert np.mean((y - model.predict(X + moves)) ** 2) == pytest.approx(model.robust_risk_)
    changes = {move.column: move.change for move in model.worst_case_.columns}
    assert [changes[name] for name in X] == pytest.approx(np.abs(moves).mean(axis=0))


def test_labels_flip_on_the_surest_rows_and_cheap_categories_change(table):
    X, y, _ = table(2, 100, 2)
    model = RobustLogisticRegression(0.02, label_cost=0.2).fit(X, y)
    flipped, margins = model.worst_case_.label_changes, (2 * y - 1) * model.decision_function(X)
    assert flipped.mean() == pytest.approx(0.1)
    assert margins[flipped > 0].min() >= margins[flipped == 0].max()
    X = X.assign(hint=pd.Series(y).astype(str))
    (move, *_) = RobustLogisticRegression(0.01, category_cost=0.1).fit(X, y).worst_case_.columns
    assert (move.column, move.kind) == ("hint", "categorical")
    assert move.change == pytest.approx(0.1)
