"""The examples in docs/examples run, and show what they claim."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.mark.parametrize(
    ("name", "column"), [("digits", 4), ("mixed_features", 2), ("facility_location", 2)]
)
def test_robust_training_lowers_the_robust_risk(name, column, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    plain, robust = (line.split() for line in capsys.readouterr().out.splitlines()[1:3])
    assert float(robust[column]) < float(plain[column])
