"""SPSS and Stata files. Their cells are kept as stored: a date is its number, a level its code."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyreadstat

from wdro_core.errors import InputError
from wdro_core.files._codebook import Codebook, Variable
from wdro_core.files._export import as_arrow, fits_a_double, typed_columns
from wdro_core.files._names import quoted
from wdro_core.files._source import TableFile, format_of
from wdro_core.files._table import FileTable
from wdro_core.tables import tidy

# Stata's format 118 has a map of 14 offsets, of which the tenth is where the notes end.
_MAP, _NOTES_END = struct.Struct("<14Q"), 9
_FORMAT_118 = b"<stata_dta><header><release>118</release><byteorder>LSF"
_HEADER_BYTES = 1024  # the header, with the longest label, and the map
_NAME_BYTES = 129
_OPENING, _CLOSING = b"<characteristics>", b"</characteristics>"


def _program(path: Path) -> str:
    return "Stata" if format_of(path) == ".dta" else "SPSS"


def read_labelled(file: TableFile, wanted: Sequence[str]) -> FileTable:
    stata = _program(file.path) == "Stata"
    cells, about = (pyreadstat.read_dta if stata else pyreadstat.read_sav)(
        str(file.path), user_missing=True, encoding=file.encoding, disable_datetime_conversion=True
    )
    variables = {
        name: Variable(
            about.column_names_to_labels.get(name),
            about.variable_value_labels.get(name, {}),
            about.missing_ranges.get(name, []),
            about.missing_user_values.get(name, []),
            about.original_variable_types.get(name),
            about.variable_measure.get(name),
            about.variable_display_width.get(name),
            single=about.readstat_variable_types.get(name) == "float",
        )
        for name in cells.columns
    }
    notes = tuple(about.notes)
    stored = _characteristics(file.path, notes) if stata else b""
    codebook = Codebook(_program(file.path), variables, about.file_label, notes, stored)
    numbered = cells.set_axis(range(cells.shape[1]), axis="columns")
    return FileTable(file, tuple(cells.columns), numbered, codebook=codebook)


def write_labelled(table: FileTable, path: Path) -> None:
    codebook, stata = table.codebook, _program(path) == "Stata"
    at_home = codebook.program == _program(path)
    cells = typed_columns(table, table.columns)
    variables = {tidy(name): codebook[name] for name in table.names}
    columns = []
    for position, name in enumerate(table.names):
        variable, column = codebook[name], cells[position]
        if variable.missing_ranges if stata else variable.missing_letters:
            raise InputError(
                f"The column {quoted(name)} declares missing values in a way that {path.name} "
                f"cannot. Write a {table.file.path.suffix} file."
            )
        own = at_home and name in codebook.variables
        column = column if own else _storable(variable.exported(column))
        if isinstance(column.dtype, pd.StringDtype) and column.count():
            column = column.astype(object)  # pyreadstat goes cell by cell, which Arrow's do slowly
        columns.append(column.rename(tidy(name)))

    def each(field: str) -> dict[str, Any]:
        return {name: value for name, of in variables.items() if (value := getattr(of, field))}

    frame = pd.concat(columns, axis=1).reset_index(drop=True)
    options = {
        "file_label": codebook.label or "",
        "column_labels": each("label"),
        "variable_value_labels": each("value_labels"),
        "variable_format": each("format") if at_home else None,
    }
    if stata:
        options["variable_value_labels"] = {
            name: {_whole(code): label for code, label in labels.items()}
            for name, labels in each("value_labels").items()
        }
        letters = each("missing_letters")
        pyreadstat.write_dta(frame, str(path), version=14, missing_user_values=letters, **options)
        _add_characteristics(path, codebook.characteristics or _notes_as_stored(codebook.notes))
        return
    ranges = {
        name: [part["lo"] if part["lo"] == part["hi"] else part for part in declared]
        for name, declared in each("missing_ranges").items()
    }
    pyreadstat.write_sav(
        frame,
        str(path),
        compress=format_of(path) == ".zsav",
        missing_ranges=ranges,
        note=list(codebook.notes) if at_home and codebook.notes else None,
        variable_measure=each("measure"),
        variable_display_width=each("display_width") if at_home else None,
        **options,
    )


def _whole(code: Any) -> Any:
    return int(code) if isinstance(code, float) and code.is_integer() else code


def _storable(column: pd.Series) -> pd.Series:
    """A column as pyreadstat takes it. A number that a double would round goes as text."""
    values = as_arrow(column)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_nested(values.type):
        raise TypeError("it holds lists or records")
    if pa.types.is_integer(values.type) or pa.types.is_decimal(values.type):
        if not all(map(fits_a_double, values.unique().drop_null().to_pylist())):
            values = values.cast(pa.string())
        elif pa.types.is_decimal(values.type):
            values = values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_timestamp(values.type) and values.type.tz is None:
        return pd.Series(values.to_pylist(), index=column.index, dtype=object)
    if pa.types.is_timestamp(values.type):  # neither program has time zones
        values = values.cast(pa.string())
    return values.to_pandas().set_axis(column.index)


def _offsets(header: bytes) -> tuple[int, list[int]]:
    start = header.index(b"</header><map>") + len(b"</header><map>")
    return start, list(_MAP.unpack_from(header, start))


def _characteristics(path: Path, notes: Sequence[str]) -> bytes:
    """The notes as format 118 stores them. Of other formats, pyreadstat gives the file's own."""
    with path.open("rb") as stream:
        header = stream.read(_HEADER_BYTES)
        if not header.startswith(_FORMAT_118):
            return _notes_as_stored(notes)
        start, end = _offsets(header)[1][_NOTES_END - 1 : _NOTES_END + 1]
        stream.seek(start)
        return stream.read(end - start).removeprefix(_OPENING).removesuffix(_CLOSING)


def _notes_as_stored(notes: Sequence[str]) -> bytes:
    stored = b""
    for number, text in enumerate([str(len(notes)), *notes] if notes else []):
        names = (name.encode().ljust(_NAME_BYTES, b"\0") for name in ("_dta", f"note{number}"))
        entry = b"".join(names) + text.encode() + b"\0"
        stored += b"<ch>" + struct.pack("<I", len(entry)) + entry + b"</ch>"
    return stored


def _add_characteristics(path: Path, stored: bytes) -> None:
    """Put the notes into a Stata file, since pyreadstat writes none."""
    if not stored:
        return
    content = bytearray(path.read_bytes())
    start, offsets = _offsets(bytes(content[:_HEADER_BYTES]))
    at = offsets[_NOTES_END] - len(_CLOSING)
    content[at:at] = stored
    moved = [offset + len(stored) * (offset > at) for offset in offsets]
    _MAP.pack_into(content, start, *moved)
    path.write_bytes(content)
