"""One reader for each format. None of them changes a cell."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow.parquet as pq

from wdro_core.errors import InputError, WdroError
from wdro_core.extras import needs_extra
from wdro_core.files._layout import MAX_TITLE_ROWS, header_row, refuse_stray_rows, table_in
from wdro_core.files._names import choices, quoted
from wdro_core.files._source import TableFile
from wdro_core.files._table import Codebook, FileTable, TextStyle, find_name

MAX_SHEET_CELLS = 50_000_000

# Only the separator is left to DuckDB's sniffer, which would otherwise drop rows that it takes for
# comments or for a preamble. With padding it keeps every line, and `table_in` finds the header.
_CSV_OPTIONS = (
    "all_varchar = true, header = false, null_padding = true, parallel = false, "
    "comment = '', quote = '\"', escape = '\"'"
)
# DuckDB silently ends a table at an unclosed quote, so we add a last line and look for it.
_LAST_LINE = "wdro: end of file"


def read_table(
    file: TableFile | Path | str, wanted: Sequence[str] = (), *, records: bool = True
) -> FileTable:
    """Read a table from a file, whose extension gives the format.

    Args:
        file: The file.
        wanted: Columns that the caller will use. The header is the first row that names the most
            of them, which leaves out any title above it and picks among worksheets.
        records: Every row is an observation, so a line of units or totals is an error.
    """
    file = file if isinstance(file, TableFile) else TableFile(Path(file))
    reader = _reader_for(file)
    with _unreadable_as_input_error(file):
        table = reader(file, wanted)
    if not len(table):
        raise InputError(f"{file.path} has no rows under its header.")
    if records and reader in (_read_text, _read_xlsx):
        refuse_stray_rows(table)
    return table


def _reader_for(file: TableFile) -> Callable[[TableFile, Sequence[str]], FileTable]:
    if file.path.is_dir():
        raise InputError(f"{file.path} is a folder. Only a sample to weigh can be a folder.")
    if not file.path.exists():
        raise InputError(f"There is no file {file.path}.")
    suffix = file.path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(
            f"{file.path} is not in a format that wdro reads. Save it as {', '.join(_READERS)}."
        )
    reader, options = _READERS[suffix]
    for option in ("encoding", "separator", "sheet"):
        if getattr(file, option) is not None and option not in options:
            raise InputError(f"{file.path}: a {suffix} file has no {option} to choose.")
    return reader


@contextmanager
def _unreadable_as_input_error(file: TableFile) -> Iterator[None]:
    try:
        yield
    except (WdroError, PermissionError, MemoryError):
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file.path} is not {file.encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name "
            f"its encoding, such as cp1252 or utf-16, with {file.option('encoding', 'cp1252')}."
        ) from error
    except Exception as error:  # each library has its own many errors for a damaged file
        cause = re.split(r"Possible (?:[Ff]ix|[Ss]olution)|The search space", str(error))[0]
        cause = " ".join(cause.split())[:400]
        if "Error when sniffing" in cause:
            cause = "its rows do not split into cells. Look for a quote that is never closed."
        raise InputError(f"{file.path} cannot be read as {file.path.suffix}: {cause}") from error


def _read_text(file: TableFile, wanted: Sequence[str]) -> FileTable:
    encoding = file.encoding or "utf-8"
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        # DuckDB reads a copy: it knows few encodings, and takes a name like a[1].csv for a pattern.
        copy = Path(folder, "table.csv")
        with file.path.open(encoding=encoding) as text, copy.open("w", encoding="utf-8") as out:
            start = text.read(1)
            out.write(start.removeprefix("\ufeff"))
            shutil.copyfileobj(text, out)
        if not copy.stat().st_size:
            raise InputError(f"{file.path} is empty.")
        database.execute("SET enable_progress_bar = false")
        separator = file.separator or ("\t" if file.path.suffix.lower() == ".tsv" else None)
        if separator is None:
            sniff = f"SELECT Delimiter FROM sniff_csv(?, {_CSV_OPTIONS})"
            separator = database.execute(sniff, [str(copy)]).fetchall()[0][0]
        with copy.open("a", encoding="utf-8") as out:
            out.write(f"\n{_LAST_LINE}\n")
        read = f"FROM read_csv(?, delim = ?, {_CSV_OPTIONS})"
        rows = database.sql(read, params=[str(copy), separator]).to_arrow_table()
    if not len(rows) or rows[0][-1].as_py() != _LAST_LINE:
        raise InputError(f"{file.path} has a quote that is never closed, near row {len(rows):,}.")
    grid = rows[:-1].to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    style = TextStyle(separator, encoding, byte_order_mark=start == "\ufeff")
    return table_in(_numbered(grid), wanted, file, style)


def _read_parquet(file: TableFile, wanted: Sequence[str]) -> FileTable:
    with file.path.open("rb") as stream:
        rows = pq.ParquetFile(stream).read()
    cells = rows.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    return FileTable(file, tuple(rows.column_names), _numbered(cells))


def _read_xlsx(file: TableFile, wanted: Sequence[str]) -> FileTable:
    with needs_extra("files", "Reading xlsx"):
        import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and validation rules, which are not read
        with closing(openpyxl.load_workbook(file.path, read_only=True, data_only=True)) as book:
            return table_in(_grid_of(_sheet_in(book, file, wanted), file), wanted, file)


def _sheet_in(book: Any, file: TableFile, wanted: Sequence[str]) -> Any:
    sheets = book.worksheets
    if file.sheet is not None:
        titles = [sheet.title for sheet in sheets]
        if not (found := find_name(file.sheet, titles)):
            hint = choices(file.sheet, titles, "sheets")
            raise InputError(f"{file.path} has no sheet {quoted(file.sheet)}. {hint}")
        return sheets[found[0]]
    scores = [header_row(_grid_of(sheet, file, MAX_TITLE_ROWS + 1), wanted)[0] for sheet in sheets]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores):
        raise InputError(
            f"The sheets {' and '.join(quoted(sheet.title) for sheet in best)} of {file.path} "
            f"have the same columns. Choose one with {file.option('sheet', best[0].title)}."
        )
    return best[0]


def _grid_of(sheet: Any, file: TableFile, max_row: int | None = None) -> pd.DataFrame:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    rows: list[list[Any]] = []
    width = 0
    for row in sheet.iter_rows(max_row=max_row):
        if any(cell.value is not None for cell in row):
            rows.append([_shown(cell) for cell in row])
            width = max(width, len(row))
        if len(rows) * width > MAX_SHEET_CELLS:
            raise InputError(
                f"{file.path} has more than {MAX_SHEET_CELLS:,} cells. Save it as CSV or Parquet."
            )
    return pd.DataFrame(rows, dtype=object)


def _shown(cell: Any) -> Any:
    """A cell's value. The number 501 under the format 00000 is the code 00501."""
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _read_labelled(file: TableFile, wanted: Sequence[str]) -> FileTable:
    with needs_extra("files", "Reading SPSS and Stata files"):
        import pyreadstat

    read = pyreadstat.read_dta if file.path.suffix.lower() == ".dta" else pyreadstat.read_sav
    cells, about = read(str(file.path), user_missing=True, encoding=file.encoding)
    codebook = Codebook(
        about.variable_value_labels,
        about.column_names_to_labels,
        about.missing_ranges,
        about.missing_user_values,
    )
    return FileTable(file, tuple(cells.columns), _numbered(cells), codebook=codebook)


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(range(frame.shape[1]), axis="columns")


_READERS: dict[str, tuple[Callable[[TableFile, Sequence[str]], FileTable], tuple[str, ...]]] = {
    ".csv": (_read_text, ("encoding", "separator")),
    ".tsv": (_read_text, ("encoding", "separator")),
    ".txt": (_read_text, ("encoding", "separator")),
    ".parquet": (_read_parquet, ()),
    ".xlsx": (_read_xlsx, ("sheet",)),
    ".sav": (_read_labelled, ("encoding",)),
    ".zsav": (_read_labelled, ("encoding",)),
    ".dta": (_read_labelled, ("encoding",)),
}
