"""Bands, merged and free levels, collapsed cells, deviations, households and a mean of 1."""

import pickle
from pathlib import Path

import cvxpy as cp
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import DATA
from weighting_cases import failure

from wdro_core import InfeasibleError, InputError, select, survey, weigh
from wdro_core.weighting import targets_from

AGES = {"18-24": 0.15, "25 to 44 years": 0.35, "45-64": 0.3, "65+": 0.2}
SEX = {"column": "sex", "shares": {"F": 0.52, "M": 0.48}}
PEOPLE = {"column": "sex", "totals": {"F": 5200, "M": 4800}}
SIZES = {"column": "size", "totals": {1: 1300, 2: 1400, "3+": 1600}, "per": "home"}


@pytest.fixture(scope="module")
def poll():
    random = np.random.default_rng(0)
    sizes = random.choice([1, 2, 3, 4], 160, p=[0.25, 0.35, 0.2, 0.2])
    home = np.repeat(np.arange(160), sizes)
    rows = len(home)
    table = pd.DataFrame(
        {
            "home": home,
            "size": sizes[home],
            "tenure": random.choice(["own", "rent"], 160)[home],
            "rooms": random.integers(1, 7, 160)[home],
            "age": random.uniform(18, 85, rows),
            "sex": random.choice(["F", "M"], rows),
            "educ": random.choice(
                ["None", "Primary", "School", "Degree", "Refused"],
                rows,
                p=[0.03, 0.12, 0.4, 0.4, 0.05],
            ),
            "w": random.uniform(15, 35, 160)[home],
        }
    )
    band = pd.cut(table.age, [18, 25, 45, 65, 200], right=False, labels=list(AGES)).astype(str)
    return table.assign(band=band, y=table.age / 10 + random.normal(size=rows))


def assert_same(one, other, replicates=True):
    assert_allclose(one.weights, other.weights, rtol=1e-8)
    a, b = one.mean("y"), other.mean("y")
    assert_allclose([a.se, *a.shift_interval], [b.se, *b.shift_interval], rtol=1e-6)
    assert_allclose(one.bounds("y").upper, other.bounds("y").upper, rtol=1e-6)
    if replicates:
        a, b = (
            each.replicates("bootstrap", count=10, seed=1).mean("y").se for each in (one, other)
        )
        assert_allclose(a, b, rtol=1e-6)


def nearest_of(table, targets, **options):
    error = failure(table, targets, **options)
    again = weigh(table, error.nearest, **options)
    accepted = weigh(table, targets, on_infeasible="nearest", **options)
    assert again.status == "optimal"
    assert_allclose(again.weights, accepted.weights, atol=1e-3 * again.weights.mean())
    return error, again


def by_sex(shares):
    return {level: {"F": share * 0.52, "M": share * 0.48} for level, share in shares.items()}


def test_bands_weigh_as_a_recoded_column_does(poll):
    def weighed(name, table=poll, **options):
        return weigh(table, [{"column": name, "shares": AGES}], "w", **options)

    assert_same(weighed("age"), weighed("band"))
    assert_allclose(weighed("age", by="sex").weights, weighed("band", by="sex").weights)
    on_dask = weighed("age", dd.from_pandas(poll, npartitions=3))
    assert_allclose(on_dask.weights.compute(), weighed("band").weights)
    chosen = select(poll, [{"column": "age", "shares": AGES}], 40, seed=0).rows
    assert poll.band.iloc[chosen].value_counts(normalize=True).to_dict() == AGES


def test_bands_in_an_interaction_with_gaps(poll):
    table = poll.assign(sex=poll.sex.mask(poll.index % 17 == 0))
    one, other = (
        weigh(table, [{"column": [name, "sex"], "shares": by_sex(AGES)}])
        for name in ("age", "band")
    )
    assert_same(one, other, replicates=False)


def test_bands_as_a_benchmark(poll):
    result = weigh(poll, [SEX])
    one, other = (
        result.with_shift([{"column": name, "shares": AGES}]).mean("y").shift_interval
        for name in ("age", "band")
    )
    assert_allclose(one, other)


