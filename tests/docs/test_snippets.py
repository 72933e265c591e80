"""Runs each page's snippets, top to bottom, in a folder that holds the schools files.

`python` blocks form one script. In a `console` block the lines after `$ ` run in one shell. A block
with `title="NAME"` is written to that file. No other block is run.
"""

import re
import shutil
import textwrap

import pytest
from environments import ROOT, Overlay
from reference import DATA

BLOCK = re.compile(r'^( *)```(\w+)(?: +title="([^"]+)")?[^\n]*\n(.*?)^\1```$', re.M | re.S)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)$", re.M)


def steps(page):
    for _, language, title, body in BLOCK.findall(page.read_text()):
        body = textwrap.dedent(body)
        if title:
            yield f"__import__('pathlib').Path({title!r}).write_text({body!r})"
        elif language == "python":
            yield body
        elif language == "console":
            shell = ["bash", "-e", "-c", "\n".join(COMMAND.findall(body))]
            yield f"__import__('subprocess').run({shell!r}, check=True)"


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if any(steps(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_snippets_run(page, tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    for table in DATA.glob("api*.csv"):
        shutil.copy(table, folder)
    (folder / "page.py").write_text("\n".join(steps(page)))
    print(Overlay(tmp_path / "venv").run("python page.py", cwd=folder))
