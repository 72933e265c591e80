"""The linear estimators against a divergence, held to the dual programs in cvxpy."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from divergence_programs import CASES, TIGHT, worst_mean

from wdro_core import InputError, worst_weights
from wdro_core.estimators import (
    RobustLinearRegression,
    RobustLogisticRegression,
    RobustQuantileRegressor,
    RobustSVC,
    model_from_json,
    model_to_json,
)

ROWS = 80
LOSSES = {
    RobustLogisticRegression: lambda s, y: cp.logistic(-cp.multiply(y, s)),
    RobustSVC: lambda s, y: cp.pos(1 - cp.multiply(y, s)),
    RobustLinearRegression: lambda s, y: cp.square(y - s),
    RobustQuantileRegressor: lambda s, y: cp.abs(y - s) / 2,
}


def data(kind):
    random = np.random.default_rng(0)
    X, groups = random.normal(size=(ROWS, 3)), np.arange(ROWS) % 7 // 2
    y = X @ [2, -1, 0] + X[:, 2] * groups / 2 + random.normal(size=ROWS)
    y = np.sign(y) if kind in (RobustLogisticRegression, RobustSVC) else y
    return X, y, random.uniform(0.5, 2, ROWS), groups


def optimum(losses, name, weights, groups=None, extra=0):
    q = weights / weights.sum()
    if groups is not None:
        members = (groups == np.unique(groups)[:, None]) * q
        losses, q = members / members.sum(1)[:, None] @ losses, members.sum(1)
    a, b, top, more = cp.Variable(), cp.Variable(nonneg=True), cp.Variable(len(q)), []
    if name == "kl":
        cone = cp.Variable(len(q))
        risk, more = a + 0.1 * b, [cp.ExpCone(top - a, b * np.ones(len(q)), cone), q @ cone <= b]
    elif name == "generated":
        risk, more = q @ top + np.sqrt(0.6 / len(q)) * cp.norm2(top - a), []
    elif name == "total variation":
        risk, more = q @ top + 0.4 * cp.norm_inf(top - a), []
    elif name == "euclidean":
        risk, more = q @ top + 0.2 * cp.norm2(top - a), []
    else:
        risk = {
            "chi-square": a + np.sqrt(2.6) * cp.norm2(cp.multiply(q**0.5, cp.pos(top - a))),
            "cvar": a + q @ cp.pos(top - a) / 0.3,
            "worst-group": cp.max(top),
        }[name]
    return cp.Problem(cp.Minimize(risk + extra), [top >= losses, *more]).solve(**TIGHT)


def settings(name):
    divergence, radius = CASES.get(name, (name, None))[:2]
    return {"divergence": divergence, "divergence_radius": radius}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(
    ("name", "grouped"),
    [("kl", 0), ("kl", 1), ("chi-square", 0), ("chi-square", 1), ("cvar", 0), ("worst-group", 1)],
)
def test_agrees_with_cvxpy(kind, name, grouped):
    X, y, weights, groups = data(kind)
    groups, coef = groups if grouped else None, cp.Variable(4)
    model = kind(0, **settings(name)).fit(X, y, weights, groups)
    exact = optimum(LOSSES[kind](X @ coef[:3] + coef[3], y), name, weights, groups)
    assert model.robust_risk_ == pytest.approx(exact, 1e-6)
    assert model.robust_risk_ - model.optimality_gap_ <= exact + 1e-7
    own = LOSSES[kind](X @ model.coef_.ravel() + model.intercept_, y).value
    assert model.empirical_risk_ == pytest.approx(np.average(own, weights=weights))
    assert model.worst_case(X, y, None, weights, groups).risk == pytest.approx(exact, 1e-6)


def test_the_generated_regularizer_needs_no_further_code():
    (X, y, weights, _), coef = data(RobustLinearRegression), cp.Variable(4)
    model = RobustLinearRegression(**settings("generated")).fit(X, y, weights)
    exact = optimum(cp.square(y - X @ coef[:3] - coef[3]), "generated", weights)
    assert model.robust_risk_ == pytest.approx(exact, 1e-6)
    own = (y - model.predict(X)) ** 2
    assert worst_mean(own, CASES["generated"][2], weights) == pytest.approx(exact, 1e-6)


@pytest.mark.parametrize(
    ("kind", "name"), [(RobustLinearRegression, "total variation"), (RobustSVC, "euclidean")]
)
def test_a_divergence_may_have_corners(kind, name):
    (X, y, weights, _), coef = data(kind), cp.Variable(2)
    exact = optimum(LOSSES[kind](X[:, 0] * coef[0] + coef[1], y), name, weights)
    model = kind(**settings(name)).fit(X[:, :1], y, weights)
    assert model.robust_risk_ == pytest.approx(exact, 1e-6)


def test_a_hinge_whose_rows_all_tie_is_certified():
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 3))
    model = RobustSVC(divergence={"name": "cvar", "share": 0.3})
    assert model.fit(X, X[:, 0] > 2 * random.normal(size=200)).robust_risk_ == pytest.approx(
        1, 1e-6
    )


def test_a_ball_too_wide_for_any_signal_gives_the_constant_model():
    X, y, _, _ = data(RobustLogisticRegression)
    model = RobustLogisticRegression(divergence="kl", divergence_radius=2).fit(X, y)
    assert model.robust_risk_ == pytest.approx(np.log(2), 1e-6)


@pytest.mark.parametrize("kind", [RobustLogisticRegression, RobustSVC])
def test_rows_may_move_too(kind):
    (X, y, weights, groups), coef = data(kind), cp.Variable(4)
    model = kind(0.05, divergence="worst-group", standardize=False).fit(X, y, weights, groups)
    losses, moves = LOSSES[kind](X @ coef[:3] + coef[3], y), 0.05 * cp.norm2(coef[:3])
    assert model.robust_risk_ == pytest.approx(
        optimum(losses, "worst-group", weights, groups, moves), 1e-6
    )


def test_least_squares_with_moves_is_the_square_of_a_sum():
    (X, y, _, groups), coef = data(RobustLinearRegression), cp.Variable(4)
    model = RobustLinearRegression(0.2, divergence="worst-group", standardize=False)
    errors = y - X @ coef[:3] - coef[3]
    roots = [cp.norm2(errors[groups == g]) / np.sum(groups == g) ** 0.5 for g in range(4)]
    exact = cp.Problem(cp.Minimize(cp.maximum(*roots) + 0.2 * cp.norm2(coef[:3]))).solve(**TIGHT)
    assert model.fit(X, y, groups=groups).robust_risk_ == pytest.approx(exact**2, 1e-6)


def test_three_separable_classes_need_a_radius():
    X, _, _, groups = data(RobustLinearRegression)
    y = np.digitize(X[:, 0], [-0.5, 0.5])
    with pytest.raises(InputError, match="separable"):
        RobustLogisticRegression(0, divergence="worst-group").fit(X, y, groups=groups)
    model = RobustLogisticRegression(divergence="worst-group").fit(X, y, groups=groups)
    assert model.rho_ > 0
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize("rho", [0, 0.05])
def test_three_classes_share_one_worst_case(rho):
    (X, y, weights, groups), coef = data(RobustLinearRegression), cp.Variable((4, 3))
    y, scores = np.digitize(y, [-1, 1]), np.c_[X, np.ones(ROWS)] @ coef
    moves = rho * cp.maximum(*(cp.norm2(coef[:3, k] - coef[:3, k - 1]) for k in range(3)))
    losses = cp.log_sum_exp(scores, axis=1) - cp.sum(cp.multiply(np.eye(3)[y], scores), axis=1)
    model = RobustLogisticRegression(rho, divergence="worst-group", standardize=False)
    assert model.fit(X, y, weights, groups).robust_risk_ == pytest.approx(
        optimum(losses, "worst-group", weights, groups, moves), 1e-6
    )


def test_a_table_with_categories_is_fitted_and_saved():
    X, y, weights, groups = data(RobustLinearRegression)
    table, weights[:5] = pd.DataFrame({"x": X[:, 0], "kind": np.resize(list("abc"), ROWS)}), 0
    model = RobustLinearRegression(divergence={"name": "cvar", "share": 0.5})
    saved = model_from_json(model_to_json(model.fit(table, y, weights, groups)))
    found = worst_weights((y - saved.predict(table)) ** 2, saved.divergence, None, weights, groups)
    assert found.value == pytest.approx(saved.robust_risk_)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "groups need a divergence"),
        ({"divergence_radius": 0.1}, "needs a divergence"),
        ({"divergence": "cvar", "epsilon": 0.1}, "only exactly"),
        ({"divergence": "cvar", "rho": 0.1, "label_cost": 1}, "Beside a divergence"),
    ],
)
def test_what_cannot_be_solved_is_named(given, message):
    X, y, _, groups = data(RobustSVC)
    with pytest.raises(InputError, match=message):
        RobustSVC(**given).fit(X, y, groups=groups)


@pytest.mark.parametrize("kind", [RobustLinearRegression, RobustLogisticRegression])
def test_cvar_on_many_rows_agrees_with_cvxpy(kind):
    random, coef = np.random.default_rng(1), cp.Variable(3)
    X, weights = random.normal(size=(700, 2)), random.uniform(0.5, 2, 700)
    y = X @ [6, -3] + random.standard_t(4, 700) * (1 + (X[:, 0] > 1))
    y = np.sign(y) if kind is RobustLogisticRegression else y
    exact = optimum(LOSSES[kind](X @ coef[:2] + coef[2], y), "cvar", weights)
    assert kind(**settings("cvar")).fit(X, y, weights).robust_risk_ == pytest.approx(exact, 1e-6)


def test_the_default_solves_the_problem_that_it_states():
    (X, y, weights, groups), coef = data(RobustLogisticRegression), cp.Variable(4)
    model = RobustLogisticRegression(divergence="worst-group", standardize=False)
    own, equal = model.fit(X, y, weights, groups).reserved_shares_
    members = (groups == np.arange(4)[:, None]) * weights
    losses = LOSSES[RobustLogisticRegression](X @ coef[:3] + coef[3], y)
    means, moves = members / members.sum(1)[:, None] @ losses, model.rho_ * cp.norm2(coef[:3])
    held = own * members.sum(1) / members.sum() + equal / 4
    risk = held @ means + (1 - own - equal) * cp.max(means) + moves
    exact = cp.Problem(cp.Minimize(risk)).solve(**TIGHT)
    least = cp.Problem(cp.Minimize(cp.max(means) + moves)).solve(**TIGHT)
    coef.value = np.append(model.coef_, model.intercept_)
    assert 0 < own + equal < 1
    assert risk.value == pytest.approx(exact, 1e-6)
    assert model.robust_risk_ == pytest.approx(means.value.max() + moves.value)
    assert model.robust_risk_ - model.optimality_gap_ == pytest.approx(least, 1e-6)


def test_the_default_does_not_chase_a_small_noisy_group():
    random, groups = np.random.default_rng(0), np.arange(400) < 20
    X, truth = random.normal(size=(400, 8)), np.ones(8)
    y = X @ truth + (1 + 2 * groups) * random.normal(size=400)
    models = (RobustLinearRegression(rho, divergence="worst-group") for rho in ("auto", 0))
    default, exact = (model.fit(X, y, groups=groups).coef_ - truth for model in models)
    assert default @ default < exact @ exact / 4
