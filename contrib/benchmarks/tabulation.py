"""Times 200 questions by 30 banner columns on 50,000 raked rows, from the sample to the workbook.

    python contrib/benchmarks/tabulation.py

The baseline is `sample.proportion(question, by=variable)`, timed on a few questions and scaled up.
It makes no test and no file.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import best_time

from wdro_core import survey, weigh
from wdro_core.files import write_tables
from wdro_core.tabulation import tabulate

BANNER = {"sex": 2, "age": 5, "education": 4, "region": 9, "race": 4, "party": 3, "area": 3}
DESIGNS = {
    "rows": {},
    "2,000 clusters in 100 strata": {"cluster": "cluster", "strata": "stratum"},
}
BASELINE_QUESTIONS = 4


def poll(rows, questions):
    """Five-point scales with a rarer "don't know", and 2% of gaps that differ by question."""
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(levels, size=rows) for name, levels in BANNER.items()}
    columns["cluster"] = rng.integers(2000, size=rows)
    columns["stratum"] = columns["cluster"] % 100
    for number in range(questions):
        leaning = 0.2 * rng.normal() * columns["party"] + rng.normal(size=rows)
        answers = np.digitize(leaning, [-1.2, -0.4, 0.4, 1.2]) + 1.0
        answers[rng.random(rows) < rng.choice([0.0005, 0.03])] = 9
        columns[f"q{number}"] = np.where(rng.random(rows) < 0.02, np.nan, answers)
    return pd.DataFrame(columns)


def raked(table, design):
    shares = {name: np.linspace(1, 2, levels) for name, levels in list(BANNER.items())[:5]}
    targets = [{"column": k, "shares": dict(enumerate(v / v.sum()))} for k, v in shares.items()]
    return weigh(survey(table, **design), targets)


def measure(table, design, questions, folder):
    sample = raked(table, design)
    asked = [{"column": "q*", "nets": {"Top two": [4, 5]}}]
    tabulating, tables = best_time(lambda: tabulate(sample, asked, list(BANNER)), repeats=1)
    writing, _ = best_time(lambda: write_tables(tables, folder / "t.xlsx", overwrite=True), 1)
    names = list(tables)[:BASELINE_QUESTIONS]
    baseline, found = best_time(
        lambda: [[sample.proportion(name, by=by) for by in BANNER] for name in names], repeats=1
    )
    pairs = [
        (tables[name].se[0, place], shares[level, 1].se)
        for name, own in zip(names, found, strict=True)
        for (_, places), shares in zip(tables.variables[1:], own, strict=True)
        for level, place in enumerate(places)
    ]
    gap = np.nanmax([abs(ours / theirs - 1) for ours, theirs in pairs])
    return tabulating, writing, tabulating + writing, baseline * questions / len(names), gap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--questions", type=int, default=200)
    given = parser.parse_args()
    table = poll(given.rows, given.questions)
    print("| design | tables | workbook | in all | one by one | largest relative gap in se |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, design in DESIGNS.items():
            *seconds, gap = measure(table, design, given.questions, Path(folder))
            print(f"| {name} | {' | '.join(f'{each:.1f} s' for each in seconds)} | {gap:.0e} |")


if __name__ == "__main__":
    main()
