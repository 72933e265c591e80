"""Toplines and banner crosstabs for many questions at once."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from wdro_core.errors import InputError
from wdro_core.inference import EstimateOptions, Replicates, WeightedSample
from wdro_core.inference.batch import GroupMeans, group_means
from wdro_core.numerics import Vector, as_count
from wdro_core.tables import Columns
from wdro_core.tabulation._answers import read_filter
from wdro_core.tabulation._banner import read_banner
from wdro_core.tabulation._questions import Asked, read_questions
from wdro_core.tabulation._results import Crosstab, TableRules, Tabulation
from wdro_core.tabulation._splits import Splits
from wdro_core.tabulation._withholding import MIN_ROWS, Mask, Withhold, Withholding


def tabulate(
    sample: WeightedSample | Replicates,
    questions: Sequence[str | Mapping[str, Any]] | None = None,
    banner: Sequence[str | Mapping[str, Any]] | None = None,
    *,
    where: Any = None,
    title: str | None = None,
    confidence: float = 0.95,
    min_rows: int = MIN_ROWS,
    withhold: Withhold = "cells",
    min_base: int = 30,
    correction: Literal["none", "holm"] = "none",
    variance: Literal["adjusted", "classic"] = "adjusted",
    cluster: Columns | None = None,
    strata: Columns | None = None,
    fpc: str | float | None = None,
) -> Tabulation:
    """Tabulate questions, in total and by a banner, with margins of error and significance letters.

    Args:
        sample: What `survey` or a weighting step returned, or its replicates.
        questions: Each is a column's name, a pattern such as "q*", or a mapping with "column",
            "flags" (a set of yes-or-no columns) or "mentions" (first, second and later ones). By
            default, every column that has value labels, or from 2 to 12 levels.
        banner: The variables to break each question down by: names, or mappings with "column" or
            "cross".
        where: The rows to tabulate, as in any estimate.
        title: The heading of the tables.
        confidence: The level of the margins of error and of the tests.
        min_rows: A figure that rests on fewer rows is withheld, with any that would give it away.
            0 shows all.
        withhold: With "cells", a share rests on the rows that it counts, on the others, and on its
            base. With "bases", it rests on its base alone.
        min_base: A column with a smaller effective base is marked, and is not tested.
        correction: "holm" allows for all the pairs that are tested in one line of one variable.
        variance: As in any estimate.
        cluster: As in `survey`, for a sample whose design has not been stated.
        strata: Likewise.
        fpc: Likewise.
    """
    if not isinstance(sample, WeightedSample | Replicates):
        raise InputError(
            f"Tables need a sample in memory, from `survey` or `weigh`, not a "
            f"{type(sample).__name__}. For a data frame, pass survey(table, weight)."
        )
    if correction not in ("none", "holm"):
        raise InputError(f'correction must be "none" or "holm", not {correction!r:.60}.')
    table, weights = sample.table, sample.full_weights
    chosen, filtered = read_filter(table, weights, where)
    rule = Withholding(min_rows, withhold)
    rules = TableRules(confidence, rule, as_count("min_base", min_base), correction, filtered)
    columns, variables = read_banner(table, banner, chosen)
    asked = read_questions(table, weights, questions, chosen, rule)
    options = EstimateOptions(variance=variance, cluster=cluster, strata=strata, fpc=fpc)
    options["confidence"] = confidence
    found = group_means(sample, [each.measures for each in asked], variables, options)
    splits = Splits.of(variables)
    tables = [
        _crosstab(each, means, tuple(columns), splits, rules)
        for each, means in zip(asked, found, strict=True)
    ]
    return Tabulation(str(title or "Tables"), tables, rules)


def _crosstab(
    asked: Asked, means: Sequence[GroupMeans], columns: Any, splits: Splits, rules: TableRules
) -> Crosstab:
    def across(name: str) -> Vector:
        return np.hstack([getattr(each, name) for each in means])

    rows, counts, effective = across("rows"), across("counts"), across("effective_sizes")
    whole, hidden = _hidden(asked, counts, rows, splits, rules.withholding)
    tested = ~hidden & (effective.round() >= rules.min_base)
    letters = np.full(hidden.shape, "", dtype=object)
    tests = []
    for own, each in zip(splits.variables[1:], means[1:], strict=True):
        shown = ~hidden[:, own]
        tests.append(each.tests())
        tests[-1][:, ~(shown[:, :, None] & shown[:, None, :])] = np.nan
        higher = _higher(each.values, tests[-1][-1], tested[:, own], rules)
        for line, column in np.argwhere(higher.any(axis=2)).tolist():
            beaten = own[higher[line, column]]
            letters[line, own[column]] = " ".join(columns[at].letter for at in beaten)
    lower, upper = np.concatenate([each.intervals() for each in means], axis=-1)
    is_mean = np.array([[stub.kind == "mean"] for stub in asked.stubs])
    figures = {name: across(name) for name in ("values", "se", "margins")}
    figures |= {"lower": lower, "upper": upper, "counts": np.where(is_mean, np.nan, counts)}
    bases = {"rows": rows, "effective_rows": effective, "weighted_rows": across("sizes")}
    return Crosstab(
        asked.name,
        asked.title,
        asked.base,
        tuple(asked.stubs),
        columns,
        **{name: np.where(hidden, np.nan, each) for name, each in figures.items()},
        **{name: np.where(whole, np.nan, each[0]) for name, each in bases.items()},
        letters=letters,
        withheld=hidden,
        small=~whole & (rows[0] > 0) & (effective[0].round() < rules.min_base),
        notes=tuple(asked.notes),
        tests=tuple(tests),
    )


def _hidden(
    asked: Asked, counts: Vector, rows: Vector, splits: Splits, rule: Withholding
) -> tuple[Mask, Mask]:
    """Return the columns that are withheld whole, and stubs × columns of all that is withheld."""

    def by_row(line: int) -> Vector:
        return asked.measures.column(line) if splits.families else np.zeros(0)

    whole = rule.columns(rows[0], splits, ~np.isnan(by_row(0)))
    if asked.scores is not None:
        hidden = rule.cells(counts[: len(asked.scores)], asked.scores, splits, whole, asked.codes)
        if (rows[-1] != rows[0]).any():  # a mean of only some levels has a base of its own
            hidden[-1] |= rule.columns(rows[-1], splits, ~np.isnan(by_row(-1)))
    else:
        hidden = np.tile(whole, (len(rows), 1))
        for line in np.flatnonzero(asked.measures.is_share).tolist():
            both = np.array([rows[line] - counts[line], counts[line]])
            codes = np.nan_to_num(by_row(line), nan=-1).astype(np.intp)
            hidden[line] = rule.cells(both, np.array([[0.0], [1]]), splits, whole, codes)[0]
        for net, members in asked.members.items():
            hidden[net] |= hidden[members].any(axis=0)
    return whole, hidden & (rows[0] > 0)


def _higher(values: Vector, p_values: Vector, tested: Mask, rules: TableRules) -> Mask:
    """Return stubs × columns × columns: whether the first is significantly above the second."""
    pairs = tested[:, :, None] & tested[:, None, :] & ~np.isnan(p_values)
    pairs &= ~np.eye(values.shape[1], dtype=bool)
    limits = np.full(len(values), 1 - rules.confidence)
    if rules.correction == "holm":
        upper = np.triu(pairs)
        limits = np.array([_holm(*each) for each in zip(p_values, upper, limits, strict=True)])
    above = values[:, :, None] > values[:, None, :]
    return np.asarray(pairs & above & (p_values < limits[:, None, None]))


def _holm(p_values: Vector, pairs: Mask, level: float) -> float:
    """Return the limit at which Holm's steps stop: every p-value below it is significant."""
    ordered = np.sort(p_values[pairs])
    limits = level / np.arange(len(ordered), 0, -1)
    failed = np.flatnonzero(ordered >= limits)
    return float(limits[failed[0]]) if len(failed) else level
