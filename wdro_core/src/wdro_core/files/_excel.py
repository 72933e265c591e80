"""Excel workbooks."""

import bisect
import datetime
import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np
import openpyxl
import pandas as pd
import xlsxwriter
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from wdro_core.errors import InputError
from wdro_core.files._cell_text import write_as_text
from wdro_core.files._export import fits_a_double, labelled, typed_columns
from wdro_core.files._layout import header_row, table_of
from wdro_core.files._levels import Percent
from wdro_core.files._names import choices, find_name, quoted
from wdro_core.files._source import TableFile
from wdro_core.files._table import FileTable
from wdro_core.numerics.limits import check_limit

MAX_SHEET_CELLS = 50_000_000  # each is a Python object: some 4 GB

_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_LENGTH = 1_048_575, 16_384, 32_767  # Excel's own
_FIRST_TRUE_DAY = (1900, 3, 1)  # Excel has no day before 1900, and takes 1900 for a leap year
_LITERALS = re.compile(r'"[^"]*"|[\\_*].')
_NUMBER_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
    Percent: "0.0#%",
}

_Rows: TypeAlias = dict[int, dict[int, Any]]
"""The cells that hold something, by the worksheet's own row and column numbers."""


class _SheetReader(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's parser gives what its rows do not: only the cells in use, and the merged ones.

    Attributes:
        formulas: The place of the first formula whose value is `"empty"`, `"zero"` or `"other"`.
    """

    def __init__(self, sheet: Any) -> None:
        book = sheet.parent
        super().__init__(
            sheet._get_source(), sheet._shared_strings, True, book.epoch, book._date_formats
        )
        self.timedelta_formats = book._timedelta_formats
        self.formulas: dict[str, str] = {}
        self._format = functools.cache(
            lambda style: ReadOnlyCell(sheet, 1, 1, None, style_id=style or 0).number_format
        )

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell: dict[str, Any] = super().parse_cell(element)
        if element.find(FORMULA_TAG) is not None:
            place = f"{openpyxl.utils.get_column_letter(cell['column'])}{cell['row']}"
            if cell["value"] is None and element.get("t") != "str":  # which is how "" is stored
                self.formulas.setdefault("empty", place)
            self.formulas.setdefault("zero" if cell["value"] == 0 else "other", place)
        return cell

    def rows(self) -> Iterator[tuple[int, dict[int, Any]]]:
        with self.source:
            for number, cells in self.parse():
                filled = (cell for cell in cells if cell["value"] not in (None, ""))
                if row := {cell["column"]: self._shown(cell) for cell in filled}:
                    yield number, row

    def _shown(self, cell: dict[str, Any]) -> Any:
        """A cell's value. The number 501 under the format 00000 is the code 00501."""
        value = cell["value"]
        if isinstance(value, str):
            return unescape(value)
        if type(value) not in (int, float):
            return value
        shown = self._format(cell["style_id"])
        if type(value) is int and re.fullmatch("00+", shown):
            return str(value).zfill(len(shown))
        return Percent(value) if "%" in shown and "%" in _LITERALS.sub("", shown) else value


def read_xlsx(file: TableFile, wanted: Sequence[str]) -> FileTable:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and validation rules, which are not read
        with closing(openpyxl.load_workbook(file.path, read_only=True, data_only=True)) as book:
            reader = _SheetReader(_sheet_in(book, file, wanted))
            rows = _rows_of(reader, file)
            _refuse_uncalculated(reader.formulas, book, file)
    columns = sorted(set().union(*rows.values()))
    ranges = reader.merged_cells.mergeCell if reader.merged_cells else []
    merged = _repeat_merged(rows, ranges, wanted, file)
    grid = [list(map(row.get, columns)) for row in rows.values()] or [[]]
    top = header_row(grid, wanted)[1]
    under = pd.DataFrame(grid[top + 1 :], columns=range(len(columns)), dtype=object)
    table = table_of(grid[top], under, file)
    return attrs.evolve(table, merged=frozenset(map(columns.index, merged)))


def _sheet_in(book: Any, file: TableFile, wanted: Sequence[str]) -> Any:
    sheets = book.worksheets
    if file.sheet is not None:
        titles = [sheet.title for sheet in sheets]
        if not (found := find_name(file.sheet, titles)):
            hint = choices(file.sheet, titles, "sheets")
            raise InputError(f"{file.path} has no sheet {quoted(file.sheet)}. {hint}")
        return sheets[found[0]]
    if len(sheets) == 1:
        return sheets[0]
    scores = [
        header_row((list(row.values()) for _, row in _SheetReader(sheet).rows()), wanted)[0]
        for sheet in sheets
    ]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores):
        raise InputError(
            f"The sheets {' and '.join(quoted(sheet.title) for sheet in best)} of {file.path} "
            f"have the same columns. Choose one with {file.option('sheet', best[0].title)}."
        )
    return best[0]


