"""Shift intervals, against formulas written out here and against simulated truths."""

import pickle
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from wdro_core import InputError, nonresponse, survey, weigh
from wdro_core.inference import Estimate
from wdro_core.inference._shift import _model
from wdro_core.weighting import targets_from

SCHOOLS = pd.read_csv(Path(__file__).parents[1] / "data" / "apipop.csv")
TARGETS = targets_from(SCHOOLS, ["stype", "awards", "meals"])
COUNTY = SCHOOLS[SCHOOLS["cnum"] == 18].iloc[::3].reset_index(drop=True)
Z = norm.ppf(0.975)


@pytest.fixture(scope="module")
def result():
    return weigh(COUNTY, TARGETS)


def half(ends):
    return (ends[1] - ends[0]) / 2


def bias_sd(estimate):
    return np.sqrt(half(estimate.shift_interval) ** 2 - half(estimate.interval) ** 2) / Z


def spread(result, influence):
    """The spread of a figure with this influence, by dense least squares."""
    columns = pd.get_dummies(COUNTY[["stype", "awards", "meals"]]).assign(one=1).to_numpy(float)
    shares = result.weights / result.weights.sum()
    root = np.sqrt(shares)
    fitted = columns @ np.linalg.lstsq(root[:, None] * columns, root * influence, rcond=None)[0]
    residual = shares @ (influence - fitted) ** 2 / (1 - columns.shape[1] / len(shares))
    return np.sqrt(
        residual * min(1, (1.5 * shares @ abs(influence)) ** 2 / (shares @ influence**2))
    )


def influence_of_mean(result, column, rows=True):
    inside = np.broadcast_to(rows, len(COUNTY))
    centred = COUNTY[column].to_numpy() - np.average(
        COUNTY[column], weights=result.weights * inside
    )
    return inside * centred / np.average(inside, weights=result.weights)


def test_means_groups_and_differences_follow_the_formula(result):
    given, wide = result.with_shift(size=0.2), COUNTY["sch.wide"] == "Yes"
    by = given.mean("api00", by="sch.wide")
    yes, no = (influence_of_mean(result, "api00", rows) for rows in (wide, ~wide))
    for estimate, influence in [
        (given.mean("api00"), influence_of_mean(result, "api00")),
        (given.total("api00") / result.weights.sum(), COUNTY["api00"].to_numpy()),
        (by["No"], no),
        (by["Yes"] + by["No"], yes + no),
        (by["Yes"] - by["No"], (yes - no) / 2),
        (given.regress("api00", [wide * 1.0])["sch.wide"], (yes - no) / 2),
        (by["Yes"] - given.mean("api00", where=~wide), (yes - no) / 2),
    ]:
        assert bias_sd(estimate) == pytest.approx(0.2 * spread(result, influence), rel=1e-6)


def test_a_share_among_many_has_the_interval_of_its_own_combination(result):
    shares = result.proportion("sch.wide", by="stype")
    share = shares["H", "Yes"]
    ends = np.array(share.shift_interval)
    margin = half(np.log(ends / (1 - ends))) * share.value * (1 - share.value)
    assert margin == pytest.approx(half(((share + share) / 2).shift_interval), rel=1e-6)
    assert half((share + shares["H", "No"]).shift_interval) < 1e-7


def test_the_parts_of_a_total_add_up_to_its_interval(result):
    whole = sum(result.total("api00", by="sch.wide").values())
    assert bias_sd(whole) == pytest.approx(bias_sd(result.total("api00")), rel=1e-6)


def test_independent_samples_add_their_biases_and_a_published_figure_has_none(result):
    other = weigh(SCHOOLS[SCHOOLS["cnum"] == 1], TARGETS).mean("api00")
    own = result.mean("api00")
    assert bias_sd(own - other) == pytest.approx(np.hypot(bias_sd(own), bias_sd(other)))
    assert bias_sd(own - Estimate.published(-5, 2)) == pytest.approx(bias_sd(own))
    assert half((own - weigh(COUNTY, TARGETS).mean("api00")).shift_interval) < 1e-6


