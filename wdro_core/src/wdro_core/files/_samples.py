"""A file as a table for Python, with its labels."""

from collections.abc import Iterable
from pathlib import Path

from wdro_core.files._columns import FileColumns
from wdro_core.files._formats import read_table
from wdro_core.files._source import TableFile


def read_sample(
    path: Path | str,
    *,
    identifiers: str | Iterable[str] = (),
    missing: str | Iterable[object] = (),
    not_missing: str | Iterable[str] = (),
    encoding: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> FileColumns:
    """Read a file as the commands do, into a table that `survey` and `weigh` take.

    An SPSS or Stata file keeps its question and value labels, and its declared missing values.

    Args:
        path: A file in any format that wdro reads.
        identifiers: Columns of ids, such as clusters, which are compared with their case.
        missing: Cells that mean no value: "-99" anywhere, or "income=-99" in one column.
        not_missing: Words such as "NA" that are levels, written in the same two ways.
        encoding: The encoding of its text, unless it is UTF-8, UTF-16 or Windows-1252.
        separator: The character between the cells of a text file.
        quote: "none" if quotes are ordinary characters.
        decimal: "." or ",", where the numbers can be read both ways.
        sheet: The worksheet, if it is not the first.
    """
    entries = _texts(missing), _texts(not_missing)
    file = TableFile(Path(path), encoding, separator, quote, decimal, sheet, *entries)
    return FileColumns(read_table(file), identifiers=_texts(identifiers))


def _texts(given: object) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(str, given if several else [given]))  # type: ignore[call-overload]
