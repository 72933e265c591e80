"""A weighing's or a selection's balance, written out without the levels that are too small."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdro_core.report import _wording as wording
from wdro_core.tabulation import WITHHELD, Withholding

_OF_LEVELS = ("shares", "totals", "quantiles")


def written_balance(result: Any, rule: Withholding) -> dict[str, Any]:
    """Return the `margins`, the rows that may be `plotted`, and whether any is `withheld`."""
    margins = []
    plotted: list[Any] = []
    for (group, column, _), grouped in itertools.groupby(
        result.balance, lambda row: (row.group, row.column, row.kind)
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
    count = len(result.balance)
    return {
        "margins": margins,
        "plotted": plotted,
        "count": count,
        "withheld": len(plotted) < count,
    }


def met(balance: Sequence[Any]) -> tuple[int, int]:
    """Count the targets that are met exactly, and all of them."""
    rows = [row for row in balance if row.is_target]
    hits = (math.isclose(row.after, row.target, rel_tol=1e-6, abs_tol=1e-9) for row in rows)
    return sum(hits), len(rows)


def _hidden(rows: Sequence[Any], result: Any, rule: Withholding) -> Any:
    counts = np.array([np.nan if row.rows is None else row.rows for row in rows], dtype=float)
    if rows[0].kind not in _OF_LEVELS:
        return rule.is_few(counts)
    if np.isnan(counts).any():
        counts = _implied_counts(rows, result)
    few = np.full(len(rows), rule.is_few(counts.sum()))
    return rule.parts(counts) if rule.scope == "cells" else few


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
    if hidden:  # the target is the population's figure, and no respondent's
        cells = [WITHHELD, cells[1], *[WITHHELD] * 3]
    return row.kind if row.level is None else wording.label(row.level), cells


def _standardised(difference: float) -> str:
    if not math.isfinite(difference):
        return "–"
    return f"{difference:+.2f}".replace("-", "−") if round(difference, 2) else "0.00"
