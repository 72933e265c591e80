"""Standard errors by linearisation, through every step that led to the weights.

As in Deville (1999) and Demnati and Rao (2004), a figure's influence function is its derivative in
each weight. Going back through the steps, each takes a regression's fit from it (see `Derivative`).
The residual is each row's part in a total, whose variance the design gives.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._design import Design
from wdro_core.inference._errors import (
    ErrorComponent,
    ErrorSource,
    Terms,
    by_source,
    covariance_of,
    errors_of,
)
from wdro_core.inference._estimate import CONFIDENCE
from wdro_core.inference._figures import Figures
from wdro_core.inference._leverage import Leverage, pooling_of
from wdro_core.inference._statistic import Statistic
from wdro_core.inference._steps import Derivative, Step
from wdro_core.inference._sums import SumOfSquares, as_column, dense
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import chunks, scaled_rows, weighted_gram, whitening
from wdro_core.tables import Table

# Up to this many units × figures they are formed outright, which loses no digits.
_DIRECT_WORK = 1_000_000
# A variance this small, beside the sum of squares that it came from, is rounding error.
DIRECT_NOISE, GRAM_NOISE = 1e-20, 1e-13


@attrs.frozen(eq=False)
class WeightSums:
    """The rows that have a weight, and sums over the weights."""

    rows: int
    total: float
    absolute: float
    squares: float
    design_total: float


@attrs.frozen(eq=False, slots=False)
class Linearisation:
    """What all the statistics of one sample share, under one design. It is computed when read."""

    table: Table
    design_weights: Vector
    design: Design
    steps: Sequence[Step]
    classic: bool

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)  # factorisations cannot be stored

    def figures(self, statistic: Statistic, confidence: float = CONFIDENCE) -> "LinearisedFigures":
        return LinearisedFigures(self, statistic, confidence)

    @property
    def weights(self) -> Vector:
        return self.steps[-1].weights if self.steps else self.design_weights

    @cached_property
    def weight_sums(self) -> WeightSums:
        own, start = self.weights, self.design_weights
        rows = int(np.count_nonzero(own))
        return WeightSums(rows, own.sum(), np.abs(own).sum(), float(own @ own), start.sum())

    @cached_property
    def shares(self) -> Vector:
        return np.abs(self.weights) / self.weight_sums.absolute

    @cached_property
    def as_sampled(self) -> Self | None:
        """The same if population tables with weights are samples, where the user has not said."""
        steps = [getattr(step, "as_sampled", None) or step for step in self.steps]
        return (
            attrs.evolve(self, steps=steps)
            if any(map(operator.is_not, steps, self.steps))
            else None
        )

    @cached_property
    def derivatives(self) -> list[Derivative]:
        """One for each step, the last step first."""
        return [step.derivative(self.design, classic=self.classic) for step in self.steps[::-1]]

    @cached_property
    def loadings(self) -> sparse.csr_array:
        """Rows × the coefficients of all steps."""
        return _side_by_side([each.loadings for each in self.derivatives])

    @cached_property
    def regressors(self) -> sparse.csr_array:
        """Rows × all that the steps fit; or else the intercept."""
        parts = [each.regressors for each in self.derivatives]
        return _side_by_side(parts or [as_column(np.ones(self.table.rows))])

    @cached_property
    def softness(self) -> sparse.csr_array:
        parts = [
            (each.regressors.shape[1],) * 2 if each.softness is None else each.softness
            for each in self.derivatives
        ]
        return sparse.block_diag(list(map(sparse.csr_array, parts or [(1, 1)])), format="csr")

    @cached_property
    def gram(self) -> sparse.csr_array:
        """That of the regressors, under the shares."""
        if len(self.steps) == 1 and (quicker := self.derivatives[0].gram):
            return quicker(self.shares)
        return weighted_gram(self.regressors, self.shares, self.regressors)

    @cached_property
    def root(self) -> Any:
        return whitening(self.gram + self.softness)

    @cached_property
    def leverage(self) -> Leverage | None:
        if self.classic or not self.steps or not (totals := self._leverage_totals()):
            return None
        return Leverage.of(self.design.squares, totals[0], totals[1], self.root)

    def _leverage_totals(self) -> Sequence[sparse.csr_array]:
        ones = as_column(np.ones(self.table.rows))
        return [self.design.totals(self.shares, each) for each in (self.regressors, ones)]

    @property
    def squares(self) -> SumOfSquares:
        """The design's, corrected for leverage where that applies."""
        return (self.leverage or self.design).squares

    @cached_property
    def explained(self) -> sparse.csr_array:
        """The loadings, summed within units."""
        if not self.steps:
            return sparse.csr_array((len(self.design.squares.factors), 0))
        return self.design.totals(np.ones(self.table.rows), self.loadings)

    @cached_property
    def responses(self) -> list[tuple[ErrorSource, SumOfSquares, sparse.csr_array]]:
        """The variance from nonresponse that the fpc took off: its squares and its loadings."""
        found = []
        for at, (step, own) in enumerate(zip(self.steps[::-1], self.derivatives, strict=True)):
            if own.response and (fractions := self.design.sampling_fractions).any():
                parts = [each.loadings for each in self.derivatives]
                parts[at:] = [own.response.loadings, *(0 * part for part in parts[at + 1 :])]
                squares = SumOfSquares.uncentred(fractions * (1 - own.response.rates))
                source = ErrorSource(step, freedom=0)  # the design's stand for it
                found.append((source, squares, sparse.hstack(parts, format="csr")))
        return found

    @cached_property
    def _couplings(self) -> list[list[sparse.csr_array]]:
        """How the fit of each later step shows in the moments of an earlier one."""
        steps = self.derivatives
        return [
            [s.instruments.T @ later.loadings for later in steps[:i]] for i, s in enumerate(steps)
        ]

    def fit(self, moments: Sequence[Vector]) -> tuple[Vector, Vector]:
        """Return the steps' coefficients, and the figures' derivatives in the estimated targets."""
        betas: list[Vector] = []
        effects: list[Vector] = []
        for step, own, couplings in zip(self.derivatives, moments, self._couplings, strict=True):
            left = own - sum(c @ beta for c, beta in zip(couplings, betas, strict=True))
            betas.append(step.coefficients(left))
            if step.target_effects:
                effects.append(step.target_effects(left, betas[-1]))
        return np.vstack(betas), np.vstack([*effects, betas[0][:0]])

    @cached_property
    def targets(self) -> list[Terms]:
        return [each.terms for step in self.steps[::-1] for each in step.estimated_targets]

    @cached_property
    def target_covariances(self) -> list[tuple[ErrorSource, Vector]]:
        groups = by_source(errors_of(self.targets))
        return [(group[0].source, covariance_of(group)) for group in groups]

    def target_variances(self, effects: Vector) -> list[Vector]:
        """Return the variances that each source of targets adds, given the effects from `fit`."""
        return [
            (effects * (own @ effects)).sum(axis=0).clip(0) for _, own in self.target_covariances
        ]

    @cached_property
    def source(self) -> ErrorSource:
        return ErrorSource(self.design, self.table, self.design.freedom)


