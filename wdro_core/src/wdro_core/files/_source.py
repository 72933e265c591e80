"""A file to read, with the options that settle what the file itself leaves open."""

from pathlib import Path

import attrs


@attrs.frozen
class TableFile:
    """Where a table is, and how to read it.

    Attributes:
        path: A .csv, .tsv, .txt, .parquet, .xlsx, .sav, .zsav or .dta file.
        encoding: The encoding of its text. UTF-8, unless an SPSS or Stata file states its own.
        separator: The character between the cells of a text file. Found when not given.
        decimal: `"."` or `","`. Needed only where the numbers can be read both ways.
        sheet: The worksheet. Needed only where several have the wanted columns.
        missing: Cells that always mean "no value", such as `"-99"`.
        flag_prefix: How the command-line options for this file begin, for messages.
    """

    path: Path = attrs.field(converter=Path)
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = ()
    flag_prefix: str = "--"

    def option(self, name: str, value: str) -> str:
        """Spell an option for a message, for both the command line and a job file."""
        setting = f'["{value}"]' if name == "missing" else f'"{value}"'
        return f"{self.flag_prefix}{name} '{value}' (in a job: {name} = {setting})"
