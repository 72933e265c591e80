"""Finds the table in a grid of cells that may have a title above it and a total below."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wdro_core.errors import InputError
from wdro_core.files._levels import cell_text
from wdro_core.files._names import fold, quoted
from wdro_core.files._numbers import Numerals
from wdro_core.files._source import TableFile
from wdro_core.files._table import FileTable, TextStyle

MAX_TITLE_ROWS = 50
TOTAL_WORDS = frozenset({"total", "totals", "grand total", "sum"})
_NEIGHBOURS = 50


def header_row(grid: pd.DataFrame, wanted: Sequence[str]) -> tuple[int, int]:
    """Find the first row that names the most wanted columns. Returns how many, and the row."""
    names = set(map(fold, wanted))
    scores = []
    for row in grid.head(MAX_TITLE_ROWS + 1).itertuples(index=False):
        cells = [fold(cell) for cell in row if isinstance(cell, str) and cell.strip()]
        scores.append((len(names.intersection(cells)), len(cells) > 1))
    best = max(scores, default=(0, False))
    return best[0], scores.index(best) if scores else 0


def table_in(
    grid: pd.DataFrame, wanted: Sequence[str], file: TableFile, style: TextStyle | None = None
) -> FileTable:
    """Take the rows under the header, less those that are empty."""
    if grid.empty:
        raise InputError(f"{file.path} is empty.")
    top = header_row(grid, wanted)[1]
    names = [_name(cell) for cell in grid.iloc[top]]
    rows = grid.iloc[top + 1 :]
    filled = _filled(rows)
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
    cells = rows.iloc[:, :width][kept].reset_index(drop=True)
    return FileTable(file, tuple(names[:width]), cells, style)


def _name(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    return "" if pd.isna(cell) else cell_text(cell)


def _filled(rows: pd.DataFrame) -> NDArray[np.bool_]:
    filled = np.zeros(rows.shape, dtype=bool)
    for position, (_, cells) in enumerate(rows.items()):
        stripped = cells.astype("string[pyarrow]").str.strip()
        filled[:, position] = stripped.ne("").to_numpy(dtype=bool, na_value=False)
    return filled


def refuse_stray_rows(table: FileTable) -> None:
    """Stop at a row of units, totals or notes, which would otherwise be weighed like any other."""
    if len(table) < 3:
        return
    last = len(table) - 1
    for row, near in ((0, table.cells.head(_NEIGHBOURS)), (last, table.cells.tail(_NEIGHBOURS))):
        if _is_stray(near.loc[[row]], near.drop(index=row)):
            cells = ", ".join(filter(str.strip, map(_name, table.cells.iloc[row])))
            raise InputError(
                f"{table.file.path}, data row {row + 1} ({quoted(cells)}) looks like a line of "
                "units, totals or notes. Delete it or, if it is data, move it among the other rows."
            )


def _is_stray(row: pd.DataFrame, neighbours: pd.DataFrame) -> bool:
    filled = _filled(row)[0]
    first = int(np.argmax(filled))
    label = fold(str(row.iloc[0, first])).rstrip(":")
    if label in TOTAL_WORDS:
        return label not in {fold(str(cell)) for cell in neighbours.iloc[:, first]}
    if not (_filled(neighbours).all(axis=0) & ~filled).any():
        return False
    if filled.sum() == 1 and first == 0 and " " in label and len(filled) > 2:
        return True
    # Gaps where its neighbours have none, and only words where they have numbers.
    words = []
    for position in np.flatnonzero(filled):
        if Numerals.of(neighbours.iloc[:, position]).numeric.all():
            numerals = Numerals.of(row.iloc[:, position])
            words.append(not (numerals.numeric[0] or numerals.blank[0]))
    return bool(words) and (all(words) or (words[0] and label.startswith("total")))
