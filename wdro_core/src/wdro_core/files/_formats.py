"""Reads and writes a table in the format that its file's extension gives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import attrs

from wdro_core.errors import InputError, WdroError
from wdro_core.extras import needs_extra
from wdro_core.files._editing import only_columns
from wdro_core.files._missing import column_and_cell
from wdro_core.files._names import choices, quoted
from wdro_core.files._respondents import refuse_notes, refuse_summaries, without_extra_headers
from wdro_core.files._source import TableFile, format_of
from wdro_core.files._table import FileTable


@attrs.frozen
class _Format:
    """A format's module is imported when it is used, since each brings its own library.

    Attributes:
        options: The reading options that only some formats have.
        typed_by_people: Whether lines other than the table's own may stand in it.
    """

    module: str
    kind: str
    options: tuple[str, ...] = ()
    typed_by_people: bool = False

    def function(self, verb: str) -> Callable[..., Any]:
        with needs_extra("files", f"To {verb} this format"):
            module = import_module(f"wdro_core.files.{self.module}")
        function: Callable[..., Any] = getattr(module, f"{verb}_{self.kind}")
        return function


_TEXT = _Format("_text", "text", ("encoding", "separator", "quote"), typed_by_people=True)
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz"), _TEXT),
    ".parquet": _Format("_parquet", "parquet"),
    ".xlsx": _Format("_excel", "xlsx", ("sheet",), typed_by_people=True),
    **dict.fromkeys((".sav", ".zsav", ".dta"), _Format("_labelled", "labelled", ("encoding",))),
}


def read_table(
    file: TableFile | Path | str, wanted: Sequence[str] = (), *, records: bool = True
) -> FileTable:
    """Read a table from a file.

    Args:
        file: The file.
        wanted: Columns that the caller will use. The header is the first row that names the most
            of them, which leaves out any title above it and picks among worksheets.
        records: Every row is an observation, so a line of units or totals is an error.
    """
    file = file if isinstance(file, TableFile) else TableFile(Path(file))
    form = _format_to_read(file)
    with _unreadable_as_input_error(file):
        table: FileTable = form.function("read")(file, wanted)
    if form.typed_by_people:
        table = without_extra_headers(table)
    if not len(table):
        raise InputError(f"{file.path} has no rows under its header.")
    if records:
        refuse_summaries(table)
        if form.typed_by_people:
            refuse_notes(table)
    _check_named_columns(table)
    return table


def _format_to_read(file: TableFile) -> _Format:
    if file.path.is_dir():
        raise InputError(
            f"{file.path} is a folder. Only a sample to weigh or estimate from can be one."
        )
    if not file.path.exists():
        raise InputError(f"There is no file {file.path}.")
    suffix = format_of(file.path)
    if suffix not in _FORMATS:
        raise InputError(
            f"{file.path} is not in a format that wdro reads. Save it as {', '.join(_FORMATS)}."
        )
    for option in ("encoding", "separator", "quote", "sheet"):
        if getattr(file, option) is not None and option not in _FORMATS[suffix].options:
            raise InputError(f"{file.path}: a {suffix} file has no {option} to choose.")
    return _FORMATS[suffix]


@contextmanager
def _unreadable_as_input_error(file: TableFile) -> Iterator[None]:
    try:
        yield
    except (WdroError, PermissionError, MemoryError):
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file.path} is not text in {file.encoding or 'UTF-8, UTF-16 or cp1252'}. Save it as "
            f"CSV UTF-8, or name its encoding, as in {file.option('encoding', 'cp1251')}."
        ) from error
    except Exception as error:  # each library has its own many errors for a damaged file
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{file.path} cannot be read as {format_of(file.path)}: {cause}"
        ) from error


def _check_named_columns(table: FileTable) -> None:
    """Refuse `incme=-99`. An entry such as `9=Refused` may be a cell, with no column named."""
    for option in ("missing", "not_missing"):
        for entry in getattr(table.file, option):
            name, sign, _ = entry.partition("=")
            if not (name and sign) or column_and_cell(entry, table.names)[0] is not None:
                continue
            labels = (each.value_labels.values() for each in table.codebook.variables.values())
            columns = (cells.astype(str).str.strip().unique() for cells in table.columns)
            if not any(entry in set(texts) for texts in (*labels, *columns)):
                raise InputError(
                    f"{table.file.flag(option)} {quoted(entry)}: {table.file.path} has no column "
                    f"{quoted(name)}. {choices(name, table.names, 'columns')}"
                )


def check_format(path: Path) -> None:
    """Refuse a name whose extension is not that of a format that can be written."""
    if format_of(path) not in _FORMATS:
        raise InputError(f"{path} must end in one of {', '.join(_FORMATS)}, to give its format.")


def write_table(table: FileTable, path: Path) -> None:
    """Write a table's own cells back, with any new columns beside them."""
    check_format(path)
    write = _FORMATS[format_of(path)].function("write")
    if not (error := _failure(write, table, path)):
        return
    # The libraries seldom say which column they mean, so find the first that fails.
    good, bad = 0, len(table.names)
    while bad - good > 1:
        middle = (good + bad) // 2
        if found := _failure(write, only_columns(table, middle), path):
            bad, error = middle, found
        else:
            good = middle
    path.unlink(missing_ok=True)
    name = table.names[bad - 1]
    raise InputError(
        f"The table cannot be written as {path.name}, for its column "
        f"{quoted(name) if name else f'{bad}, which has no name'}: {str(error)[:300]!r}. Change "
        f"that column, or choose another format, such as .xlsx."
    ) from error


def _failure(write: Callable[..., Any], table: FileTable, path: Path) -> Exception | None:
    try:
        write(table, path)
    except (WdroError, OSError, MemoryError):
        raise
    except Exception as error:  # each library has its own errors for what its format cannot hold
        return error
    return None
