"""Standard errors by linearisation: how calibrated totals move when the sample does.

Let row i count (1 + δᵢ) times. Differentiating the optimality conditions of the weighting problem
shows that the total of y moves by Σ δᵢ wᵢ (yᵢ − xᵢ′β), with β = (X′SX + C)⁺ X′Sy. X holds the
targets' columns, S the slope of each weight in its multiplier, and C the inverse curvature of the
losses: 0 for exact targets, where this is Deville and Särndal's regression residual.

An interval target has a kink, so its derivative misleads: it is exact in one sample and absent in
the next. Such a column is regressed out as if exact, and then gets back the share of its own
sampling error that survives being clipped to the interval.
"""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import splu

from wdro_core.numerics import Codes, Vector
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._estimation._sampling import Design

Solver = Callable[[Vector], Vector]

_RIDGE = 1e-9
_CHUNK = 4_000_000  # entries of a dense block
_DIRECT_WORK = 50_000_000  # units × figures, past which Gram matrices are cheaper


def _gram(left: sparse.sparray, weights: Vector, right: sparse.sparray) -> sparse.csr_array:
    """Return left′ · diag(weights) · right."""
    scaled = left.T.tocsr(copy=True)
    scaled.data *= weights[scaled.indices]
    return scaled @ right.tocsr()


def _least_norm_solver(matrix: sparse.csr_array, sizes: Vector) -> Solver:
    """Factorise a semidefinite matrix. A direction counts as redundant if tiny beside `sizes`."""
    scale = np.divide(1, np.sqrt(sizes), np.zeros(len(sizes)), where=sizes > 0)[:, None]
    scaled = sparse.csr_array(matrix).multiply(scale).multiply(scale.T).tocsc()
    factors = splu(
        scaled + _RIDGE * sparse.eye_array(len(sizes), format="csc"),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )

    def solve(right: Vector) -> Vector:
        right = scale * right
        solution = factors.solve(right)
        for _ in range(3):  # refinement takes the ridge's bias out again
            solution += factors.solve(right - scaled @ solution)
        return np.asarray(scale * solution)

    return solve


class Regression:
    """The regression on the targets' columns, with those of interval targets kept apart.

    Attributes:
        contrasts: Columns × intervals. X @ contrasts is what the other targets leave unexplained
            of each interval column.
    """

    def __init__(
        self,
        columns: sparse.csr_array,
        slopes: Vector,
        softness: sparse.csr_array,
        intervals: Codes,
    ) -> None:
        gram = _gram(columns, slopes, columns)
        self._others = np.setdiff1d(np.arange(gram.shape[0]), intervals)
        block = (gram + softness)[self._others][:, self._others]
        self._solve_others = _least_norm_solver(block, gram.diagonal()[self._others])
        self.contrasts = np.zeros((gram.shape[0], len(intervals)))
        if len(intervals):
            self.contrasts[intervals, np.arange(len(intervals))] = 1
            self.contrasts -= self.on_others(gram[:, intervals].toarray())
            left = gram[intervals] @ self.contrasts
            self._solve_intervals = _least_norm_solver(left, gram.diagonal()[intervals])

    def on_others(self, moments: Vector) -> Vector:
        """Return the coefficients for moments X′Sy, leaving the interval columns out."""
        coefficients = np.zeros_like(moments)
        coefficients[self._others] = self._solve_others(moments[self._others])
        return coefficients

    def on_intervals(self, moments: Vector) -> Vector:
        """Return the coefficients of the contrasts, for the contrasts' own moments."""
        return self._solve_intervals(moments) if len(moments) else moments


def _clipped_deviation(half_widths: Vector) -> Vector:
    """Return the standard deviation of a standard normal clipped to ±half_width."""
    t = np.minimum(half_widths, 40.0)
    tails = special.erfc(t / np.sqrt(2))
    return np.asarray(np.sqrt(special.gammainc(1.5, t**2 / 2) + t**2 * tails))


@attrs.frozen(eq=False)
class Linearisation:
    """One calibration's columns, and what the design makes of them.

    Attributes:
        survival: For each interval column, the share of its sampling error left after weighting.
    """

    calibration: Calibration
    columns: sparse.csr_array
    slopes: Vector
    intervals: Codes
    regression: Regression
    survival: Vector

    @classmethod
    def of(cls, calibration: Calibration, weights: Vector, design: Design) -> "Linearisation":
        columns = sparse.csr_array(calibration.columns())
        softness = sparse.csr_array(calibration.softness())
        base = calibration.base_weights
        # With exact targets any consistent slope will do, and base weights are the convention.
        slopes = calibration.slopes() if softness.count_nonzero() else base / base.sum()
        half_widths = calibration.half_widths()
        intervals = np.flatnonzero(half_widths)
        regression = Regression(columns, slopes, softness, intervals)
        survival = np.zeros(len(intervals))
        if len(intervals):
            shares = weights[calibration.rows] / calibration.population_size
            totals = design.totals(calibration.rows, shares, columns)
            nothing = sparse.csr_array((design.units, 0))
            spread = np.sqrt(
                _variances(
                    design,
                    nothing,
                    sparse.csc_array((0, len(intervals))),
                    totals,
                    lambda part: regression.contrasts[:, part],
                )
            )
            with np.errstate(divide="ignore"):
                survival = _clipped_deviation(half_widths[intervals] / spread)
        return cls(calibration, columns, slopes, intervals, regression, survival)

    def coefficients(self, moments: Vector) -> Vector:
        """Return β for each column of moments X′Sy."""
        contrasts = self.regression.contrasts
        held = (1 - self.survival[:, None]) * self.regression.on_intervals(contrasts.T @ moments)
        return self.regression.on_others(moments) + contrasts @ held


