"""The balance of any shared column, whether or not it was a target."""

from collections.abc import Collection
from typing import Any

from wdro_core.errors import InputError
from wdro_core.inference import WeightedSample
from wdro_core.tables import Columns
from wdro_core.weighting._display import BalanceTable
from wdro_core.weighting._shared._columns import nothing_shared, shared_covariates
from wdro_core.weighting._shared._covariate import Side


def compared(
    result: WeightedSample,
    columns: Columns | None,
    population: object,
    own: Side | None,
    targets: Collection[Any],
) -> BalanceTable:
    """Compare a sample, before and after its last step, with a population, or else its `own`."""
    theirs = own if population is None else Side.of_population(population)
    if theirs is None:
        raise InputError("Give the `population` to compare with: a table, or a `survey` of it.")
    before = result.steps[-2].weights if len(result.steps) > 1 else result.design_weights
    ours = Side(result.table, before)
    covariates, left_out = shared_covariates(ours, theirs, columns)
    if not covariates:
        raise nothing_shared(ours, theirs, left_out)
    return BalanceTable(
        row
        for each in covariates
        for row in each.balance(before, result.weights, theirs.weights, each.name in targets)
    )