def _side_by_side(parts: Sequence[sparse.csr_array]) -> sparse.csr_array:
    return parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")


class LinearisedFigures(Figures):
    def __init__(self, method: Linearisation, statistic: Statistic, confidence: float) -> None:
        self.method = method
        self._pooling = np.ones(len(statistic.values))
        super().__init__(statistic, method.design, confidence)

    @cached_property
    def _totals(self) -> sparse.csr_array:
        return self.method.design.totals(self.method.weights, self.factored[0])

    @cached_property
    def _row_totals(self) -> sparse.csr_array:
        return scaled_rows(self.method.weights, self.factored[0])

    @cached_property
    def _moments(self) -> list[sparse.csr_array]:
        return [
            (self._row_totals.T.tocsr() @ each.instruments).T for each in self.method.derivatives
        ]

    def fit(self, mixing: sparse.csc_array | Vector) -> tuple[Vector, Vector]:
        """Return what `Linearisation.fit` does, for these mixtures of the variables."""
        if not self._moments:
            return (np.zeros((0, mixing.shape[1])),) * 2
        return self.method.fit([dense(moments @ mixing) for moments in self._moments])

    def _components(self, freedom: Vector) -> tuple[Vector, Vector]:
        method = self.method
        own, outside = self._residual_variances(method.squares, self._totals, method.explained)
        if (domain_sums := self._domain_sums()) is not None:
            pooling, satterthwaite = pooling_of(domain_sums)
            domain = self.statistic.domain_of_figure
            self._pooling, freedom = pooling[domain], satterthwaite[domain].clip(1, freedom)
        own = own * self._pooling
        for _, squares, loadings in method.responses:
            own += self._residual_variances(squares, self._row_totals, loadings)[0]
        if any(method.source.is_same(source) for source, _ in method.target_covariances):
            # The targets came from these same rows, as in two-phase sampling.
            joint = covariance_of(self.errors(np.eye(len(own)))).diagonal()
            return joint[None].clip(0), freedom[None]
        theirs = [np.full(len(own), source.freedom) for source, _ in method.target_covariances]
        return np.vstack([own, *outside]), np.vstack([freedom, *theirs])

    def _domain_sums(self) -> Vector | None:
        if (leverage := self.method.leverage) is None:
            return None
        domains = self.statistic.domains
        shares = np.abs(domains.weights) / np.abs(domains.weights).max()
        return leverage.domain_sums(self.method.design.totals(shares, domains.members))

    def _residual_variances(
        self, squares: SumOfSquares, totals: sparse.csr_array, explained: sparse.csr_array
    ) -> tuple[Vector, Vector]:
        """Return each figure's sum of squared residuals, and its variance from the targets.

        `totals` and `explained` are the variables and the loadings, summed within the units of
        `squares`. The second result has a row for each source of estimated targets.
        """
        method, mixing = self.method, self.factored[1]
        variances, found = self._variance_formula(squares, totals, explained), []
        coefficients = sum(each.loadings.shape[1] for each in method.derivatives)
        for part in chunks(mixing.shape[1], max(coefficients, squares.averaging.shape[0])):
            beta, effects = self.fit(mixing[:, part])
            found.append([variances(part, beta), *method.target_variances(effects)])
        joined = np.hstack(found)
        return joined[0], joined[1:]

    def _variance_formula(
        self, squares: SumOfSquares, totals: sparse.csr_array, explained: sparse.csr_array
    ) -> Callable[[slice, Vector], Vector]:
        """Return the variances of totals · mixing − explained · β, given some figures and β."""
        mixing = self.factored[1]

        def direct(figures: slice, beta: Vector) -> Vector:
            own = dense(totals @ mixing[:, figures])
            variances = squares.of(own - explained @ beta)
            # What the targets fix exactly has a standard error of 0, not of rounding noise.
            return np.where(variances > DIRECT_NOISE * (squares.factors @ own**2), variances, 0)

        if is_direct(mixing.shape[1], totals.shape[0]):
            return direct
        cross, gram = (weighted_gram(explained, squares.factors, x) for x in (totals, explained))
        centred = list(zip(squares.centred(totals), squares.centred(explained), strict=True))
        own = own_squares(totals, mixing, squares.factors)
        return ExpandedSquares(mixing, own, cross, gram, centred).variances

    def errors(self, coefficients: Vector) -> list[ErrorComponent]:
        method, mixing = self.method, self.factored[1]
        coefficients = self.se_ratios[:, None] * coefficients
        mixed = mixing @ coefficients
        return [
            self._own_error(np.sqrt(np.nan_to_num(self._pooling))[:, None] * coefficients),
            *(
                self._residual_error(source, squares, self._row_totals, loadings, mixed)
                for source, squares, loadings in method.responses
            ),
            *(errors_of(method.targets, self.fit(mixed)[1]) if method.targets else ()),
        ]

    def _own_error(self, coefficients: Vector) -> ErrorComponent:
        method, mixed = self.method, self.factored[1] @ coefficients
        return self._residual_error(
            method.source, method.squares, self._totals, method.explained, mixed
        )

    def _residual_error(
        self,
        source: ErrorSource,
        squares: SumOfSquares,
        totals: sparse.csr_array,
        explained: sparse.csr_array,
        mixed: Vector,
    ) -> ErrorComponent:
        """Return the residuals of mixtures of the variables; see `_residual_variances`."""
        beta, count = self.fit(mixed)[0], mixed.shape[1]
        if is_direct(count, totals.shape[0]):
            return ErrorComponent.dense(source, squares, totals @ mixed - explained @ beta)
        both = sparse.hstack([totals, explained], format="csr")
        return ErrorComponent(source, squares, both, np.vstack([mixed, -beta]))


