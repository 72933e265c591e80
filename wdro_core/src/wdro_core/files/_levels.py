"""Matches the cells of a categorical column to the levels that the targets list."""

import datetime
import math
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

import pandas as pd
from numpy.typing import ArrayLike

from wdro_core.files._names import fold, tidy

_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]+)[.,]0{1,2}")
_NUMBER = re.compile(r"[+-]?[0-9]{1,20}(?:\.[0-9]{1,20})?")


def cell_text(cell: object) -> str:
    """Spell a cell of any type as a level. The number 1.0 is the level 1."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return tidy(str(cell))


def without_point(level: str) -> str:
    whole = _WHOLE_WITH_POINT.fullmatch(level)
    return whole[1] if whole else level


def categorical(levels: Sequence[str | None], codes: ArrayLike) -> pd.Categorical:
    """Give each row the level at its code, or none at -1. Levels that are numbers sort by value."""
    order = sorted(
        {level for level in levels if level is not None},
        key=lambda level: (float(level) if _NUMBER.fullmatch(level) else math.inf, level),
    )
    return pd.Categorical([*levels, None], categories=order).take(codes)


def _by_value(level: str) -> object:
    level = without_point(level)
    return Decimal(level) if _NUMBER.fullmatch(level) else fold(level)


class LevelMatcher:
    """Finds the listed level that a cell means: by its text, then whatever its case, then as a
    number, since a spreadsheet turns 00501 into 501. A step that fits two levels fits neither.
    """

    def __init__(self, listed: Iterable[str]) -> None:
        self._steps: list[tuple[Callable[[str], object], dict[object, str | None]]] = [
            (key, {}) for key in (tidy, fold, _by_value)
        ]
        for level in dict.fromkeys(listed):
            for key, levels in self._steps:
                levels[key(level)] = None if key(level) in levels else level

    def find(self, cell: str) -> str | None:
        for key, levels in self._steps:
            if levels and (level := levels.get(key(cell))) is not None:
                return level
        return None
