"""A weighted sample whose rows are the partitions of a Dask DataFrame."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self, Unpack

import attrs
import numpy as np
from scipy import sparse

from wdro_core.display import shown
from wdro_core.errors import InputError, Message
from wdro_core.inference._columns import Domains
from wdro_core.inference._estimator import EstimateOptions, Estimator, check_options
from wdro_core.inference._figures import Figures
from wdro_core.inference._linearisation import WeightSums
from wdro_core.inference._linearised_sample import NO_DESIGN, LinearisedSample
from wdro_core.inference._statistic import Statistic, quotient
from wdro_core.inference._statistics import STATISTICS
from wdro_core.inference.partitioned._cells import CellDomains, CellTable
from wdro_core.inference.partitioned._figures import RowFigures, SummedFigures
from wdro_core.inference.partitioned._method import SummedLinearisation, shared_sums
from wdro_core.inference.partitioned._passes import COLLECT, refuse
from wdro_core.inference.partitioned._shift import SummedShiftModel
from wdro_core.inference.partitioned._slices import (
    ImpliedWeights,
    NamedWeights,
    PartitionedStep,
    SlicePlan,
    StepReader,
    WeightReader,
)
from wdro_core.inference.partitioned._table import PartitionedTable
from wdro_core.inference.partitioned._tally import without_row_numbers
from wdro_core.inference.partitioned._units import TalliedDesign
from wdro_core.numerics import Vector

_ONLY_IN_MEMORY = {*STATISTICS, "replicates", "bounds", "sensitivity"}


class DaskSample(LinearisedSample):
    """A Dask DataFrame with weights and a design. Only sums reach the client.

    Its statistics take the arguments of those in memory, with every column given by name.

    Attributes:
        table: The table, which is read anew for each estimate.
        base: Gives the weights before any step.
        design: The design, or None if none was stated.
    """

    _shift_model_type = SummedShiftModel

    def __init__(
        self,
        table: PartitionedTable,
        base: WeightReader,
        design: TalliedDesign | None = None,
        step: PartitionedStep | None = None,
    ) -> None:
        self.table, self.base, self.design, self._step = table, base, design, step
        LinearisedSample.__init__(self)
        self._scale: WeightSums | None = None

    @property
    def dask_frame(self) -> Any:
        return self.table.frame

    def mean(self, column: Any, *arguments: Any, **options: Any) -> Any:
        """Estimate a column's mean among the rows that have a value."""
        lines = self._lines(options, None, column, lambda sizes: quotient(1, sizes, 0))
        return lines.estimate("mean", column, *arguments, **options)

    def total(self, column: Any, *arguments: Any, **options: Any) -> Any:
        """Estimate a column's total. Missing values are refused, unless `missing="zero"`."""
        lines = self._lines({k: v for k, v in options.items() if k != "missing"}, None, column)
        return lines.estimate("total", column, *arguments, **options)

    def proportion(self, column: Any, level: object = None, *arguments: Any, **options: Any) -> Any:
        """Estimate a level's share of the rows that have a value; without a level, each one's."""
        lines = self._lines(options, column)
        return lines.estimate("proportion", column, level, *arguments, **options)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name not in _ONLY_IN_MEMORY:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        remedy = Message("Only mean, total and proportion can. ", COLLECT)
        return lambda *_, **__: refuse(name, remedy)

    def with_shift(self, benchmarks: object = None, size: float | None = None) -> Self:
        """As in memory, but each benchmark is a pair of an estimate and its known value."""
        if isinstance(benchmarks, Sequence) and any(isinstance(b, Mapping) for b in benchmarks):
            refuse("A benchmark written as a target", 'Give a pair: (sample.mean("smokes"), 0.14).')
        return super().with_shift(benchmarks, size)

    def __repr__(self) -> str:
        freedom = "" if self.design is None else f", {self.design.freedom:,} degrees of freedom"
        scale = self.scale()
        return f"A sample of {scale.rows:,} rows on Dask weighted to {shown(scale.total)}{freedom}."

    def scale(self) -> WeightSums:
        """Return the sums of the weights, which takes a pass if no estimate has been made."""
        return self._scale or self._cells().scale

    @property
    def _step_reader(self) -> StepReader | None:
        return self._step.reader if self._step else None

    def _cells(self, levels: tuple[Any, ...] = (), column: Any = None) -> CellTable:
        cells = CellTable.read(self.table, self.base, self._step_reader, levels, column)
        self._scale = self._scale or cells.scale
        return cells

    def _lines(
        self, options: Any, levels: Any, column: Any = None, slopes: Any = np.ones_like
    ) -> "_CellEstimator":
        check_options(options)
        table, where = self.table, options.get("where")
        if isinstance(column, list | tuple) or (levels is None and column is None):
            raise InputError(f"column must be the name of one column, not {column!r:.80}.")
        names = table.columns(options.get("by"), "by") + table.columns(levels, "column")
        if isinstance(where, list | tuple):
            where = np.asarray(where)
        names += table.columns(list(where) if isinstance(where, Mapping) else where, "where")
        return _CellEstimator(self, self._cells(tuple(dict.fromkeys(names)), column), slopes)

    def _read_design(self, stage: tuple[Any, ...]) -> Any:
        return self.design or TalliedDesign.read(self.table, *stage)

    def _linearise(self, design: Any, *, classic: bool) -> SummedLinearisation:
        plan = SlicePlan(self.base, self._step_reader, design, self.scale(), classic)
        sums, steps = {"gram": sparse.csr_array([[1.0]])}, []
        if self._step:
            one_pass = partial(shared_sums, plan)
            sums = self.table.total([plan.names, design.names], one_pass, plan.checks)
            steps = [self._step.summed(sums["step"], design.covariance)]
        kind = SummedFigures if design.has_clusters else RowFigures
        return SummedLinearisation(
            self.table, np.zeros(0), design, steps, classic, plan, sums, kind
        )


