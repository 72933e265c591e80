"""Jackknife and bootstrap replicate weights, each calibrated again."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import attrs
import numpy as np
from scipy import sparse

from wdro_core.errors import ConvergenceError, InfeasibleError, InputError
from wdro_core.numerics import Vector
from wdro_core.tables import Columns, Table
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._estimation._figures import Estimate, figures, statistic_figure
from wdro_core.weighting._estimation._linearisation import Linearisation, Regression
from wdro_core.weighting._estimation._quantities import Quantity, mean_of, proportion_of, total_of
from wdro_core.weighting._estimation._sampling import Design, random_stream

MAX_ENTRIES = 500_000_000  # rows × replicates: 4 GB
DEFAULT_BOOTSTRAPS = 500


@attrs.frozen(eq=False, repr=False)
class Replicates:
    """Replicate weights. A statistic's variance is Σ coefficient · (replicate − full estimate)².

    Attributes:
        method: `"jackknife"` or `"bootstrap"`.
        weights: Rows × replicates.
        coefficients: One for each replicate; R's survey calls them `rscales`.
    """

    method: str
    weights: Vector
    coefficients: Vector
    _full: Vector
    _table: Table
    _design: Design

    def __len__(self) -> int:
        return len(self.coefficients)

    def __repr__(self) -> str:
        return f"{len(self)} {self.method} replicates of {len(self.weights):,} weights"

    def mean(self, column: str, *, by: Columns | None = None, confidence: float = 0.95) -> Any:
        """Estimate a mean, as the weighting result's `mean` does."""
        return self._figures(mean_of(self._table, self._full, column, by), confidence)

    def total(
        self,
        column: str,
        *,
        by: Columns | None = None,
        confidence: float = 0.95,
        missing: str | None = None,
    ) -> Any:
        """Estimate a total, as the weighting result's `total` does."""
        return self._figures(total_of(self._table, self._full, column, by, missing), confidence)

    def proportion(
        self,
        column: str,
        level: object = None,
        *,
        by: Columns | None = None,
        confidence: float = 0.95,
    ) -> Any:
        """Estimate a proportion, as the weighting result's `proportion` does."""
        return self._figures(proportion_of(self._table, self._full, column, level, by), confidence)

    def estimate(
        self, statistic: Callable[[Vector], float], *, confidence: float = 0.95
    ) -> Estimate:
        """Estimate any function from weights to a number, such as a ratio or a coefficient.

        Use the bootstrap for quantiles: the jackknife is inconsistent for them.
        """
        values = np.array([statistic(each) for each in (self._full, *self.weights.T)], dtype=float)
        if values.ndim != 1:
            raise InputError(f"The statistic must return one number, not {values[0].size}.")
        if not (finite := np.isfinite(values)).all():
            place = finite.argmin()
            which = f"replicate {place - 1}" if place else "the full sample"
            raise InputError(f"The statistic is {values[place]} on {which}.")
        variance = self.coefficients @ (values[1:] - values[0]) ** 2
        return statistic_figure(values[0], variance, self._full, self._design, confidence)

    def _figures(self, quantity: Quantity, confidence: float) -> Any:
        squares = (quantity.evaluate(self.weights) - quantity.evaluate(self._full)[:, None]) ** 2
        # A small group is absent from some bootstrap samples; the others stand in for those.
        present = ~np.isnan(squares) @ self.coefficients
        stretch = np.divide(
            self.coefficients.sum(), present, np.ones(len(present)), where=present > 0
        )
        variances = np.nan_to_num(squares) @ self.coefficients * stretch
        return figures(quantity, self._full, variances, self._design, confidence)


