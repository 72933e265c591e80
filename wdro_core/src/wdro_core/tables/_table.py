"""One view of the data frames that people use."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from wdro_core.errors import InputError, Phrasing, Row
from wdro_core.numerics import Codes, Vector
from wdro_core.phrases import did_you_mean, listed
from wdro_core.tables._levels import Categories, match_levels

Columns: TypeAlias = Hashable | Sequence[Hashable]
"""A column's name, or a list of names."""

_EXACT_WHOLE = 2.0**53  # beyond it, a float stands for several whole numbers


class Table:
    """A snapshot of a table, made by `as_table`.

    Attributes:
        rows: The number of rows.
        names: The names of the columns.
        is_typed: False where a column of numbers may hold some words too, as in a text file.
    """

    is_typed = True

    def __init__(
        self, columns: "nw.DataFrame[Any] | dict[Any, Any]", rows: int, index: Any = None
    ) -> None:
        self._columns = columns
        self._index = index
        self._fetched: dict[Hashable, Any] = {}  # a frame builds a column anew for each request
        self._categories: dict[Hashable, Categories] = {}
        self.rows = rows
        self.names: tuple[Any, ...] = tuple(
            columns if isinstance(columns, dict) else columns.columns
        )

    def is_numeric(self, name: Hashable) -> bool:
        """Say whether a column is stored as numbers. Booleans and categoricals are not."""
        column = self._column(name)
        if isinstance(column, np.ndarray):
            return column.dtype.kind in "iuf"
        return bool(column.dtype.is_numeric())

    def has_level_order(self, name: Hashable) -> bool:
        """Say whether a column's type puts its levels in an order, as a pandas categorical does."""
        column = self._column(name)
        if isinstance(column, np.ndarray):
            return False
        if not column.implementation.is_pandas_like():
            return bool(column.dtype == nw.Enum)
        return bool(column.to_native().dtype.name == "category")

    def title(self, name: Hashable) -> str | None:
        """Return the question or description that a file gives a column."""
        return None

    def value_labels(self, name: Hashable) -> Mapping[Any, str]:
        """Return the label of each code that a file lists as an answer, in the codes' order."""
        return {}

    def matched(self, name: Hashable, levels: Sequence[Any]) -> list[int | None]:
        """Return the position among `levels` of each label of `categories`, or None."""
        labels = self.categories(name).labels
        if set(map(type, levels)) == {str} and labels == tuple(levels):
            return list(range(len(labels)))
        return match_levels(labels, levels)

    def label_numbers(self, name: Hashable) -> Vector:
        """Return the number that each label of `categories` is, or NaN for a word."""
        labels = self.categories(name).labels
        values = np.full(len(labels), np.nan)
        for code, label in enumerate(labels):
            with suppress(TypeError, ValueError):
                values[code] = float(label)
        return values

    def numbers(self, name: Hashable) -> Vector:
        """Return a column as floats, with NaN where missing. Do not write to the result."""
        column = self._column(name)
        if self.is_numeric(name):
            if not isinstance(column, np.ndarray):
                column = column.cast(nw.Float64).to_numpy()
            return np.asarray(column, dtype=np.float64)
        categories = self.categories(name)
        values = np.full(len(categories.labels) + 1, np.nan)
        for code in np.flatnonzero(np.bincount(categories.codes.astype(np.intp) + 1)[1:]):
            try:
                values[code] = float(categories.labels[code])
            except (TypeError, ValueError):
                raise InputError(
                    f"The column {name!r} must hold numbers, but ",
                    Row(np.argmax(categories.codes == code)),
                    f" holds {categories.labels[code]!r:.60}.",
                ) from None
        return values.take(categories.codes)

    def categories(self, name: Hashable) -> Categories:
        """Return a column as codes and labels."""
        column = self._column(name)
        if name not in self._categories:
            try:
                self._categories[name] = Categories.merged(*_factorise(column))
            except TypeError as error:
                raise InputError(f"The column {name!r} cannot hold levels: {error}.") from error
        return self._categories[name]

    def groups(self, names: Columns) -> Categories:
        """Return the groups formed by one column, or by several, whose labels are then tuples.

        Every label has rows. A missing value is an `InputError`.
        """
        if not isinstance(names, list | tuple):
            categories = self.categories(names)
            if (missing := categories.codes < 0).any():
                raise InputError(
                    f"The column {names!r} must name a group for every row, but is empty in "
                    f"{missing.sum()} of them, first in ",
                    Row(missing.argmax()),
                    ".",
                )
            used = np.bincount(categories.codes, minlength=len(categories.labels)) > 0
            labels = tuple(categories.labels[code] for code in np.flatnonzero(used))
            return Categories((used.cumsum() - 1)[categories.codes], labels)
        codes: Codes = np.zeros(self.rows, dtype=np.intp)
        paths: list[tuple[Any, ...]] = [()]
        for part in map(self.groups, names):
            size = len(part.labels)
            pairs, codes = np.unique(codes * size + part.codes, return_inverse=True)
            paths = [(*paths[pair // size], part.labels[pair % size]) for pair in pairs.tolist()]
        return Categories(codes, tuple(paths))

    def aligned(self, values: Any, argument: str) -> NDArray[Any]:
        """Return an array or Series, given in place of a column, with an entry for each row."""
        self.check_index(values, argument)
        array = np.asarray(values)
        if array.shape[:1] != (self.rows,):
            raise InputError(
                Phrasing(
                    f"{argument} must have {self.rows} values, one for each row, but has the shape "
                    f"{array.shape}.",
                    f"Several columns were given as the {argument}, which is one. Repeat the "
                    "statistic for each.",
                )
            )
        return array

    def check_index(self, values: Any, argument: str) -> None:
        """Refuse a pandas object that could be paired with the rows by label or by position."""
        index = _index_of(values)
        if index is None or self._index is None or len(index) != self.rows:
            return
        if not index.equals(self._index):
            raise InputError(
                f"The index of {argument} differs from the table's, so it is unclear which row "
                "each value belongs to. To pair them by index, pass values.reindex(table.index); "
                "to pair them by position, pass values.to_numpy()."
            )

    def _column(self, name: Any) -> Any:
        if isinstance(name, str) and name in self._fetched:
            return self._fetched[name]
        if not any(name == known for known in self.names):
            names = [str(known) for known in self.names]
            hint = did_you_mean(name, names) or f" Its columns are {listed(names, 30)}."
            raise InputError(f"The table has no column {name!r:.100}.{hint}")
        if isinstance(self._columns, dict):
            return self._columns[name]
        return self._fetched.setdefault(name, self._columns.get_column(name))


def _index_of(values: object) -> Any:
    if nw.dependencies.is_pandas_series(values) or nw.dependencies.is_pandas_dataframe(values):
        return values.index
    return None


def _factorise(column: Any) -> tuple[Codes, list[Any]]:
    if isinstance(column, np.ndarray):
        if column.dtype != object:
            distinct, codes = np.unique(column, return_inverse=True)
            return codes, _as_labels(distinct)
        seen: dict[Any, int] = {}
        return np.array([seen.setdefault(cell, len(seen)) for cell in column], int), list(seen)
    if column.implementation.is_pandas_like():
        native = column.to_native()
        if native.dtype.name == "category":
            return native.array.codes, native.array.categories.tolist()
        codes, distinct = native.factorize()
        return codes, _as_labels(distinct) if column.dtype == nw.Float32 else distinct.tolist()
    kind, present = column.dtype, ~column.is_null()
    if kind.is_float():
        present &= ~column.is_nan().fill_null(False)
    elif isinstance(kind, nw.Datetime):  # as fine as Python's own, which the labels become
        column = column.cast(nw.Datetime("us", kind.time_zone))
    elif kind in (nw.Categorical, nw.Enum):
        column = column.cast(nw.String)
    labels = column.filter(present).unique(maintain_order=True).to_list()
    if isinstance(kind, nw.Enum):
        labels = list(kind.categories)
    if not labels:
        return np.full(len(column), -1), []
    coded = column.filter(present).replace_strict(
        labels, list(range(len(labels))), return_dtype=nw.Int32
    )
    codes = np.full(len(column), -1, dtype=np.int32)
    codes[present.to_numpy()] = coded.to_numpy()
    return codes, _as_labels(np.array(labels, np.float32)) if kind == nw.Float32 else labels


def _as_labels(distinct: Any) -> list[Any]:
    values = np.asarray(distinct)
    if values.dtype == np.float32:  # 0.1, and not 0.10000000149
        return [float(value if value.is_integer() else str(value)) for value in values]
    labels: list[Any] = (values.astype("M8[us]") if values.dtype.kind == "M" else values).tolist()
    return labels


def is_dask(table: object) -> bool:
    """Say whether this is a Dask DataFrame, or a sample of one, without importing Dask."""
    module = sys.modules.get("dask.dataframe")
    frame = table.dask_frame if hasattr(type(table), "dask_frame") else table  # type: ignore[attr-defined]
    return module is not None and isinstance(frame, module.DataFrame)


def as_table(table: object) -> Table:
    """Wrap a pandas, polars or pyarrow table, or a mapping from names to columns.

    Later edits of the table do not reach the snapshot. Where the library copies on write, the
    two share memory until then.
    """
    if isinstance(table, Table):
        return table
    if isinstance(table, Mapping):
        return _from_mapping(table)
    if is_dask(table):
        raise InputError(
            "This needs a table in memory, and wdro never collects a Dask DataFrame. Only `weigh` "
            "and `survey` run on one. If the table fits, pass table.compute()."
        )
    if nw.dependencies.is_pandas_dataframe(table):
        copies_on_write = int(nw.dependencies.get_pandas().__version__.split(".")[0]) >= 3
        table = table.copy(deep=not copies_on_write)
    try:
        frame = nw.from_native(table, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The table's columns need distinct names. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise InputError(
            f"This needs a table in memory, not a lazy {type(table).__name__}. "
            "Collect it first, if it fits."
        )
    if not isinstance(frame, nw.DataFrame):
        raise InputError(
            "The table must be a pandas, polars or pyarrow table, or a mapping from names to "
            f"columns, not a {type(table).__name__}."
        )
    return Table(
        frame if frame.implementation.is_pandas() else frame.clone(), len(frame), _index_of(table)
    )


def _from_mapping(table: Mapping[Any, Any]) -> Table:
    columns = {name: _own_column(name, values) for name, values in table.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns differ in length: {lengths}.")
    index = next((found for found in map(_index_of, table.values()) if found is not None), None)
    wrapped = Table(columns, max(lengths.values(), default=0), index)
    for name, values in table.items():
        wrapped.check_index(values, f"the column {name!r}")
    return wrapped


def _own_column(name: Hashable, values: Any) -> Any:
    """Copy a column. A Series stays one: in an array, a missing value makes floats of integers."""
    if nw.dependencies.is_pandas_series(values):
        values = values.copy()
    if isinstance(series := nw.from_native(values, series_only=True, pass_through=True), nw.Series):
        return series.alias("values")
    column = np.array(values, dtype=None if hasattr(values, "dtype") else object)
    if column.ndim != 1:
        raise InputError(f"The column {name!r} must be a flat list of values.")
    if column.dtype == object and set(map(type, column)) <= {int, float, np.float64}:
        numbers = np.array(column.tolist())
        rounded = numbers.dtype.kind == "f" and any(
            type(cell) is int for cell in column[np.abs(numbers) >= _EXACT_WHOLE]
        )
        return column if rounded else numbers
    return column