class _CellEstimator(Estimator):
    """Lets a statistic's own function read the cells, as it would read rows in memory."""

    def __init__(self, sample: DaskSample, cells: CellTable, slopes: Any) -> None:
        self.table, self._sample, self._cells, self._slopes = cells.table(), sample, cells, slopes

    @property
    def full_weights(self) -> Vector:
        return self._cells.weights

    def estimate(self, name: str, *arguments: Any, **options: Any) -> Any:
        with without_row_numbers():
            statistic, given = STATISTICS[name](self, *arguments, **options)
        figures = self._sample.figures(statistic, **given)
        statistic.domains.found["figures"] = figures
        return figures.estimates()

    def domains(self, options: EstimateOptions) -> Domains:
        read = attrs.asdict(super().domains(options), recurse=False)
        read["table"] = self._sample.table
        return CellDomains(**read, cells=self._cells, slopes=self._slopes)

    def figures(self, statistic: Statistic, **options: Unpack[EstimateOptions]) -> Figures:
        return self._sample.figures(statistic, **options)

    def estimates(self, statistic: Statistic, options: EstimateOptions) -> Any:
        """Hand them back: messages from the passes that follow do speak of rows."""
        return statistic, options


def survey_partitions(
    frame: Any, weight: Any, stage: tuple[Any, ...], later_stages: object, replicates: object
) -> DaskSample:
    """Do the work of `survey`. `stage` holds its cluster, strata, fpc and lonely."""
    if isinstance(frame, DaskSample):
        raise InputError("This is a sample already. Give `survey` a table.")
    if later_stages:
        refuse("later_stages", "Without them and fpc, the first stage's variance stands for all.")
    if replicates is not None:
        refuse("A design of replicate weights")
    table = PartitionedTable(frame)
    table.columns([] if weight is None else [weight], "weight")
    design = None if stage == NO_DESIGN else TalliedDesign.read(table, *stage)
    base: WeightReader = NamedWeights(weight, "weight")
    if design and weight is None and stage[2] is not None:
        base = ImpliedWeights(design)
    sample = DaskSample(table, base, design)
    if not sample.scale().rows:
        raise InputError("Every weight is 0.")
    return sample
