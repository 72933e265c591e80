"""Linearisation from sums over the partitions."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._leverage import Leverage, joint_regressors, leverage_centres
from wdro_core.inference._linearisation import Linearisation
from wdro_core.inference._readings import BothReadings
from wdro_core.inference._shift._imbalance import column_sums
from wdro_core.inference._steps import Step
from wdro_core.inference.partitioned._pieces import PartitionedStep, Piece, Recipe
from wdro_core.inference.partitioned._table import PartitionedTable
from wdro_core.numerics.gram import weighted_gram, whitening
from wdro_core.tables import Table


def _shared_sums(recipe: Recipe, table: Table) -> dict[str, Any]:
    """Return what all statistics need of a partition that went through a step."""
    piece, scale = Piece(recipe, table), recipe.scale
    assert piece.step is not None
    sums = {"step": piece.step.sums(piece.variation, classic=recipe.classic)}
    if recipe.design.has_clusters:
        sums["explained"] = piece.explained
    if recipe.classic:
        return sums
    columns, units = piece.regressors, piece.leverage_totals()
    start, end = recipe.base.weights(table) / scale.design_total, piece.weights / scale.total
    return sums | {
        "gram": weighted_gram(columns, piece.shares, columns),
        "leverage": units
        if recipe.design.has_clusters
        else leverage_centres(piece.squares, *units),
        "columns": column_sums(columns, start, end),
        "chance": piece.variation(start, sparse.hstack([columns, piece.ones], format="csr")),
        "gauged": tuple(weighted_gram(piece.gauges, end, each) for each in (columns, piece.ones)),
    }


@attrs.frozen(eq=False, slots=False)
class SummedLinearisation(Linearisation):
    """Its weights and steps have no rows. What they would be summed to is in `sums`."""

    recipe: Recipe
    sums: dict[str, Any]
    make_figures: Callable[..., Any]

    @classmethod
    def read(
        cls,
        table: PartitionedTable,
        recipe: Recipe,
        step: PartitionedStep | None,
        make_figures: Callable[..., Any],
    ) -> Self:
        design: Any = recipe.design
        sums: dict[str, Any] = {"gram": sparse.csr_array([[1.0]])}
        if step:
            sums = table.total(
                [recipe.names, design.names], partial(_shared_sums, recipe), recipe.checks
            )
        steps = [step.summed(sums["step"], design.covariance)] if step else []
        return cls(table, np.zeros(0), design, steps, recipe.classic, recipe, sums, make_figures)

    def figures(self, statistic: Any, confidence: float) -> Any:
        return self.make_figures(self, statistic, confidence)

    @cached_property
    def root(self) -> Any:
        return whitening(self.sums["gram"] + joint_regressors(self.derivatives)[1])

    @cached_property
    def leverage(self) -> Leverage | None:
        """That of the clusters. Rows find their own, on the workers."""
        design = self.recipe.design
        if not (self.recipe.corrects and design.has_clusters):
            return None
        totals, shares = self.sums["leverage"]
        centres = leverage_centres(design.squares, totals, shares)
        return Leverage.of_units(design.squares, totals, shares, self.root, centres, design.parts)

    @cached_property
    def explained(self) -> sparse.csr_array:
        return self.sums.get("explained", sparse.csr_array((len(self.design.squares.factors), 0)))


@attrs.frozen(eq=False, slots=False)
class SummedReadings(BothReadings):
    """Both readings have the same sums."""

    method: SummedLinearisation

    def _linearised(self, steps: Sequence[Step]) -> Linearisation:
        return attrs.evolve(self.method, steps=steps)
