"""Recognises a row of sums or averages by its arithmetic.

A respondent can equal the others' sum or mean by luck, so each agreement is given its chance, and
a row is called a summary only if most of its numbers agree and luck cannot account for that.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from wdro_core.files._numbers import UNIT_SIGNS, Numerals
from wdro_core.files._stacked import arrow_text, filled_cells, stacked
from wdro_core.files._table import FileTable
from wdro_core.numerics import Codes, Vector
from wdro_core.tables import fold

SUMMARY_WORDS = frozenset({"total", "totals", "grand total", "sum"})
"""These never make a row a summary. They only lend weight to its arithmetic."""

ROUNDED_SUM = 0.02  # how far, in proportion, published figures may miss their sum by rounding

EDGE_ROWS = 5
"""Sums, averages and counts may stand one under another, at either end of the table."""

# The chance below which a row is a summary. Between the edges there are far more rows to be lucky.
_AT_AN_EDGE, _BETWEEN = 1e-3, 1e-6
_CHANCE_OF_A_WORD = 1e-2
# Small tables follow patterns (1, 2, 3), so each other row can divide the chance only by this.
_ODDS_PER_ROW = 20.0
_ROUNDING_SHARE = 2e-3  # the most by which rounded cells may miss their sum
_FINEST_DECIMALS = 6
_ROWS_THAT_SHOW_A_TYPE = 200
_LIKE_A_NUMBER = re.compile(r"\W*+\d[\d\WeE]*+|NA")
_FEWEST_WITH_SUBTOTALS = 6  # two groups of two rows, each with its sum
_MOST_SUBTOTALS_TRIED = 20
_SUMMING_ERROR, _FLOAT_ERROR = 1e-9, 1e-12  # relative: of a running total, and of one number
_HALF = 0.501  # of a last decimal: what rounding can move a number by, and a little for floats
_BLOCK_CELLS = 2**18  # columns are judged together, in blocks that bound the memory


def names_a_sum(text: str) -> bool:
    return fold(text).rstrip(":") in SUMMARY_WORDS


def summary_row(table: FileTable) -> tuple[int, str] | None:
    """Find a row that holds the others' sums or averages. Returns its position, and which."""
    columns, blocks = _columns_of_numbers(table), []
    while block := list(itertools.islice(columns, _BLOCK_CELLS // len(table) + 1)):
        blocks.append(np.where(np.isinf(block), np.nan, block))
    for row, others, at_edge in _candidates(blocks, len(table)) if blocks else ():
        informative = [_informative(block[:, row], block[:, others]) for block in blocks]
        for kind in ("sums", "averages") if at_edge else ("sums",):
            chances = np.concatenate([_chances(*each, kind) for each in informative])
            agreeing = chances[~np.isnan(chances)].tolist()
            if not agreeing or 2 * len(agreeing) < len(chances):
                continue
            behind = max(_nonzero(rest).max(initial=0) for _, rest in informative)
            chance = max(math.prod(agreeing), _ODDS_PER_ROW**-behind)
            limit = _AT_AN_EDGE if at_edge else _BETWEEN
            least = min(_CHANCE_OF_A_WORD, 1 / len(table))  # its looks are slow to judge
            if chance * least < limit and chance * _chance_of_its_looks(table, row, others) < limit:
                return row, kind
    return None


def _candidates(blocks: list[Vector], count: int) -> Iterator[tuple[int, slice, bool]]:
    """Rows that may sum up others: those at the edges, and those that equal a running total."""
    for depth in range(min(EDGE_ROWS, count - 2)):
        yield count - 1 - depth, slice(0, count - 1 - depth), True
        yield depth, slice(depth + 1, count), True
    votes = np.zeros(count, dtype=int)
    for block in blocks:
        above = np.nancumsum(block, axis=1)[:, :-1]
        equal = np.abs(block[:, 1:] - above) <= _SUMMING_ERROR * np.abs(above)
        votes[1:] += (equal & (above != 0)).sum(axis=0)
    for row in np.flatnonzero(votes[2:])[:_MOST_SUBTOTALS_TRIED] + 2:
        yield int(row), slice(0, row), False


def _columns_of_numbers(table: FileTable) -> Iterator[Vector]:
    """The numbers of each column that is mostly numbers, with NaN for its other cells."""
    commas = bool(table.style and table.style.separator != "," and table.decimal == ",")
    mixed = []
    for cells in table.columns:
        if pd.api.types.is_numeric_dtype(cells):
            yield cells.to_numpy(dtype=float, na_value=np.nan)
        elif table.style or cells.dtype == object:
            text = arrow_text(cells)
            head = text[:_ROWS_THAT_SHOW_A_TYPE].unique().drop_null()
            if len(head) and not any(_LIKE_A_NUMBER.fullmatch(cell.as_py()) for cell in head):
                continue
            if not commas and (plain := _plain_numbers(text)) is not None:
                yield plain
            else:
                mixed.append(text.combine_chunks().dictionary_encode())
    if not mixed:
        return
    different = stacked(pa.chunked_array([each.dictionary]) for each in mixed)
    numerals = Numerals.of(different.str.strip(UNIT_SIGNS))
    usual, other = map(numerals.values, ",." if commas else ".,")
    ends = np.cumsum([len(each.dictionary) for each in mixed])[:-1]
    found = np.split(np.where(np.isnan(usual), other, usual), ends)
    for each, values, blank in zip(mixed, found, np.split(numerals.blank, ends), strict=True):
        if 2 * np.count_nonzero(~np.isnan(values)) >= np.count_nonzero(~blank):
            yield np.append(values, np.nan)[each.indices.fill_null(-1)]


def _plain_numbers(text: Any) -> Vector | None:
    """Most columns need no closer look than this."""
    try:
        return np.asarray(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _informative(values: Vector, rest: Vector) -> tuple[Vector, Vector]:
    """Keep the columns in which the row has a number, and some other row a different one."""
    kept = (np.abs(rest - values[:, None]) > 0).any(axis=1)
    return (values, rest) if kept.all() else (values[kept], rest[kept])


def _nonzero(rest: Vector) -> Codes:
    return np.asarray((np.abs(rest) > 0).sum(axis=1))


def _chances(values: Vector, rest: Vector, kind: str) -> Vector:
    """How often a respondent would be this near the others' sum or mean; NaN if it is not near.

    `values` has the row's number in each column, and `rest` a line of the others' for each.
    """
    present, of_sums = ~np.isnan(rest), kind == "sums"
    count, total = present.sum(axis=1), rest.sum(axis=1, where=present)
    shown = np.maximum(_last_place(values), _FLOAT_ERROR * np.abs(values))
    miss = np.abs(values - (total if of_sums else total / count))
    if of_sums:  # where subtotals stand among the rows, the grand total is half of the sum
        of_half = np.where(count >= _FEWEST_WITH_SUBTOTALS, np.abs(values - total / 2), np.inf)
        miss = np.minimum(miss, of_half)
    chances = np.full(len(values), np.nan)
    near = (count >= 2) & (miss <= shown * (np.sqrt(count) if of_sums else 1))
    values, rest, count, total, shown, miss = (
        each[near] for each in (values, rest, count, total, shown, miss)
    )
    step = _step(np.nan_to_num(np.column_stack([rest, values])))
    # The cells may show fewer decimals than were added up.
    rounding = np.minimum(step * np.sqrt(count), _ROUNDING_SHARE * np.abs(total)) * of_sums
    window = np.max([shown, step, 2 * miss], axis=0)
    spread = np.max([np.nanstd(rest, axis=1), np.abs(values - total / count), window], axis=0)
    as_near = (np.abs(rest - values[:, None]) <= window[:, None] / 2).sum(axis=1)
    chance = np.maximum(as_near / count, window / spread)
    # Only the largest of the rows can be their sum. In a sorted table that is no surprise.
    apart = np.abs(values) > 2 * np.nanmax(np.abs(rest), axis=1, initial=0)
    chance /= np.where(apart & of_sums & (total != 0), _nonzero(rest), 1)
    chances[near] = np.where(miss > np.maximum(shown * _HALF, rounding), np.nan, chance)
    return chances


def _last_place(values: Vector) -> Vector:
    """The unit of each number's last decimal: 0.01 for 2.75, and 1 for any whole number."""
    decimals = range(_FINEST_DECIMALS)
    exact = [values.round(each) == values for each in decimals]
    return np.select(exact, [10.0**-each for each in decimals], 10.0**-_FINEST_DECIMALS)


def _step(lines: Vector) -> Vector:
    """The greatest step of which a line's values are multiples: 250 for 250, 500 and 1,000."""
    scale = np.where((lines != lines.round()).any(axis=1), 10.0**_FINEST_DECIMALS, 1.0)
    whole = (lines * scale[:, None]).round()
    exact = np.abs(whole).max(axis=1) < 2**53
    return np.where(exact, np.gcd.reduce(whole.astype(np.int64), axis=1) / scale, 0.0)


def _chance_of_its_looks(table: FileTable, row: int, others: slice) -> float:
    """How often a respondent would be called Total, or lack a cell that everybody else has."""
    cells = [column.array[row] for column in table.columns]
    if any(isinstance(cell, str) and names_a_sum(cell) for cell in cells):
        return _CHANCE_OF_A_WORD
    empty = np.flatnonzero(~filled_cells([arrow_text(pd.Series(cells, dtype=object))]))
    rest = filled_cells([arrow_text(table.columns[at])[others] for at in empty])
    return 1 / len(rest) if rest.all(axis=0).any() else 1.0
