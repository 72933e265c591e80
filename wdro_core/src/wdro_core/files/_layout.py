"""Finds the table in a grid of cells that may have a title above it and notes below."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from wdro_core.errors import InputError
from wdro_core.files._levels import cell_text
from wdro_core.files._names import quoted
from wdro_core.files._source import TableFile
from wdro_core.files._stacked import filled_cells
from wdro_core.files._table import FileTable, TextStyle
from wdro_core.tables import fold

MAX_TITLE_ROWS = 50  # a title and its notes take far fewer


def header_row(rows: Iterable[Sequence[object]], wanted: Sequence[str]) -> tuple[int, int]:
    """Find the first row that names the most wanted columns. Returns how many, and the row."""
    names = set(map(fold, wanted))
    scores = []
    for row in itertools.islice(rows, MAX_TITLE_ROWS + 1):
        cells = {cell: fold(_name(cell)) for cell in set(row)}
        several = sum(map(bool, map(cells.get, row))) > 1
        scores.append((len(names.intersection(filter(None, cells.values()))), several))
    best = max(scores, default=(0, False))
    return best[0], scores.index(best) if scores else 0


def table_of(
    header: Sequence[object], rows: pd.DataFrame, file: TableFile, style: TextStyle | None = None
) -> FileTable:
    """Take the rows under a header, less those that are empty."""
    if not header:
        raise InputError(f"{file.path} is empty.")
    names = tuple(map(_name, header))
    table = FileTable(file, names, rows, style)
    filled = filled_cells(table.texts)
    kept = filled.any(axis=1)
    width = max((at + 1 for at, name in enumerate(names) if name.strip()), default=0)
    if (beyond := np.argwhere(filled[kept, width:])).size:
        row, column = beyond[0]
        remedy = (
            f" A cell that holds {style.separator!r} needs quotes; if the cells are separated by "
            f"another character, give {file.option('separator', ';')}."
            if style
            else ""
        )
        raise InputError(
            f"{file.path}, data row {row + 1}: {quoted(rows[kept].iloc[row, width + column])} is "
            f"beyond the last of the {width} named columns. Name its column or remove it.{remedy}"
        )
    if kept.all() and rows.shape[1] == width:
        return table
    return FileTable(file, names[:width], rows.iloc[:, :width][kept].reset_index(drop=True), style)


def _name(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    return "" if pd.isna(cell) else cell_text(cell)