def test_merged_and_free_levels_weigh_as_recoded_ones_do(poll):
    shares = {"Low": 0.2, "School": 0.5, "Degree": 0.3}
    recoded = poll.assign(educ=poll.educ.replace({"None": "Low", "Primary": "Low", "Refused": ""}))
    options = {"merge": {"Low": ["None", "primary"]}, "free": ["Refused"]}
    expected = weigh(recoded, [{"column": "educ", "shares": shares}, SEX], "w")
    result = weigh(poll, [{"column": "educ", "shares": shares} | options, SEX], "w")
    assert_same(result, expected)
    assert "Refused is left free" in repr(result)
    apart = {"None": 0.05, "Primary": 0.15, "School": 0.5, "Degree": 0.3}
    summed = weigh(poll, [{"column": "educ", "shares": apart} | options, SEX], "w")
    assert_allclose(summed.weights, expected.weights)
    crossed = {"column": ["educ", "sex"], "shares": by_sex(apart), "free": "Refused"}
    result = weigh(poll, [crossed | {"merge": {"educ": options["merge"]}}])
    expected = weigh(recoded, [{"column": ["educ", "sex"], "shares": by_sex(shares)}])
    assert_allclose(result.weights, expected.weights)


def test_a_code_is_left_free_in_bands_and_in_a_mean(poll):
    refused = poll.index % 20 == 0
    coded, blank = (poll.assign(age=poll.age.mask(refused, cell)) for cell in (99, np.nan))
    with pytest.raises(InputError, match="looks like a code"):
        weigh(coded, [{"column": "age", "shares": AGES}])
    worded = poll.assign(age=poll.age.astype(object).mask(refused, "Refused"))
    for target in {"column": "age", "shares": AGES}, {"column": "age", "mean": 48, "sd": 18}:
        expected = weigh(blank, [target]).weights
        assert_allclose(weigh(coded, [target | {"free": [99]}]).weights, expected)
        assert_allclose(weigh(worded, [target | {"free": "refused"}]).weights, expected)


def test_bands_are_merged(poll):
    target = {"column": "age", "shares": AGES}
    young = poll.age < 45
    result = weigh(poll, [target | {"merge": {"18-44": ["18-24", "25 to 44 years"]}}])
    assert_allclose(result.weights[young], 0.5 * len(poll) / young.sum())
    ends = poll.band.isin(["18-24", "65+"])
    result = weigh(poll, [target | {"merge": {"Ends": ["18-24", "65+"]}}])
    assert_allclose(result.weights[ends], 0.35 * len(poll) / ends.sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge": {"X": ["Y"]}}, "'X' is made by merging"),
        ({"merge": {"F": ["X"], "M": ["X"]}}, "'X' is twice"),
        ({"merge": ["F", "M"]}, "must map each new level"),
        ({"free": ["F"]}, "'F' is free"),
        ({"free": {"age": [99]}}, "column by column"),
        ({"collapse": True}, "fewest rows"),
        ({"sd": 1}, 'needs the "mean"'),
        ({"per": 1.5}, "must name the column"),
    ],
)
def test_wrong_keys_are_named(poll, options, message):
    with pytest.raises(InputError, match=message):
        weigh(poll, [SEX | options])


def test_small_bands_join_their_neighbours_by_value():
    table = pd.DataFrame({"age": [20] * 2 + [30] * 10 + [50] * 20 + [70] * 8})
    shares = {"45-64": 0.3, "18-24": 0.1, "65-84": 0.2, "25-44": 0.35, "85+": 0.05}
    with pytest.raises(InfeasibleError, match="collapse"):
        weigh(table, [{"column": "age", "shares": shares}])
    result = weigh(table, [{"column": "age", "shares": shares}], collapse=5)
    assert [(cell.members, cell.rows) for cell in result.collapsed] == [
        (("18-24", "25-44"), (2, 10)),
        (("65-84", "85+"), (8, 0)),
    ]
    assert_allclose(result.weights[[0, 2, 12, 39]] / 40, [0.45 / 12, 0.45 / 12, 0.3 / 20, 0.25 / 8])
    assert "collapsed into 18-24 + 25-44 (12 rows)" in repr(result)