def linearised_variances(
    calibrations: Sequence[Calibration],
    weights: Vector,
    design: Design,
    variables: sparse.csr_array,
    mixing: sparse.csc_array,
) -> Vector:
    """Return the variance of the weighted total of each column of variables @ mixing."""
    parts = [_Explained.of(each, weights, design, variables) for each in calibrations]
    sizes = np.array([each.population_size * each.size_is_split for each in calibrations])

    def coefficients(figures: slice) -> Vector:
        betas, on_sizes = zip(*(part.fit(mixing[:, figures]) for part in parts), strict=True)
        on_size = np.array(on_sizes)
        if sizes.any():  # the groups divide a known size, so one's gain is the others' loss
            on_size -= sizes @ on_size / sizes.sum()
        return np.vstack([*betas, on_size])

    return _variances(
        design,
        design.totals(slice(None), weights, variables).tocsr(),
        mixing,
        sparse.hstack([part.by_unit for part in parts] + [part.size_by_unit for part in parts]),
        coefficients,
    )


@attrs.frozen(eq=False)
class _Explained:
    """What one calibration accounts for in the totals of some variables.

    Where the population size is only the sum of the base weights, it brings a sampling error of
    its own, and is one more regressor.
    """

    linear: Linearisation
    by_unit: sparse.csc_array
    size_by_unit: sparse.csc_array
    moments: sparse.csr_array
    averages: Vector
    growth: Vector
    means: Vector

    @classmethod
    def of(
        cls, calibration: Calibration, weights: Vector, design: Design, variables: sparse.csr_array
    ) -> "_Explained":
        linear = Linearisation.of(calibration, weights, design)
        rows, size, base = calibration.rows, calibration.population_size, calibration.base_weights
        own, variables = weights[rows], variables[rows]
        return cls(
            linear,
            by_unit=design.totals(rows, own, linear.columns),
            size_by_unit=design.totals(rows, base * size / base.sum(), linear.columns[:, [0]]),
            moments=_gram(linear.columns, linear.slopes, variables),
            averages=variables.T @ own / size,
            growth=calibration.growth(),
            means=linear.columns.T @ own / size,
        )

    def fit(self, mixing: sparse.csc_array) -> tuple[Vector, Vector]:
        """Return the coefficients on the columns, and on the population size."""
        beta = self.linear.coefficients((self.moments @ mixing).toarray())
        return beta, self.growth[0] * ((self.means - self.growth) @ beta - mixing.T @ self.averages)


def _squares(own: sparse.csr_array, mixing: sparse.csc_array, factors: Vector) -> Vector:
    """Return factors @ (own @ mixing)², for a mixing from `Quantity.linearised`.

    Each figure mixes its own numerator with at most one denominator. Forming the product would
    copy a denominator once for every level.
    """
    count = mixing.shape[1]
    squares = apart = (mixing**2).T @ ((own**2).T @ factors)
    if mixing.shape[0] > count:
        below, entries = mixing[count:], own[:, :count].tocoo()
        partners = own[entries.row, count + abs(below).argmax(axis=0)[entries.col]]
        products = np.bincount(entries.col, factors[entries.row] * entries.data * partners, count)
        squares = apart + 2 * mixing.diagonal() * below.sum(axis=0) * products
    return np.where(squares > 1e-13 * apart, squares, 0)


def _variances(
    design: Design,
    own: sparse.csr_array,
    mixing: sparse.csc_array,
    explained: sparse.csc_array,
    coefficients: Callable[[slice], Vector],
) -> Vector:
    """Return the variance of each column of the unit totals own @ mixing − explained @ β."""
    count, factors = mixing.shape[1], design.factors
    direct = count <= 16 or count * design.units <= _DIRECT_WORK
    height = max(explained.shape[1], design.units if direct else len(design.scale))
    step = max(1, _CHUNK // height)
    if not direct:  # never form units × figures
        centring, own_squares = design.centring(), _squares(own, mixing, factors)
        cross, gram = _gram(explained, factors, own), _gram(explained, factors, explained)
        own_sums, explained_sums = centring @ own, centring @ explained

    variances = np.empty(count)
    for start in range(0, count, step):
        part = slice(start, start + step)
        mixed, beta = mixing[:, part], coefficients(part)
        if direct:
            totals = (own @ mixed).toarray()
            variance = design.variance(totals - explained @ beta)
            noise = 1e-20 * (factors @ totals**2)
        else:
            squares = own_squares[part]
            crossed = gram @ beta - 2 * (cross @ mixed)
            variance = squares + (beta * crossed).sum(axis=0)
            variance -= ((own_sums @ mixed - explained_sums @ beta) ** 2).sum(axis=0)
            noise = 1e-13 * squares
        # What the targets fix exactly has a standard error of 0, not of rounding noise.
        variances[part] = np.where(variance > noise, variance, 0)
    return variances
