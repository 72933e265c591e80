"""Chooses a method for a problem, and checks its answer against the exact worst case."""

import math
from collections.abc import Callable
from contextlib import suppress

import attrs
import numpy as np

from wdro_core.errors import ConvergenceError, InputError
from wdro_core.estimators._engine import _newton
from wdro_core.estimators._engine._adversary import Attack, attack
from wdro_core.estimators._engine._conic import minimise_squares
from wdro_core.estimators._engine._constant import optimal_constant
from wdro_core.estimators._engine._interior import ConeOptimum, Waypoint, minimise
from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.estimators._engine._program import Formulation
from wdro_core.estimators._engine._tolerances import CLOSE, certified, is_near
from wdro_core.numerics import Vector
from wdro_core.numerics.limits import check_limit

MAX_DENSE_UNKNOWNS = 5_000
_NEGLIGIBLE = 1e-7  # a standardised coefficient this small is the barrier's distance from 0
_FEW_ROWS = 100  # a cone for each scenario is quick up to about here
SEPARABLE = (
    "The classes are perfectly separable, so with rho=0 the logistic loss has no minimum and the "
    "coefficients grow without end. Use a rho above 0, such as 0.01."
)


@attrs.frozen(eq=False)
class RobustFit:
    """`gap` bounds the attack's risk less the optimum. `warm` can start a similar solve."""

    coefficients: LinearScore
    attack: Attack
    gap: float
    steps: int
    warm: Waypoint | LinearScore | None = None


@attrs.frozen(eq=False)
class _UncheckedFit:
    coefficients: LinearScore
    lower_bound: float
    lam: float | None
    steps: int
    warm: Waypoint | LinearScore


def solve(problem: Problem, ball: Ball, previous: RobustFit | None = None) -> RobustFit:
    """Minimise the robust risk, starting from the solution at another radius if there is one."""
    reduced, basis = row_space(problem, ball)
    check_size(reduced)
    if constant := optimal_constant(problem, ball):
        return RobustFit(constant, attack(problem, ball, constant), 0.0, 0)
    warm = previous.warm if previous else None
    methods: list[Callable[[], _UncheckedFit]] = [lambda: _search(reduced, ball, warm)]
    rows, levels = len(problem.weights), int(problem.starts[-1])
    changing = ball.rho and not ball.epsilon and len(problem.movable)
    if problem.loss.degree == 2 and changing and levels <= MAX_DENSE_UNKNOWNS:
        interpolates = rows < min(levels + len(problem.metric), _FEW_ROWS)
        methods.insert(0 if interpolates else 1, lambda: _by_cones(reduced, ball))
    for method in methods[:-1]:
        with suppress(ConvergenceError):
            return _checked(problem, ball, method(), basis)
    return _checked(problem, ball, methods[-1](), basis)


def _by_cones(problem: Problem, ball: Ball) -> _UncheckedFit:
    formulation = Formulation(problem, ball)
    return _read(formulation, minimise_squares(formulation.program, ball.rho))


def _read(formulation: Formulation, optimum: ConeOptimum) -> _UncheckedFit:
    bound = optimum.lower_bound
    if formulation.program.rows is None:
        bound = math.copysign(bound**2, bound)  # the program's objective is the risk's root
    coefficients, lam = formulation.coefficients(optimum.x), formulation.lam(optimum.x)
    return _UncheckedFit(coefficients, bound, lam, optimum.steps, optimum.waypoint)


def _checked(problem: Problem, ball: Ball, found: _UncheckedFit, basis: Vector | None) -> RobustFit:
    raw = found.coefficients
    if basis is not None:
        raw = attrs.evolve(raw, numeric=basis @ raw.numeric)
    if ball.rho == 0 and not problem.loss.attains_minimum and problem.z(raw).max() < 0:
        raise InputError(SEPARABLE)
    for coefficients in (_tidied(problem, raw), raw):
        worst = attack(problem, ball, coefficients, found.lam)
        if is_near(worst.risk, found.lower_bound):
            break
    gap = certified(worst.risk, found.lower_bound)
    return RobustFit(coefficients, worst, gap, found.steps, found.warm)


def _search(
    problem: Problem, ball: Ball, warm: Waypoint | LinearScore | None, *, rough: bool = False
) -> _UncheckedFit:
    unknowns = len(problem.metric) + int(problem.starts[-1])
    few = max(2000, 30 * unknowns, len(problem.weights) // 16)
    if (
        warm is None
        and ball.rho
        and len(problem.weights) > 5 * few
        and not problem.is_numeric_squares
    ):
        warm = _search(problem.thinned(few), ball, None, rough=True).warm
    if _newton.applies(problem, ball):
        start = warm if isinstance(warm, LinearScore) else None
        if found := _newton.proximal_newton(problem, ball.rho, start):
            return _UncheckedFit(found[0], found[1], None, found[2], found[0])
    formulation = Formulation(problem, ball)
    return _read(formulation, minimise(formulation.program, warm, rough=rough))


def row_space(problem: Problem, ball: Ball) -> tuple[Problem, Vector | None]:
    """In the Euclidean norm, the best coefficients are a combination of the rows."""
    rows, columns = problem.numeric.shape
    if ball.p != 2 or problem.allocation or columns <= max(rows, 100) or not problem.metric.all():
        return problem, None
    left, sizes, right = np.linalg.svd(problem.numeric / problem.metric, full_matrices=False)
    kept = sizes > CLOSE * sizes[0]
    unit = sizes[0] / math.sqrt(rows)
    numeric, metric = left[:, kept] * (sizes[kept] / unit), np.full(kept.sum(), 1 / unit)
    basis = right[kept].T / (unit * problem.metric[:, None])
    return attrs.evolve(problem, numeric=numeric, metric=metric), basis


def check_size(problem: Problem) -> None:
    counts = np.sort(np.diff(problem.starts))
    unknowns = len(problem.metric) + int(counts[:-1].sum())
    units = "numeric columns and levels, not counting the column with the most levels"
    remedy = "Merge rare levels, or reduce the columns."
    check_limit("The model has", unknowns, units, MAX_DENSE_UNKNOWNS, remedy)


def _tidied(problem: Problem, coefficients: LinearScore) -> LinearScore:
    numeric, effects = (
        np.where(np.abs(values) < _NEGLIGIBLE, 0.0, values)
        for values in (coefficients.numeric, coefficients.effects)
    )
    if problem.allocation:
        numeric /= numeric.sum()
    return LinearScore(numeric, effects, coefficients.intercept)
