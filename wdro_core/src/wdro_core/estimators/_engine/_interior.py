"""A primal-dual interior-point method whose unknowns are only the model's own.

Each row's worst scenario is smoothed by a barrier of size μ, so no row adds an unknown and none
limits a step. A line search on the smoothed objective makes it converge from any start. It stops
when its multipliers are feasible and bound the distance to the optimum. Second-order cones have the
scaling of Nesterov and Todd (1997). It sees the loss only through the program's rows.
"""

import math
from collections.abc import Callable

import attrs
import numpy as np

from wdro_core.errors import ConvergenceError
from wdro_core.estimators._engine._algebra import NewtonMatrix
from wdro_core.estimators._engine._cones import Cone
from wdro_core.estimators._engine._rows import RowState, ScenarioRows, Scenarios
from wdro_core.estimators._engine._tolerances import (
    ARMIJO,
    KEPT_MULTIPLIER,
    ROUNDING,
    TO_BOUNDARY,
    TOLERANCE,
    risk_scale,
)
from wdro_core.numerics import Vector

MAX_STEPS = 1000
FIRST_MU = 0.1  # about the size of a standardised loss
_WAYPOINT_MU = 1e-3  # far enough from the boundary that a similar program can start there
_SHRINK = 0.1  # of μ, each time that the point is centred
# A point is centred when Newton's decrement is this part of μ: at first, at first where μ also
# rounds the curve, and at the least, after restarts.
_CENTRED, _CENTRED_SOFTENED, _BEST_CENTRED = 0.3, 0.1, 1e-3
_PATIENCE = 25  # steps at one μ, where about three are usual
_MANY_SCENARIOS = 5_000  # beyond these, dropping stale ones saves more than finding them again
_VIOLATION = 0.1  # of μ: a scenario that beats its row by less is lost in the smoothing
_STALE = 0.1  # of a few scenarios, only those this far below their row's worst are dropped
_SLACK = 1.01  # so that rounding in μ does not skip the waypoint
# A scenario is kept while it is this near to its row's worst.
_NEAR_IN_MU, _NEAR_IN_PRICE = 30, 0.01
# With μ as its factor, this ridge keeps x bounded along directions that nothing else prices.
_RIDGE = 1e-6


@attrs.frozen(eq=False)
class ConeProgram:
    """Minimise `linear · x` plus the rows' mean worst value, within the cones.

    Attributes:
        start: Strictly inside the cones.
        tilt: A further linear term that vanishes with μ, for unknowns that may go unused.
        conserved: If given, orthonormal rows such that `conserved · x` keeps its first value.
        worse_scenarios: Given x and a value for each row, finds unlisted scenarios above it:
            if its last argument is true, none is listed yet, and it adds those nearly above.
        softened: Whether the rows' curve itself is rounded by μ.
        floor: A value that the objective cannot go below.
    """

    linear: Vector
    cones: list[Cone]
    rows: ScenarioRows | None
    start: Vector
    tilt: Vector
    conserved: Vector | None = None
    worse_scenarios: Callable[[Vector, Vector, bool], Scenarios | None] | None = None
    mostly_zero: bool = False
    softened: bool = False
    floor: float = -math.inf


@attrs.frozen(eq=False)
class Waypoint:
    """A point near the central path, from which a similar program can start."""

    x: Vector
    mu: float


@attrs.frozen(eq=False)
class ConeOptimum:
    x: Vector
    lower_bound: float
    steps: int
    waypoint: Waypoint


@attrs.frozen(eq=False)
class _InteriorPoint:
    x: Vector
    slacks: list[Vector]
    rows: RowState | None
    objective: float
    smoothed: float
    barrier: float

    def merit(self, mu: float) -> float:
        return self.smoothed + mu * self.barrier