def test_every_kind_of_figure_is_wider_than_its_sampling_interval(result):
    logistic = result.regress("sch.wide", ["ell"], "logistic")["ell"]
    replicates = result.replicates("bootstrap", count=8, seed=0)
    for estimate in [
        result.ratio("api00", "api99"),
        result.quantile("api00", 0.25),
        *result.quantile("api00", by="stype").values(),
        *result.regress("api00", ["ell", "stype"]).values(),
        logistic.exp(),
        1 - result.proportion("sch.wide", "Yes"),
        result.mean("api00") / result.mean("api99"),
        result.quantile("api00") - result.quantile("api99"),
        replicates.mean("api00"),
        replicates.estimate(lambda w: np.sqrt(np.cov(COUNTY["api00"], aweights=w))),
    ]:
        (least, most), (lower, upper) = estimate.shift_interval, estimate.interval
        assert least < lower < estimate.value < upper < most
    assert logistic.exp().shift_interval == pytest.approx(np.exp(logistic.shift_interval))


def test_what_was_weighed_on_has_no_shift(result):
    assert half(result.mean("meals").shift_interval) == 0
    soft = weigh(
        COUNTY, [TARGETS[0], {"column": "awards", "shares": {"Yes": 0.5, "No": 0.5}, "loss": "kl"}]
    )
    assert bias_sd(soft.mean(COUNTY["awards"] == "Yes")) > 0


def test_proportions_stay_in_their_range(result):
    far, hits = result.with_shift(size=3), COUNTY["sch.wide"] == "Yes"
    for estimate in [*far.proportion("sch.wide").values(), far.mean(hits * 1.0)]:
        assert 0 <= estimate.shift_interval[0] < estimate.shift_interval[1] <= 1
    assert (1 / far.mean("ell")).shift_interval == (-np.inf, np.inf)


def test_a_sample_that_was_not_weighed_has_none_unless_told():
    sample = survey(COUNTY)
    estimate = sample.mean("api00")
    assert sample.shift is estimate.shift_interval is (estimate - sample.mean("ell")).shift_interval
    assert estimate.to_dict()["shift_interval"] is None
    assert "shift" not in repr(sample.mean("api00", by="stype"))
    told = sample.with_shift(size=0.1).mean("api00")
    assert bias_sd(told) == pytest.approx(0.1 * COUNTY["api00"].std())


def test_it_is_computed_only_when_read_and_is_shown_and_stored(monkeypatch):
    result = weigh(COUNTY, TARGETS)
    with monkeypatch.context() as patch:
        patch.setattr(_model, "target_evidence", None)
        patch.setattr(_model, "ResidualSpreads", None)
        by = result.mean("api00", by="stype")
        lead = 2 * (by["E"] - by["H"])
    assert "with shift" in repr(lead)
    assert "shift_lower" in repr(by)
    assert [row["shift_upper"] for row in by.to_records()] == [by[k].shift_interval[1] for k in by]
    assert pickle.loads(pickle.dumps(lead)).to_dict()["shift_interval"] == lead.shift_interval
    assert pickle.loads(pickle.dumps(result)).shift == result.shift
    assert (-attrs.evolve(lead, shift_interval=(-900, 1000))).shift_interval == (-1000, 900)


def test_replicates_allow_for_the_same_bias(result):
    expected = bias_sd(result.mean("api00"))
    made = result.replicates("bootstrap", count=8, seed=0)
    assert bias_sd(made.mean("api00")) == pytest.approx(expected)
    columns, spec = survey(COUNTY).replicates("bootstrap", count=30, seed=0).to_columns()
    supplied = weigh(survey(COUNTY.assign(**columns, w=1.0), "w", replicates=spec), TARGETS)
    assert bias_sd(supplied.mean("api00")) == pytest.approx(expected, rel=0.05)


def test_evidence_is_each_targets_miss_beside_its_standard_error():
    sample = survey(pd.read_csv(Path(__file__).parents[1] / "data" / "apiclus1.csv"), "pw", "dnum")
    wanted = {"No": 0.45, "Yes": 0.55}
    share = sample.proportion("awards", "Yes")
    middle = (share.value + 0.55) / 2
    expected = np.array([abs(share.value - 0.55), share.se]) / np.sqrt(middle * (1 - middle))
    for loss in ("equality", "kl"):  # a soft target is not met, but says as much
        target = {"column": "awards", "shares": wanted, "loss": loss}
        (found,) = weigh(sample, [target]).shift.evidence
        assert [found.imbalance, found.chance] == pytest.approx(expected)


def test_groups_have_the_evidence_of_their_own_weighings():
    targets = [
        {"column": "meals", "mean": 45},
        {"column": "awards", "shares": {"No": 0.3, "Yes": 0.7}},
    ]
    found = {each.name: each for each in weigh(COUNTY, targets, by="stype").shift.evidence}
    for group, rows in COUNTY.groupby("stype"):
        for alone in weigh(rows, targets).shift.evidence:
            assert found[f"{alone.name} in {group}"].imbalance == pytest.approx(alone.imbalance)
            assert found[f"{alone.name} in {group}"].chance == pytest.approx(alone.chance, rel=0.02)


