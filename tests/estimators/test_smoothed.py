"""At ε > 0 the risk is the Sinkhorn formula, and the fit minimises it."""

import numpy as np
import pytest
from reference import ROBUST_CASES, robust_data
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from sklearn.base import is_regressor

from wdro_core.estimators import (
    RobustLinearRegression,
    RobustLogisticRegression,
    RobustQuantileRegressor,
    RobustSVC,
)

LOSSES = {
    RobustLogisticRegression: lambda score, y: np.logaddexp(0, -(2 * y - 1) * score),
    RobustSVC: lambda score, y: np.maximum(0, 1 - (2 * y - 1) * score),
    RobustLinearRegression: lambda score, y: (y - score) ** 2,
    RobustQuantileRegressor: lambda score, y: np.abs(y - score) / 2,
}


@pytest.mark.parametrize("case", [case for case in ROBUST_CASES if "epsilon" in case])
def test_reference_risks(case):
    X, y = robust_data(case["data"])
    kind = RobustLogisticRegression if "logistic" in case["kind"] else RobustLinearRegression
    model = kind(case["rho"], epsilon=case["epsilon"], sigma=case["sigma"]).fit(X, y)
    assert model.robust_risk_ < case["risk"]
    model.coef_, model.intercept_ = np.array(case["coef"]), case["intercept"]
    worst = model.worst_case(X, y)
    assert worst.risk == pytest.approx(case["risk"], abs=1e-9)
    assert worst.lam == pytest.approx(case["lam"], rel=1e-6)


def on_a_grid(model, X, y, weights):
    """The formula for one column, summed over a fine grid of moves."""
    moves = np.linspace(-25, 25, 10_001)
    scores = (X.to_numpy() + moves) * np.ravel(model.coef_) + model.intercept_
    losses = LOSSES[type(model)](scores, y[:, None])
    density = -(moves**2) / (2 * model.sigma**2)
    density -= logsumexp(density)

    def bound(lam):
        rows = logsumexp((losses - lam * moves**2) / model.epsilon + density, axis=1)
        return lam * model.rho**2 + model.epsilon * np.average(rows, weights=weights)

    return minimize_scalar(bound, bounds=(0, 100), options={"xatol": 1e-5}).fun


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(("rho", "epsilon", "sigma"), [(0.3, 0.002, 0.2), (0.6, 0.2, 0.5)])
def test_the_fit_minimises_the_formula(kind, rho, epsilon, sigma, table):
    X, y, weights = table(11, 12, 1, regression=is_regressor(kind()))
    model = kind(rho, epsilon=epsilon, sigma=sigma, standardize=False).fit(X, y, weights)
    assert model.robust_risk_ == pytest.approx(on_a_grid(model, X, y, weights), abs=2e-6)
    coef, intercept = model.coef_, model.intercept_
    for tilt, lift in 0.003 * np.array([(1, -3), (-1, 3), (0, 1), (0, -1)]):
        model.coef_, model.intercept_ = coef + tilt, intercept + lift
        assert model.risk_curve(X, y, [rho], weights)[0] > model.robust_risk_ - 1e-8


def test_a_logistic_integrand_with_two_peaks(table):
    X, y, weights = table(12, 12, 1)
    model = RobustLogisticRegression(0.5, epsilon=0.05, sigma=1, standardize=False).fit(X, y)
    model.coef_, model.intercept_ = np.array([[9.0]]), np.array([-27.0])
    worst = model.worst_case(X, y, sample_weight=weights)
    assert 9**2 / (2 * worst.lam + 0.05) > 4
    assert worst.risk == pytest.approx(on_a_grid(model, X, y, weights), abs=1e-7)


@pytest.mark.parametrize("kind", [RobustSVC, RobustLinearRegression, RobustQuantileRegressor])
@pytest.mark.parametrize("rho", [0.1, 20])
def test_little_smoothing_nears_the_exact_fit(kind, rho, table):
    X, y, _ = table(13, 60, 3, regression=kind is not RobustSVC)
    exact = kind(rho, power=2).fit(X, y)
    smooth = kind(rho, epsilon=1e-7).fit(X, y)
    assert smooth.robust_risk_ == pytest.approx(exact.robust_risk_, abs=1e-5)


def test_the_default_sigma_keeps_the_risk_above_the_plain_one():
    model = RobustLogisticRegression(0.1, epsilon=1.0).fit(*robust_data("breast_cancer"))
    assert model.robust_risk_ > model.empirical_risk_
