"""Reads columns of pandas, polars and pyarrow tables as arrays, without changing the table."""

from wdro_core.tables._band_labels import read_band
from wdro_core.tables._bands import banded, locate
from wdro_core.tables._groups import read_groups
from wdro_core.tables._levels import Categories, fold, level_key, loose_key, match_levels, tidy
from wdro_core.tables._table import Columns, Table, as_table, is_dask
from wdro_core.tables._weights import read_weights

__all__ = [
    "Categories",
    "Columns",
    "Table",
    "as_table",
    "banded",
    "fold",
    "is_dask",
    "level_key",
    "locate",
    "loose_key",
    "match_levels",
    "read_band",
    "read_groups",
    "read_weights",
    "tidy",
]
