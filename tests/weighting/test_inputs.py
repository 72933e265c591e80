"""Tables and targets as people really have them."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import schools
from weighting_cases import API99, STYPE

from wdro_core import InputError, PluginError, weigh
from wdro_core.tables import as_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TABLE = schools("apiclus1")
GAPPY = TABLE.assign(
    stype=TABLE["stype"].where(TABLE.index % 9 > 0), api99=TABLE["api99"].where(TABLE.index % 7 > 0)
)
LIBRARIES = {
    "pandas, categorical": lambda t: t.astype({"stype": "category"}).set_index(t.index[::-1]),
    "pandas, nullable": pd.DataFrame.convert_dtypes,
    "pandas, arrow": lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
    "pandas, text": lambda t: t.astype("string").fillna(" "),
    "polars": pl.from_pandas,
    "polars, categorical": lambda t: pl.from_pandas(t.astype({"stype": "category"})),
    "pyarrow": pa.Table.from_pandas,
    "pyarrow, chunks": lambda t: pa.concat_tables(
        pa.Table.from_pandas(part.astype({"stype": "category"})) for part in (t[:90], t[90:])
    ),
    "lists": lambda t: t.to_dict("list"),
}


@pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
def test_every_kind_of_table_gives_the_same_weights(convert):
    targets = [STYPE | {"missing": "ignore"}, {"column": "api99", "mean": 630}]
    result = weigh(convert(GAPPY), targets, "pw")
    np.testing.assert_allclose(result.weights, weigh(GAPPY, targets, "pw").weights, rtol=1e-12)
    assert result.missing == {"stype": 21, "api99": 27}


def test_the_table_is_not_changed_and_later_changes_do_not_reach_the_result():
    table = TABLE.astype({"stype": "category", "api00": float})
    copy = table.copy()
    result = weigh(table, [STYPE, API99], "pw")
    pd.testing.assert_frame_equal(table, copy)
    table.loc[:50, ["api00", "pw", "stype"]] = [0.0, 1.0, "H"]
    assert result.mean("api00") == weigh(copy, [STYPE, API99], "pw").mean("api00")


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        ([1, 1.0, "1", 2], ("1", 2.0)),
        ([1.0, 1.0, 1.0, 2.5], (1, "2.5")),
        ([" 1.0", "1", "1 ", "2"], (1, 2)),
        ([501, 501, 501, 7], ("00501", "07")),
        (["00501", "00501", "00501", "7"], (501, 7)),
        (["01", "01", "01", "1"], ("01", "1")),
        (["1.10", "1.10", "1.10", "1.1"], ("1.10", "1.1")),
        (["Yes", "yes ", "YES", "no"], ("Yes", "No")),
        (["a", "a", "a", "A"], ("a", "A")),
        ([True, True, True, False], ("true", 0)),
        ([2**60 + 1] * 3 + [2**60], (str(2**60 + 1), 2**60)),
        (
            pd.to_datetime(["2020-01-01"] * 3 + ["2020-02-01"]),
            ("2020-01-01", datetime.date(2020, 2, 1)),
        ),
    ],
)
def test_levels_match_however_they_are_typed(cells, levels):
    target = {"column": "x", "totals": dict(zip(levels, (30, 70), strict=True))}
    for table in pd.DataFrame({"x": cells}), {"x": cells}:
        np.testing.assert_allclose(weigh(table, [target]).weights, [10, 10, 10, 70])


def test_a_level_that_could_be_two_targets_is_refused():
    with pytest.raises(InputError, match="rows with 'AB'"):
        weigh({"x": ["ab", "Ab", "AB"]}, [{"column": "x", "shares": {"ab": 0.5, "Ab": 0.5}}])
    with pytest.raises(InputError, match=r"rows with '1\.10'"):
        weigh({"x": ["1.1", "1.10", "2"]}, [{"column": "x", "shares": {1.1: 0.5, 2: 0.5}}])


def test_interactions_can_be_nested_or_keyed_by_tuples():
    counts = schools("apipop").groupby(["stype", "awards"]).size()
    nested = {level: counts[level].to_dict() for level in "MHE"}
    results = [
        weigh(TABLE, [{"column": ["stype", "awards"], "totals": t}]) for t in (nested, counts)
    ]
    for result in results:
        reached = pd.Series(result.weights).groupby([TABLE["stype"], TABLE["awards"]]).sum()
        np.testing.assert_allclose(reached, counts)
    with pytest.raises(InputError, match="stype × awards has rows with 'M' × 'Yes'"):
        weigh(TABLE, [{"column": ["stype", "awards"], "totals": counts[:-1]}])


def test_sums_that_differ_by_rounding_are_rescaled_and_reported():
    wide = {"column": "sch.wide", "totals": {"No": 1072, "Yes": 5123}}
    awards = {"column": "awards", "shares": {"No": 32.7, "Yes": 67.2}}
    result = weigh(TABLE, [STYPE, wide, awards])
    assert result.adjustments == (
        "The totals of sch.wide summed to 6195 and were rescaled to 6194.",
        "The shares of awards summed to 99.9 and were rescaled to 100.",
    )
    assert result.weights @ (TABLE["awards"] == "No") == pytest.approx(6194 * 32.7 / 99.9)


def test_shares_and_means_hold_among_the_rows_with_a_value():
    shares = {"column": "stype", "shares": {"E": 0.7, "H": 0.1, "M": 0.2}}
    loss = {"name": "inequality", "lower": -5, "upper": 5}
    weights = weigh(GAPPY, [shares, {"column": "api99", "mean": 650, "loss": loss}]).weights
    by_level = pd.Series(weights).groupby(GAPPY["stype"]).sum()
    np.testing.assert_allclose(by_level / by_level.sum(), [0.7, 0.1, 0.2])
    present = GAPPY["api99"].notna()
    assert np.average(GAPPY["api99"][present], weights=weights[present]) == pytest.approx(645)


def test_totals_over_gaps_do_as_the_target_says():
    def weights(target):
        return weigh(GAPPY, [target], population_size=6194).weights

    zero = weights(API99 | {"missing": "zero"})
    assert zero @ GAPPY["api99"].fillna(0) == pytest.approx(3914069)
    as_mean = weights({"column": "api99", "mean": 3914069 / 6194})
    np.testing.assert_allclose(weights(API99 | {"missing": "ignore"}), as_mean)
    levels = weights(
        {"column": "stype", "totals": {"E": 4000, "H": 700, "M": 900}, "missing": "zero"}
    )
    assert levels[GAPPY["stype"].isna()].sum() == pytest.approx(594)


def test_redundant_margins_extreme_scales_and_a_total_of_zero():
    expected = weigh(TABLE, [STYPE, API99, {"column": "meals", "mean": 48}], "pw").weights
    table = TABLE.assign(
        big=TABLE["api99"] * 1e9,
        small=(TABLE["meals"] - 48) * 1e-9,
        one=0.1,
        h=TABLE["stype"] == "H",
    )
    targets = [
        STYPE,
        STYPE,
        API99,
        {"column": "big", "total": 3914069e9},
        {"column": "small", "total": 0},
        {"column": "one", "mean": 0.1},
        {"column": "h", "total": 755},
    ]
    np.testing.assert_allclose(weigh(table, targets, "pw").weights, expected, rtol=1e-9)


def test_rows_of_base_weight_zero_are_left_out():
    table = TABLE.copy()
    table.loc[:4, ["pw", "stype", "api99"]] = [0.0, "unlisted", None]
    result = weigh(table, [STYPE, API99], "pw", weight_bounds=(15, 70))
    rest = weigh(table[5:], [STYPE, API99], "pw", weight_bounds=(15, 70))
    np.testing.assert_allclose(result.weights, [0] * 5 + list(rest.weights))
    assert result.weight_range == pytest.approx(rest.weight_range)


@pytest.mark.parametrize(("value", "shown"), [(-1, "-1.0"), (np.inf, "inf"), (np.nan, "empty")])
def test_bad_base_weights_are_refused_by_row(value, shown):
    with pytest.raises(InputError, match=f"'pw' .* {shown} in row 17 "):
        weigh(TABLE.assign(pw=TABLE["pw"].mask(TABLE.index == 17, value)), [STYPE], "pw")


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ([], "non-empty list"),
        (STYPE, "non-empty list"),
        ([{"column": "styp", "mean": 1}], "Did you mean 'stype'"),
        ([{"column": "stype", "share": {}}], "Did you mean 'shares'"),
        ([STYPE | {"mean": 3}], "exactly one of"),
        ([{"column": "stype", "mean": 1}], "must hold numbers, but row"),
        ([{"column": "api99", "mean": np.nan}], "finite number"),
        ([{"column": "stype", "totals": {"E": 4421, "H": 755}}], "rows with 'M'"),
        ([{"column": "stype", "totals": {"E": 4421, "H": -1, "M": 5}}], "'H' .* is negative"),
        ([{"column": "stype", "totals": {1: 2, "1": 3}}], "one level twice"),
        ([{"column": "stype", "shares": {"E": 0.7, "H": 0.1, "M": 0.1}}], "sum to 0.9,"),
        ([{"column": ["stype", "awards"], "totals": {"E": 1}}], "nested 2 deep"),
        ([{"column": "api99", "quantiles": {0.2: 700, 0.8: 600}}], "rise"),
        ([{"column": "id", "totals": dict.fromkeys(range(100_001), 1)}], "limit is 100,000"),
        ([STYPE, {"column": "awards", "totals": {"No": 2646, "Yes": 4167}}], "stype .* awards"),
        ([STYPE | {"missing": "drop"}], "'ignore' or 'zero'"),
        ([STYPE | {"loss": {"name": "equality", "fdes": [1, 2]}}], "does not fit its 3"),
        ([STYPE | {"loss": {"name": "kl", "fdes": [0.5, 0.5]}}], "does not fit its 3"),
    ],
)
def test_bad_targets_are_named(targets, cause):
    with pytest.raises(InputError, match=cause):
        weigh(TABLE, targets)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"table": GAPPY}, 'stype has no value in 21 .* "missing"'),
        ({"table": GAPPY, "targets": [API99]}, "api99 has no value in 27 "),
        ({"table": TABLE.assign(stype=None)}, "no value in any row"),
        ({"table": TABLE.assign(api99=np.inf), "targets": [API99]}, "infinite in row 0"),
        ({"table": TABLE[:0]}, "no rows"),
        ({"table": TABLE.to_numpy()}, "not a ndarray"),
        ({"table": pl.from_pandas(TABLE).lazy()}, "Collect it first"),
        ({"table": TABLE[["stype", "stype"]]}, "distinct names"),
        ({"base_weight": np.zeros(183)}, "no rows with a positive base weight"),
        ({"base_weight": [1, 2]}, "183 numbers"),
        ({"population_size": 7000}, "stype sum to 6194, but population_size is 7000"),
        ({"ratio_bounds": (2, 1)}, "lower ≤ upper"),
        ({"ratio_bounds": 2}, "a pair"),
        ({"weight_bounds": (-1, 5)}, "allow_negative"),
        ({"allow_negative": "no"}, "True or False"),
        ({"on_infeasible": "ignore"}, "on_infeasible"),
        ({"regularizer": "logit"}, "ratio_bounds"),
        ({"table": GAPPY, "same_within": "api99"}, "must name a group for every row"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        weigh(**{"table": TABLE, "targets": [STYPE]} | arguments)


def test_a_bad_loss_names_its_target():
    with pytest.raises(PluginError, match=r"In the target on stype: .*lower"):
        weigh(TABLE, [STYPE | {"loss": "inequality"}])


def test_groups_of_several_columns_hold_only_those_with_rows():
    groups = as_table({"a": ["x", "y", "x"], "b": [1, 2, 1.0]}).groups(["a", "b"])
    assert (groups.codes.tolist(), groups.labels) == ([0, 1, 0], (("x", 1), ("y", 2)))
