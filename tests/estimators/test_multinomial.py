"""Logistic regression with more than two classes."""

from itertools import combinations

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from wdro_core import InputError
from wdro_core.estimators import RobustLogisticRegression, radius_path


@pytest.fixture(scope="module")
def four_classes(table):
    X, score, weights = table(0, 40, 3, (3,), regression=True)
    noisy = score + 3 * np.random.default_rng(0).normal(size=40)
    return X, np.argsort(np.argsort(noisy)) // 10, weights / weights.sum()


def optimum(model, columns, y, weights):
    """The dual problem, for columns that are in the units of the cost."""
    coef, intercept = cp.Variable((columns.shape[1], 4)), cp.Variable((1, 4))
    lam, worst = cp.Variable(), cp.Variable(len(y))
    scores = columns @ coef + np.ones((len(y), 1)) @ intercept
    dual = {1: "inf", 2: 2, "inf": 1}[model.p]
    limits = [cp.norm(coef[:, j] - coef[:, k], dual) <= lam for j, k in combinations(range(4), 2)]
    normaliser = cp.log_sum_exp(scores, axis=1)
    limits.append(normaliser - scores[np.arange(len(y)), y] <= worst)
    if model.label_cost:
        limits.append(normaliser - cp.min(scores, axis=1) - lam * model.label_cost <= worst)
    problem = cp.Problem(cp.Minimize(lam * model.rho + weights @ worst), limits)
    return problem.solve(solver="CLARABEL")


@pytest.mark.parametrize("p", [1, 2, "inf"])
@pytest.mark.parametrize(("rho", "label_cost"), [(0.05, None), (0.03, 0.5), (0.1, 3.0), (5, 1.0)])
def test_the_joint_problem_matches_cvxpy(p, rho, label_cost, four_classes):
    X, y, weights = four_classes
    options = {"p": p, "label_cost": label_cost, "category_cost": 0.7, "standardize": False}
    model = RobustLogisticRegression(rho, **options).fit(X, y, weights)
    code = pd.get_dummies(X["c0"]).to_numpy() * 0.7 / 2 ** (1 / float(p))
    expected = optimum(model, np.hstack([X.iloc[:, :3], code]), y, weights)
    assert model.robust_risk_ == pytest.approx(expected, abs=1e-6)
    assert model.optimality_gap_ < 1e-6
    curve = model.risk_curve(X, y, [0, rho], weights)
    own = model.predict_log_proba(X)[np.arange(len(y)), y]
    np.testing.assert_allclose(curve, [-weights @ own, expected], atol=1e-6)
    assert weights @ model.worst_case_.row_costs <= rho * (1 + 1e-9)


def test_radius_zero_is_scikit_learns_model(four_classes):
    X, y, weights = four_classes
    X = X.iloc[:, :3]
    plain = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    small, model = radius_path(RobustLogisticRegression(), X, y, [1e-9, 0], weights)
    np.testing.assert_allclose(model.predict_proba(X), plain.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(model.coef_, plain.coef_, atol=1e-4)
    assert small.robust_risk_ == pytest.approx(model.robust_risk_, abs=1e-7)


def test_more_columns_than_rows():
    X, y = np.random.default_rng(0).normal(size=(12, 101)), np.arange(12) % 4
    model = RobustLogisticRegression(0.3, standardize=False).fit(X, y)
    assert model.robust_risk_ == pytest.approx(optimum(model, X, y, np.full(12, 1 / 12)), abs=1e-6)


def test_the_default_predicts_well_and_smoothing_fits_each_against_the_rest():
    X, y = load_iris(return_X_y=True)
    model = RobustLogisticRegression().fit(X[::2], y[::2])
    assert model.multi_class_ == "multinomial"
    assert model.risk_curve(X[1::2], y[1::2], [0])[0] < 0.15
    assert RobustLogisticRegression(0.1, epsilon=0.01).fit(X[::5], y[::5]).multi_class_ == "ovr"


@pytest.mark.parametrize(
    ("options", "classes", "message"),
    [
        ({"rho": 0}, 3, "perfectly separable"),
        ({"multi_class": "joint"}, 3, "multi_class must be"),
        ({"multi_class": "multinomial", "epsilon": 0.1}, 3, "only exactly"),
        ({"rho": 0.1}, 101, 'multi_class="ovr"'),
    ],
)
def test_refusals(options, classes, message):
    y = np.arange(3 * classes) // 3
    with pytest.raises(InputError, match=message):
        RobustLogisticRegression(**options).fit(y[:, None], y)


def test_the_automatic_radius_leaves_nearly_separable_classes_sharp():
    X, y = load_digits(return_X_y=True)
    kept = np.random.default_rng(0).permutation(np.flatnonzero(y % 3 == 2))
    X, y = scale(X[kept]), y[kept]
    ours, ridge = (
        log_loss(y[90:], model.fit(X[:90], y[:90]).predict_proba(X[90:]))
        for model in (RobustLogisticRegression(), LogisticRegression())
    )
    assert ours < 1.2 * ridge
