"""The estimates that a weighting result offers."""

from typing import TYPE_CHECKING, Any

from wdro_core.numerics import Vector
from wdro_core.tables import Columns, Table
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._estimation._figures import figures
from wdro_core.weighting._estimation._linearisation import linearised_variances
from wdro_core.weighting._estimation._quantities import Quantity, mean_of, proportion_of, total_of
from wdro_core.weighting._estimation._replicates import Replicates, make_replicates
from wdro_core.weighting._estimation._sampling import Design, Lonely, read_design


class Estimates:
    """Means, totals and proportions whose standard errors account for the weighting."""

    __slots__ = ()

    if TYPE_CHECKING:
        weights: Vector
        table: Table
        calibrations: tuple[Calibration, ...]
        same_within: str | None

    def mean(
        self,
        column: str,
        cluster: Columns | None = None,
        strata: Columns | None = None,
        fpc: str | float | None = None,
        *,
        by: Columns | None = None,
        confidence: float = 0.95,
        lonely: Lonely = "fail",
    ) -> Any:
        """Estimate a column's mean among the rows that have a value.

        Args:
            column: A numeric column of the table that was weighed.
            cluster: The column, or columns, naming each row's first-stage sampling unit within its
                stratum. By default the units are the `same_within` groups, or else the rows.
            strata: The column, or columns, naming each row's stratum.
            fpc: A column or a number: how many sampling units the stratum has in the population,
                or, if never above 1, the fraction of them that was sampled.
            by: The column, or columns, whose groups each get an estimate.
            confidence: The level of the interval.
            lonely: What a stratum with one sampling unit adds to the variance: its squared
                residual total (`"adjust"`), the average of the other strata (`"average"`) or
                nothing (`"certainty"`). By default it is an error.

        Returns:
            An `Estimate`; with `by`, a `Breakdown` that maps each group to one.
        """
        design = self._design(cluster, strata, fpc, lonely)
        return self._figures(mean_of(self.table, self.weights, column, by), design, confidence)

    def total(
        self,
        column: str,
        cluster: Columns | None = None,
        strata: Columns | None = None,
        fpc: str | float | None = None,
        *,
        by: Columns | None = None,
        confidence: float = 0.95,
        lonely: Lonely = "fail",
        missing: str | None = None,
    ) -> Any:
        """Estimate a column's total. The arguments and the result are those of `mean`.

        A column with gaps is refused unless `missing="zero"` counts them as 0.
        """
        design = self._design(cluster, strata, fpc, lonely)
        quantity = total_of(self.table, self.weights, column, by, missing)
        return self._figures(quantity, design, confidence)

    def proportion(
        self,
        column: str,
        level: object = None,
        cluster: Columns | None = None,
        strata: Columns | None = None,
        fpc: str | float | None = None,
        *,
        by: Columns | None = None,
        confidence: float = 0.95,
        lonely: Lonely = "fail",
    ) -> Any:
        """Estimate a level's share of the rows that have a value; other arguments as in `mean`.

        Returns:
            An `Estimate`. Without a `level`, a `Breakdown` by level; with `by`, one by group; with
            `by` and no level, one by `(group, level)`.
        """
        design = self._design(cluster, strata, fpc, lonely)
        quantity = proportion_of(self.table, self.weights, column, level, by)
        return self._figures(quantity, design, confidence)

    def replicates(
        self,
        method: str = "jackknife",
        cluster: Columns | None = None,
        strata: Columns | None = None,
        fpc: str | float | None = None,
        *,
        count: int | None = None,
        fay: float = 0.0,
        seed: int | None = None,
        lonely: Lonely = "fail",
    ) -> Replicates:
        """Make replicate weights, each calibrated to the same targets.

        Args:
            method: `"jackknife"` drops each sampling unit in turn (JK1, or JKn with strata).
                `"bootstrap"` is Rao and Wu's rescaled bootstrap.
            cluster: As in `mean`.
            strata: As in `mean`.
            fpc: As in `mean`.
            count: The number of bootstrap replicates, 500 by default.
            fay: The share of its weight that a dropped unit keeps. Raise it when tight bounds or
                rare levels leave some replicate unable to meet the targets.
            seed: Makes the bootstrap repeatable.
            lonely: As in `mean`.
        """
        design = self._design(cluster, strata, fpc, lonely)
        return make_replicates(
            self.table, self.weights, self.calibrations, design, method, count, fay, seed
        )

    def _design(
        self,
        cluster: Columns | None,
        strata: Columns | None,
        fpc: str | float | None,
        lonely: Lonely,
    ) -> Design:
        return read_design(self.table, cluster, strata, fpc, lonely, self.same_within)

    def _figures(self, quantity: Quantity, design: Design, confidence: float) -> Any:
        variables, mixing = quantity.linearised(self.weights)
        variances = linearised_variances(self.calibrations, self.weights, design, variables, mixing)
        return figures(quantity, self.weights, variances, design, confidence)
