"""Choosing the radius: a path of fits, and cross-validation along it."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from wdro_core.errors import InputError
from wdro_core.estimators import _settings
from wdro_core.estimators._base import RobustEstimator
from wdro_core.estimators._layout import UnseenLevelWarning, as_input_errors
from wdro_core.estimators._pairing import paired_rows, row_weights
from wdro_core.estimators._task import Sample
from wdro_core.numerics import Codes, Vector
from wdro_core.tables import as_table

Model = TypeVar("Model")  # one of the estimators, or a Pipeline that ends in one

_MAX_GROUP_FOLDS = 20
# Scores this close, relative to their size, differ only by rounding and the solver's tolerance.
_TIED = 1e-7


def radius_path(
    estimator: Model, X: Any, y: Any, radii: ArrayLike, sample_weight: ArrayLike | None = None
) -> list[Model]:
    """Return a fitted copy of the estimator for each radius, in the order given.

    The data are read once, and each fit starts from that of the next larger radius. The copies of
    a Pipeline share its fitted transformers, which are not given the weights.
    """
    wanted = _settings.radii(radii)
    descending = sorted(set(wanted), reverse=True)
    steps, working, X = prepared(estimator, X, y)
    fits = working._fit_each(X, y, sample_weight, descending)
    models = {
        rho: copy.copy(working).set_params(rho=rho) for rho, _ in zip(descending, fits, strict=True)
    }
    return [_ending_in(steps, models[rho]) for rho in wanted]


def prepared(estimator: Any, X: Any, y: Any) -> tuple[Any, RobustEstimator, Any]:
    """Copy an estimator or a Pipeline, and fit the transformers alone.

    Return the copy, its unfitted robust estimator, and X as that will see it.
    """
    whole = last = clone(estimator) if isinstance(estimator, Pipeline) else estimator
    while isinstance(last, Pipeline):
        if len(last) > 1:
            first = last[:-1]
            X = first.fit_transform(X, y)
            last.steps[:-1] = first.steps
        last = last[-1]
    if not isinstance(last, RobustEstimator):
        raise InputError(
            "This needs one of wdro's estimators, or a Pipeline that ends in one, not a "
            f"{type(last).__name__}."
        )
    # Any number settles the other parameters as they will be at the radius that is sought.
    return whole, clone(last).set_params(rho=1.0), X


def _ending_in(steps: Any, model: RobustEstimator) -> Any:
    if not isinstance(steps, Pipeline):
        return model
    pipeline, (name, last) = copy.copy(steps), steps.steps[-1]
    pipeline.steps = [*steps.steps[:-1], (name, _ending_in(last, model))]
    return pipeline


@attrs.frozen(eq=False)
class RadiusSearch(Generic[Model]):
    """The result of `cross_validate_radius`.

    Attributes:
        rho: The best radius; of several that tie, the largest.
        model: The estimator, refitted on all rows at that radius.
        radii: The radii tried.
        scores: The held-out score of each fold (rows) at each radius (columns). Higher is better.
    """

    rho: float
    model: Model
    radii: Vector
    scores: Vector = attrs.field(repr=False)


def cross_validate_radius(
    estimator: Model,
    X: Any,
    y: Any = None,
    radii: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    cv: Any = None,
    scoring: str | Callable[..., float] | None = None,
    judge: Literal["mean", "worst"] = "mean",
) -> RadiusSearch[Model]:
    """Pick the radius that does best on held-out rows, or on held-out groups.

    Args:
        estimator: Gives every parameter but the radius. A Pipeline is refitted in each fold.
        X: The features.
        y: The labels or targets, if the estimator takes them.
        radii: The radii to try; by default 11, from 1/30 to 70 times the automatic one.
        groups: A region, year or the like for each row. Each is held out in turn; beyond 20
            groups, they are dealt into 20 folds.
        sample_weight: Weighs the fits, the scores and the mean over the folds.
        cv: A number of folds, or a scikit-learn splitter. Without groups the default is 5.
        scoring: A scikit-learn scorer or its name; by default the estimator's own loss, negated.
        judge: Whether a radius is judged by its mean over the folds or by its worst fold.
    """
    if judge not in ("mean", "worst"):
        raise InputError(f'judge must be "mean" or "worst", not {judge!r}.')
    if sparse.issparse(X):
        X = X.tocsr()
    _, probe, transformed = prepared(estimator, X, y)
    task = probe._training_task(transformed, y, sample_weight)
    if radii is None:
        radii = probe._auto_radius(task) * np.geomspace(1 / 30, 70, 11)
    given = paired_rows(X, y, task.sample.given)
    given.check_index(groups, "groups")
    tried, weights = _settings.radii(radii), row_weights(given, sample_weight)
    with as_input_errors():
        scorer = _own_loss if scoring is None else get_scorer(scoring)
        folds = _folds(probe, task.sample, groups, cv)

    def part(rows: Codes) -> tuple[Any, Any]:
        return _safe_indexing(X, rows), None if y is None else _safe_indexing(y, rows)

    scores = np.empty((len(folds), len(tried)))
    for row, (train, test) in zip(scores, folds, strict=True):
        held_out = part(test)
        weighted = {} if sample_weight is None else {"sample_weight": weights[test]}
        path = radius_path(estimator, *part(train), tried, weights[train])
        # A level that only the held-out rows have is known to the final fit.
        with warnings.catch_warnings(action="ignore", category=UnseenLevelWarning):
            row[:] = [scorer(model, *held_out, **weighted) for model in path]
    if not np.isfinite(scores).all():
        raise InputError("The score is undefined on some fold. Use larger folds or another score.")
    sizes = [weights[test].sum() for _, test in folds]
    merit = np.average(scores, axis=0, weights=sizes) if judge == "mean" else scores.min(axis=0)
    rho = float(np.max(tried, where=merit >= merit.max() - _TIED * abs(merit.max()), initial=0.0))
    model = radius_path(estimator, X, y, [rho], sample_weight)[0]
    return RadiusSearch(rho, model, np.array(tried), scores)


def through_transformers(model: Any, X: Any) -> tuple[RobustEstimator, Any]:
    """Return a fitted Pipeline's last step, and X as that sees it."""
    while isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            X = X if step is None or step == "passthrough" else step.transform(X)
        model = model[-1]
    return model, X


def _own_loss(model: Any, X: Any, y: Any, sample_weight: Vector | None = None) -> float:
    model, X = through_transformers(model, X)
    return -float(model.risk_curve(X, y, [0.0], sample_weight)[0])


def _folds(model: Any, sample: Sample, groups: Any, cv: Any) -> list[tuple[Codes, Codes]]:
    """Split the rows of positive weight."""
    target, positions, given = sample.target, sample.positions, sample.given
    if groups is not None:
        groups = as_table({"groups": groups}).groups("groups").codes
        if len(groups) != given:
            raise InputError(f"X has {given} rows, but groups has {len(groups)}.")
        groups = groups[positions]
    if cv is not None and not isinstance(cv, int):
        if not hasattr(cv, "split"):
            return [(np.asarray(train), np.asarray(test)) for train, test in cv]
        splitter = check_cv(cv)
    elif groups is not None:
        if (count := len(np.unique(groups))) < 2:
            raise InputError("groups must hold at least two groups, so that one can be held out.")
        splitter = GroupKFold(min(count, _MAX_GROUP_FOLDS) if cv is None else cv)
    else:
        kind = StratifiedKFold if is_classifier(model) else KFold
        splitter = kind(5 if cv is None else cv, shuffle=True, random_state=model.seed or 0)
    splits = splitter.split(positions, target, groups)
    return [(positions[train], positions[test]) for train, test in splits]
