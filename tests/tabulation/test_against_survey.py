"""Crosstabs against R's survey; crosstab_answers.R made the answers."""

from pathlib import Path

import pandas as pd
import pytest
from reference import schools
from scipy import stats

from wdro_core import survey, weigh
from wdro_core.tabulation import tabulate

ANSWERS = pd.read_csv(Path(__file__).with_name("crosstab_answers.csv"))
TARGETS = [
    {"column": "stype", "totals": {"E": 4421, "H": 755, "M": 1018}},
    {"column": "sch.wide", "totals": {"No": 1072, "Yes": 5122}},
]


@pytest.mark.parametrize("design", ["clusters", "raked", "jackknife"])
def test_figures_and_differences(design):
    sample = survey(schools("apiclus1"), "pw", "dnum", fpc="fpc")
    sample = weigh(sample, TARGETS) if design == "raked" else sample
    sample = sample.replicates() if design == "jackknife" else sample
    tables = tabulate(sample, ["awards", "api00"], ["stype"], variance="classic", min_rows=0)
    for column, table in zip(("yes", "api00"), tables.values(), strict=True):
        theirs = ANSWERS[(ANSWERS["design"] == design) & (ANSWERS["column"] == column)]
        assert table.values[-1] == pytest.approx(theirs["value"][:4].tolist(), rel=1e-6)
        assert table.se[-1] == pytest.approx(theirs["se"][:4].tolist(), rel=1e-6)
        for test, answer in zip(table.tests()[-3:], theirs[4:].itertuples(), strict=True):
            assert test["difference"] == pytest.approx(answer.value, rel=1e-6)
            assert test["se"] == pytest.approx(answer.se, rel=1e-6)
            chance = 2 * stats.t.sf(abs(answer.value / answer.se), test["degrees_of_freedom"])
            assert test["p_value"] == pytest.approx(chance, rel=1e-5)
