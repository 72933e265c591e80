"""Models saved as JSON. Every later release must open those in data/: never rewrite them."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor
from sklearn.datasets import load_iris

from wdro_core import InputError, make_cost
from wdro_core.estimators import (
    RobustLinearRegression,
    RobustLogisticRegression,
    RobustNewsvendor,
    RobustPortfolio,
    RobustQuantileRegressor,
    RobustSVC,
    model_from_json,
    model_to_json,
)

DATA = Path(__file__).parent / "data"
VERSION_1 = (DATA / "model-v1.json").read_text()


def test_version_1_opens_and_predicts_by_its_documented_formula():
    saved, model = json.loads(VERSION_1), model_from_json(VERSION_1)
    api99, meals, _, high, _ = saved["coef"][0]
    X = pd.DataFrame({"api99": [700, 500], "meals": [20, 90], "stype": ["H", "unseen"]})
    scores = saved["intercept"][0] + X["api99"] * api99 + X["meals"] * meals + [high, 0]
    with pytest.warns(UserWarning, match="unseen in training: 'unseen'"):
        np.testing.assert_allclose(model.predict_proba(X)[:, 1], 1 / (1 + np.exp(-scores)))
    assert model.classes_.tolist() == ["No", "Yes"]
    assert model.category_cost == {"stype": 2.0}
    for encoding in ("utf-8-sig", "utf-16"):
        resaved = VERSION_1.replace("\n", "\r\n").encode(encoding)
        np.testing.assert_array_equal(model_from_json(resaved).coef_, model.coef_)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (RobustLogisticRegression(p=np.inf, category_cost={"c0": np.inf}), ["né", "<b>", "x"]),
        (RobustLogisticRegression(0), [False, True]),
        (RobustSVC(np.float64(0.1), label_cost=2), [-1, 7]),
        (RobustLinearRegression(0.1, epsilon=0.01, category_cost=None), None),
        (RobustQuantileRegressor(quantile=0.9, label_cost=0.5), None),
        (RobustPortfolio(), None),
        (RobustNewsvendor(underage_cost=4), None),
    ],
)
def test_a_loaded_model_behaves_the_same(model, labels, table):
    X, y, _ = table(0, 60, 2, (3,), regression=True)
    X.loc[:9, "c0"] = None
    if labels:
        y = np.array(labels)[np.argsort(y) % len(labels)]
    elif not is_regressor(model):
        X, y = X.to_numpy()[:, : 1 + hasattr(model, "p")].astype(float) / 100, None
    text = model_to_json(model.fit(X, y))
    json.loads(text, parse_constant=pytest.fail)
    loaded = model_from_json(text)
    assert loaded.predict(X).tolist() == model.predict(X).tolist()
    np.testing.assert_array_equal(
        loaded.risk_curve(X, y, [0, 0.1]), model.risk_curve(X, y, [0, 0.1])
    )
    assert (loaded.lam_, loaded.get_params()) == (model.lam_, model.get_params())
    assert model_to_json(loaded) == text == model_to_json(clone(loaded).fit(X, y))


def test_version_1_keeps_its_classes_each_against_the_rest():
    text = (DATA / "model-v1-three-classes.json").read_text()
    saved, model = json.loads(text), model_from_json(text)
    chances = 1 / (1 + np.exp(-(np.dot(saved["coef"], [4.0, 1.5]) + saved["intercept"])))
    X, y = load_iris(return_X_y=True)
    X = X[:, 2:]
    for each in (model, model_from_json(model_to_json(model)), clone(model).fit(X, y)):
        np.testing.assert_allclose(each.predict_proba([[4, 1.5]])[0], chances / chances.sum())
        assert each.risk_curve(X, y, [0.05])[0] == pytest.approx(saved["robust_risk"])


def test_version_2_opens_and_predicts_by_its_documented_formula():
    text = (DATA / "model-v2.json").read_text()
    saved, model = json.loads(text), model_from_json(text)
    X = pd.DataFrame({"petal": [4.0, np.nan], "sepal": ["long", "short"]})
    rows = [[4.0, 0, 1, 0], [saved["columns"][0]["mean"], 1, 0, 1]]
    odds = np.exp(np.dot(rows, np.transpose(saved["coef"])) + saved["intercept"])
    np.testing.assert_allclose(model.predict_proba(X), odds / odds.sum(axis=1, keepdims=True))
    assert (model.multi_class_, model.category_cost_) == ("multinomial", "one-hot")
    for field in ("multi_class", "category_cost"):
        with pytest.raises(InputError, match=field):
            model_from_json(json.dumps(saved | {field: "other"}))


def test_version_3_opens_a_forest_and_predicts_as_scikit_learn_did():
    model = model_from_json((DATA / "model-v3-forest.json").read_text())
    X = pd.DataFrame({"petal": [1.4, 6.0, np.nan], "sepal": ["short", "long", "other"]})
    np.testing.assert_allclose(model.predict(X), [5.0332115354, 6.9958292706, 5.1902884891])


def edited(**changes):
    return json.dumps(json.loads(VERSION_1) | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (edited(version=4, coef="anything"), "format version 4.*Upgrade"),
        (VERSION_1[:200], "cut short"),
        (b"\x80\x04\x95", "not a wdro model"),
        ("[" * 100_000, "not a wdro model"),
        ("[1]", "not a wdro model"),
        (edited(estimator="os.system"), "no estimator called"),
        (edited(parameters={"__class__": 1}), "no parameter"),
        (edited(parameters={"p": 7}), "damaged: p, the norm"),
        (edited(coef=[[1, 2]]), '"coef"'),
        (edited(intercept=[float("nan")]), '"intercept"'),
        (edited(classes=["No", "No"]), '"classes"'),
    ],
    ids=range(11),
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        model_from_json(text)


@pytest.mark.parametrize("junk", [None, "x", [], [[]], [None], {}, [{}], -(10**400)], ids=range(8))
def test_any_damaged_field_is_refused(junk):
    harmless = {"written_by"} | ({"lam", "optimality_gap"} if junk is None else set())
    for field in (
        json.loads(VERSION_1).keys() - harmless - ({"parameters"} if junk == {} else set())
    ):
        with pytest.raises(InputError):
            model_from_json(edited(**{field: junk}))


def test_loading_imports_nothing_that_the_file_names():
    before = set(sys.modules)
    model = model_from_json(edited(parameters={"cost": {"name": "this"}, "sampler": "this"}))
    model.predict(pd.DataFrame({"api99": [1], "meals": [1], "stype": ["E"]}))
    assert "this" not in set(sys.modules) - before


def test_what_cannot_be_saved(table):
    with pytest.raises(InputError, match="not fitted"):
        model_to_json(RobustSVC())
    with pytest.raises(InputError, match="cost holds a NormCost"):
        model_to_json(RobustSVC(0, cost=make_cost("norm")).fit(*table(0)))


def test_version_1_levels_find_the_values_that_they_were_saved_from():
    columns = json.loads(VERSION_1)["columns"]
    # As the first release wrote them: an accent apart from its letter, and "2.000" as "2".
    columns[2]["levels"] = ["Cafe\u0301", "2", "True"]
    model, original = model_from_json(edited(columns=columns)), model_from_json(VERSION_1)
    X = pd.DataFrame({"api99": 600, "meals": 50, "stype": ["E", "H", "M"]})
    for values in (["Cafe\u0301", "2.000", True], ["CAFÉ", 2.0, 1]):
        np.testing.assert_array_equal(
            model.predict_proba(X.assign(stype=values)), original.predict_proba(X)
        )
