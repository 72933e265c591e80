"""Reads and writes the files that people keep samples and targets in."""

from wdro_core.extras import needs_extra

with needs_extra("files", "Reading table files"):
    from wdro_core.files._levels import LevelMatcher
    from wdro_core.files._numbers import MISSING_WORDS
    from wdro_core.files._outputs import check_outputs, staged
    from wdro_core.files._readers import read_table
    from wdro_core.files._sheet import (
        MAX_LEVELS,
        columns_named,
        read_targets,
        split_columns,
        targets_in,
    )
    from wdro_core.files._source import TableFile
    from wdro_core.files._table import FileTable, find_name
    from wdro_core.files._writers import check_format, with_columns, with_rows, write_table

__all__ = [
    "MAX_LEVELS",
    "MISSING_WORDS",
    "FileTable",
    "LevelMatcher",
    "TableFile",
    "check_format",
    "check_outputs",
    "columns_named",
    "find_name",
    "read_table",
    "read_targets",
    "split_columns",
    "staged",
    "targets_in",
    "with_columns",
    "with_rows",
    "write_table",
]
