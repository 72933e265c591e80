"""A table's cells, as a format other than its own can hold them."""

import itertools
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from wdro_core.files._levels import cell_text
from wdro_core.files._stacked import arrow_text, stacked
from wdro_core.files._table import FileTable

_EXACT_DIGITS = 15  # a spreadsheet, SPSS and Stata all keep numbers as doubles
# The outer group matters: pandas 2.2 anchors only the first and last of bare alternatives.
_PLAIN_NUMBER = (
    rf"(?:0|-?(?:[1-9][0-9]{{0,{_EXACT_DIGITS - 1}}}(?:[.][0-9]*[1-9])?|0[.][0-9]*[1-9]))"
)


def labelled(table: FileTable) -> list[pd.Series]:
    """The columns for a format without value labels, where each label stands in for its code."""
    columns = list(table.columns)
    for position, name in enumerate(table.names):
        if not (variable := table.codebook.variables.get(name)):
            continue
        column = variable.exported(columns[position])
        if variable.value_labels:
            codes, found = pd.factorize(column.to_numpy())
            shown = variable.displays(distinct := found.tolist())
            texts = [shown.get(cell) or cell_text(cell) for cell in distinct]
            column = pd.Series(np.array([*texts, None])[codes], index=column.index)
        elif column.dtype == float:  # SPSS keeps even an identifier as a float
            values = column.to_numpy()
            if (np.isnan(values) | ((values == values.round()) & (abs(values) < 2**53))).all():
                column = column.astype("Int64")
        columns[position] = column
    return columns


def typed_columns(table: FileTable, columns: list[pd.Series]) -> list[pd.Series]:
    """Turn a text file's columns into numbers where that loses nothing: 00501 and 1.10 stay."""
    if not table.style:
        return columns
    mark, typed = table.decimal or ".", list(columns)
    places = [at for at, column in enumerate(columns) if isinstance(column.dtype, pd.StringDtype)]
    texts = [arrow_text(columns[at]) for at in places]
    plain = stacked(texts).str.fullmatch(_PLAIN_NUMBER.replace("[.]", f"[{mark}]"), na=True)
    numeric = plain.to_numpy(dtype=bool).reshape(len(places), len(table)).all(axis=1)
    for at, text in itertools.compress(zip(places, texts, strict=True), numeric):
        if text.null_count < len(text):
            kind = pa.float64() if pc.any(pc.match_substring(text, mark)).as_py() else pa.int64()
            numbers = pc.replace_substring(text, mark, ".").cast(kind)
            typed[at] = pd.Series(pd.arrays.ArrowExtensionArray(numbers), index=table.cells.index)
    return typed


def as_arrow(column: pd.Series) -> Any:
    try:
        return pa.array(column)
    except (pa.ArrowException, OverflowError):  # a spreadsheet's column can mix text and numbers
        return pa.array(column.map(str, na_action="ignore"), pa.string())


def fits_a_double(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return bool(np.isfinite(value))
    if isinstance(value, Decimal):
        return len(value.as_tuple().digits) <= _EXACT_DIGITS
    return isinstance(value, int | np.integer) and abs(int(value)) < 10**_EXACT_DIGITS
