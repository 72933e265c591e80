"""Targets out of reach, and at the very edge of it."""

import pickle

import numpy as np
import pytest
from reference import schools
from scipy.optimize import linprog
from weighting_cases import API99, STYPE, failure

from wdro_core import weigh

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TABLE = schools("apiclus1")


def yes(column, count):
    return {"column": column, "totals": {"Yes": count, "No": 6194 - count}}


def linear_programme_can(lower, upper):
    columns = [TABLE["stype"] == level for level in "EHM"] + [TABLE["api99"]]
    wanted = [*STYPE["totals"].values(), API99["total"]]
    return linprog(np.zeros(183), A_eq=columns, b_eq=wanted, bounds=(lower, upper)).success


@pytest.mark.parametrize("regularizer", ["kl", "chi-square", "zero"])
def test_only_the_targets_in_conflict_are_named_and_moved(regularizer):
    targets = [STYPE, yes("awards", 4167), yes("comp.imp", 3694)]
    error = pickle.loads(pickle.dumps(failure(TABLE, targets, "pw", regularizer)))
    assert error.conflict == ("awards", "comp.imp")
    assert "stype" not in str(error)
    # The two must be equal, and Σ change² / target is least at this weighted mean.
    met = np.average([4167, 3694], weights=[1 / 4167 + 1 / 2027, 1 / 3694 + 1 / 2500])
    assert f"awards Yes = {met:.7g} in place of 4167" in str(error)
    assert error.nearest[0] == STYPE
    assert error.nearest[2]["totals"] == pytest.approx({"Yes": met, "No": 6194 - met})
    result = weigh(TABLE, targets, "pw", regularizer, on_infeasible="nearest")
    assert result.status == "nearest"
    assert f"comp.imp Yes = {met:.7g} in place of 3694" in result.adjustments[0]
    assert result.weights @ (TABLE["awards"] == "Yes") == pytest.approx(met)
    assert result.weights @ (TABLE["stype"] == "H") == pytest.approx(755)
    assert (result.balance[3].target, result.balance[3].after) == pytest.approx((4167, met))


@pytest.mark.parametrize("regularizer", ["kl", "logit"])
@pytest.mark.parametrize("bounds", [(0.9, 1.2), (1.1, 1.2)])
def test_suggested_ratio_bounds_work_and_are_tight(regularizer, bounds):
    error = failure(TABLE, [STYPE, API99], "pw", regularizer, ratio_bounds=bounds)
    lower, upper = error.ratio_bounds
    assert f"ratio_bounds=({lower:g}, {upper:g})" in str(error).split("can be met with")[1]
    result = weigh(TABLE, [STYPE, API99], "pw", regularizer, ratio_bounds=(lower, upper))
    assert result.status == "optimal"
    base = TABLE["pw"][0]
    assert not linear_programme_can(1.01 * lower * base, upper * base)
    assert not linear_programme_can(lower * base, 0.99 * upper * base)


def test_weight_bounds_that_cannot_reach_the_population_size():
    error = failure(TABLE, [STYPE, API99], weight_bounds=(1, 20), on_infeasible="nearest")
    assert "sum to the population size, 6194" in str(error)
    assert error.weight_bounds == (1, 54)  # 755 high schools over 14 rows is 53.9
    assert error.nearest is None


@pytest.mark.parametrize("regularizer", ["kl", "chi-square", "logit"])
def test_nearest_targets_keep_the_bounds(regularizer):
    options = {"ratio_bounds": (0.9, 1.2), "on_infeasible": "nearest"}
    result = weigh(TABLE, [STYPE], "pw", regularizer, **options)
    assert (result.weights / TABLE["pw"]).between(0.9 - 1e-12, 1.2 + 1e-12).all()
    assert result.balance[1].after == pytest.approx(14 * 1.2 * TABLE["pw"][0])


