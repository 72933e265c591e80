"""A calibration on Dask as a step of a sample, so that standard errors reflect it."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference.steps import Design, placed
from wdro_core.numerics import Vector
from wdro_core.tables import Table
from wdro_core.targets import Target
from wdro_core.weighting._dask_rows import PartitionWeigher
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._estimation._regression import CalibratedRows, LinearCalibration
from wdro_core.weighting._estimation._step import CalibrationStep, row_matrices
from wdro_core.weighting._estimation._target_errors import TargetErrors
from wdro_core.weighting._fingerprint import fingerprint
from wdro_core.weighting._fit import CalibrationFit
from wdro_core.weighting._sample import EncodedSample


@attrs.frozen(eq=False)
class CalibrationReader:
    """Gives a partition its part in the calibration. It runs on the workers."""

    weigher: PartitionWeigher
    fit: CalibrationFit
    mixing: Any
    fingerprint: int

    @property
    def names(self) -> tuple[Any, ...]:
        return tuple(self.weigher.reader.names)

    def check(self, partition: Table) -> int:
        return fingerprint(
            self.weigher.reader.reread(partition, self.weigher.known), partition.rows
        )

    def read(self, table: Table) -> "_PartitionRows":
        sample = self.weigher.reader.sample(table)
        calibration = Calibration(sample, self.fit, whole_mixing=self.mixing)
        return _PartitionRows(calibration, self.weigher.weights_of(sample, table.rows))


@attrs.frozen(eq=False, slots=False)
class _PartitionRows:
    calibration: Calibration
    weights: Vector

    @cached_property
    def _rows(self) -> Callable[..., CalibratedRows]:
        return cache(partial(CalibratedRows.read, self.calibration, self.weights))

    def matrices(self, *, classic: bool) -> Sequence[sparse.csr_array]:
        return row_matrices([self._rows(classic=classic)], len(self.weights))

    def sums(self, variation: Callable[[Vector, sparse.csr_array], Any], *, classic: bool) -> Any:
        rows, calibration, spread = self._rows(classic=classic), self.calibration, None
        if calibration.half_widths().any():
            columns = placed([rows.columns], [calibration.rows], len(self.weights))
            spread = variation(self.weights / calibration.population_size, columns)
        return *rows.sums(), spread


@attrs.frozen(eq=False, slots=False)
class _SummedCalibrationStep(CalibrationStep):
    """It has no rows, and the regression of all of them.

    Attributes:
        errors: Those of the targets, which are the same under every design and kind of variance.
    """

    linear: LinearCalibration = attrs.field(kw_only=True)
    errors: Callable[..., TargetErrors | None] = attrs.field(kw_only=True)

    @cached_property
    def _errors(self) -> TargetErrors | None:
        return self.errors(unstated=self.takes_unstated)

    def _linear(self, design: Design, *, classic: bool) -> list[LinearCalibration]:
        return [self.linear]


@attrs.frozen(eq=False, slots=False)
class PartitionedCalibration:
    """A `PartitionedStep`.

    Attributes:
        make_reader: It may take a pass, so it waits for the first estimate.
        empty: A sample with no rows.
        targets: As they were given: the fit's own have lost their uncertainties.
    """

    make_reader: Callable[[], CalibrationReader]
    empty: EncodedSample
    targets: Sequence[Target]
    size_is_given: bool

    @cached_property
    def reader(self) -> CalibrationReader:
        return self.make_reader()

    @cached_property
    def _calibration(self) -> Calibration:
        fit, demands = self.reader.fit, []
        for demand, given in zip(fit.demands, self.targets, strict=True):
            target = attrs.evolve(demand.goal.target, uncertainties=given.uncertainties)
            demands.append(attrs.evolve(demand, goal=attrs.evolve(demand.goal, target=target)))
        fit = attrs.evolve(fit, demands=demands)
        return Calibration(self.empty, fit, False, self.size_is_given, self.reader.mixing)

    @cached_property
    def _errors(self) -> Callable[..., TargetErrors | None]:
        return cache(partial(TargetErrors.of, [self._calibration]))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the targets' estimates, which lose their terms when they are stored."""
        return attrs.asdict(self, recurse=False)

    def summed(self, sums: Any, covariance: Callable[[Any], sparse.csr_array]) -> CalibrationStep:
        calibration, (gram, means, spread), none = self._calibration, sums, np.zeros(0)
        rows = CalibratedRows.read(calibration, none, classic=False)
        linear = LinearCalibration.from_sums(rows, gram, means, partial(covariance, spread))
        return _SummedCalibrationStep(
            "calibration", none, none, [calibration], None, linear=linear, errors=self._errors
        )