def is_direct(figures: int, units: int) -> bool:
    return figures == 1 or figures * units <= _DIRECT_WORK


@attrs.frozen(eq=False)
class ExpandedSquares:
    """The squared residuals multiplied out, so that units × figures is never formed.

    It holds `own_squares`, the sums of factor · explained · totals and of factor · explained², and
    the `SumOfSquares.centred` of totals and of explained.
    """

    _mixing: sparse.csc_array
    _squares: Vector
    _cross: sparse.csr_array
    _gram: sparse.csr_array
    _centred: Sequence[tuple[sparse.csr_array, sparse.csr_array]]

    def variances(self, figures: slice, beta: Vector) -> Vector:
        mixed, squares = self._mixing[:, figures], self._squares[figures]
        fitted = self._gram @ beta - 2 * dense(self._cross @ mixed)
        centres, pulls = (
            own @ mixed - fit @ beta if len(beta) else own @ mixed for own, fit in self._centred
        )
        variances = squares + (beta * fitted).sum(axis=0) - 2 * (centres * pulls).sum(axis=0)
        return np.where(variances > GRAM_NOISE * squares, variances, 0)


def own_squares(own: sparse.csr_array, mixing: sparse.csc_array, factors: Vector) -> Vector:
    """Return factors · (own · mixing)², for a mixing from `Statistic.factored`.

    Each figure mixes its own column with at most one shared one. Forming the product would copy
    that one for every figure of its domain.
    """
    count = mixing.shape[1]
    squares = apart = (mixing**2).T @ (factors @ own**2)
    if mixing.shape[0] > count:
        below, entries = mixing[count:], own[:, :count].tocoo()
        domain = np.arange(count) // (count // below.shape[0])
        partners = own[:, count:][entries.row, domain[entries.col]]
        products = np.bincount(entries.col, factors[entries.row] * entries.data * partners, count)
        squares = apart + 2 * below.sum(axis=0) * products
    return np.where(squares > GRAM_NOISE * apart, squares, 0)
