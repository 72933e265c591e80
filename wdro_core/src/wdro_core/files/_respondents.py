"""Keeps what is not a respondent from being weighed: headers, units, notes, sums and averages."""

import attrs
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wdro_core.errors import InputError
from wdro_core.files._levels import cell_text
from wdro_core.files._names import quoted
from wdro_core.files._numbers import Numerals
from wdro_core.files._stacked import filled_cells, stacked
from wdro_core.files._summaries import EDGE_ROWS, summary_row
from wdro_core.files._table import FileTable
from wdro_core.numerics import Codes

_NEIGHBOURS = 50  # the rows that show what is usual near an end


def without_extra_headers(table: FileTable) -> FileTable:
    """Leave out the rows that a survey tool adds under its header, and any repeat of the header."""
    extra = np.arange(len(table)) < _rows_of_questions(table)
    repeats = np.arange(len(table) * (len(table.names) > 1))
    for position, name in enumerate(table.names):
        if len(repeats) and name.strip():
            cells = table.columns[position].iloc[repeats].astype("string[pyarrow]")
            same = cells.str.strip("\ufeff ").eq(name.strip())
            repeats = repeats[same.to_numpy(dtype=bool, na_value=False)]
    extra[repeats] = True
    if not extra.any():
        return table
    count = int(extra.sum())
    table.notes.append(
        f"{table.file.path.name} has {count:,} more header row{'s' * (count > 1)}, left out."
    )
    return attrs.evolve(table, cells=table.cells[~extra].reset_index(drop=True))


def _rows_of_questions(table: FileTable) -> int:
    """Qualtrics adds the questions and, in CSV, their ids. SurveyMonkey adds the answers' names."""
    head = [_texts(table, row) for row in range(min(len(table), 2))]
    for count, cells in enumerate(head, start=1):
        if 2 * sum(cell.startswith('{"ImportId":') for cell in cells) > len(cells):
            return count
    if len(head) < 2:
        return 0
    first, second = (dict(zip(table.names, cells, strict=True)) for cells in head)
    qualtrics = any(
        second.get(name, "").startswith("R_") and not first[name].startswith("R_") and first[name]
        for name in ("ResponseId", "ResponseID")
    )
    monkey = second.get("Respondent ID") and "Collector ID" in first and not first["Respondent ID"]
    return int(bool(qualtrics or monkey))


def refuse_summaries(table: FileTable) -> None:
    """Stop at a row of sums or averages."""
    with np.errstate(all="ignore"):
        found = summary_row(table)
    if found:
        row, kind = found
        raise InputError(
            f"{_place(table, row)} holds the {kind} of other rows, so it is a line of totals and "
            "not a respondent. Delete it or, if it is data, move it among the other rows."
        )


def refuse_notes(table: FileTable) -> None:
    """Stop at a first or last row of units, questions or notes."""
    if len(table) < 3:
        return
    count = min(len(table), _NEIGHBOURS)
    for row, start, step in ((0, 0, 1), (len(table) - 1, len(table) - count, -1)):
        near = [column[start : start + count] for column in table.texts]
        codes, different = pd.factorize(stacked(near).fillna(""))
        cells, filled = codes.reshape(-1, count).T[::step], filled_cells(near)[::step]
        numerals = Numerals.of(pd.Series(different))
        # More lines like it may follow, and must not pass for what is usual.
        counts = filled.sum(axis=1)
        alike = int(np.argmax(counts[1:] > max(counts[0], 1)))
        for first in {1, 1 + alike * (alike < EDGE_ROWS)}:
            kept = [0, *range(first, count)]
            if _is_a_note(cells[kept], filled[kept], numerals):
                raise InputError(
                    f"{_place(table, table.cells.index[row])} looks like a line of units, "
                    "questions or notes. Delete it or, if it is data, move it among the other rows."
                )


def _is_a_note(cells: Codes, filled: NDArray[np.bool_], numerals: Numerals) -> bool:
    """Judge the first row by the others. `cells` are positions in `numerals`."""
    row, own = cells[0], filled[0]
    lacks_usual = bool((filled[1:].all(axis=0) & ~own).any())
    if lacks_usual and own[0] and own.sum() == 1:  # a sentence, or a rule such as --- or ```
        text = numerals.text.iloc[row[0]]
        is_rule = not (numerals.blank[row[0]] or any(map(str.isalnum, text)))
        if is_rule or (" " in text and len(own) > 2):
            return True
    # Only words where its neighbours have numbers: in two columns, or else with empty cells too.
    among_numbers = row[own & numerals.numeric[cells[1:]].all(axis=0)]
    if (numerals.numeric | numerals.blank)[among_numbers].any():
        return False
    return len(set(among_numbers)) > (not lacks_usual)


def _texts(table: FileTable, row: int) -> list[str]:
    return [cell_text(cells.array[row]) for cells in table.columns]


def _place(table: FileTable, row: int) -> str:
    shown = ", ".join(filter(None, _texts(table, row)))
    return f"{table.file.path}, data row {row + 1} ({quoted(shown)})"