def test_a_level_with_a_target_and_no_rows():
    target = {"column": "stype", "totals": STYPE["totals"] | {"K": 30}}
    error = failure(TABLE, [target, API99])
    assert "no row for stype K" in str(error)
    shared_out = {level: total * 6224 / 6194 for level, total in STYPE["totals"].items()}
    assert error.nearest[0]["totals"] == pytest.approx(shared_out | {"K": 0})
    soft = weigh(TABLE, [target | {"loss": "kl"}])
    assert soft.adjustments == ("No row has stype K, so nothing counts toward it.",)


def test_a_level_with_target_0_gets_no_weight_with_or_without_rows():
    target = {"column": "stype", "totals": {"E": 4421, "H": 0, "M": 1018, "K": 0}}
    for regularizer in "kl", "chi-square":
        result = weigh(TABLE, [target, {"column": "api99", "mean": 620}], "pw", regularizer)
        assert np.array_equal(result.weights == 0, TABLE["stype"] == "H")
    assert failure(TABLE, [target], "pw", ratio_bounds=(0.5, 2)).ratio_bounds == (0, 2)


def test_targets_that_only_zero_weights_can_meet():
    result = weigh(TABLE, [STYPE, yes("awards", 4000), yes("comp.imp", 4000)], "pw")
    between = TABLE["awards"] != TABLE["comp.imp"]
    assert result.weights[between].max() < 1e-7
    assert result.rows_at_bound == between.sum()
    assert result.adjustments == (f"The solution gives {between.sum()} rows no weight.",)
    rest = weigh(TABLE[~between], [STYPE, yes("awards", 4000)], "pw")
    np.testing.assert_allclose(result.weights[~between], rest.weights, rtol=1e-8)
    top = weigh(TABLE, [{"column": "api99", "mean": TABLE["api99"].max()}])
    assert top.weights[TABLE["api99"].idxmax()] == pytest.approx(183)


@pytest.mark.parametrize("excess", [100, 2, 1.01])
@pytest.mark.parametrize("options", [{}, {"regularizer": "chi-square", "allow_negative": True}])
def test_overlapping_margins_that_disagree_by_more_than_rounding(excess, options):
    other = {"column": "stype", "totals": {"E": 4421 - excess, "H": 755 + excess, "M": 1018}}
    soft = {"column": "meals", "mean": 40, "loss": "least-squares"}
    error = failure(TABLE, [STYPE, API99, soft, other], "pw", **options)
    assert error.conflict == ("stype", "stype")
    assert error.nearest[0]["totals"]["H"] == pytest.approx(755 + excess / 2, abs=excess / 20)


def test_a_target_is_not_met_by_moving_the_weight_to_rows_without_a_value():
    table = TABLE.assign(api99=TABLE["api99"].where(TABLE.index % 5 > 0))
    error = failure(table, [{"column": "api99", "mean": 1000}])
    assert error.nearest[0]["mean"] == pytest.approx(table["api99"].max())


def test_the_group_is_named_under_by():
    error = failure(TABLE, [{"column": "api99", "mean": 850}], by="stype")
    assert str(error).startswith(f"In the group {error.group}: ")
    assert TABLE["api99"][TABLE["stype"] == error.group].max() < 850


def test_a_total_without_a_population_size_says_so():
    assert "taken to be 183. If that is wrong, set population_size" in str(failure(TABLE, [API99]))


@pytest.mark.parametrize("regularizer", ["kl", "chi-square"])
def test_a_firm_soft_target_out_of_reach_gets_as_close_as_it_can(regularizer):
    table = TABLE.assign(income=100 * TABLE["api99"])
    soft = {"column": "income", "mean": 80_000, "loss": "least-squares"}
    result = weigh(table, [STYPE, soft], "pw", regularizer, ratio_bounds=(0.5, 2))
    columns, base = [TABLE["stype"] == level for level in "EHM"], TABLE["pw"][0]
    wanted = list(STYPE["totals"].values())
    best = linprog(-table["income"], A_eq=columns, b_eq=wanted, bounds=(base / 2, base * 2))
    assert result.balance[3].after == pytest.approx(-best.fun / 6194, rel=1e-7)
    assert result.residual < 1e-8
