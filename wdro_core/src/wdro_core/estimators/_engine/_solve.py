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
from wdro_core.estimators._engine._interior import Waypoint, minimise
from wdro_core.estimators._engine._losses import Logistic, Squares
from wdro_core.estimators._engine._problem import Ball, Coefficients, Problem
from wdro_core.estimators._engine._program import Formulation
from wdro_core.numerics import Vector
from wdro_core.numerics.limits import check_limit

MAX_DENSE_UNKNOWNS = 5_000
ACCEPTED_GAP = 1e-6
_NEGLIGIBLE = 1e-7
_FEW_ROWS = 100  # a cone for each scenario is quick up to about here
SEPARABLE = (
    "The classes are perfectly separable, so with rho=0 the logistic loss has no minimum and the "
    "coefficients grow without end. Use a rho above 0, such as 0.01."
)


@attrs.frozen(eq=False)
class Solution:
    """`gap` bounds the attack's risk less the optimum. `warm` can start a similar solve."""

    coefficients: Coefficients
    attack: Attack
    gap: float
    steps: int
    warm: Waypoint | Coefficients | None = None


@attrs.frozen(eq=False)
class _Candidate:
    coefficients: Coefficients
    lower_bound: float
    lam: float | None
    steps: int
    warm: Waypoint | Coefficients


def solve(problem: Problem, ball: Ball, previous: Solution | None = None) -> Solution:
    """Minimise the robust risk, starting from the solution at another radius if there is one."""
    reduced, basis = row_space(problem, ball)
    check_size(reduced)
    if constant := optimal_constant(problem, ball):
        return Solution(constant, attack(problem, ball, constant), 0.0, 0)
    warm = previous.warm if previous else None
    methods: list[Callable[[], _Candidate]] = [lambda: _search(reduced, ball, warm)]
    rows, levels = len(problem.weights), int(problem.starts[-1])
    changing = ball.rho and not ball.epsilon and len(problem.movable)
    if isinstance(problem.loss, Squares) and changing and levels <= MAX_DENSE_UNKNOWNS:
        interpolates = rows < min(levels + len(problem.metric), _FEW_ROWS)
        methods.insert(0 if interpolates else 1, lambda: _by_cones(reduced, ball))
    for method in methods[:-1]:
        with suppress(ConvergenceError):
            return _checked(problem, ball, method(), basis)
    return _checked(problem, ball, methods[-1](), basis)


def _by_cones(problem: Problem, ball: Ball) -> _Candidate:
    formulation = Formulation(problem, ball)
    optimum = minimise_squares(formulation.program, ball.rho)
    coefficients, lam = formulation.coefficients(optimum.x), formulation.lam(optimum.x)
    return _Candidate(coefficients, optimum.lower_bound, lam, optimum.steps, optimum.waypoint)


def _checked(problem: Problem, ball: Ball, found: _Candidate, basis: Vector | None) -> Solution:
    raw = found.coefficients
    if basis is not None:
        raw = attrs.evolve(raw, numeric=basis @ raw.numeric)
    if ball.rho == 0 and isinstance(problem.loss, Logistic) and problem.z(raw).max() < 0:
        raise InputError(SEPARABLE)
    for coefficients in (_tidied(problem, raw), raw):
        worst = attack(problem, ball, coefficients, found.lam)
        if is_near(worst.risk, found.lower_bound):
            break
    gap = certified(worst.risk, found.lower_bound)
    return Solution(coefficients, worst, gap, found.steps, found.warm)


def is_near(risk: float, lower_bound: float) -> bool:
    return abs(risk - lower_bound) <= ACCEPTED_GAP * (abs(risk) + 0.1)


def certified(risk: float, lower_bound: float) -> float:
    """Return the gap between a model's exact risk and the bound on the optimum, if it is small."""
    if not is_near(risk, lower_bound):
        raise ConvergenceError(
            f"The fitted model's worst-case risk is {risk - lower_bound:.2g} from the solver's "
            "bound on the optimum. Look for columns of extreme values, or a radius or cost many "
            "orders of magnitude from 1."
        )
    return max(risk - lower_bound, 0.0)


def _search(
    problem: Problem, ball: Ball, warm: Waypoint | Coefficients | None, *, rough: bool = False
) -> _Candidate:
    unknowns = len(problem.metric) + int(problem.starts[-1])
    few = max(2000, 30 * unknowns, len(problem.weights) // 16)
    by_sums = isinstance(problem.loss, Squares) and not len(problem.category_costs)
    if warm is None and ball.rho and len(problem.weights) > 5 * few and not by_sums:
        warm = _search(problem.thinned(few), ball, None, rough=True).warm
    if _newton.applies(problem, ball):
        start = warm if isinstance(warm, Coefficients) else None
        if found := _newton.proximal_newton(problem, ball.rho, start):
            return _Candidate(found[0], found[1], None, found[2], found[0])
    formulation = Formulation(problem, ball)
    fits = isinstance(warm, Waypoint) and len(warm.x) == len(formulation.program.start)
    waypoint = warm if isinstance(warm, Waypoint) and fits else None
    optimum = minimise(formulation.program, waypoint, rough=rough)
    bound = optimum.lower_bound
    if formulation.program.rows is None:
        bound = math.copysign(bound**2, bound)  # the program's objective is the risk's root
    coefficients, lam = formulation.coefficients(optimum.x), formulation.lam(optimum.x)
    return _Candidate(coefficients, bound, lam, optimum.steps, optimum.waypoint)


def row_space(problem: Problem, ball: Ball) -> tuple[Problem, Vector | None]:
    """In the Euclidean norm, the best coefficients are a combination of the rows."""
    rows, columns = problem.numeric.shape
    if ball.p != 2 or problem.allocation or columns <= max(rows, 100) or not problem.metric.all():
        return problem, None
    left, sizes, right = np.linalg.svd(problem.numeric / problem.metric, full_matrices=False)
    kept = sizes > 1e-12 * sizes[0]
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


def _tidied(problem: Problem, coefficients: Coefficients) -> Coefficients:
    """Round to 0 what is only the barrier's distance from it."""
    numeric, effects = (
        np.where(np.abs(values) < _NEGLIGIBLE, 0.0, values)
        for values in (coefficients.numeric, coefficients.effects)
    )
    if problem.allocation:
        numeric /= numeric.sum()
    return Coefficients(numeric, effects, coefficients.intercept)
