"""What classifiers and regressors share: their parameters, and a problem made from a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import narwhals as nw
import numpy as np
from sklearn.utils.validation import column_or_1d

from wdro_core.errors import InputError
from wdro_core.estimators._base import RobustEstimator
from wdro_core.estimators._engine import Problem
from wdro_core.estimators._layout import as_input_errors
from wdro_core.estimators._settings import Settings, category_costs
from wdro_core.estimators._task import Sample, Task, Units
from wdro_core.numerics import Vector
from wdro_core.registry import Spec

Radius: TypeAlias = float | Literal["auto"]
Norm: TypeAlias = float | Literal["inf"]
CategoryCost: TypeAlias = float | Mapping[str, float | None] | None


class SupervisedEstimator(RobustEstimator):
    """The parameters of the classifiers and regressors.

    Args:
        rho: The radius, a distance. "auto" picks it from the data, and 0 gives the plain model.
        p: The norm of a move in the numeric columns: 1, 2 or "inf".
        power: The cost is that norm to this power, 1 or 2. None is 2 for least squares or with
            `epsilon`, and otherwise 1.
        label_cost: The price of a changed label, or of each unit of change in a numeric target.
            None fixes the labels.
        category_cost: The price of changing a category: one number, or a mapping from columns to
            prices, in which those left out cost 1. None fixes a column.
        categorical: Names or positions of further columns to treat as categories.
        epsilon: The Sinkhorn smoothing, in the units of the loss. 0 solves the exact problem.
        sigma: The standard deviation of the smoothing's noise.
        sampler: A sampler's name, mapping or object. The fit then goes through `robustify`.
        cost: The same for a cost.
        standardize: Whether distances are in standard deviations, or in each column's own unit.
        seed: Seeds the draws of a fit by sampling. The other fits are deterministic.
    """

    def __init__(
        self,
        rho: Radius = "auto",
        *,
        p: Norm = 2,
        power: int | None = None,
        label_cost: float | None = None,
        category_cost: CategoryCost = 1.0,
        categorical: Sequence[str | int] | None = None,
        epsilon: float = 0.0,
        sigma: float | None = None,
        sampler: Spec = None,
        cost: Spec = None,
        standardize: bool = True,
        seed: int | None = None,
    ) -> None:
        self.rho = rho
        self.p = p
        self.power = power
        self.label_cost = label_cost
        self.category_cost = category_cost
        self.categorical = categorical
        self.epsilon = epsilon
        self.sigma = sigma
        self.sampler = sampler
        self.cost = cost
        self.standardize = standardize
        self.seed = seed

    def _read_target(self, y: Any, rows: int) -> np.ndarray:
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if nw.dependencies.is_into_series(y):
            series = nw.from_native(y, series_only=True)
            if series.null_count():
                raise InputError(
                    f"y has a missing value (NaN) in row {series.is_null().to_numpy().argmax()} "
                    "(counting from 0). Drop the rows that have none."
                )
            y = series.to_numpy()
        with as_input_errors():
            target: np.ndarray = column_or_1d(y, warn=True)
        if len(target) != rows:
            raise InputError(f"X has {rows} rows, but y has {len(target)}.")
        return target

    def _problems(
        self,
        sample: Sample,
        settings: Settings,
        units: Units,
        outcomes: Iterable[tuple[Vector, Vector]],
        target_unit: float | None = None,
    ) -> Task:
        """Make a problem for each pair of signs and offsets."""
        numeric, (levels, starts) = units.numeric(sample.features), units.levels(sample.features)
        shared = numeric, units.metric, levels, starts
        costs = category_costs(self.category_cost, self._layout, settings)
        dimension = int(np.count_nonzero(units.distances))
        problems = [
            Problem(self._loss(), *shared, costs, *outcome, sample.weights, dimension, target_unit)
            for outcome in outcomes
        ]
        return Task(sample, units, problems)
