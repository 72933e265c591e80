"""The rows' share of the objective: the weighted mean of each row's worst scenario.

A scenario is one thing that may happen to a row, such as a changed label, or one linear piece of
its loss. Its value is `curve(z) + scalars · linear`, where
`z = sign · (design[row] · x + extra · x) + offset` and the scalars, such as λ, end x.
"""

from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np
from scipy import sparse

from wdro_core.estimators._engine._algebra import Matrix, NewtonMatrix, dense_if_faster
from wdro_core.estimators._engine._design import DesignMatrix
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import gram, scaled_rows


@attrs.frozen(eq=False)
class Partials:
    """A curve's value and derivatives in z and in the scalars s, for every scenario."""

    value: Vector
    z: Vector | float
    zz: Vector | None = None
    s: Vector | None = None
    zs: Vector | None = None
    ss: Vector | None = None


Curve: TypeAlias = Callable[[Vector, Vector, float], Partials]
"""Takes z, the scalars and μ."""


@attrs.frozen(eq=False)
class Scenarios:
    """Scenarios side by side. `linear` has a row for each scalar."""

    rows: Codes
    signs: Vector
    offsets: Vector
    linear: Vector
    extra: sparse.csr_array | None = None

    @staticmethod
    def joined(parts: "list[Scenarios]") -> "Scenarios":
        extra = None
        if widths := [part.extra.shape[1] for part in parts if part.extra is not None]:
            blocks = [
                sparse.csr_array((len(part.rows), widths[0])) if part.extra is None else part.extra
                for part in parts
            ]
            extra = sparse.vstack(blocks, format="csr")
        return Scenarios(
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.signs for part in parts]),
            np.concatenate([part.offsets for part in parts]),
            np.concatenate([part.linear for part in parts], axis=1),
            extra,
        )


@attrs.frozen(eq=False)
class RowState:
    """The scenarios at one x. `slack` is each one's distance below a smooth bound on its row."""

    partials: Partials
    score_slope: Vector
    scalar_slopes: Vector
    worst: Vector
    regret: Vector
    slack: Vector