def test_cells_collapse_along_the_bands(poll):
    target = {"column": ["age", "sex"], "shares": by_sex(AGES), "collapse": 30}
    result = weigh(poll, [target], "w")
    assert {cell.level for cell in result.collapsed} == {
        ("18-24 + 25 to 44 years", sex) for sex in "FM"
    }
    merge = {"age": {"18-44": list(AGES)[:2]}}
    assert_same(result, weigh(poll, [target | {"collapse": 0, "merge": merge}], "w"))
    on_dask = weigh(dd.from_pandas(poll, npartitions=3), [target], "w")
    assert on_dask.collapsed == result.collapsed
    assert_allclose(on_dask.mean("y").se, result.mean("y").se)
    _, again = nearest_of(poll, [target], ratio_bounds=(0.95, 1.05))
    assert again.collapsed == result.collapsed


def test_a_line_that_is_small_joins_the_next():
    table = pd.DataFrame({"a": list("xxyyyyyyyy"), "b": list("pqppppqqqq")})
    totals = {"x": {"p": 1, "q": 2}, "y": {"p": 3, "q": 4}}
    result = weigh(table, [{"column": ["a", "b"], "totals": totals}], collapse=3)
    assert_allclose(result.weights, 1)


def test_a_mean_with_its_deviation_matches_cvxpy(poll):
    result = weigh(poll, [{"column": "age", "mean": 45, "sd": 15}])
    share, z = cp.Variable(len(poll)), (poll.age.to_numpy() - 45) / 15
    held = [cp.sum(share) == 1, z @ share == 0, z**2 @ share == 1]
    cp.Problem(cp.Maximize(cp.sum(cp.entr(share))), held).solve(cp.CLARABEL)
    assert_allclose(result.weights / len(poll), share.value, rtol=2e-3)
    squared = [{"column": "age", "mean": 45}, {"column": "square", "mean": 45**2 + 15**2}]
    other = weigh(poll.assign(square=poll.age**2), squared)
    assert_allclose(result.mean("y").se, other.mean("y").se)
    row = result.balance[1]
    assert row.kind == "sd"
    assert_allclose([row.before, row.target, row.after], [poll.age.std(ddof=0), 15, 15])


def test_an_unreachable_deviation_is_moved(poll):
    targets = [{"column": "age", "mean": 45, "sd": 12}, SEX]
    error, again = nearest_of(poll, targets, ratio_bounds=(0.5, 2))
    assert error.conflict == ("age",)
    nearest = error.nearest[0]
    assert_allclose(np.sqrt(np.cov(poll.age, aweights=again.weights, ddof=0)), nearest["sd"])
    assert f"the sd of age = {nearest['sd']:.7g}"[:-2] in str(error)
    assert error.nearest[1] is SEX


def test_an_unreachable_mean_takes_only_its_deviation_along(poll):
    targets = [SEX | {"shares": {"F": 0.6, "M": 0.4}}, {"column": "age", "mean": 80, "sd": 5}]
    error, _ = nearest_of(poll, targets, ratio_bounds=(0.5, 2))
    assert error.nearest[0] is targets[0]


def test_households_beside_persons_match_cvxpy(poll):
    tenure = {"column": "tenure", "shares": {"own": 0.6, "rent": 0.4}, "per": "home"}
    rooms = {"column": "rooms", "mean": 3.8, "per": "home"}
    result = weigh(poll, [PEOPLE, SIZES, tenure, rooms], "w", "chi-square")
    homes = poll.groupby("home").first()
    women = (poll.sex == "F").groupby(poll.home).sum().to_numpy()
    size, base, weight = homes["size"].to_numpy(), homes.w.to_numpy(), cp.Variable(len(homes))
    held = [women @ weight == 5200, size @ weight == 10_000, weight >= 0]
    held += [(size.clip(max=3) == at + 1) @ weight == n for at, n in enumerate([1300, 1400, 1600])]
    held += [(homes.tenure == "own").to_numpy() @ weight == 0.6 * 4300]
    held += [homes.rooms.to_numpy() @ weight == 3.8 * 4300]
    cp.Problem(cp.Minimize((size / base) @ cp.square(weight - base)), held).solve(cp.CLARABEL)
    assert_allclose(result.weights, weight.value[poll.home], atol=1e-4)
    assert not result.missing
    assert_allclose([row.after for row in result.balance[2:]], [1300, 1400, 1600, 0.6, 0.4, 3.8])


