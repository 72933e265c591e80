"""Robust linear classifiers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from wdro_core.errors import InputError
from wdro_core.estimators._engine import Logistic, Problem, RowLoss, TwoPiece
from wdro_core.estimators._layout import as_input_errors
from wdro_core.estimators._pairing import paired_rows
from wdro_core.estimators._settings import Settings
from wdro_core.estimators._supervised import SupervisedEstimator
from wdro_core.estimators._task import Sample, Task
from wdro_core.numerics import Vector, as_number
from wdro_core.numerics.limits import check_limit
from wdro_core.tables import as_table, level_key, match_levels

MAX_CLASSES = 1_000


@dataclass(eq=False, repr=False, kw_only=True)
class RobustClassifier(ClassifierMixin, SupervisedEstimator):  # type: ignore[misc]
    """A linear classifier. The other parameters are those of `SupervisedEstimator`.

    Args:
        class_weight: Multiplies the rows' weights: a mapping from classes, in which those left out
            have 1, or "balanced" for equal totals.
    """

    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None
    classes_: np.ndarray = field(init=False)

    def _weighted(self, target: np.ndarray, weights: Vector) -> Vector:
        if self.class_weight is None:
            return weights
        found = as_table({"y": target}).groups("y")
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(found.codes, weights)
            return weights / np.where(totals > 0, totals, 1.0)[found.codes]
        if not isinstance(self.class_weight, Mapping):
            raise InputError(
                'class_weight must be "balanced", a mapping from classes to weights, or None, not '
                f"{self.class_weight!r:.60}."
            )
        factors, named = np.ones(len(found.labels)), list(self.class_weight)
        for label, at in zip(named, match_levels(named, found.labels), strict=True):
            factor = as_number(f"class_weight[{label!r}]", self.class_weight[label])
            if at is not None:
                factors[at] = factor
            elif not hasattr(self, "classes_") and len(named) <= len(factors):
                raise InputError(f"class_weight names {label!r}, which is not a class of y.")
        if not (weights := weights * factors[found.codes]).any():
            raise InputError("class_weight leaves no row with any weight.")
        return weights

    @property
    def _is_joint(self) -> bool:
        return False

    def _learn_target(self, sample: Sample) -> None:
        try:
            classes = np.unique(sample.target)
        except TypeError:
            raise InputError(
                "y mixes kinds of label, such as text with numbers or missing values. Give every "
                "row a label of the same kind."
            ) from None
        if classes.dtype == object and not isinstance(classes[0], str):
            classes = np.array(classes.tolist())
        if classes.dtype.kind != "f":
            check_limit("y has", len(classes), "classes", MAX_CLASSES)
        with as_input_errors():
            check_classification_targets(np.resize(classes, 2 * len(classes)))
        if len(classes) < 2:
            raise InputError(
                f"y has only one class, {classes.tolist()[0]!r}, among the rows with weight. "
                "A classifier needs at least two."
            )
        self.classes_ = classes

    def _class_codes(self, target: np.ndarray) -> np.ndarray:
        codes = np.full(len(target), -1)
        for code, label in enumerate(self.classes_):
            codes[target == label] = code
        strays = list(dict.fromkeys(target[codes < 0].tolist()))
        for label, found in zip(strays, match_levels(strays, self.classes_), strict=True):
            if found is None:
                raise InputError(
                    f"y holds the label {label!r}, but the model's classes are "
                    f"{', '.join(repr(level_key(known)) for known in self.classes_[:20])}."
                )
            codes[target == label] = found
        return codes

    def _task(self, sample: Sample, settings: Settings) -> Task:
        codes, count = self._class_codes(sample.target), len(self.classes_)
        outcomes = [
            (1.0 - 2.0 * (codes == positive), np.zeros(len(codes)))
            for positive in ([1] if count == 2 else range(count))
        ]
        units = self._units(settings)
        return self._problems(sample, settings, units, outcomes, joint=self._is_joint)

    def _reference_slopes(self, problem: Problem) -> Vector:
        return (problem.signs - problem.weights @ problem.signs) / 2

    def _publish(self, coef: Vector, intercept: Vector) -> None:
        self.coef_, self.intercept_ = coef, intercept

    def decision_function(self, X: Any) -> Vector:
        """Return the score of the second class, or with more classes a score for each."""
        scores = self._scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the highest score."""
        scores = self.decision_function(X)
        best = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        return self.classes_.take(best)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy."""
        paired_rows(X, y).check_index(sample_weight, "sample_weight")
        return float(super().score(X, y, sample_weight))


@dataclass(eq=False, repr=False, kw_only=True)
class RobustLogisticRegression(RobustClassifier):
    """Logistic regression against the worst distribution within a Wasserstein radius.

    The other parameters are those of `RobustClassifier`; the attributes, of `RobustEstimator`.

    Args:
        multi_class: With more than two classes, "multinomial" solves the joint problem, and "ovr"
            fits each class against the rest. "auto" is "multinomial" for the exact problem, and
            "ovr" with smoothing or sampling. `multi_class_` holds the choice.
    """

    multi_class: Literal["auto", "multinomial", "ovr"] = "auto"

    def _learn_method(self, sample: Sample, settings: Settings) -> None:
        if self.multi_class not in ("auto", "multinomial", "ovr"):
            raise InputError(
                f'multi_class must be "auto", "multinomial" or "ovr", not {self.multi_class!r:.60}.'
            )
        exact = not (settings.epsilon or settings.sampled)
        chosen = "multinomial" if exact else "ovr"
        self.multi_class_ = chosen if self.multi_class == "auto" else self.multi_class
        if self._is_joint and not exact:
            raise InputError(
                "The multinomial problem is solved only exactly. Leave out epsilon, sampler and "
                'cost, or set multi_class="ovr".'
            )
        super()._learn_method(sample, settings)

    @property
    def _is_joint(self) -> bool:
        return len(self.classes_) > 2 and self.multi_class_ == "multinomial"

    def _loss(self) -> RowLoss:
        return Logistic()

    def predict_log_proba(self, X: Any) -> Vector:
        """Return the logarithm of each class's probability."""
        scores = self.decision_function(X)
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        return np.asarray(log_softmax(scores if self._is_joint else log_expit(scores), axis=1))

    def predict_proba(self, X: Any) -> Vector:
        """Return each class's probability, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))


class RobustSVC(RobustClassifier):
    """A linear support vector classifier, whose only regularisation is the radius.

    The loss is the hinge, max(0, 1 − margin). With more than two classes, each is fitted against
    the rest with its own worst case, and the risks are sums over the classes.

    The parameters are those of `RobustClassifier`; the attributes, of `RobustEstimator`.
    """

    def _loss(self) -> RowLoss:
        return TwoPiece(0.0, 1.0, kink=-1.0)