def clusters(random, shift=0.0):
    """Thirty clusters of twenty, whose rows are much alike in the four columns weighed on."""
    unit = np.arange(30).repeat(20)
    x = random.normal(size=(4, 30))[:, unit] * 0.6 + random.normal(size=(4, 600)) * 0.8 + shift
    return dict(zip("abcd", x, strict=True)) | {"unit": unit, "y": random.normal(size=600)}


CENTRED = [{"column": name, "mean": 0} for name in "abcd"]


def test_a_cluster_sample_is_not_taken_for_a_shifted_one():
    random = np.random.default_rng(0)
    tables = [clusters(random) for _ in range(20)]
    stated = [weigh(survey(table, cluster="unit"), CENTRED).shift.basis for table in tables]
    ignored = [weigh(table, CENTRED).shift.basis for table in tables]
    assert stated.count("nothing") >= 18
    assert ignored.count("targets") >= 15
    assert weigh(survey(clusters(random, 0.5), cluster="unit"), CENTRED).shift.basis == "targets"


@pytest.mark.parametrize("benchmarks", [None, [{"column": "d", "mean": 0}]])
def test_a_design_given_in_the_call_gives_the_same_shift_as_a_stated_one(benchmarks):
    table = clusters(np.random.default_rng(0))
    late, stated = (weigh(each, CENTRED[:3]) for each in (table, survey(table, cluster="unit")))
    if benchmarks:
        late, stated = late.with_shift(benchmarks), stated.with_shift(benchmarks)
    without = late.shift
    assert late.mean("y", cluster="unit").shift_interval == stated.mean("y").shift_interval
    assert late.shift == pickle.loads(pickle.dumps(late)).shift == stated.shift != without
    late.mean("y")
    assert late.shift == without


def test_supplied_replicates_take_benchmarks_after_their_shift_was_read():
    columns, spec = survey(COUNTY).replicates("bootstrap", count=10, seed=0).to_columns()
    result = weigh(survey(COUNTY.assign(w=1, **columns), "w", replicates=spec), TARGETS)
    assert result.shift.basis == "targets"
    assert result.with_shift([{"column": "ell", "mean": 22.9}]).shift.basis == "benchmarks"


@pytest.mark.parametrize("levels", [2, 200])
def test_random_samples_cost_little_width_with_one_target_or_many_levels(levels):
    random, ratios = np.random.default_rng(0), []
    for _ in range(20):
        codes = np.r_[np.arange(levels), random.integers(levels, size=1_000 - levels)]
        target = {"column": "g", "shares": dict.fromkeys(range(levels), 1 / levels)}
        estimate = weigh({"g": codes, "y": random.normal(size=1_000)}, [target]).mean("y")
        ratios.append(half(estimate.shift_interval) / half(estimate.interval))
    assert 1 <= np.mean(ratios) < 1.3


def test_sparse_levels_do_not_hide_the_shift_in_another_target(result):
    table = COUNTY.assign(sparse=np.arange(len(COUNTY)) % 150)
    more = weigh(
        table, [*TARGETS, {"column": "sparse", "shares": dict.fromkeys(range(150), 1 / 150)}]
    )
    assert more.shift.size == pytest.approx(result.shift.size, rel=0.15)


def test_random_tilts_of_a_population_are_covered():
    random, hits = np.random.default_rng(0), []
    for _ in range(25):
        x = random.normal(size=(9, 2_000)) + random.normal(0, 0.1, size=(9, 1))
        result = weigh(dict(zip("abcdefghi", x, strict=True)), CENTRED)
        for estimate in map(result.mean, "efghi"):
            hits.append(
                [low < 0 < high for low, high in (estimate.interval, estimate.shift_interval)]
            )
    usual, shifted = np.mean(hits, axis=0)
    assert usual < 0.5
    assert shifted > 0.88


@pytest.mark.parametrize("how", ["classes", "propensity"])
def test_nonresponse_is_evidence_only_beyond_chance(how):
    """In a census, all the chance there is lies in who responds."""
    random, table = np.random.default_rng(1), SCHOOLS.iloc[::8]
    census, columns = survey(table, fpc=len(table)), {how: ["stype", "awards"]}
    at_random = nonresponse(census, random.random(len(table)) < 0.6, **columns)
    assert at_random.shift.basis == "nothing"
    rates = table["stype"].map({"E": 0.8, "M": 0.4, "H": 0.3})
    selective = nonresponse(census, random.random(len(table)) < rates, **columns)
    # The first step leaves the second nothing to correct, but the respondents were off.
    chain = weigh(selective, targets_from(table, ["stype"]))
    assert selective.shift.basis == chain.shift.basis == "targets"
    assert chain.shift.evidence[-1].imbalance > 4 * chain.shift.evidence[-1].chance


