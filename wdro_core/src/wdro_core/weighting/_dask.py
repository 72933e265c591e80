"""Weighs a Dask DataFrame. The partitions stay on the workers, and only sums come back."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import attrs
import dask
import numpy as np

from wdro_core.errors import Argument, InputError
from wdro_core.inference.partitioned import (
    CHANGED,
    DaskSample,
    NamedWeights,
    PartitionedTable,
    refuse,
    total_of,
)
from wdro_core.outputs import write_folder
from wdro_core.targets import (
    Target,
    collapsed,
    describe_collapsed,
    describe_free,
    parse_targets,
)
from wdro_core.weighting._advice import GroupAttempt, infeasible
from wdro_core.weighting._conflicts import Conflict
from wdro_core.weighting._dask_rows import PartitionReader, Partitions, PartitionWeigher
from wdro_core.weighting._dask_step import CalibrationReader, PartitionedCalibration
from wdro_core.weighting._diagnostics import spread_of
from wdro_core.weighting._estimation._calibration import Calibration
from wdro_core.weighting._estimation._start import check_no_base_weight
from wdro_core.weighting._fingerprint import Runs, joined
from wdro_core.weighting._fit import (
    CalibrationFit,
    WeighOptions,
    fit_rows,
    normalized,
    rows_and_size,
)
from wdro_core.weighting._result import Diagnostics


class DaskWeighting(Diagnostics, DaskSample):
    """Weights for a Dask DataFrame, with their diagnostics and estimates.

    The weights are not stored: each is computed from its row when it is asked for.
    """

    def __init__(
        self,
        start: DaskSample,
        reader: PartitionReader,
        fit: CalibrationFit,
        partitions: Partitions,
        targets: Sequence[Target],
        size_is_given: bool,
    ) -> None:
        blocks = partitions.base_blocks(fit.plan)
        spread = blocks.total(spread_of, fit.optimum.query, fit.plan.size)
        Diagnostics.__init__(self, [(None, fit)], spread)
        self._frame, self._solved_on = start.dask_frame, partitions.survey.fingerprints
        self._reader, self._fit = reader, fit
        empty = reader.sample(self._frame._meta)
        self._mixing = Calibration(empty, fit).mixing_over(blocks)  # while the blocks are held
        step = PartitionedCalibration(self._calibration_reader, empty, targets, size_is_given)
        DaskSample.__init__(self, start.table, start.base, start.design, step)

    def _calibration_reader(self) -> CalibrationReader:
        return CalibrationReader(self._weigher, self._fit, self._mixing, joined(self._solved_on))

    @property
    def weights(self) -> Any:
        """The weights, as a lazy Series with the table's index."""
        needed = self._frame[self._reader.names]
        return needed.map_partitions(self._weigher.weights, meta=("weight", "float64"))

    def with_weights(self, column: str = "weight") -> Any:
        """Return the table, still lazy, with the weights as a new column."""
        if column in self._frame.columns:
            raise InputError(
                f"The table already has a column {column!r}. Give the weights another name."
            )
        meta = self._frame._meta.assign(**{column: np.zeros(0)})
        return self._frame.map_partitions(self._weigher.beside, column, meta=meta)

    @cached_property
    def _weigher(self) -> PartitionWeigher:
        """It knows each partition of the table, though the solve may have read several as one."""
        reader, found = self._reader, self._solved_on
        if len(found) != self._frame.npartitions:
            parts = self._frame[reader.names].simplify().to_delayed(optimize_graph=False)
            read, shared = (
                dask.delayed(PartitionReader.fingerprints),
                dask.delayed(reader, traverse=False),
            )
            found = total_of([read(shared, part) for part in parts])
            if joined(found) != joined(self._solved_on):
                raise InputError(CHANGED)
        return PartitionWeigher(reader, self._fit.plan, self._fit.optimum.query, Runs(found))

    def write_parquet(
        self, folder: str | os.PathLike[str], column: str = "weight", overwrite: bool = False
    ) -> None:
        """Write the rows and their weights as a folder of Parquet files.

        The folder appears only once it is whole, and its weights sum to the population size.

        Args:
            folder: A path that the workers and this process share.
            column: The name of the weights.
            overwrite: Whether to replace a folder that this method wrote before.
        """
        write_folder(self.with_weights(column), folder, column, self.population_size, overwrite)


def weigh_partitions(
    given: Any,
    specs: Any,
    base_weight: object,
    population_size: object,
    same_within: object,
    by: object,
    options: WeighOptions,
) -> DaskWeighting:
    """Do the work of `weigh`, on the current Dask client or else on Dask's default scheduler."""
    if same_within is not None:
        refuse(Argument("same_within"))
    if by is not None:
        refuse("by", "Filter the table to each group, and weigh those one at a time.")
    start, targets = _starting_sample(given, base_weight), parse_targets(specs, options.collapse)
    if any(target.per is not None for target in targets):
        refuse('A target with "per"')
    reader, partitions = _partitions(start, targets)
    targets, cells = collapsed(targets, partitions.total)
    if cells:
        reader, partitions = _partitions(start, targets)
    sizes = [rows_and_size(partitions, population_size)] if options.normalize else []
    options, scaled = normalized(options, sizes)
    notes = [*describe_free(targets), *describe_collapsed(cells), *scaled]
    refit = partial(fit_rows, partitions, population_size)
    if isinstance(fit := refit(options), Conflict):
        raise infeasible([GroupAttempt(None, specs, refit, fit)], options)
    fit = attrs.evolve(fit, adjustments=[*notes, *fit.adjustments])
    result = DaskWeighting(start, reader, fit, partitions, targets, population_size is not None)
    result.collapsed = tuple(cells)
    return result


def _partitions(start: DaskSample, targets: Sequence[Target]) -> tuple[PartitionReader, Partitions]:
    reader = PartitionReader([_as_numbers(each) for each in targets], start.base)
    reader.sample(start.dask_frame._meta)  # names a missing column before any work is sent out
    return reader, Partitions(start.dask_frame, reader)


def _as_numbers(target: Target) -> Target:
    """A reference sample stays here: the workers need only the numbers."""
    before = target.uncollapsed and (_as_numbers(target.uncollapsed[0]), target.uncollapsed[1])
    return attrs.evolve(target, uncertainties=(), uncollapsed=before)


def _starting_sample(given: Any, base_weight: object) -> DaskSample:
    if isinstance(given, DaskWeighting):
        refuse("A second weighting step", "Weigh once, to all the targets.")
    if isinstance(given, DaskSample):
        check_no_base_weight(base_weight)
        return given
    if base_weight is not None and not isinstance(base_weight, str | int):
        refuse("An array of base weights", "Give base_weight as the name of a column.")
    return DaskSample(PartitionedTable(given), NamedWeights(base_weight, "base_weight"))
