"""What the six estimators share: fitting, and assessing a fitted model on any rows."""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted, validate_data

from wdro_core.errors import InputError
from wdro_core.estimators import _settings
from wdro_core.estimators._auto_radius import auto_radius
from wdro_core.estimators._engine import (
    Attack,
    Ball,
    LinearScore,
    Problem,
    RobustFit,
    RowLoss,
    attack,
    attack_multinomial,
    solve,
    solve_multinomial,
)
from wdro_core.estimators._layout import Features, InputTable, Layout, as_input_errors, learn_layout
from wdro_core.estimators._named_cost import with_named_cost
from wdro_core.estimators._pairing import paired_rows, row_weights
from wdro_core.estimators._reweighted import (
    allows_moves,
    attack_reweighted,
    balanced,
    solve_reweighted,
    with_divergence,
)
from wdro_core.estimators._settings import Settings
from wdro_core.estimators._task import Sample, Task
from wdro_core.estimators._worst_case import LinearWorstCase, describe
from wdro_core.numerics import Vector, effective_size
from wdro_core.registry import Spec

if TYPE_CHECKING:
    from wdro_core.estimators._sampled import SampledProblem


@dataclass(eq=False, repr=False)  # writes the constructor that scikit-learn expects
class RobustEstimator(BaseEstimator):  # type: ignore[misc]
    """A linear model fitted against the worst distribution within a Wasserstein radius.

    Attributes:
        coef_: One coefficient for each numeric column and each level, in the user's units.
        intercept_: The intercept, which is never penalised.
        coef_names_: The name of each coefficient, such as `meals` or `stype=H`.
        categories_: The levels of each categorical column, as text; None stands for missing values.
        rho_: The radius used.
        robust_risk_: The fitted model's worst expected loss within that radius.
        empirical_risk_: Its weighted mean loss on the training rows.
        lam_: The price of the budget ρ^power; infinite at `rho=0`.
        optimality_gap_: A bound on how far `robust_risk_` is above the best possible; None
            after a fit by sampling.
        worst_case_: Which rows and columns the worst case moves, as a `LinearWorstCase`.
        n_iter_: The solver's steps.
        reserved_shares_: With a divergence, the parts of the weight that training held at the
            groups' own shares and at equal ones. Only "worst-group" under `rho="auto"` holds any.
    """

    rho: float | Literal["auto"] = "auto"
    _: KW_ONLY
    power: int | None = None
    epsilon: float = 0.0
    sigma: float | None = None
    sampler: Spec = None
    cost: Spec = None
    standardize: bool = True
    seed: int | None = None

    coef_: Vector = field(init=False)
    intercept_: Any = field(init=False)
    _layout: Layout = field(init=False)
    _default_power: ClassVar[int] = 1
    _takes_missing: ClassVar[bool] = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self._takes_missing
        return tags

    def _loss(self) -> RowLoss:
        raise NotImplementedError

    def _read_target(self, y: Any, rows: int) -> np.ndarray:
        raise NotImplementedError

    def _learn_target(self, sample: Sample) -> None:
        """Remember what is needed to scale or code later targets."""

    def _learn_method(self, sample: Sample, settings: Settings) -> None:
        """Settle the parameters that are "auto", for this fit and its later assessments."""

    def _weighted(self, target: np.ndarray, weights: Vector) -> Vector:
        """The rows' weights, after any that the target gives them."""
        return weights

    def _task(self, sample: Sample, settings: Settings) -> Task:
        raise NotImplementedError

    def _reference_slopes(self, problem: Problem) -> Vector:
        """Each row's slope of the loss in the score, at the model that ignores the features."""
        raise NotImplementedError

    def _publish(self, coef: Vector, intercept: Vector) -> None:
        self.coef_, self.intercept_ = coef[0], float(intercept[0])

    def fit(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Fit the model.

        Args:
            X: A dense or sparse array, or a pandas, polars or pyarrow table. A table's text,
                boolean and categorical columns are categories.
            y: The labels or targets, for the supervised estimators.
            sample_weight: A weight for each row. Only their proportions matter. At a given radius,
                a weight of 2 is the same as a repeated row.
            groups: With a divergence, a label for each row, or a table whose combinations are the
                groups. Only their shares then change.

        Raises:
            InputError: The data or a combination of parameters cannot be used.
            ConvergenceError: The solver could not show that its answer is optimal.
        """
        for _ in self._fit_each(X, y, sample_weight, [self.rho], groups):
            pass
        return self

    def _fit_each(
        self, X: Any, y: Any, sample_weight: Any, radii: Sequence[Any], groups: Any = None
    ) -> Iterator[None]:
        """Fit at one radius after another, each from the last, and pause after each."""
        self._forget()
        try:
            task = with_divergence(self._training_task(X, y, sample_weight), X, y, groups)
            solutions: list[RobustFit] = []
            for given in radii:
                rho = self._auto_radius(task) if given == "auto" else float(given)
                solutions = self._fit_at(task, rho, solutions)
                yield
        except BaseException:
            self._forget()
            raise

    def _training_task(self, X: Any, y: Any, sample_weight: ArrayLike | None) -> Task:
        settings = self._settings()  # a wrong parameter is named before a large table is read
        source = self._source(X, reset=True)
        target, weights = self._outcomes(X, y, sample_weight, source.rows)
        declared = getattr(self, "categorical", None)
        if not self._takes_missing:
            source.refuse_missing(source.categorical_flags(declared))
        self._layout, features = learn_layout(source, declared, weights / weights.sum())
        sample = _sample(features, target, weights)
        self._learn_target(sample)
        settings = self._with_columns(settings)
        self._learn_method(sample, settings)
        return self._task(sample, settings)

    def _fit_at(self, task: Task, rho: float, previous: list[RobustFit]) -> list[RobustFit]:
        ball = self._ball(task, rho)
        starts: Sequence[RobustFit | None] = previous or [None] * len(task.problems)
        pairs = zip(task.problems, starts, strict=True)
        if task.shares is not None:
            seed = (self.seed or 0) if task.settings.guards_groups else None
            solutions, reserved = solve_reweighted(task, ball, seed)
            self.reserved_shares_ = np.squeeze(reserved)
        elif task.joint:
            solutions = solve_multinomial(task.problems, ball, starts[0])
        elif task.settings.sampled and rho:
            solutions = [self._sampled(task, each, ball).solve(start) for each, start in pairs]
        else:
            solutions = [solve(each, ball, start) for each, start in pairs]
        self._record(task, ball, solutions)
        return solutions

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _settings(self) -> Settings:
        return _settings.read_settings(
            self.get_params(deep=False), self._loss(), self._default_power
        )

    def _with_columns(self, settings: Settings) -> Settings:
        """The settings once the columns are known, which a named cost needs."""
        if not settings.sampled:
            return settings
        target = "classes" if is_classifier(self) else "numeric" if is_regressor(self) else None
        given = self._changed_parameters()
        return with_named_cost(given, settings, self._layout, self._loss(), target)

    def _ball(self, task: Task, rho: float) -> Ball:
        settings = task.settings
        if rho and settings.epsilon and not (settings.sampled or task.units.metric.any()):
            raise InputError(
                "epsilon smooths moves of the numeric columns, and X has none that vary. "
                "Set epsilon=0."
            )
        return settings.ball(rho, task.problems[0].dimension, task.units.loss_unit)

    def _source(self, X: Any, *, reset: bool) -> InputTable:
        declared = getattr(self, "categorical", None)
        may_hold_text = declared is not None if reset else bool(self._layout.categorical)
        source = InputTable(X, may_hold_text=may_hold_text)
        with as_input_errors():
            validate_data(self, X, reset=reset, skip_check_array=True)
        return source

    def _outcomes(self, X: Any, y: Any, sample_weight: Any, rows: int) -> tuple[np.ndarray, Vector]:
        """Each row's target and weight."""
        target = self._read_target(y, rows)
        return target, self._weighted(target, row_weights(paired_rows(X, y, rows), sample_weight))

    def _new_source(self, X: Any) -> InputTable:
        check_is_fitted(self, "coef_")
        return self._source(X, reset=False)

    def _features(self, X: Any) -> Features:
        return self._read(self._new_source(X))

    def _read(self, source: InputTable, weights: Vector | None = None) -> Features:
        if not self._takes_missing:
            source.refuse_missing(self._layout.flags)
        features = self._layout.read(source)
        self._layout.warn_of_unseen(source, features, weights)
        return features

    def _new_task(self, X: Any, y: Any, sample_weight: ArrayLike | None, groups: Any) -> Task:
        source = self._new_source(X)
        target, weights = self._outcomes(X, y, sample_weight, source.rows)
        sample = _sample(self._read(source, weights), target, weights)
        task = self._task(sample, self._with_columns(self._settings()))
        return with_divergence(task, X, y, groups)

    def _auto_radius(self, task: Task) -> float:
        if task.settings.divergence is None:
            return auto_radius(task, self._reference_slopes)
        if task.settings.guards_groups and allows_moves(task):
            return auto_radius(balanced(task), self._reference_slopes)
        return 0.0

    def _sampled(self, task: Task, problem: Problem, ball: Ball) -> "SampledProblem":
        from wdro_core.estimators._sampled import SampledProblem  # only this path needs torch

        return SampledProblem(self._changed_parameters(), task, problem, ball)

    def _changed_parameters(self) -> dict[str, Any]:
        defaults = inspect.signature(type(self)).parameters
        return {
            name: value
            for name, value in self.get_params(deep=False).items()
            if not (isinstance(value, Real | str | None) and value == defaults[name].default)
            and (name, value) != ("category_cost", 1)
        }

    def _attack(
        self, task: Task, problem: Problem, ball: Ball, coefficients: LinearScore
    ) -> Attack:
        if ball.rho and task.settings.sampled:
            return self._sampled(task, problem, ball).attack(coefficients)
        return attack(problem, ball, coefficients)

    def _attacks(self, task: Task, ball: Ball, models: list[LinearScore]) -> list[Attack]:
        if task.joint:
            return attack_multinomial(task.problems, ball, models)
        pairs = zip(task.problems, models, strict=True)
        return [self._attack(task, problem, ball, model) for problem, model in pairs]

    def _record(self, task: Task, ball: Ball, solutions: list[RobustFit]) -> None:
        units, pairs = task.units, list(zip(task.problems, solutions, strict=True))
        models = [units.to_user(problem, found.coefficients) for problem, found in pairs]
        self._publish(*(np.array(part) for part in zip(*models, strict=True)))
        self.rho_ = ball.rho
        self.worst_case_ = describe(task, [found.attack for found in solutions], ball.label_cost)
        self.robust_risk_, self.lam_ = self.worst_case_.risk, self.worst_case_.lam
        plain = self._attacks(task, Ball(0.0), [found.coefficients for found in solutions])
        self.empirical_risk_ = units.loss_unit * sum(found.risk for found in plain)
        gap = units.loss_unit * sum(found.gap for found in solutions)
        self.optimality_gap_ = gap if math.isfinite(gap) else None
        self.n_iter_ = sum(found.steps for found in solutions)

    @property
    def coef_names_(self) -> list[str]:
        check_is_fitted(self, "coef_")
        return self._layout.coef_names

    @property
    def categories_(self) -> dict[str, tuple[str | None, ...]]:
        check_is_fitted(self, "coef_")
        return {column.name: column.levels for column in self._layout.categorical}

    def _scores(self, X: Any) -> Vector:
        """The linear scores, with a column for each row of coefficients."""
        features, layout = self._features(X), self._layout
        coef = np.atleast_2d(self.coef_).T
        scores: Vector = features.numeric @ coef[~layout.is_level] + self.intercept_
        effects = np.split(coef[layout.is_level], layout.starts[1:])
        for codes, of_column in zip(features.codes.T, effects, strict=False):
            scores += np.vstack([of_column, np.zeros(coef.shape[1])])[codes]
        return scores

    def _worst_case(self, task: Task, rho: float) -> LinearWorstCase:
        ball = self._ball(task, rho)
        models = zip(np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_), strict=True)
        scaled = [task.units.from_user(task.problems[0], *model) for model in models]
        attacks = self._attacks if task.shares is None else attack_reweighted
        return describe(task, attacks(task, ball, scaled), ball.label_cost)

    def worst_case(
        self,
        X: Any,
        y: Any = None,
        rho: float | None = None,
        sample_weight: ArrayLike | None = None,
        groups: Any = None,
    ) -> LinearWorstCase:
        """Find the fitted model's worst case around any rows, by default at the radius `rho_`."""
        task = self._new_task(X, y, sample_weight, groups)
        return self._worst_case(task, self.rho_ if rho is None else _settings.radius(rho))

    def risk_curve(
        self,
        X: Any,
        y: Any,
        radii: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: Any = None,
    ) -> Vector:
        """Return the fitted model's worst expected loss around these rows, at each radius.

        The model is not refitted, and distances keep the units of the training data. The radius 0
        gives the plain weighted loss, or with a divergence its worst reweighting.
        """
        task = self._new_task(X, y, sample_weight, groups)
        return np.array([self._worst_case(task, rho).risk for rho in _settings.radii(radii)])


def _sample(features: Features, target: np.ndarray, weights: Vector) -> Sample:
    given, positions = len(weights), np.flatnonzero(weights / weights.sum())
    if len(positions) < given:
        features, target, weights = features.take(positions), target[positions], weights[positions]
    shares = weights / weights.sum()
    return Sample(features, target, shares, positions, given, effective_size(shares))
