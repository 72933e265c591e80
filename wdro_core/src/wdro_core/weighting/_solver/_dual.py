"""The dual method: damped Newton steps on m unknowns, with one pass over the rows for each."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import attrs
import numpy as np
from scipy import sparse

from wdro_core.convex import LINEAR, Distance
from wdro_core.numerics import Vector
from wdro_core.weighting._solver._aims import Aims, Mask
from wdro_core.weighting._solver._blocks import Blocks, Moments, Query, RowBlock, moments
from wdro_core.weighting._solver._bounds import Bounds
from wdro_core.weighting._solver._curvature import DualHessian
from wdro_core.weighting._solver._step import NewtonModel, line_search

Progress: TypeAlias = Callable[[int, float], object]

TOLERANCE = 1e-11
"""The goal for each residual, relative to the size of its average."""

ROUNDING_FLOOR = 1e-9
"""The largest residual accepted once rounding has stopped all progress."""

_SWITCHED_OFF = -800.0  # exp underflows to 0 here


@attrs.frozen(eq=False, slots=False)
class DualProblem:
    """Rows, aims and bounds. The aims are on `mixing @ columns`, if there is a `mixing`."""

    blocks: Blocks
    aims: Aims
    bounds: Bounds
    mixing: Any = None

    def query(self, distance: Distance, y: Vector) -> Query:
        return Query(distance, self.bounds, y if self.mixing is None else self._unmixing @ y)

    @cached_property
    def _unmixing(self) -> Any:
        return self.mixing.T

    def averages(self, means: Vector) -> Vector:
        return means if self.mixing is None else np.asarray(self.mixing @ means)

    def confined(self, rows: Mask | None = None) -> Self:
        """Keep only the hard constraints, or those among `rows`."""
        rows = self.aims.is_hard if rows is None else self.aims.is_hard & rows
        mixing = sparse.eye_array(len(rows), format="csr") if self.mixing is None else self.mixing
        mixing = self.mixing if rows.all() else mixing[np.flatnonzero(rows)]
        return attrs.evolve(self, aims=self.aims.confined(rows), mixing=mixing)


@attrs.frozen(eq=False)
class DualPoint:
    """Dual variables, and what a pass found there."""

    y: Vector
    moments: Moments
    f: Vector
    residual: float
    error: float


@attrs.frozen(eq=False)
class Attempt:
    """The best point of a run, and how the run ended. "infeasible" is proved."""

    status: Literal["optimal", "infeasible", "stalled"]
    point: DualPoint
    iterations: int


@attrs.frozen(eq=False)
class DualOptimum:
    """A solved problem.

    Attributes:
        query: Gives the ratios, when it is put to the problem's blocks.
        y: The dual variables.
        means: The weighted mean of each column.
    """

    status: str
    method: str
    query: Query
    y: Vector
    means: Vector
    iterations: int
    primal_residual: float
    dual_residual: float


def run_dual(
    problem: DualProblem,
    distance: Distance,
    start: Vector | None = None,
    *,
    patience: int = 15,
    done: int = 0,
    progress: Progress | None = None,
) -> Attempt:
    """Iterate until optimal, until proved infeasible, or for `patience` steps without progress."""
    search = _DampedNewton(problem, distance)
    point = search.first_point(start)
    best, milestone, waited, iteration = point, point.error, 0, done
    if progress and done and point.error <= TOLERANCE:
        progress(done, point.residual)
    while point.error > TOLERANCE:
        rounding = 4e-15 * float(np.abs(best.y).max())
        if waited >= 3 and best.residual <= min(max(rounding, ROUNDING_FLOOR), 1e-8):
            break
        if waited and problem.aims.softness is not None and best.residual <= rounding:
            break
        if waited >= patience or not math.isfinite(point.error):
            return Attempt("stalled", best, iteration)
        point = search.step(point, best.error)
        iteration += 1
        best = min(best, point, key=lambda found: (found.residual > ROUNDING_FLOOR, found.error))
        if progress:
            progress(iteration, point.residual)
        milestone, waited = (
            (point.error, 0) if point.error < milestone / 2 else (milestone, waited + 1)
        )
        if waited and iteration > 1 and _separates(problem, point.y):
            return Attempt("infeasible", best, iteration)
    return Attempt("optimal", best, iteration)


class _DampedNewton:
    def __init__(self, problem: DualProblem, distance: Distance) -> None:
        self._problem, self._distance = problem, distance
        self._aims = problem.aims
        self._damping = 1e-3
        self._last_error = 0.0
        self._curvature: DualHessian | None = None

    def first_point(self, start: Vector | None) -> DualPoint:
        if start is not None and math.isfinite((point := self._at(start, hessian=False)).error):
            return point
        aims = self._aims
        y = np.zeros(len(aims.lower))
        if self._problem.bounds.floor == 0 and aims.softness is None:
            # Rows of a level with target 0 get exactly 0, and not ever smaller weights.
            y[aims.is_share & (aims.upper == 0)] = _SWITCHED_OFF
        point = self._at(y)
        # A level that is far off gets one step of proportional fitting: from there, Newton's
        # step would overshoot exponentially.
        far = aims.is_share & (aims.lower == aims.upper) & (aims.lower > 0) & (point.f > 0)
        jump = np.log(np.divide(aims.lower, point.f, out=np.ones_like(y), where=far))
        if self._distance.factorises and np.abs(jump).max() > 1:
            return self._along(point, jump, np.where(far, aims.lower, point.f), point.error)[0]
        return point

    def step(self, point: DualPoint, least_error: float) -> DualPoint:
        aims = self._aims
        # While steps converge this fast, the Hessian is no longer changing.
        settled = point.error < min(1e-4, self._last_error / 100)
        self._last_error = point.error
        if point.moments.hessian is None and not (settled and self._curvature):
            point = self._at(point.y)
        if point.moments.hessian is not None or self._curvature is None:
            self._curvature = DualHessian(point.moments.hessian, self._problem.mixing)
        curvature = self._curvature
        damping = self._damping * min(point.error, 1.0) * aims.typical
        damping += 1e-12 * curvature.diagonal + 1e-18 * aims.typical
        model = NewtonModel(aims, point.y, point.f, curvature, damping)
        tolerance = max(1e-4 * min(point.error, 1.0), TOLERANCE / 10) * self._sizes(point.f)
        step = model.best_step(tolerance)
        point, length = self._along(point, step, point.f + model.moved(step), least_error, settled)
        self._damping = self._damping / 10 if length == 1 else self._damping / max(length, 1e-6)
        self._damping = min(max(self._damping, 1e-12), 1.0)
        return point

    def _along(
        self,
        origin: DualPoint,
        step: Vector,
        aim: Vector,
        least_error: float,
        settled: bool = False,
    ) -> tuple[DualPoint, float]:
        """Search the dual of the problem that asks for exactly `aim`. It bounds the true one."""
        initial = float((origin.f - aim) @ step)
        reached = origin

        def slope_at(length: float) -> float:
            nonlocal reached
            reached = self._at(origin.y + length * step, length == 1 and not settled)
            if reached.error < 0.7 * least_error:
                return 0.0
            return float((reached.f - aim) @ step) if math.isfinite(reached.error) else math.inf

        if not initial < 0:
            return origin, 0.0
        if origin.residual <= ROUNDING_FLOOR and slope_at(1.0) > -initial:
            return origin, 1e-2  # slopes are too noisy here to search by
        length = line_search(slope_at, initial, flat=0.7) if reached is origin else 1.0
        return (reached if length else origin), length

    def _sizes(self, f: Vector) -> Vector:
        return np.maximum(np.maximum(self._aims.typical, np.minimum(np.abs(f), 1)), 1e-3)

    def _at(self, y: Vector, hessian: bool = True) -> DualPoint:
        problem = self._problem
        found = problem.blocks.total(moments, problem.query(self._distance, y), hessian)
        f = problem.averages(found.means)
        if not np.abs(f).max() < 1e100:
            return DualPoint(y, found, f, math.inf, math.inf)
        residual = self._aims.residual(f, y)
        return DualPoint(
            y, found, f, float(residual.max()), float((residual / self._sizes(f)).max())
        )


@attrs.frozen
class _Reach:
    """Sums that bound the greatest Σ wᵢ uᵢ over weights within their bounds."""

    at_best_bound: float
    at_lower_bound: float
    lower_mass: float
    top_score: float

    def __add__(self, other: Self) -> "_Reach":
        return _Reach(
            self.at_best_bound + other.at_best_bound,
            self.at_lower_bound + other.at_lower_bound,
            self.lower_mass + other.lower_mass,
            max(self.top_score, other.top_score),
        )


def _reach(block: RowBlock, query: Query) -> _Reach:
    block = block.listed
    scores = block.scores(query.y)
    mass = np.broadcast_to(block.units.mass, scores.shape)
    lower, upper = block.units.box(query.bounds)
    with np.errstate(invalid="ignore"):
        low = lower * scores
        best = mass @ np.maximum(low, upper * scores) if np.isfinite(upper).all() else math.inf
        top = scores.max(where=mass > 0, initial=-math.inf)
        return _Reach(float(best), float(mass @ low), float((mass * lower).sum()), float(top))


def _separates(problem: DualProblem, y: Vector) -> bool:
    """Say whether y proves infeasibility: y·f is less for all weights than the aims allow."""
    aims = problem.aims
    if aims.softness is not None:
        return False
    ends = np.where(y > 0, aims.lower, aims.upper)
    usable = np.isfinite(ends)
    y = np.where(usable, y, 0.0)
    needed = y[usable] @ ends[usable] - ROUNDING_FLOOR * np.abs(y).sum()
    reach = problem.blocks.total(_reach, problem.query(LINEAR, y))
    all_on_top = reach.at_lower_bound + (1 - reach.lower_mass) * reach.top_score
    return bool(reach.at_best_bound < needed or (math.isfinite(all_on_top) and all_on_top < needed))
