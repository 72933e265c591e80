"""Writes a table's own cells back, with new columns beside them."""

import datetime
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from wdro_core.errors import InputError, WdroError
from wdro_core.extras import needs_extra
from wdro_core.files._levels import cell_text
from wdro_core.files._names import quoted, tidy
from wdro_core.files._table import Codebook, FileTable, TextStyle, find_name

_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CELL_LENGTH = 1_048_575, 16_384, 32_767
_EXACT_DIGITS = 15  # a spreadsheet, SPSS and Stata all keep numbers as doubles
_PLAIN_NUMBER = rf"0|-?(?:[1-9][0-9]{{0,{_EXACT_DIGITS - 1}}}(?:[.][0-9]*[1-9])?|0[.][0-9]*[1-9])"


def check_format(path: Path) -> None:
    """Refuse a name whose extension is not that of a format that can be written."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path} must end in one of {', '.join(_WRITERS)}, to give its format.")


def with_columns(table: FileTable, added: Mapping[str, ArrayLike]) -> FileTable:
    """Add columns at the right. One that has the name of an old column takes its place."""
    names, cells, codebook = list(table.names), table.cells.copy(deep=False), table.codebook
    for name, values in added.items():
        if found := find_name(name, table.names):
            codebook = _without(codebook, names[found[0]])
        else:
            names.append(name)
        cells[found[0] if found else len(names) - 1] = np.asarray(values)
    file = attrs.evolve(table.file, decimal=table.decimal)
    return attrs.evolve(table, file=file, names=tuple(names), cells=cells, codebook=codebook)


def _without(codebook: Codebook, name: str) -> Codebook:
    parts = attrs.astuple(codebook, recurse=False)
    return Codebook(*({key: part[key] for key in part if key != name} for part in parts))


def with_rows(table: FileTable, rows: ArrayLike) -> FileTable:
    """Keep the rows at the given positions."""
    file = attrs.evolve(table.file, decimal=table.decimal)
    return attrs.evolve(table, file=file, cells=table.cells.take(rows))


def write_table(table: FileTable, path: Path) -> None:
    """Write a table in the format that the path's extension gives."""
    check_format(path)
    try:
        _WRITERS[path.suffix.lower()](table, path)
    except (WdroError, OSError, MemoryError):
        raise
    except Exception as error:  # each library has its own errors for what its format cannot hold
        raise InputError(
            f"The table cannot be written as {path.name}: {str(error)[:300]!r}. "
            f"Choose another format, such as the {table.file.path.suffix} that it came in."
        ) from error


def _labelled(table: FileTable) -> pd.DataFrame:
    """The cells for a format without value labels, where each label stands in for its code."""
    cells = table.cells.copy(deep=False)
    for position, name in enumerate(table.names):
        column = cells[position]
        if labels := table.codebook.value_labels.get(name):
            cells[position] = column.map(
                lambda cell, labels=labels: labels.get(cell, cell_text(cell)), na_action="ignore"
            )
        elif name in table.codebook.column_labels and column.dtype == float:
            filled = column.dropna()  # SPSS keeps even an identifier as a float
            if filled.eq(filled.round()).all() and filled.abs().lt(2**53).all():
                cells[position] = column.astype("Int64")
    return cells


def _typed(table: FileTable, cells: pd.DataFrame) -> pd.DataFrame:
    """Turn a text file's columns into numbers where that loses nothing: 00501 and 1.10 stay."""
    if not table.style:
        return cells
    typed = cells.copy(deep=False)
    for position, column in cells.items():
        if isinstance(column.dtype, pd.StringDtype):
            swapped = str.maketrans(",.", ".,")
            plain = column.str.translate(swapped) if table.decimal == "," else column
            numeric = plain.dropna().str.fullmatch(_PLAIN_NUMBER).all() and plain.notna().any()
            kind = "float64" if plain.str.contains(".", regex=False).any() else "int64"
            typed[position] = plain.astype(f"{kind}[pyarrow]") if numeric else column
    return typed


def _write_text(table: FileTable, path: Path) -> None:
    style = table.style or TextStyle(",", "utf-8", byte_order_mark=False)
    separator = style.separator
    if path.suffix.lower() != table.file.path.suffix.lower():
        separator = "\t" if path.suffix.lower() == ".tsv" else separator.replace("\t", ",")
    with path.open("w", encoding=style.encoding, newline="") as stream:
        stream.write("\ufeff" * style.byte_order_mark)
        _labelled(table).to_csv(
            stream,
            sep=separator,
            header=list(table.names),
            index=False,
            decimal=(table.style and table.decimal) or ".",
            lineterminator="\n",
        )


