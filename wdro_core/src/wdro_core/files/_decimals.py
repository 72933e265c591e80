"""Turns a column of text into numbers, under the decimal mark that it or its file shows."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wdro_core.errors import InputError
from wdro_core.files._names import quoted
from wdro_core.files._numbers import UNIT_SIGNS, Numerals
from wdro_core.files._stacked import arrow_text, stacked

if TYPE_CHECKING:
    from wdro_core.files._table import FileTable

_ROWS_THAT_SHOW_THE_MARK = 1000


def marks_proven_by(table: "FileTable") -> set[str]:
    """The decimal marks for which some cell, in a column of numbers, has no other reading."""
    count = min(len(table), _ROWS_THAT_SHOW_THE_MARK)
    texts = []
    for cells in table.columns:
        if cells.dtype == object:  # a spreadsheet's real numbers show no mark
            typed = [cell if isinstance(cell, str) else None for cell in cells.array[:count]]
            texts.append(arrow_text(pd.Series(typed, dtype=object)))
        elif pd.api.types.is_string_dtype(cells):
            texts.append(arrow_text(cells)[:count])
    codes, different = pd.factorize(stacked(texts).fillna(""))
    numerals = Numerals.of(pd.Series(different).str.strip().str.removesuffix("%"))
    by_column = codes.reshape(len(texts), count)
    of_numbers = by_column[(numerals.numeric | numerals.blank)[by_column].all(axis=1)]
    return Numerals.of(numerals.text.iloc[pd.unique(of_numbers.ravel())]).proven_marks


def parse_numbers(
    table: "FileTable",
    column: str,
    cells: pd.Series,
    blanked: NDArray[np.bool_],
    percent: bool,
    counts: bool,
) -> NDArray[np.float64]:
    # A spreadsheet mixes real numbers, which have no decimal mark to doubt, with text.
    real = np.zeros(len(cells), dtype=bool)
    if cells.dtype == object:
        real = np.array([isinstance(cell, int | float) for cell in cells], dtype=bool)
    text = cells.mask(real).astype("string[pyarrow]").str.strip()
    text = text.mask(blanked | text.isin(table.variable(column).missing_letters))
    numerals = Numerals.of(text.str.removesuffix("%") if percent else text)
    decimal = _decimal_of(table, column, numerals, counts)
    if (wrong := np.flatnonzero(~numerals.fits[decimal] & ~numerals.blank)).size:
        row = int(wrong[0])
        if numerals.numeric[row]:
            cause = f"does not fit the column's decimal mark, '{decimal}'. Correct it."
        elif Numerals.of(text.iloc[[row]].str.strip(UNIT_SIGNS)).numeric[0]:
            cause = "is not a number: it has a percent or currency sign. Save plain numbers."
        else:
            option = table.file.option("missing", f"{column}={quoted(text.iloc[row])[1:-1]}")
            cause = f"is not a number. Correct it or, if it means no value, give {option}."
        raise InputError(f"{table.place(row, column)}: {quoted(text.iloc[row])} {cause}")
    values = numerals.values(decimal)
    values[text.str.endswith("%").to_numpy(dtype=bool, na_value=False)] /= 100
    values[real] = cells[real].to_numpy(dtype=float)
    return values


def _decimal_of(table: "FileTable", column: str, numerals: Numerals, counts: bool) -> str:
    if table.file.decimal:
        return table.file.decimal
    if numerals.proven_marks:
        return max(".,", key=lambda mark: int(numerals.fits[mark].sum()))
    point, comma = numerals.first_with("."), numerals.first_with(",")
    if point is None and comma is None:
        return "."
    if table.decimal and not (counts and table.decimal == "." and point is not None):
        return table.decimal
    # What is left looks like 4,421 or 4.421. Semicolons are a sign of the decimal comma.
    separator = table.style.separator if table.style else None
    if separator == ";" or "," in table.proven_marks or not (separator or counts):
        doubtful = [point, comma]
    elif counts:
        doubtful = [point]
    else:
        doubtful = [] if separator == "," else [comma]
    for row in doubtful:
        if row is not None:
            raise InputError(
                f"{table.place(row, column)}: {quoted(numerals.text.iloc[row])} can be read "
                "with a decimal mark or with a thousands separator. Say which is the file's "
                f"decimal mark, '.' or ',', with {table.file.option('decimal', ',')}."
            )
    return "."
