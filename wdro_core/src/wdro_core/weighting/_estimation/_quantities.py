"""What is estimated: means, totals and proportions, each a weighted total or a ratio of two."""

from collections.abc import Hashable
from typing import Literal

import attrs
import numpy as np
from scipy import sparse

from wdro_core.errors import InputError
from wdro_core.numerics import Codes, Vector
from wdro_core.tables import Columns, Table, level_key

MAX_FIGURES = 100_000


@attrs.frozen(eq=False)
class Quantity:
    """Some figures, each about one group of rows.

    Attributes:
        labels: One for each figure, or None when a single figure was asked for.
        numerators: Rows × figures.
        members: Rows × groups: 1 where the row has a value and belongs to the group.
        group_of_figure: The column of `members` behind each figure.
        missing: The rows of each group that have a weight and no value.
    """

    kind: Literal["mean", "total", "proportion"]
    column: str
    labels: list[Hashable] | None
    numerators: sparse.csr_array
    members: sparse.csr_array
    group_of_figure: Codes
    missing: Codes

    def denominators(self, weights: Vector) -> Vector:
        return np.asarray(self.members.T @ weights)[self.group_of_figure]

    def evaluate(self, weights: Vector) -> Vector:
        """Return the figures under a vector of weights, or under each column of a matrix."""
        totals = np.asarray(self.numerators.T @ weights)
        if self.kind == "total":
            return totals
        sizes = self.denominators(weights)
        return np.asarray(np.divide(totals, sizes, np.full_like(totals, np.nan), where=sizes != 0))

    def linearised(self, weights: Vector) -> tuple[sparse.csr_array, sparse.csc_array]:
        """Return Y and M such that, to first order, the figures vary as the totals of Y M do.

        Y holds the numerators and then, for proportions, the denominators.
        """
        figures = len(self.group_of_figure)
        if self.kind == "total":
            return self.numerators, sparse.eye_array(figures, format="csc")
        sizes = self.denominators(weights)
        inverse = np.divide(1, sizes, np.zeros(figures), where=sizes != 0)
        values = np.nan_to_num(self.evaluate(weights))
        if self.kind == "mean":  # centred here, so that a large offset costs no digits
            centred = self.numerators - self.members @ sparse.diags_array(values)
            return centred, sparse.diags_array(inverse, format="csc")
        below = sparse.csc_array(
            (-values * inverse, (self.group_of_figure, np.arange(figures))),
            shape=(self.members.shape[1], figures),
        )
        return (
            sparse.hstack([self.numerators, self.members], format="csr"),
            sparse.vstack([sparse.diags_array(inverse), below], format="csc"),
        )


def mean_of(table: Table, weights: Vector, column: str, by: Columns | None) -> Quantity:
    return _numeric("mean", table.numbers(column), table, weights, column, by)


def total_of(
    table: Table, weights: Vector, column: str, by: Columns | None, missing: str | None
) -> Quantity:
    if missing not in (None, "zero"):
        raise InputError(f'missing must be "zero" or None, not {missing!r}.')
    quantity = _numeric("total", table.numbers(column), table, weights, column, by)
    if missing is None and quantity.missing.any():
        raise InputError(
            f"{quantity.missing.sum()} rows have no value of {column!r}, so its total would be too "
            'low. Fill them in, or pass missing="zero" to count them as 0.'
        )
    return quantity


def proportion_of(
    table: Table, weights: Vector, column: str, level: object, by: Columns | None
) -> Quantity:
    categories = table.categories(column)
    codes, levels = categories.codes.astype(np.intp), categories.labels
    groups, labels = _groups(table, weights, by)
    members, missing = _members(column, codes >= 0, weights, groups, labels)
    if level is None:
        wanted = np.unique(codes[codes >= 0])
        names = [levels[code] for code in wanted]
        _check_count(len(missing) * len(names), f"every level of {column!r}")
        labels = [*names] if labels is None else [(g, name) for g in labels for name in names]
    else:
        keys = [level_key(label) for label in levels]
        if level_key(level) not in keys:
            shown = ", ".join(map(repr, levels[:10])) + (", …" if len(levels) > 10 else "")
            raise InputError(f"The column {column!r} has no level {level!r}. It has {shown}.")
        wanted = np.array([keys.index(level_key(level))])
    rows = np.flatnonzero(np.isin(codes, wanted) & (weights != 0))
    figures = groups[rows] * len(wanted) + np.searchsorted(wanted, codes[rows])
    group_of_figure = np.repeat(np.arange(len(missing)), len(wanted))
    numerators = sparse.csr_array(
        (np.ones(len(rows)), (rows, figures)), shape=(table.rows, len(group_of_figure))
    )
    return Quantity("proportion", column, labels, numerators, members, group_of_figure, missing)


def _numeric(
    kind: Literal["mean", "total"],
    values: Vector,
    table: Table,
    weights: Vector,
    column: str,
    by: Columns | None,
) -> Quantity:
    if (infinite := np.isinf(values) & (weights != 0)).any():
        raise InputError(f"The column {column!r} is infinite in row {infinite.argmax()}.")
    groups, labels = _groups(table, weights, by)
    members, missing = _members(column, ~np.isnan(values), weights, groups, labels)
    numerators = members.copy()
    numerators.data = values[np.diff(members.indptr) > 0]
    return Quantity(kind, column, labels, numerators, members, np.arange(len(missing)), missing)


def _groups(
    table: Table, weights: Vector, by: Columns | None
) -> tuple[Codes, list[Hashable] | None]:
    """Number the groups among the rows with a weight. A gap is a group of its own, called None."""
    groups = np.zeros(table.rows, dtype=np.intp)
    if by is None:
        return groups, None
    names = list(by) if isinstance(by, list | tuple) else [by]
    if not names:
        raise InputError("by must name at least one column.")
    rows = np.flatnonzero(weights)
    labels: list[tuple[Hashable, ...]] = [()]
    for name in names:
        categories = table.categories(name)
        levels = (*categories.labels, None)
        pairs = groups[rows] * len(levels) + categories.codes[rows].astype(np.intp) % len(levels)
        distinct, groups[rows] = np.unique(pairs, return_inverse=True)
        _check_count(len(distinct), f"by={by!r}")
        labels = [(*labels[pair // len(levels)], levels[pair % len(levels)]) for pair in distinct]
    return groups, [label if len(names) > 1 else label[0] for label in labels]


def _members(
    column: str,
    has_value: np.ndarray,
    weights: Vector,
    groups: Codes,
    labels: list[Hashable] | None,
) -> tuple[sparse.csr_array, Codes]:
    count = 1 if labels is None else len(labels)
    rows = np.flatnonzero(has_value & (weights != 0))
    if not len(rows):
        raise InputError(f"No row with a weight has a value of {column!r}.")
    members = sparse.csr_array((np.ones(len(rows)), (rows, groups[rows])), (len(groups), count))
    return members, np.bincount(groups[~has_value & (weights != 0)], minlength=count)


def _check_count(figures: int, cause: str) -> None:
    if figures > MAX_FIGURES:
        raise InputError(
            f"Estimating {cause} makes {figures:,} figures, and the limit is {MAX_FIGURES:,}. "
            "Use columns with fewer levels."
        )