def test_households_have_the_errors_of_fractional_columns(poll):
    """Each person counts as a part of their household, as in Lemaître and Dufour's method."""
    parts = {f"is{n}": (poll["size"].clip(upper=3) == n) / poll["size"] for n in (1, 2, 3)}
    parts["owns"] = (poll.tenure == "own") / poll["size"]
    totals = [*SIZES["totals"].values(), 0.6 * 4300]
    by_hand = [{"column": name, "total": n} for name, n in zip(parts, totals, strict=True)]
    expected = weigh(poll.assign(**parts), [PEOPLE, *by_hand], "w", same_within="home")
    tenure = {"column": "tenure", "shares": {"own": 0.6, "rent": 0.4}, "per": "home"}
    result = weigh(poll, [PEOPLE, SIZES, tenure], "w")
    assert_allclose(result.weights, expected.weights)
    assert_allclose(result.mean("y").se, expected.mean("y").se, rtol=1e-6)
    a, b = (
        each.replicates("bootstrap", count=10, seed=1).mean("y").se for each in (result, expected)
    )
    assert_allclose(a, b, rtol=1e-6)
    assert_allclose(result.bounds("y").lower, expected.bounds("y").lower, rtol=1e-6)
    assert np.isfinite(result.mean("y").shift_interval).all()


def test_households_that_cannot_hold_the_people(poll):
    few = SIZES | {"totals": {1: 1000, 2: 1000, "3+": 1000}}
    error, _ = nearest_of(poll, [PEOPLE, few])
    assert error.conflict == ("size per home",)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([SEX, SIZES], "how many people"),
        ([PEOPLE, SEX | {"per": "home"}], "number of those units"),
        ([PEOPLE, PEOPLE | {"per": "home"}], "needs one value for each home"),
        ([PEOPLE, SIZES, SIZES | {"per": "rooms"}], "the same units"),
        ([PEOPLE, SIZES, SIZES | {"column": "tenure", "totals": {"own": 9, "rent": 9}}], "sizes"),
    ],
)
def test_unusable_household_targets_are_named(poll, targets, message):
    with pytest.raises(InputError, match=message):
        weigh(poll, targets)


def test_a_household_needs_its_value_on_one_row_only(poll):
    sparse = poll.assign(size=poll["size"].mask(poll.home.duplicated(keep="last")))
    assert_allclose(weigh(sparse, [PEOPLE, SIZES]).weights, weigh(poll, [PEOPLE, SIZES]).weights)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ([PEOPLE | {"se": {"F": 90, "M": 80}}, {"column": "age", "total": 480_000}], {}),
        ([{"column": "age", "shares": AGES}], {"by": "sex", "ratio_bounds": (0.1, 6)}),
        ([PEOPLE, SIZES], {}),
    ],
)
def test_a_mean_of_one_changes_only_the_scale(poll, targets, options):
    sample = survey(poll, "w", cluster="home")
    plain, unit = (weigh(sample, targets, normalize=flag, **options) for flag in (False, True))
    assert_allclose(unit.weights, plain.weights / plain.weights.mean())
    assert_allclose(unit.weight_scale * plain.population_size, len(poll))
    assert_allclose([row.after for row in unit.balance], [row.after for row in plain.balance])
    a, b = unit.mean("y"), plain.mean("y")
    assert_allclose(
        [a.se, a.design_effect, *a.shift_interval], [b.se, b.design_effect, *b.shift_interval], 1e-6
    )
    assert_allclose(unit.total("y").se, plain.total("y").se * unit.weight_scale, rtol=1e-6)
    assert_allclose(unit.bounds("y").upper, plain.bounds("y").upper)
    a, b = (each.replicates("bootstrap", count=10, seed=1).total("y").se for each in (unit, plain))
    assert_allclose(a, b * unit.weight_scale, rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(unit)).mean("y").se, plain.mean("y").se, rtol=1e-6)


