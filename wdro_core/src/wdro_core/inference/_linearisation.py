"""Standard errors by linearisation, through every step that led to the weights.

A figure's influence, times the weights, is its derivative z in their logarithms. Going back
through the steps, each takes away a regression's fit (see `Derivative`). What is left is each
row's part in a total, whose variance the design gives.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._design import Design
from wdro_core.inference._errors import Error, Source, Terms, by_source, covariance_of, errors_of
from wdro_core.inference._figures import Figures
from wdro_core.inference._leverage import Leverage, pooling_of
from wdro_core.inference._statistic import Statistic
from wdro_core.inference._steps import Derivative, Step
from wdro_core.inference._sums import SumOfSquares
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import CHUNK, scaled_rows, weighted_gram
from wdro_core.tables import Table

# Up to this many units × figures they are formed outright, which loses no digits.
_DIRECT_WORK = 1_000_000
# A variance this small, beside the sum of squares that it came from, is rounding error.
DIRECT_NOISE, GRAM_NOISE = 1e-20, 1e-13


@attrs.frozen(eq=False, slots=False)
class Linearisation:
    """What all the statistics of one sample share, under one design."""

    table: Table
    weights: Vector
    design: Design
    steps: Sequence[Step]
    classic: bool

    def figures(self, statistic: Statistic, confidence: float) -> "LinearisedFigures":
        return LinearisedFigures(self, statistic, confidence)

    @cached_property
    def derivatives(self) -> list[Derivative]:
        """One for each step, the last step first."""
        return [step.derivative(self.design, classic=self.classic) for step in self.steps[::-1]]

    @cached_property
    def leverage(self) -> Leverage | None:
        if self.classic or not self.steps:
            return None
        return Leverage.of(self.design, self.weights, self.derivatives)

    @cached_property
    def loadings(self) -> sparse.csr_array:
        """Rows × the coefficients of all steps."""
        parts = [each.loadings for each in self.derivatives]
        if len(parts) > 1:
            return sparse.hstack(parts, format="csr")
        return parts[0] if parts else sparse.csr_array((self.table.rows, 0))

    @cached_property
    def explained(self) -> sparse.csr_array:
        """The loadings, summed within units."""
        if not self.steps:
            return sparse.csr_array((len(self.design.squares.factors), 0))
        return self.design.totals(np.ones(self.table.rows), self.loadings)

    @cached_property
    def responses(self) -> list[tuple[Source, SumOfSquares, sparse.csr_array]]:
        """The variance from nonresponse that the fpc took off: its squares and its loadings."""
        found = []
        for at, (step, own) in enumerate(zip(self.steps[::-1], self.derivatives, strict=True)):
            if own.response and self.design.chances.any():
                parts = [each.loadings for each in self.derivatives]
                parts[at:] = [own.response.loadings, *(0 * part for part in parts[at + 1 :])]
                squares = SumOfSquares.uncentred(self.design.chances * (1 - own.response.rates))
                source = Source(step, freedom=0)  # the design's stand for it
                found.append((source, squares, sparse.hstack(parts, format="csr")))
        return found

    @cached_property
    def _couplings(self) -> list[list[sparse.csr_array]]:
        """How the fit of each later step shows in the moments of an earlier one."""
        steps = self.derivatives
        return [[s.gauges.T @ later.loadings for later in steps[:i]] for i, s in enumerate(steps)]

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
    def target_covariances(self) -> list[tuple[Source, Vector]]:
        groups = by_source(errors_of(self.targets))
        return [(group[0].source, covariance_of(group)) for group in groups]

    @cached_property
    def source(self) -> Source:
        return Source(self.design, self.table, self.design.freedom)


class LinearisedFigures(Figures):
    def __init__(self, method: Linearisation, statistic: Statistic, confidence: float) -> None:
        self.method = method
        self._squares = method.leverage.squares if method.leverage else method.design.squares
        self._pooling = np.ones(len(statistic.values))
        super().__init__(statistic, method.design, confidence)

    @cached_property
    def _totals(self) -> sparse.csr_array:
        return self.method.design.totals(self.method.weights, self.factored[0])

    @cached_property
    def row_parts(self) -> sparse.csr_array:
        return scaled_rows(self.method.weights, self.factored[0])

    @cached_property
    def _moments(self) -> list[sparse.csr_array]:
        return [(self.row_parts.T.tocsr() @ each.gauges).T for each in self.method.derivatives]

    def fit(self, mixing: sparse.csc_array | Vector) -> tuple[Vector, Vector]:
        """Return what `Linearisation.fit` does, for these mixtures of the variables."""
        if not self._moments:
            return (np.zeros((0, mixing.shape[1])),) * 2
        return self.method.fit([_dense(moments @ mixing) for moments in self._moments])

    def _components(self, freedom: Vector) -> tuple[Vector, Vector]:
        method = self.method
        own, outside = self.residual_variances(self._squares, self._totals, method.explained)
        if (domain_sums := self._domain_sums()) is not None:
            pooling, satterthwaite = pooling_of(domain_sums)
            domain = self.statistic.domain_of_figure
            self._pooling, freedom = pooling[domain], satterthwaite[domain].clip(1, freedom)
        own = own * self._pooling
        for _, squares, loadings in method.responses:
            own += self.residual_variances(squares, self.row_parts, loadings)[0]
        if any(method.source.is_same(source) for source, _ in method.target_covariances):
            # The targets came from these same rows, as in two-phase sampling.
            return covariance_of(self.errors(np.eye(len(own)))).diagonal()[None].clip(0), freedom[
                None
            ]
        theirs = [np.full(len(own), source.freedom) for source, _ in method.target_covariances]
        return np.vstack([own, *outside]), np.vstack([freedom, *theirs])

    def _domain_sums(self) -> Vector | None:
        if (leverage := self.method.leverage) is None:
            return None
        domains = self.statistic.domains
        shares = np.abs(domains.weights) / np.abs(domains.weights).max()
        return leverage.domain_sums(self.method.design.totals(shares, domains.members))

    def residual_variances(
        self, squares: SumOfSquares, totals: sparse.csr_array, explained: sparse.csr_array
    ) -> tuple[Vector, Vector]:
        """Return each figure's sum of squared residuals, and its variance from the targets.

        `totals` and `explained` are the variables and the loadings, summed within the units of
        `squares`. The second result has a row for each source of estimated targets.
        """
        mixing, covariances = self.factored[1], self.method.target_covariances
        count, variance = mixing.shape[1], self._form(squares, totals, explained)
        step = max(1, CHUNK // max(self.method.loadings.shape[1], variance.height))
        own, outside = np.empty(count), np.empty((len(covariances), count))
        for start in range(0, count, step):
            part = slice(start, start + step)
            beta, effects = self.fit(mixing[:, part])
            own[part] = variance.of(part, beta)
            for row, (_, covariance) in zip(outside, covariances, strict=True):
                row[part] = (effects * (covariance @ effects)).sum(axis=0).clip(0)
        return own, outside

    def _form(
        self, squares: SumOfSquares, totals: sparse.csr_array, explained: sparse.csr_array
    ) -> Any:
        mixing = self.factored[1]
        form = _Direct if is_direct(mixing.shape[1], totals.shape[0]) else ByGrams.of_units
        return form(squares, totals, mixing, explained)

    def errors(self, coefficients: Vector) -> list[Error]:
        method, mixing = self.method, self.factored[1]
        coefficients = self.stretch[:, None] * coefficients
        mixed = mixing @ coefficients
        return [
            self._own_error(np.sqrt(np.nan_to_num(self._pooling))[:, None] * coefficients),
            *(
                self.residual_error(source, squares, self.row_parts, loadings, mixed)
                for source, squares, loadings in method.responses
            ),
            *(errors_of(method.targets, self.fit(mixed)[1]) if method.targets else ()),
        ]

    def _own_error(self, coefficients: Vector) -> Error:
        method, mixed = self.method, self.factored[1] @ coefficients
        return self.residual_error(
            method.source, self._squares, self._totals, method.explained, mixed
        )

    def residual_error(
        self,
        source: Source,
        squares: SumOfSquares,
        totals: sparse.csr_array,
        explained: sparse.csr_array,
        mixed: Vector,
    ) -> Error:
        """Return the residuals of mixtures of the variables; see `residual_variances`."""
        beta, count = self.fit(mixed)[0], mixed.shape[1]
        if is_direct(count, totals.shape[0]):
            return Error.dense(source, squares, totals @ mixed - explained @ beta)
        both = sparse.hstack([totals, explained], format="csr")
        return Error(source, squares, both, np.vstack([mixed, -beta]))


def is_direct(figures: int, units: int) -> bool:
    return figures == 1 or figures * units <= _DIRECT_WORK


def _dense(matrix: sparse.sparray | Vector) -> Vector:
    return np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())


@attrs.frozen(eq=False)
class _Direct:
    """The variance of each column of the unit totals own · mixing − explained · β."""

    squares: SumOfSquares
    own: sparse.csr_array
    mixing: sparse.csc_array
    explained: sparse.csr_array

    @property
    def height(self) -> int:
        return int(self.own.shape[0])

    def of(self, figures: slice, beta: Vector) -> Vector:
        totals = _dense(self.own @ self.mixing[:, figures])
        variances = self.squares.of(totals - self.explained @ beta)
        # What the targets fix exactly has a standard error of 0, not of rounding noise.
        noise = DIRECT_NOISE * (self.squares.factors @ totals**2)
        return np.where(variances > noise, variances, 0)


@attrs.frozen(eq=False)
class ByGrams:
    """The same as `_Direct`, without ever forming units × figures.

    It holds `own_squares`, the sums of factor · explained · own and of factor · explained², and
    the `SumOfSquares.centred` of own and of explained.
    """

    _mixing: sparse.csc_array
    _squares: Vector
    _cross: sparse.csr_array
    _gram: sparse.csr_array
    _centred: Sequence[tuple[sparse.csr_array, sparse.csr_array]]

    @classmethod
    def of_units(
        cls,
        squares: SumOfSquares,
        own: sparse.csr_array,
        mixing: sparse.csc_array,
        explained: sparse.csr_array,
    ) -> Self:
        cross, gram = (weighted_gram(explained, squares.factors, each) for each in (own, explained))
        centred = list(zip(squares.centred(own), squares.centred(explained), strict=True))
        return cls(mixing, own_squares(own, mixing, squares.factors), cross, gram, centred)

    @property
    def height(self) -> int:
        return int(self._centred[0][0].shape[0])

    def of(self, figures: slice, beta: Vector) -> Vector:
        mixed, squares = self._mixing[:, figures], self._squares[figures]
        fitted = self._gram @ beta - 2 * _dense(self._cross @ mixed)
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
