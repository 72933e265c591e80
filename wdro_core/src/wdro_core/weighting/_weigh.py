"""Weighs a table to its targets."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from wdro_core.convex import OPEN
from wdro_core.display import level_text
from wdro_core.errors import InputError, WdroError
from wdro_core.extras import needs_extra
from wdro_core.numerics import Codes, Vector, as_positive
from wdro_core.phrases import listed
from wdro_core.tables import Columns, Table, is_dask
from wdro_core.targets import parse_targets
from wdro_core.weighting._advice import Trial, infeasible
from wdro_core.weighting._conflicts import Conflict
from wdro_core.weighting._diagnostics import Spread
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._estimation._start import starting_sample
from wdro_core.weighting._estimation._step import CalibrationStep
from wdro_core.weighting._fit import Fit, Options, fit_rows
from wdro_core.weighting._groups import Population, populations_of
from wdro_core.weighting._like._weigh_like import LikeRequest, weigh_like
from wdro_core.weighting._local import LocalRows
from wdro_core.weighting._result import Weighting, in_group
from wdro_core.weighting._sample import Sample
from wdro_core.weighting._solver._bounds import Bounds, read_bounds
from wdro_core.weighting._solver._dual import Progress


def weigh(
    table: object,
    targets: Sequence[Mapping[str, Any]] | Mapping[Any, Sequence[Mapping[str, Any]]] | None = None,
    base_weight: object = None,
    regularizer: object = "kl",
    lam: float = 1.0,
    population_size: float | Mapping[Any, float] | None = None,
    ratio_bounds: Sequence[float | None] | None = None,
    weight_bounds: Sequence[float | None] | None = None,
    allow_negative: bool = False,
    same_within: Columns | None = None,
    by: Columns | None = None,
    *,
    like: object = None,
    like_counts: object = None,
    columns: Sequence[Any] | None = None,
    exclude: Columns | None = None,
    method: Literal["auto", "dual", "admm"] = "auto",
    on_infeasible: Literal["raise", "nearest"] = "raise",
    progress: Progress | None = None,
) -> Any:
    """Find the row weights closest to the base weights that meet the targets.

    Args:
        table: A pandas, polars or pyarrow table, a mapping from names to columns, or a Dask
            DataFrame. It is never changed. A sample, from `survey` or an earlier step, brings its
            weights as the base weights, and keeps its design and its steps.
        targets: A list of mappings, each with a "column" and one of "shares", "totals", "mean",
            "total" and "quantiles", and optionally "se", "loss" and "missing". Under `by`, it may
            be a mapping from each group to its list.
        base_weight: The design weights: a column's name, or an array. Rows with 0 keep 0.
        regularizer: The distance from the base weights: "kl" (raking), "chi-square" (linear),
            "logit", or any other regularizer.
        lam: The weight of that distance against soft targets. Hard targets do not depend on it.
        population_size: The sum of the weights. By default it is what the "totals" sum to, or
            else the sum of the base weights, or else the number of rows. Under `by`, a mapping
            gives each group's size, and a number is divided in proportion to the base weights.
        ratio_bounds: (lower, upper) on weight / base weight. Either may be None.
        weight_bounds: (lower, upper) on the weight itself. Either may be None.
        allow_negative: Whether weights may be negative, if the regularizer allows it too.
        same_within: A column, such as a household, whose rows share one weight.
        by: A column, or a list of them. Each of its groups is weighed to its own targets.
        like: A table of the population, or a weighted sample of it from `survey`. The targets are
            then chosen from the columns that both have, and any `targets` are added to them.
        like_counts: With a table as `like`, the column that says how many each row stands for.
        columns: With `like`, the columns to use, written as for `targets_from`.
        exclude: With `like`, shared columns to leave out, such as outcomes.
        method: "auto" uses the dual method if the regularizer's hooks allow it, and else ADMM.
        on_infeasible: "nearest" meets the nearest reachable targets, if the given ones cannot
            be met, and records the changes in the result.
        progress: Called after each iteration, with its number and its residual.

    Returns:
        A `Weighting`, or a `DaskWeighting` for a Dask DataFrame.

    Raises:
        InputError: The table, a target or an argument cannot be used.
        InfeasibleError: No weights meet the targets and bounds. It has `conflict` (the names of
            a minimal set of targets), `nearest` (targets that can be met), and `ratio_bounds`
            and `weight_bounds` (bounds that work, or None). Under `by`, those fixes hold for
            every group.
        ConvergenceError: The solver stopped short of its tolerance.
    """
    if on_infeasible not in ("raise", "nearest"):
        raise InputError(f'on_infeasible must be "raise" or "nearest", not {on_infeasible!r:.60}.')
    if not isinstance(allow_negative, bool | np.bool_):
        raise InputError(f"allow_negative must be True or False, not {allow_negative!r:.60}.")
    bounds = Bounds(
        read_bounds("ratio_bounds", ratio_bounds, allow_negative),
        read_bounds("weight_bounds", weight_bounds, allow_negative),
        floor=-math.inf if allow_negative else 0.0,
    )
    lam = as_positive("lam", lam)
    options = Options(regularizer, lam, bounds, method, on_infeasible == "nearest", progress)
    if like is not None:
        calibrate = partial(_weigh_table, same_within=same_within, by=by, options=options)
        request = LikeRequest(
            like, like_counts, columns, exclude, targets, population_size, same_within, by, lam
        )
        return weigh_like(table, base_weight, request, calibrate)
    if any(each is not None for each in (like_counts, columns, exclude)):
        raise InputError("like_counts, columns and exclude go with `like`. Give that too.")
    if targets is None:
        raise InputError("Give `targets`, or a table of the population as `like`.")
    if not is_dask(table):
        return _weigh_table(table, targets, base_weight, population_size, same_within, by, options)
    with needs_extra("dask", "Weighing a Dask DataFrame"):
        from wdro_core.weighting._dask import weigh_partitions
    return weigh_partitions(table, targets, base_weight, population_size, same_within, by, options)


def _weigh_table(
    given: object,
    targets: object,
    base_weight: object,
    population_size: object,
    same_within: Columns | None,
    by: Columns | None,
    options: Options,
) -> Weighting:
    start, base = starting_sample(given, base_weight)
    table = start.table
    units = None if same_within is None else table.groups(same_within).codes
    populations = [Population(None, None, targets, population_size)]
    if by is not None:
        populations = populations_of(table, by, targets, population_size, base)
    notes = [] if units is None else _check_units(table, units, same_within, by, base)
    if empty := [level_text(each.group) for each in populations if each.is_empty]:
        notes.append(f"The population of {listed(empty)} is 0, so the rows there get no weight.")
    fits, calibrations, trials, spread = [], [], [], Spread()
    weights = np.zeros(table.rows)
    for population in (each for each in populations if not each.is_empty):
        try:
            parsed = parse_targets(population.specs)
            sample = Sample.read(table, parsed, base, units, population.positions)
            rows = LocalRows(sample, options.bounds.weight != OPEN)
            fit = fit_rows(rows, population.size, options)
        except WdroError as error:
            if by is not None:
                error.args = (in_group(population.group) + str(error),)
                vars(error)["group"] = population.group
            raise
        refit = partial(_fit_sample, sample, population.size)
        conflict = fit if isinstance(fit, Conflict) else None
        trials.append(Trial(population.group, population.specs, refit, conflict))
        if isinstance(fit, Conflict):
            continue
        own, own_spread = rows.weights(fit)
        if sample.positions is None:
            weights = own
        else:
            weights[sample.positions] = own
        spread += own_spread
        fits.append((population.group, fit))
        split = by is not None and not isinstance(population_size, Mapping | None)
        split = split and not any(target.implies_size for target in parsed)
        calibrations.append(Calibration(sample, fit, split, population.size is not None))
    if len(fits) < len(trials):
        grouped = None if by is None else {each.group: each.specs for each in populations}
        raise infeasible(trials, options, grouped)
    names = dict.fromkeys(demand.goal.target.name for _, fit in fits for demand in fit.demands)
    description = f"calibration to {listed(list(names))}"
    groups = [group for group, _ in fits]
    step = CalibrationStep(
        description, start.weights, weights, calibrations, same_within, groups=groups
    )
    return Weighting(fits, spread, notes, start, step)


def _fit_sample(sample: Sample, size: object, options: Options) -> Fit | Conflict:
    return fit_rows(LocalRows(sample, options.bounds.weight != OPEN), size, options)


def _check_units(
    table: Table, units: Codes, same_within: Columns, by: Columns | None, base: Vector | None
) -> list[str]:
    """Refuse a unit that spans groups, and note those whose base weights differ."""

    def differing(values: Any, rows: Any = slice(None)) -> Codes:
        some = np.empty(units.max() + 1, values.dtype)
        some[units[rows]] = values[rows]
        return np.unique(units[rows][values[rows] != some[units[rows]]])

    if by is not None and len(split := differing(table.groups(by).codes)):
        label = table.groups(same_within).labels[split[0]]
        raise InputError(
            f"The rows with {same_within} {level_text(label)} are to share one weight, but lie in "
            f"different groups of {by}. Give same_within both columns, or drop `by`."
        )
    if base is None or not len(mixed := differing(base, base > 0)):
        return []
    return [
        f"Base weights differ within {len(mixed):,} groups of {same_within}. Each of those "
        "started from the mean of its own."
    ]