def _rows_of(reader: _SheetReader, file: TableFile) -> _Rows:
    rows: _Rows = {}
    columns: set[int] = set()
    for number, row in reader.rows():
        rows[number] = row
        columns.update(row)
        cells, remedy = len(rows) * len(columns), "Save it as CSV or Parquet."
        check_limit(f"{file.path} has at least", cells, "cells", MAX_SHEET_CELLS, remedy)
    return rows


def _refuse_uncalculated(formulas: dict[str, str], book: Any, file: TableFile) -> None:
    place = formulas.get("empty")
    if list(formulas) == ["zero"]:  # XlsxWriter stores 0 for each, and asks Excel to calculate
        settings = book._archive.read("xl/workbook.xml")
        place = formulas["zero"] if re.search(b'fullCalcOnLoad="(1|true)"', settings) else None
    if place:
        raise InputError(
            f"{file.path}: the formula in cell {place} has never been calculated, so the file "
            "does not hold its value. Open the workbook in a spreadsheet program, and save it."
        )


def _repeat_merged(
    rows: _Rows, ranges: Sequence[Any], wanted: Sequence[str], file: TableFile
) -> set[int]:
    """Give each row the value of a cell that is merged down it. Returns those cells' columns."""
    numbers, repeated = list(rows), set()
    place = functools.partial(bisect.bisect, numbers)
    spans = [
        (cells, numbers[place(cells.min_row) : place(cells.max_row)])
        for cells in ranges
        if cells.min_col in rows.get(cells.min_row, ())
    ]
    if not spans:
        return set()
    for cells, below in spans:
        for number in below:
            rows[number][cells.min_col] = rows[cells.min_row][cells.min_col]
    top = numbers[header_row((list(row.values()) for row in rows.values()), wanted)[1]]
    for cells, below in spans:
        across = range(cells.min_col + 1, cells.max_col + 1)
        if cells.min_row <= top and below and below[-1] > top:
            problem = "make a header of two rows. Give each column one name, in one row"
        elif cells.min_row > top and len(rows[cells.min_row]) > 1 and set(across) & set(rows[top]):
            problem = "span several columns, so their value may be of one or of all. Unmerge them"
        else:
            repeated |= {cells.min_col} if below and cells.min_row > top else set()
            continue
        raise InputError(f"{file.path}: the merged cells {cells.coord} {problem}.")
    return repeated


def write_xlsx(table: FileTable, path: Path) -> None:
    if len(table) > _MAX_ROWS or len(table.names) > _MAX_COLUMNS:
        raise InputError(
            f"A worksheet holds {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. "
            f"Write {path.stem}.csv or {path.stem}.parquet instead."
        )
    columns = [column.astype(object) for column in typed_columns(table, labelled(table))]
    # Its scratch files hold the data too, so they go where the draft is cleared away.
    with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": path.parent}) as book:
        sheet = book.add_worksheet()
        formats = {
            kind: book.add_format({"num_format": shown}) for kind, shown in _NUMBER_FORMATS.items()
        }
        for row, values in enumerate(itertools.chain([table.names], zip(*columns, strict=True))):
            for position, value in enumerate(values):
                if not _write_cell(sheet, row, position, value, formats):
                    raise InputError(
                        f"{table.place(row - 1, table.names[position])} is longer than the "
                        f"{_MAX_CELL_LENGTH:,} characters that a worksheet's cell holds."
                    )


def _write_cell(sheet: Any, row: int, column: int, value: Any, formats: dict[Any, Any]) -> bool:
    if pd.isna(value) is True:
        return True
    if isinstance(value, pd.Timestamp):
        value = value.to_pydatetime(warn=False)
    if isinstance(value, datetime.datetime) and value.timetz() == datetime.time():
        value = value.date()
    if isinstance(value, bool | np.bool_):
        status = sheet.write_boolean(row, column, bool(value))
    elif fits_a_double(value):
        status = sheet.write_number(row, column, value, formats.get(type(value)))
    elif type(value) in formats and _has_a_serial_number(value):
        status = sheet.write_datetime(row, column, value, formats[type(value)])
    else:
        status = write_as_text(sheet, row, column, str(value))
    return bool(status == 0)


def _has_a_serial_number(moment: Any) -> bool:
    if isinstance(moment, datetime.date) and moment.timetuple()[:3] < _FIRST_TRUE_DAY:
        return False
    return not getattr(moment, "tzinfo", None)
