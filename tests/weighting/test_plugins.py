"""The built-in losses and regularizers, against cvxpy and closed forms."""

import cvxpy as cp
import numpy as np
import pytest

from wdro_core import InputError, make_loss, make_regularizer
from wdro_core.registry import has_hooks, make

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore:Solution may be inaccurate"
)

SHARES = np.array([0.05, 0.1, 0.2, 0.25, 0.4])
LOSSES = [
    {"name": "equality"},
    {"name": "inequality", "lower": -0.03, "upper": np.array([0.1, 0, 0.2, 0.1, 0.05])},
    {"name": "least-squares"},
    {"name": "least-squares", "diag_weight": np.array([0.5, 1, 2, 3, 4])},
    {"name": "kl"},
    {"name": "kl", "scale": 2.5},
    {"name": "entropy"},
]
REGULARIZERS = [
    {"name": "kl"},
    {"name": "kl", "limit": 1.5},
    {"name": "entropy"},
    {"name": "entropy", "limit": 1.5},
    {"name": "chi-square"},
    {"name": "logit", "lower": 0.3, "upper": 2.5},
    {"name": "zero"},
]
CONVEX = [("losses", spec) for spec in LOSSES] + [("regularizers", spec) for spec in REGULARIZERS]


def built(kind, spec):
    return make(kind, spec, offered={"fdes": SHARES, "prior": SHARES})


@pytest.mark.parametrize("lam", [0.03, 2.0])
@pytest.mark.parametrize(("kind", "spec"), CONVEX)
def test_prox_and_value_agree_with_cvxpy(convex, kind, spec, lam):
    point = np.array([0.3, -0.05, 0.15, 0.9, 0.35])
    x = cp.Variable(5)
    cost, constraints = (convex.loss if kind == "losses" else convex.regularizer)(spec, x, SHARES)
    least = convex.minimum(cost + cp.sum_squares(x - point) / (2 * lam), constraints)
    component = built(kind, spec)
    answer = component.prox(point, lam)
    np.testing.assert_allclose(answer, x.value, atol=2e-5)
    reached = component.value(answer) + np.sum((answer - point) ** 2) / (2 * lam)
    assert reached == pytest.approx(least, abs=1e-7)


@pytest.mark.parametrize(("kind", "spec"), [*CONVEX, ("regularizers", {"name": "boolean", "k": 2})])
def test_prox_stays_finite_and_in_the_domain(kind, spec):
    component = built(kind, spec)
    for lam in np.geomspace(1e-12, 1e6, 7):
        for size in np.geomspace(1e-12, 1e6, 7):
            answer = component.prox(size * np.array([1, -1, 0, 0.5, -0.1]), lam)
            assert np.isfinite(answer).all()
            assert np.isfinite(component.value(answer))


@pytest.mark.parametrize("spec", LOSSES)
def test_conjugate_meets_fenchel_young_at_the_prox(spec):
    loss, point = built("losses", spec), np.array([0.3, -0.05, 0.15, 0.9, 0.35])
    answer = loss.prox(point, 0.7)
    slope = (point - answer) / 0.7
    assert loss.value(answer) + loss.conjugate(slope) == pytest.approx(slope @ answer, abs=1e-12)


@pytest.mark.parametrize("spec", REGULARIZERS)
def test_ratio_is_increasing_from_one_with_the_slope_it_reports(spec):
    regularizer, u = built("regularizers", spec), np.linspace(-2, 2, 9)
    assert has_hooks(regularizer, "ratio") == (spec["name"] != "zero")
    if spec["name"] != "zero":
        ratio, slope = regularizer.ratio(u)
        assert (ratio[4], slope[4]) == pytest.approx((1, 1))
        change = regularizer.ratio(u + 1e-6)[0] - regularizer.ratio(u - 1e-6)[0]
        np.testing.assert_allclose(slope, change / 2e-6, rtol=1e-6)


def test_boolean_prox_keeps_the_largest():
    answer = make_regularizer("boolean", 3).prox(np.array([5.0, 1, 0, 2, 4]), 1)
    assert answer.tolist() == [1 / 3, 0, 0, 1 / 3, 1 / 3]


@pytest.mark.parametrize(
    ("maker", "arguments", "cause"),
    [
        (make_loss, ("equality", [1, np.nan]), "entry 1"),
        (make_loss, ("kl", [0.5, -0.5]), "at least 0"),
        (make_loss, ("kl", SHARES, 0), "scale"),
        (make_loss, ("inequality", SHARES, 1, -1), "empty"),
        (make_loss, ("least-squares", SHARES, [1, 2]), "2 entries"),
        (make_regularizer, ("entropy", 0.5), "at least 1"),
        (make_regularizer, ("boolean", 2.5), "whole number"),
        (make_regularizer, ("logit", SHARES), "ratio_bounds"),
        (make_regularizer, ("chi-square", [0, 0]), "positive entry"),
    ],
)
def test_bad_parameters_are_named(maker, arguments, cause):
    with pytest.raises(InputError, match=cause):
        maker(*arguments)