class ScenarioRows:
    """Evaluates and differentiates scenarios. The first n are one for each of the n rows.

    `harms`, if given, says what `extra` is for straight pieces: for scenarios of positive sign,
    then of negative, the unknown that each of the row's levels adds to the value, or −1 for none.
    """

    def __init__(
        self,
        design: DesignMatrix,
        weights: Vector,
        curve: Curve,
        scenarios: Scenarios,
        harms: Codes | None = None,
    ) -> None:
        self._harms = harms if design.counts_levels else None
        self.design = design
        self.weights = weights
        self.curve = curve
        self.scenarios = scenarios
        self.scenario_weights = weights[scenarios.rows]
        self._count, self._base = design.matrix.shape
        self._later_rows = scenarios.rows[self._count :]
        self.alternatives = float(self.scenario_weights[self._count :].sum())

    def extended(self, more: Scenarios) -> "ScenarioRows":
        return ScenarioRows(
            self.design, self.weights, self.curve, Scenarios.joined([self.scenarios, more])
        )

    def only(self, kept: Codes) -> "ScenarioRows":
        old = self.scenarios
        extra = None if old.extra is None else old.extra[kept]
        new = Scenarios(
            old.rows[kept], old.signs[kept], old.offsets[kept], old.linear[:, kept], extra
        )
        return ScenarioRows(self.design, self.weights, self.curve, new)

    def total(self, values: Vector) -> Vector:
        """Sum over each row's scenarios."""
        if not len(self._later_rows):
            return values
        later = np.bincount(self._later_rows, values[self._count :], self._count)
        return values[: self._count] + later

    def spread(self, values: Vector) -> Vector:
        """Give each scenario its row's value."""
        return values.take(self.scenarios.rows)

    def _scalars(self, x: Vector) -> Vector:
        return x[len(x) - len(self.scenarios.linear) :]

    def prices(self, x: Vector) -> Vector:
        """What each scenario pays for its moves."""
        return np.asarray(np.abs(self._scalars(x) @ self.scenarios.linear))

    def _scores(self, x: Vector) -> Vector:
        scores = self.spread(self.design.matrix @ x[: self._base])
        return scores if self.scenarios.extra is None else scores + self.scenarios.extra @ x

    def _arguments(self, x: Vector) -> Vector:
        return self.scenarios.signs * self._scores(x) + self.scenarios.offsets

    def state(self, x: Vector, mu: float) -> RowState | None:
        """Evaluate at x, or return None outside the curve's domain."""
        scenarios, scalars = self.scenarios, self._scalars(x)
        partials = self.curve(self._arguments(x), scalars, mu)
        values = partials.value + scalars @ scenarios.linear
        if not np.isfinite(values.sum()):
            return None
        worst = values[: self._count].copy()
        np.maximum.at(worst, self._later_rows, values[self._count :])
        regret = self.spread(worst) - values
        # The bound that minimises the barrier makes μ / slack sum to 1 in each row.
        margin, slack = np.full(self._count, mu), regret + mu
        for _ in range(3 if len(self._later_rows) else 0):
            inverse = 1 / slack
            total = self.total(inverse)
            margin += total * (mu * total - 1) / self.total(inverse * inverse)
            slack = regret + self.spread(margin)
        slopes = scenarios.linear if partials.s is None else scenarios.linear + partials.s
        return RowState(partials, scenarios.signs * partials.z, slopes, worst, regret, slack)

    def smoothed(self, state: RowState) -> tuple[float, float]:
        """The mean bound on the rows, and the barrier that μ multiplies."""
        bounds = state.worst + (state.slack - state.regret)[: self._count]
        return float(self.weights @ bounds), -float(self.scenario_weights @ np.log(state.slack))

    def change(self, state: RowState, step: Vector) -> Vector:
        """How each scenario's value changes along a step, to first order."""
        return state.score_slope * self._scores(step) + self._scalars(step) @ state.scalar_slopes

    def gradient(self, state: RowState, chances: Vector, width: int) -> Vector:
        """The gradient of the mean value when each scenario has this chance within its row."""
        mass = self.scenario_weights * chances
        along_score = mass * state.score_slope
        extra = self.scenarios.extra
        result = np.zeros(width) if extra is None else along_score @ extra
        result[: self._base] += self.total(along_score) @ self.design.matrix
        result[width - len(state.scalar_slopes) :] += state.scalar_slopes @ mass
        return result

    def add_curvature(
        self, hessian: NewtonMatrix, state: RowState, chances: Vector, width: int
    ) -> None:
        """Add the curves' own curvature, and the spread of the gradients within each row."""
        partials, extra = state.partials, self.scenarios.extra
        mass = self.scenario_weights * chances
        stiffness = mass / state.slack
        share = chances / state.slack
        share /= self.spread(self.total(share))

        def centred(values: Vector) -> Vector:
            return values - self.spread(self.total(share * values))

        slope = centred(state.score_slope)
        own = np.zeros_like(mass) if partials.zz is None else mass * partials.zz
        base, everything = slice(self._base), slice(width)
        hessian.add(self.design.gram(self.total(own + stiffness * slope**2)), base, base)

        scalar_slopes = np.array([centred(row) for row in state.scalar_slopes])
        scalar_slopes = scalar_slopes.reshape(-1, len(mass))
        stiff_scalars = stiffness * scalar_slopes
        own_cross = (
            0 * stiff_scalars if partials.zs is None else mass * self.scenarios.signs * partials.zs
        )
        cross = np.zeros((len(scalar_slopes), width))
        for row, values in zip(cross, own_cross + stiff_scalars * slope, strict=True):
            row[base] = self.total(values) @ self.design.matrix
        if extra is not None:
            cross += (own_cross + stiff_scalars * state.score_slope) @ extra
            mixed = own + stiffness * slope * state.score_slope
            if self._harms is not None:
                self._add_harms(hessian, self._harms, mixed, stiffness, centred)
            else:
                hessian.add_both_ways(self._across(self._summed(mixed, extra)), everything, base)
                self._add_extra(hessian, state, extra, own, share, stiffness)

        scalars = slice(width - len(scalar_slopes), width)
        hessian.add_both_ways(cross, scalars, everything)
        block = stiff_scalars @ scalar_slopes.T
        hessian.add(block if partials.ss is None else block + partials.ss @ mass, scalars, scalars)

    def _add_harms(
        self,
        hessian: NewtonMatrix,
        harms: Codes,
        mixed: Vector,
        stiffness: Vector,
        centred: Callable[[Vector], Vector],
    ) -> None:
        """Add the blocks of `extra` from counts of levels, which costs a tenth of its products."""
        signs, levels = self.scenarios.signs, harms[0] >= 0
        sides = [signs > 0, signs < 0]
        spreads = [centred(side.astype(float)) for side in sides]
        unknowns, base = harms[:, levels], np.arange(self._base)
        for own, side in zip(unknowns, sides, strict=True):
            weights = self.total(np.divide(mixed, signs, np.zeros_like(mixed), where=side))
            hessian.add_both_ways(self.design.level_grams(weights)[1][levels], own, base)
        for first, second in ((0, 0), (1, 1), (0, 1)):
            weights = self.total(stiffness * spreads[first] * spreads[second])
            block = self.design.level_grams(weights)[0][np.ix_(levels, levels)]
            add = hessian.add if first == second else hessian.add_both_ways
            add(block, unknowns[first], unknowns[second])

    def _summed(self, factors: Vector, matrix: sparse.csr_array) -> sparse.csr_array:
        """Sum the matrix's rows, times the factors, over each row's scenarios."""
        summing = sparse.csc_array(
            (factors, self.scenarios.rows, np.arange(len(factors) + 1)),
            shape=(self._count, len(factors)),
        )
        return summing.tocsr() @ matrix

    def _across(self, by_row: sparse.csr_array) -> Matrix:
        """Return by_rowᵀ · design. Few rows may have entries."""
        used = np.flatnonzero(np.diff(by_row.indptr))
        design = self.design.matrix[used]
        return by_row[used].T @ (dense_if_faster(design) if sparse.issparse(design) else design)

    def _add_extra(
        self,
        hessian: NewtonMatrix,
        state: RowState,
        extra: sparse.csr_array,
        own: Vector,
        share: Vector,
        stiffness: Vector,
    ) -> None:
        """Add the products of `extra` with itself. A row with just one needs no centring."""
        filled = np.diff(extra.indptr) > 0
        several = self.spread(self.total(filled.astype(float))) > 1
        rest = self.spread(self.total(share * ~filled))
        own = own + ~several * stiffness * rest * state.score_slope**2
        if len(used := np.flatnonzero(filled & (own > 0))):
            hessian.add(gram(extra[used], own[used]))
        if len(used := np.flatnonzero(several)):
            # Centring first avoids the cancellation of two terms of size 1 / μ.
            mean = self._summed(share * state.score_slope, extra)[self.scenarios.rows[used]]
            centred = scaled_rows(state.score_slope[used], extra[used]) - mean
            hessian.add(gram(centred, stiffness[used]))
