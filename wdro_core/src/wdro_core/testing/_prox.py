"""Rules for the `prox` of a loss or a regularizer."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

from wdro_core.numerics import Vector
from wdro_core.registry import has_hooks
from wdro_core.testing._subject import (
    CLOSED_FORM,
    DERIVED,
    ITERATED,
    NotApplicable,
    Subject,
    require,
)
from wdro_core.testing._trials import ProxTrial, show, size_of, trials

_SCALES = (1e-12, 1e-3, 1.0, 1e6)  # of points and steps: the range that ADMM can reach
_NUDGES = (0.01, 0.1, 1.0)  # how far a second point lies from the first
_SHORTEST_CHORD = 1e-4


def prox_returns_a_finite_vector(subject: Subject) -> None:
    component, direction = subject.make(), np.linspace(-1, 1.5, size_of(subject))
    for scale, lam in itertools.product(_SCALES, repeat=2):
        answer = component.prox(scale * direction, lam)
        require(
            isinstance(answer, np.ndarray) and answer.shape == direction.shape,
            f"prox must return an array of its input's shape, not {answer!r:.80}",
        )
        require(np.isfinite(answer).all(), str(ProxTrial(scale * direction, lam, answer)))


def prox_leaves_its_input_alone(subject: Subject) -> None:
    component = subject.make()
    for trial in trials(subject, component):
        point = trial.point.copy()
        component.prox(point, trial.lam)
        require(np.array_equal(point, trial.point), "prox wrote into the array that it was given")


def prox_repeats_its_answers(subject: Subject) -> None:
    component = subject.make()
    first = trials(subject, component)
    held = [component.prox(trial.point.copy(), trial.lam) for trial in first]
    for trial, again in zip(first, held, strict=True):
        require(
            np.allclose(trial.answer, again, rtol=ITERATED, atol=CLOSED_FORM),
            f"{trial}, and later {show(again)}: it keeps state or reuses its output array",
        )


def prox_minimises_value(subject: Subject) -> None:
    component = subject.make_with("value")
    tried = trials(subject, component)
    for trial in tried:

        def objective(x: Vector, trial: ProxTrial = trial) -> float:
            return float(component.value(x) + np.sum((x - trial.point) ** 2) / (2 * trial.lam))

        claimed = objective(trial.answer)
        require(np.isfinite(claimed), f"{trial}, where value is {claimed}")
        rival = _search(objective, [trial.point, *(other.answer for other in tried)])
        require(
            objective(rival) >= claimed - ITERATED * (1 + abs(claimed)),
            f"{trial} with objective {claimed:.8g}, but {show(rival)} has {objective(rival):.8g}. "
            "prox must minimise value(x) + ‖x − point‖² / (2 lam): check the factor ½",
        )


def _search(objective: Callable[[Vector], float], starts: list[Vector]) -> Vector:
    """Minimise with no derivatives, since a value may have kinks or be infinite."""
    best = min(starts, key=objective)
    # Chords between points of a convex domain stay inside it, however thin it is.
    parts = np.geomspace(_SHORTEST_CHORD, 1, 9)
    chords = (best + part * (end - best) for end in starts for part in parts)
    best = min(chords, key=objective)
    with np.errstate(invalid="ignore"):
        found = minimize(objective, best, method="Nelder-Mead", options={"maxfev": 500})
    return min(best, np.asarray(found.x), key=objective)


def _convex(subject: Subject) -> Any:
    component = subject.make()
    if has_hooks(component, "convex") and not component.convex():
        raise NotApplicable("it is not convex")
    return component


def prox_is_firmly_non_expansive(subject: Subject) -> None:
    component = _convex(subject)
    rng = np.random.default_rng(1)
    for trial, spread in itertools.product(trials(subject, component), _NUDGES):
        point = trial.point + spread * rng.standard_normal(trial.point.size)
        other = ProxTrial(point, trial.lam, component.prox(point.copy(), trial.lam))
        moved = other.answer - trial.answer
        require(
            moved @ moved <= moved @ (point - trial.point) + ITERATED / 10,
            f"{trial} and {other}, which no convex function gives",
        )


def prox_uses_lam_consistently(subject: Subject) -> None:
    # The resolvent identity: it ties the steps to one function, even where `value` is missing.
    component = _convex(subject)
    for trial in trials(subject, component):
        lam = trial.lam / 3
        point = trial.answer + lam * trial.subgradient
        other = ProxTrial(point, lam, component.prox(point.copy(), lam))
        require(
            np.allclose(other.answer, trial.answer, rtol=DERIVED, atol=ITERATED),
            f"{trial}, but {other}; any one convex function gives both the same answer",
        )
