"""Merges the cells of a target that have too few rows with their neighbours."""

import heapq
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import attrs
import numpy as np

from wdro_core.display import level_text
from wdro_core.numerics import Codes
from wdro_core.phrases import listed
from wdro_core.tables import Categories, read_band
from wdro_core.targets._encoding import Encoded
from wdro_core.targets._target import Target

_MOST_NAMED = 4  # a label of more members than this names only its first and its last


@attrs.frozen
class CollapsedCell:
    """Levels of a target that were weighed as one.

    Attributes:
        column: The column, or "a × b" for an interaction.
        level: Their joint name in the balance.
        members: The levels, which are tuples for an interaction.
        rows: The number of rows in each.
        group: The group under `by`, or None.
    """

    column: str
    level: Any
    members: tuple[Any, ...]
    rows: tuple[int, ...]
    group: Any = None


def _level_counts(encoded: Encoded) -> Codes:
    """Count the rows in each level of each target that is to be collapsed, in one array."""
    return np.concatenate(
        [encoded.counts(at) for at, t in enumerate(encoded.targets) if t.collapse]
    )


def collapsed(
    targets: Sequence[Target], total: Callable[..., Any], group: Any = None
) -> tuple[tuple[Target, ...], list[CollapsedCell]]:
    """Return the targets with their small cells merged, and what was.

    `total` is as for `find_families`, and is called only if some target is to be collapsed.
    """
    if not any(target.collapse for target in targets):
        return tuple(targets), []
    found, cells, counts = [], [], total(_level_counts)
    for target in targets:
        own, counts = np.split(counts, [len(target.levels) * bool(target.collapse)])
        pools = _pools(target, own.tolist()) if target.collapse else []
        if all(len(pool) == 1 for pool in pools):
            found.append(target)
            continue
        homes, levels = np.empty(len(own), dtype=np.intp), []
        for home, pool in enumerate(sorted(pools, key=min)):
            homes[pool], members = home, tuple(target.levels[at] for at in pool)
            levels.append(_joint_name(members))
            if len(pool) > 1:
                rows = tuple(own[pool].tolist())
                cells.append(CollapsedCell(target.name, levels[-1], members, rows, group))
        found.append(attrs.evolve(target.pooled(homes, levels), uncollapsed=(target, homes)))
    return tuple(found), cells


def describe_collapsed(cells: Sequence[CollapsedCell]) -> list[str]:
    """Return a sentence for each target that had cells merged."""
    sentences = []
    for (column, group), own in groupby(cells, lambda cell: (cell.column, cell.group)):
        merged = [f"{level_text(cell.level)} ({sum(cell.rows):,} rows)" for cell in own]
        where = "" if group is None else f" in the group {level_text(group)}"
        sentences.append(f"Small cells of {column}{where} were collapsed into {listed(merged)}.")
    return sentences


def _joint_name(members: Sequence[Any]) -> Any:
    if isinstance(members[0], tuple):
        return tuple(_joint_name(list(dict.fromkeys(part))) for part in zip(*members, strict=True))
    names = [level_text(member) for member in members]
    names = names if len(names) <= _MOST_NAMED else [names[0], "…", names[-1]]
    return members[0] if len(members) == 1 else " + ".join(names)


def _pools(target: Target, counts: list[int]) -> list[list[int]]:
    """Merge along one column, a banded one or else the last, and then across the others."""
    cells = np.arange(len(target.levels))
    parts = target.parts() if len(target.columns) > 1 else [Categories(cells, target.levels)]
    ranked = [_ranked(part) for part in parts]
    along = max(range(len(parts)), key=lambda at: (ranked[at][1], at))
    keys = [ranks for at, (ranks, _) in enumerate(ranked) if at != along] + [ranked[along][0]]
    # A cell that the population lacks takes no part: its rows, if any, are to get no weight.
    order = [cell for cell in np.lexsort(keys[::-1]).tolist() if target.given[cell] > 0]
    lines = groupby(order, lambda cell: [key[cell] for key in keys[:-1]])
    pools = [
        pool for _, line in lines for pool in _merged([[c] for c in line], counts, target.collapse)
    ]
    return _merged(pools, counts, target.collapse) + [[c] for c in cells[target.given == 0]]


def _ranked(part: Categories) -> tuple[Codes, bool]:
    """Rank each cell's label, bands by value and others as listed. Also say if they are bands."""
    bands = [read_band(label) for label in part.labels]
    if not any(band and band.is_range for band in bands):
        return part.codes, False
    order = np.argsort([band.low if band else np.inf for band in bands], kind="stable")
    return np.argsort(order)[part.codes], True


def _merged(pools: list[list[int]], counts: Sequence[int], fewest: int) -> list[list[int]]:
    """Join the smallest pool to its smaller neighbour, until none is small or only one is left."""
    end = len(pools)
    rows = {at: sum(counts[cell] for cell in pool) for at, pool in enumerate(pools)}
    before, after = list(range(-1, end)), list(range(1, end + 1))
    small = sorted((count, at) for at, count in rows.items() if count < fewest)
    while small and len(rows) > 1:
        count, at = heapq.heappop(small)
        if rows.get(at) != count:
            continue  # it has been merged since
        other = min(
            (each for each in (before[at], after[at]) if each in rows), key=rows.__getitem__
        )
        first, second = sorted((at, other))
        rows[first] += rows.pop(second)
        after[first], before[after[second]] = after[second], first
        if rows[first] < fewest:
            heapq.heappush(small, (rows[first], first))
    return [[cell for pool in pools[at : after[at]] for cell in pool] for at in rows]
