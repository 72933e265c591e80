"""`wdro weigh` on a folder of Parquet files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from reference import WEIGHTING_CASES, schools

WEIGH = "weigh parts --targets targets.csv --base-weight pw"


@pytest.fixture
def parts(wdro):
    Path("parts").mkdir()
    sample = schools("apiclus1")
    for number, rows in enumerate((sample[:100], sample[100:100], sample[100:])):
        rows.to_parquet(f"parts/part.{number}.parquet", index=False)


def assert_weighed_like_r(folder):
    written = pd.read_parquet(folder)
    assert written["id"].tolist() == schools("apiclus1")["id"].tolist()
    np.testing.assert_allclose(written["weight"], WEIGHTING_CASES[0]["weights"], rtol=1e-8)


def test_a_folder_is_weighed_into_a_folder(wdro, parts):
    found = wdro.json(f"{WEIGH} --out weighted --report report.html")
    assert found["weigh"]["rows"] == 183
    assert_weighed_like_r("weighted")
    assert "--overwrite" in wdro.error(f"{WEIGH} --out weighted")
    wdro(
        "weigh parts --population apipop.csv --match stype --match sch.wide --base-weight pw "
        "--out weighted --overwrite"
    )
    assert_weighed_like_r("weighted")
    assert not list(Path().glob(".*"))


def test_a_scheduler_does_the_work(wdro, parts):
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        wdro(f"{WEIGH} --out weighted --scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 0
    assert_weighed_like_r("weighted")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{WEIGH} --mean api00", "never collected"),
        (f"{WEIGH} --same-within dnum", "same_within"),
        (f"{WEIGH} --out out.csv", "go into a folder"),
        (f"{WEIGH} --out parts/weighted", "would change the input"),
        (f"{WEIGH} --out weighted --weight-column pw", "already has a column 'pw'"),
        (f"{WEIGH} --out weighted --weight-column pw --replace-column", "cannot be replaced"),
        (f"{WEIGH} --missing -99", "takes no reading options"),
        ("select parts -k 5 --targets targets.csv", "is a folder"),
    ],
)
def test_what_a_folder_cannot_do_is_refused_by_name(wdro, parts, line, message):
    assert message in wdro.error(line)


@pytest.mark.parametrize("part", [0, 2])
def test_a_damaged_part_is_named(wdro, parts, part):
    Path(f"parts/part.{part}.parquet").write_text("cut short")
    assert f"part.{part}.parquet" in wdro.error(f"{WEIGH} --out weighted")


def test_a_folder_of_other_data_is_never_replaced(wdro, parts):
    Path("other").mkdir()
    schools("apisrs").to_parquet("other/precious.parquet")
    assert "Choose another name" in wdro.error(f"{WEIGH} --out other --overwrite")