def test_a_quota_sample_says_so_and_benchmarks_tell_it_more():
    random = np.random.default_rng(0)
    table = dict(zip("abcy", random.normal(0.2, size=(4, 2_000)), strict=True))
    quotas = weigh(
        table | {"sex": np.arange(2_000) % 2}, [{"column": "sex", "shares": {0: 0.5, 1: 0.5}}]
    )
    assert quotas.shift.basis == "nothing"
    assert "could learn nothing" in quotas.shift.sentence
    assert quotas.mean("y").shift_interval[0] > 0
    told = quotas.with_shift(benchmarks=CENTRED[:3])
    assert told.shift.basis == "benchmarks"
    assert told.mean("y").shift_interval[0] < 0
    assert told.mean("y").interval == quotas.mean("y").interval
    assert quotas.shift.basis == "nothing"
    paired = quotas.with_shift([(quotas.mean(name), 0) for name in "abc"])
    assert paired.shift.size == pytest.approx(told.shift.size)


def test_benchmarks_that_are_met_narrow_the_interval(result):
    met = [(estimate, estimate.value) for estimate in map(result.mean, ["ell", "api99", "api00"])]
    assert result.with_shift(met).shift.size < result.shift.size


def test_benchmarks_take_every_kind_of_target(result):
    share, size = (SCHOOLS["sch.wide"] == "Yes").mean(), len(SCHOOLS)
    kinds = [
        {"column": "sch.wide", "shares": {"Yes": 100 * share, "No": 100 - 100 * share}},
        {"column": "sch.wide", "totals": {"Yes": size * share, "No": size - size * share}},
        (result.proportion("sch.wide", "Yes"), share),
        {"column": "ell", "mean": 23},
        {"column": "ell", "total": 23 * size},
        {"column": "api99", "quantiles": {0.5: 631}},
        (result.mean(COUNTY["api99"] <= 631), 0.5),
    ]
    found = [each.imbalance for each in result.with_shift(kinds).shift.evidence[3:]]
    assert found == pytest.approx(np.repeat(found[::3], [3, 2, 2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"size": -1}, "size must be"),
        ({"benchmarks": {"ell": 23}}, "must be a list"),
        ({"benchmarks": [("ell", 23)]}, "Benchmark 1 must be"),
        ({"benchmarks": [TARGETS[0]]}, "not weighed on"),
        ({"benchmarks": [{"column": "elll", "mean": 1}]}, "benchmark 1.*elll"),
    ],
)
def test_bad_arguments_are_named(result, arguments, message):
    with pytest.raises(InputError, match=message):
        result.with_shift(**arguments)


def test_the_error_of_estimated_targets_counts_as_chance():
    sample, reference = SCHOOLS.iloc[::4], survey(SCHOOLS.iloc[1::150])
    known = reference.mean("meals")
    for found, exact in zip(
        weigh(sample, [{"column": "meals", "mean": known}]).shift.evidence,
        weigh(sample, [{"column": "meals", "mean": known.value}]).shift.evidence,
        strict=True,
    ):
        added = 1 + (known.se / survey(sample).mean("meals").se) ** 2
        assert found.chance == pytest.approx(exact.chance * np.sqrt(added), rel=1e-4)
    assert weigh(sample, targets_from(reference, ["stype", "meals"])).shift.basis == "nothing"


def test_a_benchmarks_own_error_counts_as_chance(result):
    kinds = [
        (result.mean("ell"), Estimate.published(23, 3)),
        {"column": "ell", "mean": 23, "se": 3},
        {"column": "ell", "mean": Estimate.published(23, 3)},
        {"column": "ell", "mean": 23},
    ]
    *stated, exact = [each.chance for each in result.with_shift(kinds).shift.evidence[3:]]
    assert stated == pytest.approx([exact * np.hypot(1, 3 / result.mean("ell").se)] * 3)
    bands = [{"column": "api99", "quantiles": [0.3, 0.6]}, "sch.wide"]
    rough, known = (
        result.with_shift(targets_from(source, bands)).shift.evidence[3:]
        for source in (survey(SCHOOLS.iloc[::60]), SCHOOLS)
    )
    assert all(one.chance > 1.5 * other.chance for one, other in zip(rough, known, strict=True))
