"""Lays the balance of the targets out as a table."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from wdro_core.display import MAX_ROWS, Cells, as_html, as_text, left_out, level_text, shown
from wdro_core.weighting._diagnostics import BalanceRow

_FIGURES = ("before", "target", "after", "SMD before", "SMD after")


class BalanceTable(tuple[BalanceRow, ...]):
    """A tuple of `BalanceRow` that prints as a table."""

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dictionary for each row, ready for a data frame's constructor."""
        return [attrs.asdict(row, recurse=False) for row in self]

    def furthest(self, most: int) -> "BalanceTable":
        """Return the rows with the largest standardised differences, before or after, in order."""
        return BalanceTable(self[at] for at in _furthest(self, most))

    def as_text(self, sentences: Sequence[str] = ()) -> str:
        return as_text(_cells(self), len(_FIGURES), sentences)

    def as_html(self, sentences: Sequence[str] = ()) -> str:
        return as_html(_cells(self), sentences)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def _cells(balance: Sequence[BalanceRow]) -> Cells:
    """Return a header and a line for each row; or, of many, for those that were furthest off."""
    first = 0 if any(row.group is not None for row in balance) else 1
    cells = [["group", "column", "level", *_FIGURES]]
    for at in sorted(_furthest(balance, MAX_ROWS)):
        row = balance[at]
        column = row.column if row.is_target else f"{row.column} (no target)"
        level = row.kind if row.level is None else level_text(row.level)
        figures = map(shown, (row.before, row.target, row.after))
        differences = map(_difference, (row.std_before, row.std_after))
        cells.append([level_text(row.group), column, level, *figures, *differences])
    cells += [["", *line] for line in left_out(len(balance), 2 + len(_FIGURES))]
    return [line[first:] for line in cells]


def _furthest(balance: Sequence[BalanceRow], most: int) -> list[int]:
    sizes = [max(0.0, abs(row.std_before), abs(row.std_after)) for row in balance]
    return sorted(range(len(sizes)), key=lambda at: -round(sizes[at], 9))[:most]


def _difference(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:+.2f}" if round(value, 2) else "0.00"
