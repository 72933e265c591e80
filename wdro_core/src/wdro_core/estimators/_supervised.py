"""What classifiers and regressors share: their parameters, and a problem made from a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import attrs
import narwhals as nw
import numpy as np
from sklearn.utils.validation import column_or_1d

from wdro_core.errors import InputError
from wdro_core.estimators._base import RobustEstimator
from wdro_core.estimators._engine import Problem
from wdro_core.estimators._layout import as_input_errors
from wdro_core.estimators._settings import ONE_HOT, Settings, category_costs
from wdro_core.estimators._task import Sample, Task, Units
from wdro_core.numerics import Vector
from wdro_core.registry import Spec

# Beyond these a dense code is slower than whole changes of level, which stay sparse.
_MAX_CODED_LEVELS = 1_000
_MAX_CODED_ENTRIES = 50_000_000


@dataclass(eq=False, repr=False, kw_only=True)
class SupervisedEstimator(RobustEstimator):
    """The parameters of the classifiers and regressors.

    Args:
        rho: The radius, a distance. "auto" picks it from the data, and 0 gives the plain model.
        divergence: A regularizer within which the rows, or the `groups` given to `fit`, may be
            reweighted. With one, `rho="auto"` is 0; but for "worst-group" it picks a radius, and
            lets held-out rows limit how far the groups' shares move.
        divergence_radius: The bound on its value. `cvar` and `worst-group` have none.
        p: The norm of a move in the numeric columns: 1, 2 or "inf".
        power: The cost is that norm to this power, 1 or 2. None is 2 for least squares or with
            `epsilon`, and otherwise 1.
        label_cost: The price of a changed label, or of each unit of change in a numeric target.
            None fixes the labels.
        category_cost: The price of changing a category: one number, or a mapping from columns to
            prices, in which those left out cost 1. None fixes a column. "one-hot" moves the
            columns' 0/1 code as it does numbers. "auto" is that under `rho="auto"`, and else 1.
        categorical: Names or positions of further columns to treat as categories.
        epsilon: The Sinkhorn smoothing, in the units of the loss. 0 solves the exact problem.
        sigma: The standard deviation of the smoothing's noise.
        sampler: A sampler's name, mapping or object. The fit then goes through `robustify`.
        cost: The same for a cost.
        standardize: Whether distances are in standard deviations, or in each column's own unit.
        fit_intercept: Whether the model has an intercept.
        seed: Seeds the draws of a fit by sampling. The other fits are deterministic.
    """

    divergence: Spec = None
    divergence_radius: float | None = None
    p: float | Literal["inf"] = 2
    label_cost: float | None = None
    category_cost: float | Mapping[str, float | None] | Literal["auto", "one-hot"] | None = "auto"
    categorical: Sequence[str | int] | None = None
    fit_intercept: bool = True
    category_cost_: Any = field(init=False)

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

    def _learn_method(self, sample: Sample, settings: Settings) -> None:
        if not settings.fit_intercept and (categorical := self._layout.categorical):
            raise InputError(
                f"The levels of {categorical[0].name!r} add up to an intercept, so "
                "fit_intercept=False would remove nothing. Leave it out."
            )
        if settings.sampled and not settings.fit_intercept:
            raise InputError("A fit by sampling always has an intercept. Leave fit_intercept out.")
        chosen = settings.category_cost
        if (settings.sampled or self.cost is not None) and self.category_cost == ONE_HOT:
            raise InputError(
                f'A sampler or cost changes whole levels, so it cannot be "{ONE_HOT}".'
            )
        if isinstance(chosen, str) and chosen == "auto":
            chosen = ONE_HOT if self._prefers_code(sample, settings) else 1.0
        self.category_cost_ = chosen

    def _prefers_code(self, sample: Sample, settings: Settings) -> bool:
        levels = int(self._layout.starts[-1])
        few = levels <= _MAX_CODED_LEVELS and levels * len(sample.weights) <= _MAX_CODED_ENTRIES
        wanted = settings.rho is None or settings.divergence is not None
        return few and wanted and not settings.sampled

    def _units(self, settings: Settings, **scaling: Any) -> Units:
        """Standardise the columns for the solver, leaving out those that add nothing."""
        spreads, centres = self._layout.spreads, self._layout.centres
        distances = spreads if settings.standardize else np.ones_like(spreads)
        if not settings.fit_intercept:
            spreads, centres = np.hypot(spreads, centres), np.zeros_like(centres)
        kept = np.flatnonzero(spreads)
        return Units(self._layout, kept, centres[kept], spreads[kept], distances, **scaling)

    def _problems(
        self,
        sample: Sample,
        settings: Settings,
        units: Units,
        outcomes: Sequence[tuple[Vector, Vector]],
        target_unit: float | None = None,
        *,
        joint: bool = False,
    ) -> Task:
        """Make a problem for each pair of signs and offsets."""
        # A named cost that is solved exactly has put its own prices in the settings.
        prices = self.category_cost_ if self.cost is None else settings.category_cost
        costs = category_costs(prices, self._layout, settings)
        if len(costs) and (joint or self.category_cost_ == ONE_HOT):
            units = units.with_code(sample, costs ** (1 / settings.power), settings.p)
            costs = costs[:0]
        first = Problem(
            self._loss(),
            units.numeric(sample.features),
            units.metric,
            *units.levels(sample.features),
            costs,
            *outcomes[0],
            sample.weights,
            units.dimension,
            target_unit,
            has_intercept=settings.fit_intercept,
            codes=units.code.groups(len(units.kept)) if units.code else (),
        )
        problems = [attrs.evolve(first, signs=signs, offsets=at) for signs, at in outcomes]
        return Task(sample, units, settings, problems, joint)
