"""Targets that count households, or other units, in a table with a row for each person.

A household's rows share one weight, so any one of them can stand for it. The others lack values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdro_core.display import level_text
from wdro_core.errors import InputError
from wdro_core.numerics import Codes
from wdro_core.phrases import listed
from wdro_core.tables import Columns, Table
from wdro_core.targets._target import Target


def once_per_unit(
    table: Table, target: Target, column: NDArray[Any], rows: Codes | None
) -> NDArray[Any]:
    """Leave each unit's value in its first row. Any of its rows may hold it, if they agree."""
    groups = table.groups(target.per)
    used, first, units = np.unique(
        groups.codes if rows is None else groups.codes[rows], return_index=True, return_inverse=True
    )
    blank = len(target.levels) or np.nan
    known = column != blank if target.levels else ~np.isnan(column)
    values = np.full(len(used), blank, dtype=column.dtype)
    values[units[known]] = column[known]
    if (differs := known & (column != values[units])).any():
        label = level_text(groups.labels[used[units[differs.argmax()]]])
        raise InputError(
            f"The target on {target.name} needs one value for each {level_text(target.per)}, but "
            f'the rows of {label} differ. To count rows, leave out "per".'
        )
    lacking = np.bincount(units[known], minlength=len(used)) == 0
    if target.missing == "zero" and not target.levels:
        values[lacking] = 0
    elif lacking.any() and not target.ignores_missing and target.missing != "zero":
        raise InputError(
            f"{target.name} has no value for {lacking.sum():,} of its units, so the meaning of its "
            f"{target.kind} is unclear. Give {'shares' if target.levels else 'a mean'}, which lets "
            'those with a value stand for the rest, or add "missing": "zero".'
        )
    once = np.full(len(column), blank, dtype=column.dtype)
    once[first] = values
    return once


def shared_unit(
    targets: Sequence[Target], same_within: Columns | None, population_size: object
) -> Columns | None:
    """Return the column whose rows share a weight, and check that the targets per unit can hold."""
    own = [target for target in targets if target.per is not None]
    if not own:
        return same_within
    units = [target.per for target in own] + ([] if same_within is None else [same_within])
    names = {tuple(each) if isinstance(each, list | tuple) else (each,) for each in units}
    if len(names) > 1:
        raise InputError(
            'Every "per", and `same_within` if it is given, must name the same units, but they '
            f"name {listed(sorted(map(level_text, names)))}."
        )
    unit = level_text(own[0].per)
    if population_size is None and not any(target.implies_size for target in targets):
        raise InputError(
            f"The targets per {unit} do not say how many people, or whatever the rows are, the "
            'population has. Give `population_size`, or some "totals" without "per".'
        )
    relative = [target for target in own if target.ignores_missing]
    if relative and not any(target.counts_units for target in own):
        raise InputError(
            f"The target on {relative[0].name} needs the population's number of those units. Give "
            f'one of the targets per {unit} as "totals".'
        )
    per: Columns = own[0].per
    return per
