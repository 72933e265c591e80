"""Writes a problem and a ball as a cone program for the interior-point method.

The program is the dual of the Wasserstein problem (Mohajerin Esfahani and Kuhn 2018). It needs the
loss's slopes and kink if that is piecewise, and otherwise its curve.
"""

import numpy as np
from scipy import sparse

from wdro_core.estimators._engine._categories import Branch, branches
from wdro_core.estimators._engine._cones import Cone, Inequalities, SecondOrder
from wdro_core.estimators._engine._curves import curve_for
from wdro_core.estimators._engine._design import DesignMatrix, squares_factor
from wdro_core.estimators._engine._interior import ConeProgram
from wdro_core.estimators._engine._pricing import CategoryPricing, Changes
from wdro_core.estimators._engine._problem import Ball, LinearScore, Problem
from wdro_core.estimators._engine._rows import ScenarioRows, Scenarios
from wdro_core.numerics import Codes, Vector

_NEARLY = 0.7  # of λ: changes that would pay at this price are listed at once, against overshooting
# The unknowns must start strictly inside their cones, and start near the size that they will have.
_LEAST_STEEPNESS, _FIRST_RELIEF, _FIRST_EXTREME = 1e-3, 0.01, 0.05


class Formulation:
    """The unknowns are the coefficients, then auxiliaries, then the scalars that rows depend on.

    The scalars are λ at power 1. At power 2 they are λρ and v / ρ, where v ≥ ‖coef‖² / λ; with
    smoothing, λρ and a bound on ‖coef‖. The factors of ρ keep them near 1 at any radius.
    """

    def __init__(self, problem: Problem, ball: Ball) -> None:
        self._problem, self._ball = problem, ball
        self._start: list[float] = []
        self._linear: dict[int, float] = {}
        self._inequalities = Inequalities()
        self._second_order: list[Cone] = []
        self._lam_unit = 1 / ball.rho if ball.power == 2 and ball.rho else 1.0
        self._scalars = 0
        self._extremes: Codes = np.zeros((2, 0), dtype=np.intp)
        self._harms: dict[float, Codes] = {}
        self._relief: dict[float, Codes] = {}

        first = problem.allocation.shares.centre if problem.allocation else 0.0
        self._numeric = self._unknowns(len(problem.metric), first)
        self._intercept = int(self._unknowns(1, 0.0)[0])
        self._effects = np.full(problem.starts[-1], -1)
        self._effects[problem.free_levels] = self._unknowns(len(problem.free_levels), 0.0)
        self._constrain_allocation()
        rows = self._fill()
        self.program = self._assemble(rows)

    def coefficients(self, x: Vector) -> LinearScore:
        effects = np.append(x, 0.0)[self._effects]
        return LinearScore(x[self._numeric], effects, float(x[self._intercept]))

    def lam(self, x: Vector) -> float | None:
        """The program's own λ, if it has one."""
        return float(x[-self._scalars]) * self._lam_unit if self._scalars else None

    def _unknowns(self, count: int, start: float | Vector) -> Codes:
        first = len(self._start)
        self._start.extend(np.broadcast_to(start, count))
        return np.arange(first, first + count)

    def _constrain_allocation(self) -> None:
        if (allocation := self._problem.allocation) is None:
            return
        self._linear[self._intercept] = allocation.intercept_price
        self._inequalities.add_below(allocation.shares.matrix, allocation.shares.bounds)
        if allocation.intercept_limit is not None:
            self._start[self._intercept] = min(0.0, allocation.intercept_limit - 1)
            self._inequalities.add((self._intercept, -1), constant=allocation.intercept_limit)

    def _fill(self) -> ScenarioRows | None:
        problem, ball = self._problem, self._ball
        if ball.rho and not ball.epsilon and problem.is_numeric_squares:
            self._root_mean_square()
            return None
        if ball.rho:
            self._price_moves()
        loss, kept = problem.loss, Branch(1, 1, 0.0)
        labels = [kept, *(b for b in branches(problem, ball) if b.flip < 0 and ball.rho)]
        if loss.piecewise and not (ball.rho and ball.epsilon):
            parts = [self._piece(kept, loss.low), *(self._piece(b, loss.high) for b in labels)]
        else:
            parts = [self._whole(branch) for branch in labels]
        design, curve = DesignMatrix(problem), curve_for(problem, ball)
        return ScenarioRows(
            design, problem.weights, curve, Scenarios.joined(parts), self._by_sign()
        )

    def _assemble(self, rows: ScenarioRows | None) -> ConeProgram:
        problem, width = self._problem, len(self._start)
        linear, tilt = np.zeros((2, width))
        linear[list(self._linear)] = list(self._linear.values())
        searching = bool(self._extremes.size) and not problem.loss.piecewise
        if searching:
            tilt[self._extremes] = 10 / self._extremes.shape[1]
        softened = bool(self._ball.rho and self._ball.epsilon)
        if self._scalars == 2:
            tilt[-2:] = 1.0, softened
        cones: list[Cone] = [self._inequalities.cone(width)] if self._inequalities.count else []
        conserved = None
        if problem.allocation:
            others = width - len(self._numeric)
            conserved = np.pad(problem.allocation.shares.conserved, ((0, 0), (0, others)))
        most_levels = np.diff(problem.starts).max(initial=0)
        return ConeProgram(
            linear,
            cones + self._second_order,
            rows,
            np.array(self._start),
            tilt,
            conserved,
            self._worse_scenarios if searching else None,
            mostly_zero=2 * most_levels > problem.starts[-1] + len(problem.metric),
            softened=softened,
            floor=-np.inf if softened or problem.allocation else 0.0,
        )

    def _first_steepness(self) -> float:
        """A value safely above the dual norm of the starting coefficients."""
        metric = self._problem.metric
        if allocation := self._problem.allocation:
            first = metric * allocation.shares.centre
            return 2 * float(np.linalg.norm(first, self._ball.dual_order)) + _LEAST_STEEPNESS
        return 1 / (1 + self._ball.rho)

    def _sizes(self, bound: float) -> Codes:
        """For the ∞ norm, whose dual is a sum, auxiliaries that bound each coefficient's size."""
        metric = self._problem.metric
        if self._ball.p != np.inf:
            return np.arange(0)
        first = metric * np.abs(self._start)[self._numeric]
        sizes = self._unknowns(len(metric), first + (bound - first.sum()) / (len(metric) + 1))
        for sign in (1, -1):
            self._inequalities.add((sizes, 1), (self._numeric, sign * metric))
        return sizes

    def _bound_steepness(self, bound: int, factor: float, sizes: Codes) -> None:
        """Require factor · x[bound] ≥ the dual norm of the numeric coefficients."""
        metric = self._problem.metric
        if not len(metric):
            self._inequalities.add((bound, 1))
        elif self._ball.p == 2:
            matrix = np.diag(np.r_[factor, metric])
            self._second_order.append(SecondOrder(np.r_[bound, self._numeric], matrix))
        elif self._ball.p == 1:
            for sign in (1, -1):
                self._inequalities.add((bound, factor), (self._numeric, sign * metric))
        else:
            self._inequalities.add((bound, factor), *((size, -1) for size in sizes))

    def _root_mean_square(self) -> None:
        """Minimise RMSE + ρ ‖coef‖, on a few rows that have the rows' own sums of squares."""
        problem = self._problem
        factor = squares_factor(problem)
        first = self._first_steepness()
        sizes = self._sizes(first)
        error, bound = self._unknowns(2, np.array([1 + np.linalg.norm(factor[:, -1]), first]))
        self._linear |= {error: 1.0, bound: self._ball.rho}
        self._bound_steepness(bound, 1.0, sizes)
        matrix = np.zeros((len(factor) + 1, factor.shape[1]))
        matrix[0, 0], matrix[1:, 1:] = 1, factor[:, :-1]
        unknowns = np.r_[error, self._numeric, self._intercept]
        self._second_order.append(SecondOrder(unknowns, matrix, np.r_[0, factor[:, -1]]))

    def _price_moves(self) -> None:
        """Add λ and every auxiliary unknown that ties it to the coefficients."""
        problem, ball = self._problem, self._ball
        first = self._first_steepness()
        sizes = self._sizes(first)
        if not ball.epsilon:
            self._add_auxiliaries()
        if ball.power == 1:
            least = problem.least_lam(ball)
            (lam,) = self._unknowns(1, problem.loss.lipschitz * first + least)
            self._inequalities.add((lam, 1), constant=-least)
            if problem.room is None:
                self._bound_steepness(lam, 1 / problem.loss.lipschitz, sizes)
        elif ball.epsilon:
            steep = min(problem.loss.lipschitz, 1 + 2 * ball.rho * first)
            lam, bound = self._unknowns(2, np.array([steep * first, first]))
            self._inequalities.add((lam, 1))
            self._bound_steepness(bound, 1.0, sizes)
        else:
            starts = np.array([first, 4 * first, first / 2])
            bound, lam, reach = self._unknowns(3, starts)
            self._bound_steepness(bound, 1.0, sizes)
            rotated = np.array([[0, 1, 1], [0, 1, -1], [2, 0, 0]], dtype=float)
            self._second_order.append(SecondOrder(np.array([bound, lam, reach]), rotated))
            if problem.loss.degree == 2:
                self._inequalities.add((reach, -ball.rho), constant=1.0)
        self._scalars = ball.power
        self._linear[lam] = ball.rho
        self._tie_auxiliaries(lam)

    def _add_auxiliaries(self) -> None:
        problem, loss = self._problem, self._problem.loss
        if problem.room is not None:
            for slope in (loss.low, loss.high):
                self._relief[slope] = self._unknowns(len(self._numeric), _FIRST_RELIEF)
        if not len(problem.movable):
            return
        # Bounds on each column's highest effect, and on its lowest one negated.
        self._extremes = self._unknowns(2 * len(problem.movable), _FIRST_EXTREME).reshape(2, -1)
        if loss.piecewise:
            labelled = problem.target_unit is None
            for slope in (loss.high, -loss.high) if labelled else (-loss.low, -loss.high):
                self._harms[slope] = np.full(problem.starts[-1], -1)
                levels = np.isin(problem.column_of, problem.movable)
                self._harms[slope][levels] = self._unknowns(levels.sum(), 2 * _FIRST_EXTREME)

    def _tie_auxiliaries(self, lam: int) -> None:
        problem, add = self._problem, self._inequalities.add
        for slope, relief in self._relief.items():
            add((relief, 1))
            add((relief, 1), (lam, 1), (self._numeric, -slope * problem.metric))
        if not self._extremes.size:
            return
        levels = np.flatnonzero(np.isin(problem.column_of, problem.movable))
        columns, effects = problem.column_of[levels], self._effects[levels]
        highest, lowest = self._extremes[:, np.searchsorted(problem.movable, columns)]
        add((highest, 1), (effects, -1))
        add((lowest, 1), (effects, 1))
        costs = problem.category_costs[columns] * self._lam_unit
        # On a linear piece each column is changed or not on its own merits, level by level.
        for slope, harms in self._harms.items():
            extreme = highest if slope > 0 else lowest
            add((harms[levels], 1))
            add((harms[levels], 1), (lam, costs), (extreme, -abs(slope)), (effects, slope))

    def _scalar_terms(self, prices: Vector, slope: float = 0.0) -> Vector:
        terms = np.array([-prices * self._lam_unit, 0 * prices + slope**2 * self._ball.rho / 4])
        return terms[: self._scalars]

    def _whole(self, branch: Branch) -> Scenarios:
        """A scenario for every row."""
        problem, count = self._problem, len(self._problem.weights)
        signs, offsets = branch.flip * problem.signs, branch.flip * problem.offsets
        linear = self._scalar_terms(np.full(count, branch.price))
        return Scenarios(np.arange(count), signs, offsets, linear)

    def _piece(self, branch: Branch, slope: float) -> Scenarios:
        """The same for one linear piece of the loss."""
        whole = self._whole(branch)
        signs, offsets = slope * whole.signs, slope * (whole.offsets - self._problem.loss.kink)
        linear = self._scalar_terms(np.full(len(signs), branch.price), slope)
        extra = self._piece_extra(slope, signs) if slope else None
        return Scenarios(whole.rows, signs, offsets, linear, extra)

    def _by_sign(self) -> Codes | None:
        """The unknowns for each level's harm to a rising score, then to a falling one."""
        slopes = sorted(self._harms, reverse=True)
        return np.array([self._harms[slope] for slope in slopes]) if slopes else None

    def _piece_extra(self, slope: float, signs: Vector) -> sparse.csr_array | None:
        """What a piece gains from changed categories, or from values that stop at their floor."""
        problem = self._problem
        if self._relief and (gains := problem.room) is not None:
            unknowns = np.broadcast_to(self._relief[slope], gains.shape)
        elif (harms := self._by_sign()) is not None:
            levels = problem.levels[:, problem.movable]
            rising, falling = harms[:, levels]
            unknowns, gains = np.where(signs[:, None] > 0, rising, falling), np.ones(levels.shape)
        else:
            return None
        rows, columns = gains.shape
        return sparse.csr_array(
            ((gains / signs[:, None]).ravel(), unknowns.ravel(), np.arange(rows + 1) * columns),
            shape=(rows, len(self._start)),
        )

    def _worse_scenarios(self, x: Vector, bar: Vector, first: bool) -> Scenarios | None:
        problem, ball, lam = self._problem, self._ball, self.lam(x)
        assert lam is not None
        lam, budget = (_NEARLY * lam, 2 * ball.budget) if first else (lam, ball.budget)
        coefficients = self.coefficients(x)
        z = problem.z(coefficients)
        inflation = 1 / (1 - ball.rho * x[-1]) if problem.loss.degree == 2 else 1.0
        parts = []
        for branch in branches(problem, ball):
            pricing = CategoryPricing(problem, coefficients.effects, z, branch, lam, inflation)
            found = pricing.above(bar, budget)
            if len(rows := found.rows):
                signs = branch.flip * problem.signs[rows]
                extra = self._changes(found, signs * branch.direction)
                offsets, linear = (
                    branch.flip * problem.offsets[rows],
                    self._scalar_terms(found.prices),
                )
                parts.append(Scenarios(rows, signs, offsets, linear, extra))
        return Scenarios.joined(parts) if parts else None

    def _changes(self, found: Changes, pushes: Vector) -> sparse.csr_array:
        """Replace these rows' own effects in these columns by the highest or the lowest."""
        rows, places, columns = found.rows, found.places, found.columns
        problem, pushes = self._problem, pushes[places]
        own = self._effects[problem.levels[rows[places], columns]]
        which = (pushes < 0).astype(np.intp), np.searchsorted(problem.movable, columns)
        free = own >= 0
        entries = np.r_[places, places[free]], np.r_[self._extremes[which], own[free]]
        factors = np.r_[pushes, -np.ones(free.sum())]
        return sparse.csr_array((factors, entries), shape=(len(rows), len(self._start)))
