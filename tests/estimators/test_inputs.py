"""Frames, weights, units, and what is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import schools
from sklearn.base import is_regressor

from wdro_core import InputError
from wdro_core.estimators import (
    RobustLinearRegression,
    RobustLogisticRegression,
    RobustQuantileRegressor,
    RobustSVC,
    UnseenLevelWarning,
)
from wdro_core.weighting import targets_from, weigh

KINDS = [RobustLogisticRegression, RobustSVC, RobustLinearRegression, RobustQuantileRegressor]


@pytest.mark.parametrize("kind", KINDS)
def test_weights_repeat_rows_and_units_do_not_matter(kind, table):
    X, y, _ = table(0, 60, 2, (3, 4), is_regressor(kind()))
    counts = np.random.default_rng(0).integers(4, size=60)
    counts[X["c1"] == "level 3"] = 0
    model = kind().fit(X, y, counts)
    repeated = kind(model.rho_, category_cost=model.category_cost_)
    repeated.fit(X.loc[X.index.repeat(counts)], y.repeat(counts))
    assert model.coef_names_ == repeated.coef_names_
    np.testing.assert_allclose(model.coef_, repeated.coef_, atol=1e-5)
    rescaled = kind().fit(X.assign(n0=X["n0"] * 1e6 + 1e9, n1=X["n1"] / 1e5), y, counts)
    np.testing.assert_allclose(
        np.ravel(rescaled.coef_)[:2] * [1e6, 1e-5], np.ravel(model.coef_)[:2], atol=1e-5
    )
    assert rescaled.robust_risk_ == pytest.approx(model.robust_risk_)


def test_survey_weights_give_one_model_at_any_total():
    sample, columns = schools("apistrat"), ["api99", "meals", "stype"]
    weights = weigh(sample, targets_from(schools("apipop"), columns), base_weight="pw").weights
    total, unit = (
        RobustLogisticRegression().fit(sample[columns], sample["sch.wide"], scaled)
        for scaled in (weights, weights / weights.sum())
    )
    assert total.rho_ == pytest.approx(unit.rho_)
    np.testing.assert_allclose(total.coef_, unit.coef_, atol=1e-6)
    assert set(total.predict(sample[columns])) <= {"Yes", "No"}


@pytest.mark.parametrize(
    ("convert", "categorical"),
    [
        (pl.from_pandas, None),
        (lambda X: pl.from_pandas(X).with_columns(pl.col("c0").cast(pl.Categorical)), None),
        (lambda X: X.astype(object), None),
        (lambda X: X.astype({"n0": "Float64", "c0": "category"}), None),
        (lambda X: X.assign(c0=X["c0"].str[-1].astype(int)), ["c0"]),
        (lambda X: X.to_numpy(), [2]),
        (lambda X: X.to_numpy().tolist(), [2]),
    ],
)
def test_every_kind_of_table_gives_one_model(convert, categorical, table):
    X, y, _ = table(1, 60, 2, (3,))
    expected = RobustLogisticRegression(0.02).fit(X, y).predict_proba(X)
    model = RobustLogisticRegression(0.02, categorical=categorical).fit(convert(X), pl.Series(y))
    np.testing.assert_allclose(model.predict_proba(convert(X)), expected, atol=1e-7)


def test_unseen_levels_get_the_average_effect_and_missing_is_a_level(table):
    X, y, weights = table(2, 80, 1, (4,), regression=True)
    X.loc[X["c0"] == "level 3", "c0"] = None
    model = RobustLinearRegression(0.05).fit(X, y, weights)
    assert model.categories_ == {"c0": ("level 0", "level 1", "level 2", None)}
    assert model.coef_names_ == ["n0", "c0=level 0", "c0=level 1", "c0=level 2", "c0=(missing)"]
    at_one = X.assign(n0=1.0)
    average = np.average(model.predict(at_one), weights=weights)
    with pytest.warns(UnseenLevelWarning):
        np.testing.assert_allclose(model.predict(at_one.assign(c0="new")), average)
    np.testing.assert_array_equal(
        model.predict(X.assign(c0=" " + X["c0"].str.upper())), model.predict(X)
    )
    unseen, predicted = X.assign(c0="new"), model.intercept_ + model.coef_[0] * X["n0"]
    with pytest.warns(UnseenLevelWarning):
        plain, worse = model.risk_curve(unseen, y, [0, 0.1])
    assert worse > plain == pytest.approx(np.mean((predicted - y) ** 2))


def test_a_fixed_category_is_one_too_dear_to_change(table):
    X, y, _ = table(3, 150, 1, (3, 2), regression=True)
    fixed, dear = (
        RobustQuantileRegressor(0.2, category_cost={"c0": price, "c1": 0.3}).fit(X, y)
        for price in (None, 1e7)
    )
    assert fixed.robust_risk_ == pytest.approx(dear.robust_risk_, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RobustSVC(-1), "rho must be"),
        (RobustSVC("0.1"), 'rho must be "auto"'),
        (RobustSVC(float("nan")), "rho must be"),
        (RobustSVC(p=3), "the norm"),
        (RobustSVC(power=3), "power must be"),
        (RobustSVC(label_cost=0), "label_cost must be"),
        (RobustSVC(standardize="no"), "standardize must be"),
        (RobustSVC(sigma=0.1), "epsilon=0 has none"),
        (RobustSVC(0.1, epsilon=0.1), "cannot change the category in 'c0'"),
        (RobustSVC(epsilon=0.1, p=1), "needs p=2"),
        (RobustSVC(epsilon=0.1, label_cost=1), "no label_cost"),
        (RobustSVC(category_cost={"n0": 1}), "not a categorical column"),
        (RobustSVC(categorical=["nope"]), "'nope'"),
        (RobustLogisticRegression(power=2), "no exact solution"),
        (RobustLinearRegression(power=1), "infinite"),
        (RobustLinearRegression(label_cost=1), "infinite"),
        (RobustQuantileRegressor(power=2, label_cost=1), "only at power=1"),
        (RobustQuantileRegressor(quantile=1), "between 0 and 1"),
    ],
)
def test_parameters_that_cannot_be_honoured(model, message, table):
    with pytest.raises(InputError, match=message):
        model.fit(*table(4, levels=(2,)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y, w: (X.assign(n1=np.inf), y), "'n1' of X holds infinity"),
        (lambda X, y, w: (X.assign(day=pd.Timestamp(0)), y), "'day' holds Datetime"),
        (lambda X, y, w: (X * 1e200, y), "too large"),
        (lambda X, y, w: (X[:0], y[:0]), "0 rows"),
        (lambda X, y, w: (X, y[1:]), "30 rows, but y has 29"),
        (lambda X, y, w: (X, pd.Series(y).astype(str).shift()), "y has a missing value"),
        (lambda X, y, w: (X, np.array(["a", 1] * 15, dtype=object)), "mixes kinds"),
        (lambda X, y, w: (X, w), "Unknown label type"),
        (lambda X, y, w: (X, y, w * y), "only one class"),
        (lambda X, y, w: (X, y, w - 1), "not negative"),
        (lambda X, y, w: (X, y, "n0"), "must have 30 values"),
    ],
)
def test_data_that_cannot_be_used(spoil, message, table):
    with pytest.raises(InputError, match=message):
        RobustLogisticRegression().fit(*spoil(*table(5)))


def test_sizes_past_the_limits_are_refused():
    ids, y = np.arange(100_002), np.arange(100_002) % 2
    with pytest.raises(InputError, match="'id' has 100,002 levels"):
        RobustSVC(categorical=["id"]).fit(pd.DataFrame({"id": ids}), y)
    X = pd.DataFrame({"a": ids[:6000], "b": ids[:6000]}).astype("category")
    with pytest.raises(InputError, match="the limit is 5,000"):
        RobustSVC().fit(X, y[:6000])
    with pytest.raises(InputError, match="6,000 classes"):
        RobustSVC().fit(X, ids[:6000])
