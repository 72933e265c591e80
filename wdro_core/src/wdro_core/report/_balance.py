"""A weighing's or a selection's balance, written out without the levels that are too small."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdro_core.report import _wording as wording
from wdro_core.tabulation import WITHHELD, Withholding

_OF_LEVELS = ("shares", "totals", "quantiles")
_NO_SHARE = 1e-12  # what rounding leaves of a share of 0
_MET = {"rel_tol": 1e-6, "abs_tol": 1e-9}  # finer than the page prints, coarser than a solver stops
_SOFT_TERMS = ("shape", "interaction")  # those of `like`, which are never meant to be met


def written_balance(result: Any, rule: Withholding, others: Sequence[Any] = ()) -> dict[str, Any]:
    """Return the `margins`, the rows that may be `plotted`, and whether any is `withheld`."""
    listed = {(row.group, row.column, row.level) for row in result.balance}
    more = [row for row in others if (row.group, row.column, row.level) not in listed]
    balance, margins = [*result.balance, *more], []
    plotted: list[Any] = []
    for (group, column, _), grouped in itertools.groupby(
        balance, lambda row: (row.group, row.column, row.kind)
    ):
        rows = list(grouped)
        hidden = _hidden(rows, result, rule)
        plotted += itertools.compress(rows, ~hidden)
        whole = sum(row.target for row in rows)
        margins.append(
            {
                "name": wording.label(column) + f" in {wording.label(group)}" * (group is not None),
                "lines": [_line(row, whole, gone) for row, gone in zip(rows, hidden, strict=True)],
                "has_levels": rows[0].level is not None,
                "is_target": rows[0].is_target,
            }
        )
    count = len(balance)
    return {
        "margins": margins,
        "plotted": plotted,
        "count": count,
        "withheld": len(plotted) < count,
    }


def met(balance: Sequence[Any]) -> tuple[int, int]:
    """Count the targets that are met exactly, and all of them."""
    rows = [row for row in balance if row.is_target and row.kind not in _SOFT_TERMS]
    hits = (math.isclose(row.after, row.target, **_MET) for row in rows)
    return sum(hits), len(rows)


def _hidden(rows: Sequence[Any], result: Any, rule: Withholding) -> Any:
    counts = np.array([np.nan if row.rows is None else row.rows for row in rows], dtype=float)
    if rows[0].kind in _OF_LEVELS and np.isnan(counts).any():
        counts = _implied_counts(rows, result)
    hidden = _few(rows, counts, "before", rule)
    if rows[0].other_rows is not None:
        hidden |= _few(rows, np.array([row.other_rows for row in rows], float), "target", rule)
    return hidden


def _few(rows: Sequence[Any], counts: Any, figure: str, rule: Withholding) -> Any:
    if rows[0].kind in _OF_LEVELS:
        few = np.full(len(rows), rule.is_few(counts.sum()))
        return rule.parts(counts) if rule.scope == "cells" else few
    few = rule.is_few(counts)
    for at, row in enumerate(rows if rule.scope == "cells" else ()):
        if _is_of_flags(row):
            rarer = min(share := getattr(row, figure), 1 - share)
            few[at] |= rarer > _NO_SHARE and rule.is_few(np.maximum(np.rint(rarer * counts[at]), 1))
    return few


def _is_of_flags(row: Any) -> bool:
    """A mean of 0 and 1 is a share, and its standard deviation shows it."""
    shares = (row.before, row.target)
    return row.kind == "mean" and any(math.isclose(row.sd**2, x * (1 - x)) for x in shares)


def _implied_counts(rows: Sequence[Any], result: Any) -> Any:
    """Where the rows were not counted, as on Dask, take their share before the weighing."""
    if not hasattr(result, "design_effect"):
        return np.zeros(len(rows))
    kind, column = rows[0].kind, rows[0].column
    whole = sum(row.before for row in result.balance if (row.kind, row.column) == (kind, column))
    each = result.effective_sample_size * result.design_effect / (whole or 1)
    return np.array([row.before and max(round(row.before * each), 1) for row in rows], dtype=float)


def _line(row: Any, whole: float, hidden: bool) -> tuple[str, list[str]]:
    figures = (row.before, row.target, row.after)
    if row.kind in ("shares", "quantiles"):
        cells = [wording.percent(figure / whole) for figure in figures]
    else:
        like = (
            whole if row.kind == "totals" else abs(row.target) if hidden else max(map(abs, figures))
        )
        cells = [wording.number(figure, like) for figure in figures]
    cells += map(_standardised, (row.std_before, row.std_after))
    if hidden:  # a population's target is no respondent's figure, but the other group's is
        cells = [WITHHELD, cells[1] if row.other_rows is None else WITHHELD, *[WITHHELD] * 3]
    return row.kind if row.level is None else wording.label(row.level), cells


def _standardised(difference: float) -> str:
    if not math.isfinite(difference):
        return "–"
    return f"{difference:+.2f}".replace("-", "−") if round(difference, 2) else "0.00"
