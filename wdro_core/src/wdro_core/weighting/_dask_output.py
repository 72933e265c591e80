"""Writes a Dask DataFrame as a folder of Parquet files that is either whole or absent."""

import math
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import dask
import pyarrow as pa
from pyarrow import parquet

from wdro_core.errors import InputError

_PART = re.compile(r"weighted-\d+\.parquet")


def write_folder(
    frame: Any, folder: str | os.PathLike[str], column: str, total: float, overwrite: bool
) -> None:
    """Write into a hidden sibling of `folder`, check that `column` sums to `total`, and rename."""
    if "://" in str(folder):
        raise InputError(
            f"{folder} is not a path on a shared file system, so it cannot be written all at "
            "once. For an object store, use result.with_weights().to_parquet(...)."
        )
    target = Path(folder).resolve()
    _check_free(target, overwrite)
    staging = target.with_name(f".{target.name}.incomplete-{uuid.uuid4().hex[:12]}")
    staging.mkdir(parents=True)
    try:
        _write_parts(frame, staging, column, total)
        _check_free(target, overwrite)
        replaced = staging.with_name(staging.name.replace(".incomplete-", ".replaced-"))
        if target.exists():
            target.rename(replaced)
        staging.rename(target)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _check_free(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not target.is_dir() or not all(_PART.fullmatch(path.name) for path in target.iterdir()):
        raise InputError(f"{target} holds something that wdro did not write. Choose a new folder.")
    if not overwrite:
        raise InputError(f"{target} holds earlier weights. Choose a new folder, or overwrite it.")


def _write_parts(frame: Any, staging: Path, column: str, total: float) -> None:
    partitions = frame.to_delayed()
    paths = [staging / f"weighted-{number:06}.parquet" for number in range(len(partitions))]
    write = dask.delayed(_write_part)
    reports = dask.compute(
        *(write(part, str(path), column) for part, path in zip(partitions, paths, strict=True))
    )
    written = {path: report for path, report in zip(paths, reports, strict=True) if report}
    if not math.isclose(sum(weight for weight, _ in written.values()), total, rel_tol=1e-7):
        raise InputError(
            f"The weights no longer sum to {total:.10g}: the table's rows have changed since it "
            "was weighed. Weigh it again."
        )
    # A partition of nothing but gaps, or with fewer categories, can get a type of its own.
    schema = pa.unify_schemas([own for _, own in written.values()], promote_options="permissive")
    odd = [str(path) for path, (_, own) in written.items() if not own.equals(schema)]
    shared = dask.delayed(schema, traverse=False)
    dask.compute(*(dask.delayed(_recast)(path, shared) for path in odd))


def _write_part(partition: Any, path: str, column: str) -> tuple[float, Any] | None:
    if not len(partition):
        return None
    if not Path(path).parent.is_dir():
        raise InputError(f"A worker cannot see {Path(path).parent}. Write to a shared file system.")
    named = any(name is not None for name in partition.index.names)
    table = pa.Table.from_pandas(partition, preserve_index=named)
    parquet.write_table(table, path)
    return float(partition[column].sum()), table.schema


def _recast(path: str, schema: Any) -> None:
    # Through a second file, so that the task can run again if its worker dies.
    parquet.write_table(parquet.ParquetFile(path).read().cast(schema), f"{path}.new")
    Path(f"{path}.new").replace(path)
