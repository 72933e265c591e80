"""Robust decisions: problems with no labels, where the uncertain values are X itself."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from wdro_core.errors import InputError
from wdro_core.estimators._base import RobustEstimator
from wdro_core.estimators._engine import (
    Allocation,
    Attack,
    Ball,
    LinearScore,
    Problem,
    RowLoss,
    TwoPiece,
)
from wdro_core.estimators._mandate import PerColumn, per_column, polytope
from wdro_core.estimators._regressors import slopes_about_quantile, weighted_quantile
from wdro_core.estimators._settings import Settings
from wdro_core.estimators._task import Sample, Task, Units
from wdro_core.numerics import Vector, as_fraction, as_positive

_THRESHOLD_TOLERANCE = 1e-9  # in standard deviations: below the solver's own tolerance


class RobustDecision(RobustEstimator):
    """The score is a weighted average of the columns, which share one unit."""

    _takes_missing = False

    def _read_target(self, y: Any, rows: int) -> np.ndarray:
        if y is not None:
            raise InputError(f"{type(self).__name__} takes no y. Give weights as sample_weight=...")
        return np.zeros(rows)

    def _learn_target(self, sample: Sample) -> None:
        if categorical := self._layout.categorical:
            raise InputError(
                f"{type(self).__name__} needs numbers, but the column {categorical[0].name!r} "
                "holds categories."
            )

    def _units(self, settings: Settings, centre: float = 0.0, loss_scale: float = 1.0) -> Units:
        spreads = self._layout.spreads
        scale = float(spreads.mean()) or 1.0
        return Units(
            self._layout,
            np.arange(len(spreads)),
            np.full(len(spreads), centre),
            np.full(len(spreads), scale),
            spreads if settings.standardize else np.ones_like(spreads),
            score_scale=scale,
            loss_unit=scale * loss_scale,
        )

    def _decide(
        self, sample: Sample, settings: Settings, units: Units, sign: float, allocation: Allocation
    ) -> Task:
        rows = len(sample.weights)
        problem = Problem(
            self._loss(),
            units.numeric(sample.features),
            units.metric,
            *units.levels(sample.features),
            category_costs=np.zeros(0),
            signs=np.full(rows, sign),
            offsets=np.zeros(rows),
            weights=sample.weights,
            dimension=int(np.count_nonzero(units.distances)),
            allocation=allocation,
        )
        return Task(sample, units, settings, [problem])

    def score(self, X: Any, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the plain loss on these rows, negated so that higher is better."""
        return -float(self.risk_curve(X, y, [0.0], sample_weight)[0])


@dataclass(eq=False, repr=False, kw_only=True)
class RobustPortfolio(RobustDecision):
    """The mean-CVaR portfolio of Mohajerin Esfahani and Kuhn (2018).

    X holds returns, a row for each period and a column for each asset, with 0.01 for 1%. The loss
    is the mean loss plus `risk_aversion` times the CVaR of the loss. `weights_`, like `coef_`,
    holds the shares, and `intercept_` the loss at which the worst case's tail begins. The
    parameters not listed are as for `SupervisedEstimator`, but `p` is 1 by default.

    Args:
        risk_aversion: The weight of the CVaR.
        confidence: The CVaR is the mean loss in the worst `1 − confidence` of the periods.
        min_weight: The least share of an asset: one number, a list, or a mapping from columns, in
            which those left out have 0. Below 0 it allows short sales.
        max_weight: The largest share, likewise. Assets left out have 1.
        constraints: Mappings such as `{"assets": {"A": 1, "B": 1}, "max": 0.4}`, which bound a
            weighted sum of the shares by "min", "max" or both.
        limited_liability: Whether the worst case keeps returns at −100% or above. That is exact
            only for `p=1`, `power=1` and no short sales, smoothing or sampling; "auto" applies it
            there.
    """

    risk_aversion: float = 1.0
    confidence: float = 0.95
    min_weight: PerColumn = 0.0
    max_weight: PerColumn = 1.0
    constraints: Sequence[Mapping[str, Any]] | None = None
    limited_liability: bool | Literal["auto"] = "auto"
    p: float | Literal["inf"] = 1

    @property
    def weights_(self) -> Vector:
        """The share of each asset."""
        return self.coef_

    def _loss(self) -> RowLoss:
        tail = 1 - as_fraction("confidence", self.confidence)
        return TwoPiece(1.0, 1 + as_positive("risk_aversion", self.risk_aversion) / tail)

    def _task(self, sample: Sample, settings: Settings) -> Task:
        units, assets = self._units(settings), self._layout.coef_names
        lowest = per_column("min_weight", self.min_weight, assets, 0.0)
        highest = per_column("max_weight", self.max_weight, assets, 1.0)
        shares = polytope(lowest, highest, self.constraints, assets)
        room = self._room(sample, units) if self._is_limited(settings, lowest) else None
        allocation = Allocation(shares, 1 + self.risk_aversion, room=room)
        return self._decide(sample, settings, units, -1.0, allocation)

    def _is_limited(self, settings: Settings, lowest: Vector) -> bool:
        exact = settings.p == settings.power == 1 and not (settings.epsilon or settings.sampled)
        exact = exact and bool(lowest.min() >= 0)
        if self.limited_liability not in (True, False, "auto"):
            raise InputError(
                f'limited_liability must be True, False or "auto", not {self.limited_liability!r}.'
            )
        if self.limited_liability == "auto":
            return exact
        if self.limited_liability and not exact:
            raise InputError(
                "limited_liability=True needs p=1, power=1, epsilon=0, no sampling and no short "
                "sales."
            )
        return bool(self.limited_liability)

    def _room(self, sample: Sample, units: Units) -> Vector:
        returns = sample.features.numeric
        if returns.min() < -1:
            raise InputError(
                f"X holds the return {returns.min():g}, a loss of more than everything. Write 1% "
                "as 0.01, or set limited_liability=False."
            )
        return (1 + returns) / np.where(units.distances > 0, units.distances, np.inf)

    def _reference_slopes(self, problem: Problem) -> Vector:
        return slopes_about_quantile(problem, -problem.numeric.mean(axis=1), self.confidence)

    def _attack(
        self, task: Task, problem: Problem, ball: Ball, coefficients: LinearScore
    ) -> Attack:
        """The CVaR is a minimum over the start of the tail, which depends on rows and radius."""
        assess = super()._attack

        def at(threshold: float) -> Attack:
            return assess(task, problem, ball, attrs.evolve(coefficients, intercept=threshold))

        losses = -problem.numeric @ coefficients.numeric
        plain = weighted_quantile(losses, problem.weights, self.confidence)
        if not ball.rho:
            return at(plain)
        # No worst case moves a quantile further than by spending the whole budget on one side.
        reach = ball.rho * problem.steepness(coefficients.numeric, ball) + math.sqrt(ball.epsilon)
        reach = reach / min(self.confidence, 1 - self.confidence) + _THRESHOLD_TOLERANCE
        options = {"xatol": _THRESHOLD_TOLERANCE}
        best = minimize_scalar(
            lambda by: at(plain + by).risk, bounds=(-reach, reach), options=options
        )
        return min(at(plain + best.x), at(coefficients.intercept), key=lambda found: found.risk)

    def predict(self, X: Any) -> Vector:
        """Return the portfolio's return in each period."""
        return self._features(X).numeric @ self.coef_
