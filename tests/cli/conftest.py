import json
import shutil

import pytest
from click.testing import CliRunner
from reference import DATA

from wdro_core.cli import main


class Wdro:
    """Runs the command in this process. A traceback fails the test."""

    def __call__(self, line, *more, code=0):
        result = CliRunner().invoke(main, [*line.split(), *more], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, line, *more, code=0):
        return json.loads(self(line, *more, "--json", code=code).stdout)

    def error(self, line, *more, code=2):
        return self(line, *more, code=code).stderr


@pytest.fixture
def wdro(tmp_path, monkeypatch):
    """The command, in a folder with the schools files and a sheet of targets."""
    for table in DATA.glob("api*.csv"):
        shutil.copy(table, tmp_path)
    (tmp_path / "targets.csv").write_text(
        "column,level,total\nstype,E,4421\nstype,H,755\nstype,M,1018\n"
        "sch.wide,No,1072\nsch.wide,Yes,5122\n"
    )
    monkeypatch.chdir(tmp_path)
    return Wdro()
