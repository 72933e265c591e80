"""Writes the data of `wdro example poll` and `wdro example nhanes` from their public sources.

    python contrib/example_data.py FOLDER

FOLDER holds three files from the `data` folders of R packages, and Rscript must be on the path:

    cc18_samp.rda            github.com/kuriwaki/ccesMRPprep
    acs_2017_excerpt.RData   github.com/pewresearch/pewmethods
    NHANESraw.rda            github.com/ProjectMOSAIC/NHANES
"""

import io
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyreadstat

EXAMPLES = Path(__file__).parents[1] / "wdro_core/src/wdro_core/cli/examples"
POLL_YEAR = 2018
POLL = [
    *("commonweight", "birthyr", "gender", "educ", "race", "region", "votereg", "pid3"),
    *(f"CC18_300_{number}" for number in range(1, 7)),
    *("CC18_301", "CC18_308a", "CC18_308b", "CC18_308c", "CC18_320a", "CC18_320c", "CC18_327a"),
]
NHANES = ["SDMVSTRA", "SDMVPSU", "WTINT2YR", "WTMEC2YR", "Gender", "Age", "Race3", "BMI"]
EDUCATION = {
    "HS grad or less": "High school or less",
    "Some coll/Assoc degree": "Some college or 2-year",
    "Coll+": "College graduate",
}


def from_r(file: Path, expression: str) -> pd.DataFrame:
    """Evaluate a data frame in R, where `d` is the file's own."""
    code = f"d <- unclass(get(load(commandArgs(TRUE)))); write.csv({expression}, row.names=FALSE)"
    done = subprocess.run(["Rscript", "-e", code, file], capture_output=True, check=True)
    return pd.read_csv(io.BytesIO(done.stdout), low_memory=False)


def write_poll(file: Path) -> None:
    """The published codes, with their question and value labels."""
    names = f"c({', '.join(map(repr, POLL))})"
    codes = from_r(file, f"sapply(d[{names}], as.vector)")
    titles = from_r(file, f"t(sapply(d[{names}], attr, 'label', exact=TRUE))")
    answers = from_r(
        file,
        f"do.call(rbind, lapply({names}, function(name) {{ x <- attr(d[[name]], 'labels'); "
        "if (length(x)) data.frame(name, code=x, label=names(x)) }))",
    )
    labels = {
        name: dict(zip(own.code, own.label, strict=True)) for name, own in answers.groupby("name")
    }
    pyreadstat.write_sav(
        codes,
        EXAMPLES / "poll/cces2018.sav",
        column_labels=titles.iloc[0].to_dict(),
        variable_value_labels=labels,
        variable_format=dict.fromkeys(POLL[1:], "F4.0"),
        row_compress=True,
    )


def write_poll_targets(file: Path) -> None:
    cells = from_r(file, "as.data.frame(d)")
    born = {"65+": f"{POLL_YEAR - 65} or less"} | {
        band: "-".join(str(POLL_YEAR - int(age)) for age in band.split("-")[::-1])
        for band in set(cells.recage) - {"65+"}
    }
    levels = {
        "gender": cells.sex,
        "birthyr": cells.recage.map(born),
        "educ": cells.receduc.map(EDUCATION),
    }
    lines = [
        f"{column},{level},{share:.2%},"
        for column, own in levels.items()
        for level, share in (cells.weight.groupby(own).sum() / cells.weight.sum()).items()
    ]
    members = [
        ("No HS", "High school graduate"),
        ("Some college", "2-year"),
        ("4-year", "Post-grad"),
    ]
    for merged, own in zip(EDUCATION.values(), members, strict=True):
        lines += [f"educ,{member},,{merged}" for member in own]
    (EXAMPLES / "poll/census.csv").write_text("\n".join(["column,level,share,merge", *lines, ""]))


def write_nhanes(file: Path) -> None:
    """The adults of 2011-2012, and the totals of their interview weights."""
    people = from_r(file, "as.data.frame(d)").query("SurveyYr == '2011_12' and Age >= 20")
    people = people[NHANES].round({"WTINT2YR": 0, "WTMEC2YR": 0}).convert_dtypes()
    people.to_csv(EXAMPLES / "nhanes/nhanes2012.csv", index=False)
    bands = pd.cut(people.Age, [0, 39, 59, 200], labels=["20-39", "40-59", "60+"]).astype(str)
    levels = {"Gender:Age": people.Gender + ":" + bands, "Race3": people.Race3}
    lines = [
        f"{column},{level},{total}"
        for column, own in levels.items()
        for level, total in people.WTINT2YR.groupby(own).sum().items()
    ]
    (EXAMPLES / "nhanes/controls.csv").write_text("\n".join(["column,level,total", *lines, ""]))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_poll(folder / "cc18_samp.rda")
    write_poll_targets(folder / "acs_2017_excerpt.RData")
    write_nhanes(folder / "NHANESraw.rda")
