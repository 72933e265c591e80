"""Runs a method, and tells a problem without a solution from a solver that stopped short."""

from typing import Any

from wdro_core.errors import ConvergenceError
from wdro_core.numerics import Vector
from wdro_core.tables import Codes
from wdro_core.weighting._admm import run_admm
from wdro_core.weighting._blocks import LINEAR, Distance
from wdro_core.weighting._dual import Attempt, Optimum, Problem, Progress, run_dual
from wdro_core.weighting._feasibility import Nearest, find_nearest, has_room


class OutOfReach(Exception):
    """No weights exist. Callers explain that in their own terms, as an `InfeasibleError`."""

    def __init__(self, nearest: Nearest | None = None) -> None:
        self.nearest = nearest


def optimise(
    problem: Problem,
    distance: Distance | None,
    regularizer: Any,
    *,
    start: Vector | None = None,
    groups: Codes | None = None,
    progress: Progress | None = None,
) -> Optimum:
    """Use the dual method given a distance, or else ADMM. Raise `OutOfReach` if there is no solution."""
    if not has_room(problem):
        raise OutOfReach
    if distance is None:
        _converge(problem.confined(), LINEAR, None, None)
        return run_admm(problem, regularizer, groups=groups, progress=progress)
    attempt = _converge(problem, distance, start, progress)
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
) -> Attempt:
    attempt = run_dual(problem, distance, start, progress=progress)
    if attempt.status == "stalled":
        nearest = find_nearest(problem)
        if nearest.moved:
            raise OutOfReach(nearest)
        attempt = run_dual(
            problem,
            distance,
            attempt.point.y,
            patience=150,
            done=attempt.iterations,
            progress=progress,
        )
    if attempt.status == "infeasible":
        raise OutOfReach
    if attempt.status == "stalled":
        raise ConvergenceError(
            f"The dual method stopped after {attempt.iterations} iterations with a residual of "
            f"{attempt.point.residual:.2g}, though the hard targets seem within reach. They may "
            "lie at the very edge of it: loosen a target or a bound. With soft targets, check "
            "that each loss is convex, or raise lam."
        )
    return attempt