def _arrow(column: pd.Series) -> Any:
    try:
        return pa.array(column)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # a spreadsheet's column can mix text and numbers
        return pa.array(column.map(str, na_action="ignore"), pa.string())


def _write_parquet(table: FileTable, path: Path) -> None:
    columns = [_arrow(column) for _, column in _typed(table, _labelled(table)).items()]
    with path.open("wb") as stream:
        pq.write_table(pa.table(columns, names=list(table.names)), stream)


def _write_xlsx(table: FileTable, path: Path) -> None:
    with needs_extra("files", "Writing xlsx"):
        import xlsxwriter

    if len(table) > _XLSX_ROWS or len(table.names) > _XLSX_COLUMNS:
        raise InputError(
            f"A worksheet holds {_XLSX_ROWS:,} rows and {_XLSX_COLUMNS:,} columns. "
            f"Write {path.stem}.csv or {path.stem}.parquet instead."
        )
    cells = _typed(table, _labelled(table))
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        formats = {
            datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
            datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
            datetime.time: book.add_format({"num_format": "hh:mm:ss"}),
        }
        for position, name in enumerate(table.names):
            sheet.write_string(0, position, name)
        for row, values in enumerate(cells.itertuples(index=False, name=None), start=1):
            for position, value in enumerate(values):
                if not _write_cell(sheet, row, position, value, formats):
                    raise InputError(
                        f"{table.place(row - 1, table.names[position])} is longer than the "
                        f"{_XLSX_CELL_LENGTH:,} characters that a worksheet's cell holds."
                    )


def _write_cell(sheet: Any, row: int, column: int, value: Any, formats: dict[Any, Any]) -> bool:
    if pd.isna(value) is True:
        return True
    if isinstance(value, pd.Timestamp):
        value = value.to_pydatetime(warn=False)
    if isinstance(value, bool | np.bool_):
        status = sheet.write_boolean(row, column, bool(value))
    elif _fits_a_double(value):
        status = sheet.write_number(row, column, value)
    elif type(value) in formats and not getattr(value, "tzinfo", None):
        midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        shown = formats[datetime.date if midnight else type(value)]
        status = sheet.write_datetime(row, column, value, shown)
    else:
        status = sheet.write_string(row, column, str(value))  # never a formula or a link
    return bool(status == 0)


def _fits_a_double(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return bool(np.isfinite(value))
    if isinstance(value, Decimal):
        return len(value.as_tuple().digits) <= _EXACT_DIGITS
    return isinstance(value, int | np.integer) and abs(int(value)) < 10**_EXACT_DIGITS


def _write_labelled(table: FileTable, path: Path) -> None:
    with needs_extra("files", "Writing SPSS and Stata files"):
        import pyreadstat

    codebook, stata = table.codebook, path.suffix.lower() == ".dta"
    if codebook.missing_ranges if stata else codebook.missing_letters:
        raise InputError(
            f"{quoted(table.file.path.name)} declares missing values in a way that {path.name} "
            f"cannot. Write a {table.file.path.suffix} file."
        )
    cells = _typed(table, table.cells).set_axis(list(map(tidy, table.names)), axis="columns")
    if not codebook.column_labels:
        cells = pd.concat(
            [_for_readstat(column).rename(name) for name, column in cells.items()], axis=1
        )
    options: dict[str, Any] = {
        "column_labels": {name: text for name, text in codebook.column_labels.items() if text},
        "variable_value_labels": dict(codebook.value_labels),
    }
    if stata:
        letters = dict(codebook.missing_letters)
        pyreadstat.write_dta(cells, str(path), missing_user_values=letters, **options)
    else:
        ranges = {
            name: [each["lo"] if each["lo"] == each["hi"] else each for each in declared]
            for name, declared in codebook.missing_ranges.items()
        }
        compress = path.suffix.lower() == ".zsav"
        pyreadstat.write_sav(cells, str(path), missing_ranges=ranges, compress=compress, **options)


def _for_readstat(column: pd.Series) -> pd.Series:
    values = _arrow(column)
    whole = pa.types.is_integer(values.type)
    if pa.types.is_dictionary(values.type) or (
        whole and not all(map(_fits_a_double, column.dropna()))
    ):
        values = values.cast(pa.string())
    return values.to_pandas()


_WRITERS: dict[str, Callable[[FileTable, Path], None]] = {
    ".csv": _write_text,
    ".tsv": _write_text,
    ".txt": _write_text,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
    ".sav": _write_labelled,
    ".zsav": _write_labelled,
    ".dta": _write_labelled,
}
