"""Reads columns of pandas, polars and pyarrow tables as arrays, without changing the table."""

from wdro_core.tables._levels import Categories, level_key, loose_key
from wdro_core.tables._table import Columns, Table, as_table, is_dask

__all__ = ["Categories", "Columns", "Table", "as_table", "is_dask", "level_key", "loose_key"]
