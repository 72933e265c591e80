"""Runs a method, and tells a problem without a solution from a solver that stopped short."""

from typing import Any

from wdro_core.errors import ConvergenceError
from wdro_core.numerics import Vector
from wdro_core.tables import Codes
from wdro_core.weighting._admm import run_admm
from wdro_core.weighting._blocks import LINEAR, Distance
from wdro_core.weighting._dual import Attempt, Optimum, Problem, Progress, run_dual
from wdro_core.weighting._feasibility import find_nearest, has_room


def optimise(
    problem: Problem,
    distance: Distance | None,
    regularizer: Any,
    *,
    start: Vector | None = None,
    groups: Codes | None = None,
    progress: Progress | None = None,
) -> Optimum | None:
    """Use the dual method given a distance, or else ADMM. Return None if no weights exist."""
    if not has_room(problem):
        return None
    if distance is None:
        if _converge(problem.confined(), LINEAR, None, None) is None:
            return None
        return run_admm(problem, regularizer, groups=groups, progress=progress)
    attempt = _converge(problem, distance, start, progress)
    if attempt is None:
        return None
    point = attempt.point
    return Optimum(
        "optimal",
        "dual",
        problem.query(distance, point.y),
        point.y,
        point.moments.means,
        attempt.iterations,
        float(problem.aims.violation(point.f).max()),
        point.residual,
    )


def _converge(
    problem: Problem, distance: Distance, start: Vector | None, progress: Progress | None
) -> Attempt | None:
    attempt = run_dual(problem, distance, start, progress=progress)
    if attempt.status == "stalled":
        if find_nearest(problem).moved:
            return None
        attempt = run_dual(
            problem,
            distance,
            attempt.point.y,
            patience=150,
            done=attempt.iterations,
            progress=progress,
        )
    if attempt.status == "infeasible":
        return None
    if attempt.status == "stalled":
        raise ConvergenceError(
            f"The dual method stopped after {attempt.iterations} iterations with a residual of "
            f"{attempt.point.residual:.2g}, though the hard targets seem within reach. They may "
            "lie at the very edge of it: loosen a target or a bound. With soft targets, check "
            "that each loss is convex, or raise lam."
        )
    return attempt
