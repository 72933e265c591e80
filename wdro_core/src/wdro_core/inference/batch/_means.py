"""The means of many measures in the groups of several variables."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np
from scipy import special

from wdro_core.errors import InputError
from wdro_core.inference._columns import Domains
from wdro_core.inference._design import Stages
from wdro_core.inference._errors import covariance_of, welch
from wdro_core.inference._estimate import critical_value
from wdro_core.inference._estimator import EstimateOptions, check_options, confidence_of
from wdro_core.inference._linearisation import GRAM_NOISE
from wdro_core.inference._replicates import Replicates
from wdro_core.inference._sample import WeightedSample
from wdro_core.inference._statistic import quotient
from wdro_core.inference._statistics._proportion import clopper_pearson, share_interval
from wdro_core.inference._statistics._ratio import Ratio
from wdro_core.inference.batch._covariances import LinearisedCovariances, ReplicatedCovariances
from wdro_core.inference.batch._measures import Mask, MeasuredGroup, Measures
from wdro_core.inference.batch._support import GroupSupport
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.gram import CHUNK

_EQUAL = 1e-12  # means this close, relatively, differ only by rounding


@attrs.frozen(eq=False, slots=False)
class GroupMeans:
    """Arrays of measures × groups, with NaN for a figure whose base is empty.

    Attributes:
        counts: The rows that a share counts.
        rows: The rows of the base.
        sizes: The sum of their weights.
        effective_sizes: Kish's.
        units: The sampling units behind them; infinite in a census.
        covariances: Measures × groups × groups; NaN with too few units to show a variance.
        most_freedom: The most degrees of freedom that a difference can have.
    """

    values: Vector
    counts: Vector
    rows: Vector
    sizes: Vector
    effective_sizes: Vector
    units: Vector
    freedom: Vector
    covariances: Vector
    is_share: Mask
    most_freedom: float
    confidence: float

    @property
    def se(self) -> Vector:
        return np.asarray(np.sqrt(np.einsum("mgg->mg", self.covariances)))

    def part(self, measures: slice) -> Self:
        *arrays, most, confidence = attrs.astuple(self, recurse=False)
        return type(self)(*(each[measures] for each in arrays), most, confidence)  # type: ignore[call-arg]

    @cached_property
    def _critical(self) -> Vector:
        return critical_value(self.freedom, self.confidence)

    @cached_property
    def _limit(self) -> Vector:
        """Clopper and Pearson's limit for shares of 0 or 1, which show no error; else 0."""
        limit = clopper_pearson(self.effective_sizes, self.units, self.confidence)
        return np.where(self.is_share[:, None] & np.isin(self.values, (0, 1)), limit, 0)

    @property
    def margins(self) -> Vector:
        return np.asarray(np.maximum(self._critical * self.se, self._limit))

    def intervals(self) -> tuple[Vector, Vector]:
        """Return the ends that `proportion` and `mean` give."""
        values, margins = self.values, self._critical * self.se
        plain = values - margins, values + margins
        lower, upper = np.where(
            self.is_share[:, None], share_interval(values, margins, self._limit), plain
        )
        return lower, upper

    def tests(self) -> Vector:
        """Return the se, the freedom and the p-value of differences: measures × groups × groups.

        A share of 0 or 1 is given the standard error that its margin implies.
        """
        implied = self._limit / self._critical
        each = np.broadcast_to((self.se**2 + implied**2)[:, :, None], self.covariances.shape)
        freedom = np.broadcast_to(self.freedom[:, :, None], each.shape)
        apart, freedoms = (np.stack([one, one.transpose(0, 2, 1)]) for one in (each, freedom))
        variances = apart.sum(axis=0) - 2 * self.covariances
        variances[variances < GRAM_NOISE * apart.sum(axis=0)] = 0
        first, second = self.values[:, :, None], self.values[:, None, :]
        differences = np.where(np.isclose(first, second, _EQUAL, atol=0), 0, np.abs(first - second))
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(differences == 0, 0 * variances, differences / np.sqrt(variances))
        joint = np.minimum(welch(apart, freedoms), self.most_freedom)
        return np.array([np.sqrt(variances), joint, 2 * special.stdtr(joint, -ratios)])


def group_means(
    sample: WeightedSample | Replicates,
    measures: Sequence[Measures],
    variables: Sequence[tuple[Codes, int]],
    options: EstimateOptions,
) -> list[list[GroupMeans]]:
    """Estimate each of `measures` by each variable: its codes, −1 for none, and its group count."""
    check_options(options)
    critical_value(1, confidence_of(options))  # refuses a bad one before the work
    batch = _MeansEstimator(sample, options)
    weighted = sample.full_weights != 0
    positions = [
        [np.flatnonzero((codes == group) & weighted) for group in range(count)]
        for codes, count in variables
    ]
    widest = max(count for _, count in variables)
    found = []
    for parts in _chunks(measures, len(weighted), widest * (batch.covariances.height + widest)):
        joined = Measures.joined(parts)
        means = [batch.means(joined, rows) for rows in positions]
        ends = np.cumsum([0, *map(len, parts)])
        found += [
            [each.part(slice(*ends[at : at + 2])) for each in means] for at in range(len(parts))
        ]
    return found


