"""A file's table for weighting and estimation, which read each column as they need it."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wdro_core.errors import InputError
from wdro_core.files._conditions import ORDERINGS, Condition, parse_condition
from wdro_core.files._levels import cell_text
from wdro_core.files._matching import listed_positions
from wdro_core.files._names import choices, quoted
from wdro_core.files._numbers import Numerals
from wdro_core.files._table import FileTable
from wdro_core.numerics import Vector
from wdro_core.tables import Categories, Table, match_levels, tidy


class FileColumns(Table):
    """Gives any column as numbers or as levels, and a condition as 1 and 0, or yes and no.

    Attributes:
        source: The file's own table.
    """

    is_typed = False

    def __init__(
        self,
        source: FileTable,
        read_levels: Callable[[str], pd.Categorical] | None = None,
        identifiers: Iterable[str] = (),
    ) -> None:
        super().__init__(dict.fromkeys(map(tidy, source.names)), len(source))
        self.source = source
        self._read_levels = read_levels or source.levels_in_any_case
        self._identifiers = set(map(source.position, identifiers))
        self._numbers: dict[Hashable, Vector] = {}

    def condition(self, name: Hashable) -> Condition | None:
        """The condition that a name states, unless it is a column's."""
        return parse_condition(str(name), self.source.has)

    def has(self, name: str) -> bool:
        condition = self.condition(name)
        return self.source.has(condition.column if condition else name)

    def is_numeric(self, name: Hashable) -> bool:
        return bool(self.condition(name)) or self.source.is_numeric(str(name))

    def has_level_order(self, name: Hashable) -> bool:
        return True  # that of the codes, or else sorted, with numbers by their value

    def title(self, name: Hashable) -> str | None:
        return None if self.condition(name) else self.source.variable(str(name)).label

    def value_labels(self, name: Hashable) -> Mapping[Any, str]:
        return {} if self.condition(name) else self.source.answers(str(name))

    def matched(self, name: Hashable, levels: Sequence[Any]) -> list[int | None]:
        codes = {label: code for code, label in self.value_labels(name).items()}
        labels = list(self.categories(name).labels)
        if not codes or labels != self.source.spellings(str(name)):  # or spelt as listed already
            return super().matched(name, levels)
        shown = list(dict.fromkeys([*labels, *codes]))  # unused codes help to tell which is listed
        cells = [codes.get(label, label) for label in shown]
        texts = list(map(cell_text, cells))
        return listed_positions(self.source, str(name), cells, texts, shown, levels)[: len(labels)]

    def label_numbers(self, name: Hashable) -> Vector:
        labels = pd.Series(self.categories(name).labels, dtype=object)
        return Numerals.of(labels).values((self.source.style and self.source.decimal) or ".")

    def numbers(self, name: Hashable) -> Vector:
        if name not in self._numbers:
            condition = self.condition(name)
            values = self._holds(condition) if condition else self.source.numbers(str(name))
            self._numbers[name] = values
        return self._numbers[name]

    def categories(self, name: Hashable) -> Categories:
        if name not in self._categories:
            self._categories[name] = self._levels(str(name))
        return self._categories[name]

    def _levels(self, name: str) -> Categories:
        if self.condition(name):
            codes = np.nan_to_num(self.numbers(name), nan=-1).astype(np.intp)
            return Categories(codes, ("no", "yes"))
        is_id = self.source.position(name) in self._identifiers
        levels = self.source.identifiers(name) if is_id else self._read_levels(name)
        return Categories.merged(levels.codes, levels.categories.tolist())

    def _holds(self, condition: Condition) -> Vector:
        """Give 1 or 0 for each row, and NaN where the column has no value to compare."""
        column, sign = condition.column, condition.sign
        if sign == "has" and self.is_numeric(column):
            return np.asarray(~np.isnan(self.numbers(column)), dtype=float)
        if sign == "has":
            return np.asarray(self.categories(column).codes >= 0, dtype=float)
        if sign in ORDERINGS:
            values = self.numbers(column)
            return np.where(np.isnan(values), np.nan, ORDERINGS[sign](values, _bound(condition)))
        levels = self.categories(column)
        hits = levels.codes == levels.labels.index(self.level_of(condition))
        return np.where(levels.codes < 0, np.nan, hits == (sign == "="))

    def level_of(self, condition: Condition) -> str:
        """Find a condition's level by its label or, failing that, by its SPSS or Stata code."""
        column, level = condition.column, condition.value
        labels = self.categories(column).labels
        (found,) = match_levels([level], labels)
        if found is None:
            shown = self.source.variable(column).displays([])
            if (code := match_levels([level], shown)[0]) is not None:
                (found,) = match_levels([list(shown.values())[code]], labels)
        if found is None:
            hint = choices(level, labels, "levels")
            raise InputError(f"The column {quoted(column)} has no level {quoted(level)}. {hint}")
        return str(labels[found])


def _bound(condition: Condition) -> float:
    plain = "," not in condition.value
    bound = float(Numerals.of(pd.Series([condition.value])).values(".")[0]) if plain else math.nan
    if math.isnan(bound):
        raise InputError(
            f"{condition.column}{condition.sign} must be followed by a plain number, such as 18 "
            f"or 2.5, not {quoted(condition.value)}."
        )
    return bound
