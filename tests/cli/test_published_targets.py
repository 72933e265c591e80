"""Sheets with bands, merged and free levels, deviations and households; and wide sheets."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_allclose

from wdro_core import weigh
from wdro_core.files import read_sample

WIDE = (
    "area,name,age=18-39,age=40+,sex=F,sex=M,mean income,size=1 per home,size=2+ per home\n"
    'N,North,"1,100",900,52%,48%,31.5,400,620\n'
    "S,South,700,800,50%,50%,29,300,460\n"
)


def area_targets(young, old, women, income, alone, together):
    return [
        {"column": "age", "totals": {"18-39": young, "40+": old}},
        {"column": "sex", "shares": {"F": women, "M": 1 - women}},
        {"column": "income", "mean": income},
        {"column": "size", "totals": {1: alone, "2+": together}, "per": "home"},
    ]


@pytest.fixture
def people(wdro):
    random = np.random.default_rng(1)
    sizes = random.integers(1, 4, 120)
    home = np.repeat(np.arange(120), sizes)
    table = pd.DataFrame(
        {
            "home": home,
            "size": sizes[home],
            "area": np.array(["N", "S"])[home % 2],
            "age": random.integers(18, 70, len(home)),
            "sex": random.choice(["F", "M"], len(home)),
            "income": random.normal(30, 8, len(home)).round(1),
            "educ": random.choice(["None", "Primary", "High school", "Refused"], len(home)),
        }
    )
    table.to_csv("people.csv", index=False)
    return table


@pytest.fixture
def run(wdro, people, tmp_path):
    def weights(sheet, options="", sample="people.csv", fails=False):
        (tmp_path / "sheet.csv").write_text(sheet, encoding="utf-8")
        line = f"weigh {sample} --targets sheet.csv --out out.csv --overwrite {options}"
        if fails:
            return " ".join(wdro.error(line).split())
        wdro(line)
        return pd.read_csv("out.csv").weight

    return weights


@pytest.mark.parametrize(
    "sheet",
    [
        WIDE,
        "Census 2020\n\n" + WIDE + "Total,,1800,1700,51%,49%,30,700,1080\nSource: the census\n",
        WIDE.replace("age=18-39,age=40+", "age_18_39,AGE 40 and over").replace("sex=", "sex:"),
        WIDE.replace("sex=", "").replace("mean income", "income_mean").replace("area", "group"),
        WIDE.replace("52%,48%", "0.52,0.48").replace("50%,50%", "0.500,0.500"),
        WIDE.replace("%", ""),
        WIDE.replace("31.5", "3.15E+01").replace(",29,", ",2.9e1,"),
    ],
)
def test_a_wide_sheet_gives_each_area_its_targets(run, people, sheet):
    targets = {
        "N": area_targets(1100, 900, 0.52, 31.5, 400, 620),
        "S": area_targets(700, 800, 0.5, 29, 300, 460),
    }
    assert_allclose(run(sheet, "--by area"), weigh(people, targets, by="area").weights)


def test_a_wide_sheet_with_an_interaction(run, people):
    heads = ",".join(f"age:sex={age}:{sex}" for age in ("under 40", "40+") for sex in "FM")
    weights = run(f"area,{heads},Total\nN,1,2,3,4,10\nS,8,7,6,5,26\n", "--by area")
    sums = weights.groupby([people.area, people.age >= 40, people.sex]).sum()
    assert_allclose(sums, [1, 2, 3, 4, 8, 7, 6, 5])


@pytest.mark.parametrize(
    ("sheet", "options", "message"),
    [
        (WIDE, "", "name it with --by"),
        (WIDE.replace("sex=", "sexx_"), "--by area", "Did you mean 'sex'?"),
        (WIDE.replace(",900", ","), "--by area", "column 'age=40+': there is no number"),
        (WIDE.replace("S,South", "N,South"), "--by area", "'N' has a second row"),
        ("column,level,share,merge\nsex,F,.5\nsex,M,.5\nsex,X,,Y\n", "", "has the level 'Y'"),
        ("column,level,share,free\nsex,F,.5,yes\nsex,M,.5\n", "", "neither a number"),
        ("column,mean,sd\nage,,3\n", "", "needs the mean"),
    ],
)
def test_faults_of_a_sheet_are_named(run, sheet, options, message):
    assert message in run(sheet, options, fails=True)


@pytest.mark.parametrize(
    "educ",
    [
        "educ,Low,,60%\neduc,None,,,,,,Low\neduc,Primary,,,,,,Low\n",
        "educ,None,,25%,,,,Low\neduc,Primary,,35%,,,,Low\n",
    ],
)
def test_a_long_sheet_says_everything(run, people, educ):
    sheet = (
        "column,level,total,share,mean,sd,per,merge,free\n"
        "age,18-29,500\nage,30-44,500\nage,45+,1000\n"  # the last is the sum of the others
        f"{educ}educ,High school,,40%\neduc,Refused,,,,,,,yes\n"
        "income,,,,31,7.5\nsize,1,400,,,,home\nsize,2+,620\n"
    )
    targets = [
        {"column": "age", "totals": {"18-29": 500, "30-44": 500, "45+": 1000}},
        {"column": "educ", "shares": {"Low": 0.6, "High school": 0.4}}
        | {"merge": {"Low": ["None", "Primary"]}, "free": ["Refused"]},
        {"column": "income", "mean": 31, "sd": 7.5},
        {"column": "size", "totals": {1: 400, "2+": 620}, "per": "home"},
    ]
    assert_allclose(run(sheet), weigh(people, targets).weights)


def test_labelled_codes_are_banded_by_what_they_mean(run):
    table = pd.DataFrame({"age": [20, 30, 50, 89, 99], "band": [1, 1, 2, 3, 9]})
    labels = {
        "age": {89: "89 or older", 99: "Refused"},
        "band": {1: "18 to 39 years", 2: "40-64", 3: "65+", 9: "Refused"},
    }
    pyreadstat.write_sav(table, "poll.sav", variable_value_labels=labels)
    for column, free in ("age", "Refused"), ("age", 99), ("band", "Refused"), ("band", 9):
        sheet = f"column,level,share,free\n{column},18-39,.25\n{column},40+,.75\n"
        assert "Refused" in run(sheet, sample="poll.sav", fails=True)
        weights = run(f"{sheet}{column},{free},,x\n", sample="poll.sav")
        assert_allclose(weights, [0.5, 0.5, 1.5, 1.5, 1])
        target = {"column": column, "shares": {"18-39": 0.25, "40+": 0.75}, "free": [free]}
        assert_allclose(weigh(read_sample("poll.sav"), [target]).weights, weights)
    by_code = {"column": "band", "totals": {1: 2, 2: 2, 3: 3, 9: 4}}
    assert_allclose(weigh(read_sample("poll.sav"), [by_code]).weights, [1, 1, 2, 3, 4])