def _chunks(measures: Sequence[Measures], rows: int, cost: int) -> Iterator[list[Measures]]:
    """Gather as many questions as the scratch memory holds, at `cost` entries for a measure."""
    chunk: list[Measures] = []
    used = 0
    for each in measures:
        needed = 4 * rows + len(each) * cost
        if chunk and used + needed > CHUNK:
            yield chunk
            chunk, used = [], 0
        chunk.append(each)
        used += needed
    yield chunk


class _MeansEstimator:
    """What all the means of one sample share."""

    def __init__(self, sample: WeightedSample | Replicates, options: EstimateOptions) -> None:
        self._sample, self._options = sample, options
        self._sources: list[Any] = []
        self.covariances: LinearisedCovariances | ReplicatedCovariances
        if isinstance(sample, WeightedSample) and isinstance(sample.design, Stages | None):
            method = sample.linearisation(**options)
            self.covariances, leverage = LinearisedCovariances(method), method.leverage
            self._sources = [source for source, _ in method.target_covariances]
        else:
            sample = sample if isinstance(sample, Replicates) else sample.replicates()
            self.covariances, leverage = ReplicatedCovariances(sample), None
        self._method = sample.linearisation(**options | {"variance": "adjusted"})
        self._design, self._support = self._method.design, GroupSupport(self._method, leverage)
        self._from_own_rows = any(map(self._method.source.is_same, self._sources))

    def means(self, measures: Measures, positions: Sequence[Codes]) -> GroupMeans:
        groups = [MeasuredGroup(measures, rows, self._sample.full_weights) for rows in positions]
        rows, sizes, squares = np.stack([group.base_sums for group in groups], axis=-1)
        values = np.column_stack([group.means for group in groups]) + measures.offsets[:, None]
        units, freedom, pooling = self._support.of(groups)
        self._check_counts_or_sample(groups)
        if self._from_own_rows:
            parts = [np.array([self._alone(groups, at) for at in range(len(measures))])]
        else:
            parts = self.covariances.of(groups, pooling)
        covariances = np.sum(parts, axis=0)
        if len(parts) > 1:
            theirs = [np.full(freedom.shape, source.freedom) for source in self._sources]
            freedom = welch(np.einsum("pmgg->pmg", parts).clip(0), np.array([freedom, *theirs]))
        variances = np.einsum("mgg->mg", covariances)  # a view
        variances[:] = variances.clip(0)
        if not self._design.squares.factors.any():
            units = np.where(variances == 0, np.inf, units)
        variances[(units < Ratio.least_units) | (rows == 0)] = np.nan
        outside = 0 if self._from_own_rows else sum(source.freedom for source in self._sources)
        return GroupMeans(
            np.where(rows > 0, values, np.nan),
            np.column_stack([group.counts for group in groups]),
            rows,
            sizes,
            quotient(sizes**2, squares, 0),
            units,
            freedom,
            covariances,
            measures.is_share,
            self._design.freedom + outside,
            confidence_of(self._options),
        )

    def _alone(self, groups: Sequence[MeasuredGroup], measure: int) -> Vector:
        """Return one measure's covariances, from the sample's own statistics.

        Only these know how errors go together when the targets came from the sample's own rows.
        """
        sample, values = self._sample, groups[0].measures.column(measure)
        weights, codes = np.zeros(len(values)), np.zeros(len(values), dtype=np.intp)
        for at, group in enumerate(groups):
            weights[group.rows], codes[group.rows] = sample.full_weights[group.rows], at
        weights[np.isnan(values)] = 0
        if not weights.any():
            return np.zeros((len(groups),) * 2)
        places = np.arange(len(groups))
        domains = Domains(sample.table, weights, codes, list(places), 0 * places)
        figures = sample.figures(Ratio("figure in the tables", domains, values), **self._options)
        return covariance_of(figures.errors(np.eye(len(groups))))

    def _check_counts_or_sample(self, groups: Sequence[MeasuredGroup]) -> None:
        """Let the sample refuse the figure that depends most on how a population table is read."""
        if (sampled := self._method.as_sampled) is None:
            return
        ones = np.ones((len(groups[0].means), len(groups)))
        try:
            low, high = (
                np.einsum("pmgg->mg", LinearisedCovariances(each).of(groups, ones))
                for each in (self._method, sampled)
            )
        except InputError:  # then it refuses any figure
            low = high = ones
        worst = quotient(high, np.maximum(low, GRAM_NOISE * high), 0).max(axis=1).argmax()
        self._alone(groups, int(worst))
