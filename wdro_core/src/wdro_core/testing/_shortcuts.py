"""Rules that hold the optional hooks of a loss or a regularizer to its `prox`."""

import itertools
from typing import Any

import numpy as np
from scipy.optimize import brentq

from wdro_core.numerics import Vector
from wdro_core.registry import has_hooks
from wdro_core.testing._divergences import works_as_a_divergence
from wdro_core.testing._subject import (
    CLOSED_FORM,
    DERIVED,
    DIFFERENCED,
    ITERATED,
    ROUNDING,
    NotApplicable,
    Subject,
    require,
)
from wdro_core.testing._trials import STEPS, show, trials

SLOPES = np.array([-0.9, -0.3, 0.05, 0.4, 1.1])
_STEP = 1e-6  # of a central difference
_FAR = 1e3  # beyond any constant that a slope is shifted by


def conjugate_agrees_with_prox(subject: Subject) -> None:
    loss = subject.make_with("conjugate")
    tried = trials(subject, loss)
    heights = [float(loss.conjugate(trial.subgradient)) for trial in tried]
    for trial, height in zip(tried, heights, strict=True):
        found = f"{trial}, but conjugate({show(trial.subgradient)}) is {height:.8g}"
        require(np.isfinite(height), found)
        slack = DERIVED * (1 + abs(height))
        if has_hooks(loss, "value"):
            expected = trial.subgradient @ trial.answer - loss.value(trial.answer)
            require(abs(height - expected) <= slack, f"{found}, not {expected:.8g}")
        for other, other_height in zip(tried, heights, strict=True):
            tangent = height + trial.answer @ (other.subgradient - trial.subgradient)
            require(other_height >= tangent - slack, f"{found}, with another slope there")


def interval_agrees_with_prox(subject: Subject) -> None:
    loss = subject.make_with("interval")
    lower, upper = loss.interval()
    for trial in trials(subject, loss):
        require(
            np.allclose(
                np.clip(trial.point, lower, upper), trial.answer, rtol=CLOSED_FORM, atol=ROUNDING
            ),
            f"{trial}, not the nearest point from {show(lower)} to {show(upper)}",
        )


def _reference(subject: Subject, regularizer: Any) -> Vector:
    reference = regularizer.reference()
    size = trials(subject, regularizer)[0].point.size
    return np.full(size, 1 / size) if reference is None else np.asarray(reference)


def ratio_agrees_with_prox(subject: Subject) -> None:
    regularizer = subject.make_with("ratio")
    require(
        has_hooks(regularizer, "ratio_limits", "reference"),
        "ratio is used only together with ratio_limits and reference",
    )
    reference = _reference(subject, regularizer)
    # r may differ from its distance by a multiple of Σ w, which shifts every slope alike.
    shift = brentq(
        lambda c: np.sum(regularizer.prox(reference + c, 1.0) - reference),
        -_FAR,
        _FAR,
        xtol=ROUNDING / 10,
    )
    for lam, stretch in itertools.product(STEPS, (0, 1, 5)):
        slopes = stretch * np.resize(SLOPES, reference.size)
        ratio = np.clip(regularizer.ratio(slopes.copy())[0], *regularizer.ratio_limits())
        weights = reference * ratio
        answer = regularizer.prox(weights + lam * (slopes + shift), lam)
        require(
            np.allclose(answer, weights, rtol=DERIVED, atol=CLOSED_FORM),
            f"at u = {show(slopes)} ratio and ratio_limits give the weights {show(weights)}, "
            f"but prox gives {show(answer)}",
        )


def ratio_returns_its_derivative(subject: Subject) -> None:
    regularizer = subject.make_with("ratio")
    above, below = (regularizer.ratio(SLOPES + step)[0] for step in (_STEP, -_STEP))
    measured = (above - below) / 2 / _STEP
    claimed = regularizer.ratio(SLOPES.copy())[1]
    require(
        np.allclose(claimed, measured, rtol=DIFFERENCED, atol=ITERATED / 10),
        f"at u = {show(SLOPES)} the derivative is {show(measured)}, not {show(claimed)}",
    )


def ratio_factorises_if_it_says_so(subject: Subject) -> None:
    regularizer = subject.make_with("ratio", "factorises")
    if not regularizer.factorises():
        raise NotApplicable("it does not say so")
    a, b, both = (
        regularizer.ratio(u.copy())[0] for u in (SLOPES, SLOPES[::-1], SLOPES + SLOPES[::-1])
    )
    require(np.allclose(a * b, both), f"g(a + b) is {show(both)}, but g(a) g(b) is {show(a * b)}")


LOSS_RULES = (conjugate_agrees_with_prox, interval_agrees_with_prox)
DISTANCE_RULES = (
    interval_agrees_with_prox,
    ratio_agrees_with_prox,
    ratio_returns_its_derivative,
    ratio_factorises_if_it_says_so,
    works_as_a_divergence,
)
