"""Means, totals and proportions of a Dask DataFrame, from sums over its partitions.

The formulas are those of a sample in memory. Importing this package needs the `dask` extra.
"""

from wdro_core.inference.partitioned._passes import CHANGED, add, refuse, total_of
from wdro_core.inference.partitioned._sample import DaskSample, survey_partitions
from wdro_core.inference.partitioned._slices import NamedWeights, WeightReader
from wdro_core.inference.partitioned._table import PartitionedTable

__all__ = [
    "CHANGED",
    "DaskSample",
    "NamedWeights",
    "PartitionedTable",
    "WeightReader",
    "add",
    "refuse",
    "survey_partitions",
    "total_of",
]
