"""A table with some columns added or replaced."""

from collections.abc import Hashable, Mapping
from typing import Any

from wdro_core.inference.steps import same_rows
from wdro_core.numerics import Vector
from wdro_core.tables import Categories, Table


class ExtendedTable(Table):
    """Each of the `added` columns is an array of numbers, or `Categories`."""

    def __init__(self, base: Table, added: Mapping[Hashable, Vector | Categories]) -> None:
        super().__init__(dict.fromkeys(base.names) | dict(added), base.rows)
        self._base, self._added, self.is_typed = base, added, base.is_typed
        self._categories |= {name: x for name, x in added.items() if isinstance(x, Categories)}

    def has_rows_of(self, other: Table) -> bool:
        return same_rows(self._base, other)

    def is_numeric(self, name: Hashable) -> bool:
        if name in self._added:
            return not isinstance(self._added[name], Categories)
        return self._base.is_numeric(name)

    def has_level_order(self, name: Hashable) -> bool:
        return name in self._added or self._base.has_level_order(name)

    def value_labels(self, name: Hashable) -> Mapping[Any, str]:
        return {} if name in self._added else self._base.value_labels(name)

    def label_numbers(self, name: Hashable) -> Vector:
        own = name in self._added
        return super().label_numbers(name) if own else self._base.label_numbers(name)

    def numbers(self, name: Hashable) -> Vector:
        return super().numbers(name) if name in self._added else self._base.numbers(name)

    def categories(self, name: Hashable) -> Categories:
        return super().categories(name) if name in self._added else self._base.categories(name)