def test_weight_bounds_are_on_the_scale_of_one(poll):
    targets, options = [PEOPLE, {"column": "age", "mean": 46}], {"weight_bounds": (0.6, 1.6)}
    result = weigh(poll, targets, "w", normalize=True, **options)
    assert_allclose([*result.weight_range, result.weights.mean()], [0.6, 1.6, 1])
    on_dask = weigh(dd.from_pandas(poll, npartitions=3), targets, "w", normalize=True, **options)
    assert_allclose(on_dask.weights.compute(), result.weights)
    assert_allclose(on_dask.total("y").se, result.total("y").se, rtol=1e-6)
    error, _ = nearest_of(poll, targets, base_weight="w", normalize=True, weight_bounds=(0.9, 1.1))
    weigh(poll, targets, "w", normalize=True, weight_bounds=error.weight_bounds)


def test_a_table_meets_the_targets_that_it_gives(poll):
    requests = [
        "sex",
        {"column": "age", "bands": ["under 18", *AGES]},
        {"column": ["age", "sex"], "bands": {"age": list(AGES)}},
        {"column": "educ", "merge": {"Low": ["None", "Primary"]}, "free": "Refused"},
        {"column": "y", "sd": True},
        {"column": "size", "bands": [1, 2, "3+"], "per": "home"},
        {"column": "rooms", "kind": "mean", "per": "home"},
    ]
    targets = targets_from(poll, requests)
    assert targets[1]["totals"] == {"under 18": 0} | poll.band.value_counts().to_dict()
    assert_allclose(targets[4]["sd"], poll.y.std(ddof=0))
    assert sum(targets[5]["totals"].values()) == 160
    assert_allclose(weigh(poll, targets).weights, 1)


@pytest.mark.parametrize("by", [None, "sex"])
def test_bands_of_a_reference_sample_carry_its_errors(poll, by):
    reference, sample = survey(poll[::2], "w"), poll[1::2]
    one, other = (
        weigh(sample, targets_from(reference, [request], by=by), by=by).total("y")
        for request in ({"column": "age", "bands": list(AGES)}, "band")
    )
    assert_allclose([one.value, one.se], [other.value, other.se], rtol=1e-6)


def test_a_deviation_of_a_reference_sample_carries_its_error(poll):
    table = poll.assign(square=poll.age**2)
    reference, sample = survey(table[::2], "w"), table[1::2]
    one, other = (
        weigh(sample, targets_from(reference, requests)).mean("square")
        for requests in ([{"column": "age", "sd": True}], ["age", "square"])
    )
    assert_allclose([one.value, one.se], [other.value, other.se], rtol=1e-6)


@pytest.mark.parametrize("case", ["bands", "sd", "per"])
def test_against_r(case):
    table = pd.read_csv(DATA / ("apiclus1.csv" if case == "per" else "apistrat.csv"))
    if case == "per":
        table["schools"] = table.groupby("dnum").id.transform("size")
    design = {"cluster": "dnum"} if case == "per" else {"strata": "stype"}
    targets = {
        "bands": [{"column": "meals", "shares": {"under 25": 0.29, "25-74": 0.45, "75+": 0.26}}],
        "sd": [{"column": "api99", "mean": 631.9, "sd": 132.4}],
        "per": [
            {"column": "stype", "totals": {"E": 4421, "H": 755, "M": 1018}},
            {"column": "schools", "totals": {"1-9": 300, "10+": 240}, "per": "dnum"},
        ],
    }[case]
    result = weigh(survey(table, "pw", **design), targets, population_size=6194)
    mean = result.mean("api00", variance="classic")
    answers = pd.read_csv(Path(__file__).with_name("published_answers.csv"), index_col="case")
    assert_allclose([mean.value, mean.se, result.weights.max()], answers.loc[case], rtol=1e-7)