def make_replicates(
    table: Table,
    weights: Vector,
    calibrations: Sequence[Calibration],
    design: Design,
    method: str,
    count: int | None,
    fay: float,
    seed: int | None,
) -> Replicates:
    """Perturb the base weights unit by unit, and calibrate each perturbed sample."""
    if not isinstance(fay, Real) or not 0 <= fay < 1:
        raise InputError(f"fay must be at least 0 and below 1, not {fay!r}.")
    if method == "jackknife":
        if count is not None or seed is not None:
            raise InputError(
                "The jackknife has one replicate for each sampling unit, so it takes no count or "
                'seed. Leave them out, or pass method="bootstrap".'
            )
        coefficients, changes = _jackknife(design)
    elif method == "bootstrap":
        count = DEFAULT_BOOTSTRAPS if count is None else count
        if not isinstance(count, Integral) or count < 2:
            raise InputError(f"count must be a whole number of at least 2, not {count!r}.")
        _check_size(len(weights), count)
        coefficients = np.full(count, 1 / count)
        changes = _bootstrap(design, count, random_stream(seed))
    else:
        raise InputError(f'method must be "jackknife" or "bootstrap", not {method!r}.')
    _check_size(len(weights), len(coefficients))

    steps = [_recalibration(each, weights, design) for each in calibrations]
    replicates = np.zeros((len(weights), len(coefficients)))
    for number, change in enumerate(changes):
        factors = (1 + (1 - fay) * change)[design.unit_of_row]
        if calibrations[0].size_is_split:  # the groups' sizes vary, but their sum is known
            sums = [each.base_weights @ factors[each.rows] for each in calibrations]
            factors *= sum(each.base_weights.sum() for each in calibrations) / sum(sums)
        for calibration, recalibrate in zip(calibrations, steps, strict=True):
            try:
                replicates[calibration.rows, number] = recalibrate(factors[calibration.rows])
            except (InfeasibleError, ConvergenceError) as error:
                raise type(error)(
                    f"The targets and bounds could not be met in {method} replicate {number}: it "
                    "leaves out sampling units that they depend on. Pass a larger fay, such as "
                    f"{(1 + fay) / 2:g}, which keeps every unit at a reduced weight, or use the "
                    "result's own mean, total and proportion, which need no replicates."
                ) from error
    replicates.flags.writeable = False
    return Replicates(method, replicates, coefficients / (1 - fay) ** 2, weights, table, design)


def _check_size(rows: int, count: int) -> None:
    if rows * count > MAX_ENTRIES:
        raise InputError(
            f"{count:,} replicates of {rows:,} rows pass the limit of {MAX_ENTRIES:,} weights. "
            f'Use method="bootstrap" with a count of at most {MAX_ENTRIES // rows:,}.'
        )


def _jackknife(design: Design) -> tuple[Vector, Iterator[Vector]]:
    """Return the coefficients, and each replicate's relative change in every unit's weight."""
    strata, spare = design.stratum_of_unit, np.maximum(design.sizes - 1, 1)
    dropped = np.flatnonzero(design.scale[strata])

    def changes() -> Iterator[Vector]:
        for unit in dropped:
            change = (strata == strata[unit]) / spare[strata[unit]]
            change[unit] = -1
            yield change

    return (design.scale * spare / design.sizes)[strata[dropped]], changes()


def _bootstrap(design: Design, count: int, random: np.random.Generator) -> Iterator[Vector]:
    """Draw n − 1 of each stratum's n units with replacement, rescaled as by Rao and Wu."""
    sizes, strata = design.sizes, design.stratum_of_unit
    in_order = np.argsort(strata, kind="stable")
    first, size = np.repeat(sizes.cumsum() - sizes, sizes - 1), np.repeat(sizes, sizes - 1)
    expansion = (sizes / np.maximum(sizes - 1, 1))[strata]
    alone = np.flatnonzero(sizes[strata] == 1)
    for _ in range(count):
        drawn = np.bincount(in_order[first + random.integers(size)], minlength=design.units)
        drawn[alone] = 2 * random.integers(2, size=len(alone))
        yield np.sqrt(design.scale)[strata] * (drawn * expansion - 1)


def _recalibration(
    calibration: Calibration, weights: Vector, design: Design
) -> Callable[[Vector], Vector]:
    """Return the function from factors on the base weights to calibrated weights."""
    own = weights[calibration.rows]
    linear = None
    if calibration.half_widths().any():
        linear = Linearisation.of(calibration, weights, design)

    def recalibrate(factors: Vector) -> Vector:
        if (factors == 1).all():
            return own
        replicate = calibration.recalibrate(factors)
        return replicate if linear is None else _unpinned(linear, own, factors, replicate)

    return recalibrate


def _unpinned(linear: Linearisation, own: Vector, factors: Vector, replicate: Vector) -> Vector:
    """Make a replicate's interval columns vary as they would between samples.

    An interval that binds in the sample binds in its replicates too, which would hide that the
    next sample may land at the other end. One regression step moves those columns alone.
    """
    columns, intervals = linear.columns, linear.intervals
    shares, size = own / own.sum(), replicate.sum()
    drift = linear.regression.contrasts.T @ (columns.T @ (shares * (factors - 1)))
    gap = (columns.T @ (shares - replicate / size))[intervals] + linear.survival * drift
    basis = np.abs(replicate) / size
    softness = sparse.csr_array(linear.calibration.softness())
    regression = Regression(columns, basis, softness, intervals)
    step = regression.contrasts @ regression.on_intervals(gap[:, None])
    return np.asarray(replicate + size * basis * (columns @ step[:, 0]))