def minimise(program: ConeProgram, warm: object = None, *, rough: bool = False) -> ConeOptimum:
    """Start from `warm` if it is a waypoint that fits. If `rough`, stop at the next waypoint."""
    if isinstance(warm, Waypoint) and len(warm.x) == len(program.start):
        return _Solver(program, warm).run(rough)
    return _Solver(program, None).run(rough)


class _Solver:
    def __init__(self, program: ConeProgram, warm: Waypoint | None) -> None:
        self.program, self.rows = program, program.rows
        self.width = len(program.start)
        restarted = warm and self._restart(warm.x, warm.mu)
        if not (restarted or self._restart(program.start, FIRST_MU)):
            raise ConvergenceError(
                "The loss overflows at the solver's start. Look for a radius, cost or epsilon "
                "many orders of magnitude from 1."
            )
        self._listed = len(self.chances)
        self._dropped_at = math.inf

    def _restart(self, x: Vector, mu: float) -> bool:
        """Stand at x with the multipliers of the central path, if x is within the domain."""
        self.mu = mu
        if (point := self._evaluate(x)) is None:
            return False
        self.point = point
        pairs = zip(self.program.cones, point.slacks, strict=True)
        self.multipliers = [mu * cone.central(slack) for cone, slack in pairs]
        self.chances = mu / point.rows.slack if point.rows else np.zeros(0)
        return True

    def _evaluate(self, x: Vector) -> _InteriorPoint | None:
        program = self.program
        slacks = [cone.slack(x) for cone in program.cones]
        barrier = float(program.tilt @ x + _RIDGE / 2 * (x @ x))
        barrier += sum(cone.barrier(s) for cone, s in zip(program.cones, slacks, strict=True))
        if not math.isfinite(barrier):
            return None
        linear = float(program.linear @ x)
        if self.rows is None:
            return _InteriorPoint(x, slacks, None, linear, linear, barrier)
        state = self.rows.state(x, self.mu)
        if state is None:
            return None
        bound, row_barrier = self.rows.smoothed(state)
        objective = linear + float(self.rows.weights @ state.worst)
        return _InteriorPoint(x, slacks, state, objective, linear + bound, barrier + row_barrier)

    def run(self, rough: bool) -> ConeOptimum:
        program, waypoint, bound = self.program, None, self.program.floor
        closeness, waited = _CENTRED_SOFTENED if program.softened else _CENTRED, 0
        for steps in range(1, MAX_STEPS + 1):
            searched = steps % 2 == 1  # a search costs nearly as much as a step
            if searched:
                self._add_worse_scenarios()
            point, waited = self.point, waited + 1
            gradients, directions = self._newton_system()
            decrement = abs(float((gradients @ [1, self.mu]) @ (directions @ [1, self.mu])))
            centred = decrement <= closeness * self.mu
            if centred and waypoint is None and self.mu <= _SLACK * _WAYPOINT_MU:
                waypoint = Waypoint(point.x, self.mu)
                if rough:
                    return ConeOptimum(point.x, bound, steps, waypoint)

            # On the central path the gap is μ times the degree.
            tolerance = TOLERANCE * risk_scale(point.objective)
            pull = program.tilt @ np.abs(point.x) + _RIDGE * (point.x @ point.x) + program.softened
            degree = float(len(program.cones) + (self.rows.alternatives if self.rows else 0) + pull)
            shrinking = centred and self.mu * degree > tolerance / 2
            if shrinking:
                self.mu, waited = max(self.mu * _SHRINK, tolerance / (3 * degree)), 0
            step = directions @ [1, self.mu]
            slope = float((gradients @ [1, self.mu]) @ step)
            chances, multipliers = self._predicted_multipliers(step)
            if (
                max(self.mu * degree, decrement) <= 100 * tolerance
                and decrement <= 10 * closeness * self.mu
            ):
                gap = self._gap(chances, multipliers) + abs(slope) + self.mu * float(pull)
                bound = max(bound, point.objective - gap)
            # Where rounding bars the last digits, a slightly wider proven gap is accepted.
            proven = point.objective - bound <= tolerance * (1 if waited < _PATIENCE else 50)
            if proven and (searched or program.worse_scenarios is None):
                if not program.cones and self.rows and not self.rows.alternatives:
                    # The objective is smooth, so the step in hand doubles the digits of x.
                    self._line_search(step, slope, careful=False)
                    point = self.point
                return ConeOptimum(point.x, bound, steps, waypoint or Waypoint(point.x, self.mu))

            if shrinking and program.softened:
                self._restart(point.x, self.mu)
                self.multipliers = [dual / _SHRINK for dual in self.multipliers]
                continue
            self._line_search(step, slope, careful=waited > 6)
            self._update_multipliers(chances, multipliers)
            # Only at a new least μ, or the same scenarios could be dropped and found for ever.
            if shrinking and self.mu < min(_WAYPOINT_MU, self._dropped_at / 2):
                self._drop_stale_scenarios()
            if waited > _PATIENCE and not program.softened:
                # Far from the path, a small μ leaves a narrow curved valley. Go back up the path.
                self._restart(self.point.x, min(100 * self.mu, FIRST_MU))
                closeness, waited = max(closeness / 10, _BEST_CENTRED), 0
        raise ConvergenceError(
            f"The solver could not prove its answer optimal in {MAX_STEPS} steps. Look for "
            "columns of extreme values, or for a radius or cost many orders of magnitude from 1."
        )

    def _add_worse_scenarios(self) -> None:
        find, before = self.program.worse_scenarios, self.point
        if find is None or before.rows is None or self.rows is None:
            return
        first = len(self.chances) == self._listed and self.mu > _WAYPOINT_MU / 2
        if (more := find(before.x, before.rows.worst + _VIOLATION * self.mu, first)) is None:
            return
        chances, multipliers = self.chances, self.multipliers
        untouched = np.ones(len(before.rows.worst), dtype=bool)
        untouched[more.rows] = False
        untouched = untouched[self.rows.scenarios.rows]
        self.rows = self.rows.extended(more)
        self._restart(before.x, self.mu)
        # A leap in the objective shows that μ had run ahead of the true distance to the optimum.
        leap = min((self.point.objective - before.objective) / 100, FIRST_MU)
        if leap > self.mu:
            self._restart(before.x, leap)
        else:
            np.copyto(self.chances[: len(chances)], chances, where=untouched)
            self.multipliers = multipliers

    def _drop_stale_scenarios(self) -> None:
        """Forget those found early on that have fallen far behind; they can be found again."""
        if self.rows is None or self.point.rows is None:
            return
        many = len(self.chances) > self._listed + _MANY_SCENARIOS
        # Of a few, only the first are worth the steps that it may take to find some again.
        if not many and (len(self.chances) < 2 * self._listed or self._dropped_at < math.inf):
            return
        self._dropped_at = self.mu
        near = _NEAR_IN_MU * self.mu + _NEAR_IN_PRICE * self.rows.prices(self.point.x)
        kept = self.point.rows.regret < (near if many else _STALE)
        kept[: self._listed] = True
        chances, multipliers = self.chances[kept], self.multipliers
        self.rows = self.rows.only(np.flatnonzero(kept))
        self._restart(self.point.x, self.mu)
        self.chances = chances / self.rows.spread(self.rows.total(chances))
        self.multipliers = multipliers

    def _newton_system(self) -> tuple[Vector, Vector]:
        """Return the gradient and the Newton step, each as a constant and a multiple of μ."""
        program, point = self.program, self.point
        ridge = np.full(self.width, self.mu * _RIDGE)
        curvature = NewtonMatrix(ridge, mostly_zero=program.mostly_zero)
        gradients = np.column_stack([program.linear, program.tilt + _RIDGE * point.x])
        for cone, slack, dual in zip(program.cones, point.slacks, self.multipliers, strict=True):
            cone.add_curvature(curvature, slack, dual)
            cone.add_gradient(gradients[:, 1], -cone.central(slack))
        if self.rows and point.rows:
            self.rows.add_curvature(curvature, point.rows, self.chances, self.width)
            for column, chances in enumerate(self._chances_at_rest(self.rows, point.rows)):
                gradients[:, column] += self.rows.gradient(point.rows, chances, self.width)
        if program.conserved is None:
            return gradients, -curvature.factorise()(gradients)
        kept = program.conserved
        solved = curvature.factorise()(np.column_stack([gradients, kept.T]))
        drift = kept @ solved
        directions = solved[:, 2:] @ np.linalg.solve(drift[:, 2:], drift[:, :2]) - solved[:, :2]
        return gradients, directions - kept.T @ (kept @ directions)

    def _chances_at_rest(self, rows: ScenarioRows, state: RowState) -> tuple[Vector, Vector]:
        """The next chances if x stood still, as a constant and a multiple of μ."""
        inverse = 1 / state.slack
        share = self.chances * inverse
        share /= rows.spread(rows.total(share))
        self._at_rest = share, inverse - share * rows.spread(rows.total(inverse))
        return self._at_rest

    def _predicted_multipliers(self, step: Vector) -> tuple[Vector, list[Vector]]:
        point, chances = self.point, self.chances
        if self.rows and point.rows:
            share, per_mu = self._at_rest
            change = self.rows.change(point.rows, step)
            change -= self.rows.spread(self.rows.total(share * change))
            chances = share + self.mu * per_mu + chances / point.rows.slack * change
        cones = zip(self.program.cones, point.slacks, self.multipliers, strict=True)
        return chances, [
            self.mu * cone.central(slack) - cone.response(slack, dual, cone.change(step))
            for cone, slack, dual in cones
        ]

    def _gap(self, chances: Vector, multipliers: list[Vector]) -> float:
        """The duality gap of these multipliers, which is infinite unless they are feasible."""
        gap, cones = 0.0, self.program.cones
        for cone, slack, dual in zip(cones, self.point.slacks, multipliers, strict=True):
            gap += float(slack @ dual) if math.isfinite(cone.barrier(dual)) else math.inf
        if self.rows and self.point.rows:
            if chances.min() < 0:
                return math.inf
            gap += float((self.rows.scenario_weights * chances) @ self.point.rows.regret)
        return gap

    def _line_search(self, step: Vector, slope: float, *, careful: bool) -> None:
        """Backtrack; if `careful`, then home in on the kink that spoilt the full step."""
        start = self.point
        pairs = zip(self.program.cones, start.slacks, strict=True)
        rooms = [cone.room(slack, cone.change(step)) for cone, slack in pairs]
        longest = min(1.0, TO_BOUNDARY * min(rooms, default=math.inf))
        ceiling = start.merit(self.mu) + ROUNDING * (1 + abs(start.smoothed))
        for length in longest * 0.5 ** np.arange(60):
            trial = self._evaluate(start.x + length * step)
            if trial is not None and trial.merit(self.mu) <= ceiling + ARMIJO * length * slope:
                self.point = trial
                break
        reach = length / 2
        for _ in range(8 if careful and length < longest else 0):
            for nearby in (length + reach, length - reach):
                trial = self._evaluate(start.x + nearby * step)
                if trial is not None and trial.merit(self.mu) < self.point.merit(self.mu):
                    self.point, length = trial, nearby
                    break
            reach /= 2

    def _update_multipliers(self, chances: Vector, multipliers: list[Vector]) -> None:
        cones = zip(self.program.cones, self.multipliers, multipliers, strict=True)
        self.multipliers = [cone.advance(old, new) for cone, old, new in cones]
        if self.rows and self.point.rows and self.rows.alternatives:
            central = self.mu / self.point.rows.slack
            chances = np.clip(np.maximum(chances, KEPT_MULTIPLIER * self.chances), central / 100, 1)
            self.chances = chances / self.rows.spread(self.rows.total(chances))
