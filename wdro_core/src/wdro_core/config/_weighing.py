"""The select and weigh steps."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import pandas as pd
import pyarrow.parquet as pq

from wdro_core import weighting
from wdro_core.config._columns import weights_in
from wdro_core.config._job import Estimate, Select, Targeted, Weigh
from wdro_core.config._targets import Targets
from wdro_core.errors import InputError
from wdro_core.extras import needs_extra
from wdro_core.files import FileTable

# Every other key of [weigh] is an argument of `weigh`.
_OWN_KEYS = {*attrs.fields_dict(Targeted), "weight_column", "replace_column"} - {"population_size"}


def run_select(step: Select, sample: FileTable, targets: Targets, seed: int) -> Any:
    frame = _frame_of(sample, targets.levels, targets.numbers)
    return weighting.select(
        frame, targets.specs, step.k, seed, population_size=step.population_size
    )


def run_weigh(
    step: Weigh,
    estimate: Estimate | None,
    sample: FileTable,
    targets: Targets,
    progress: Callable[[int, float], None],
) -> Any:
    """Weigh a sample in memory, together with the columns that the estimates will read."""
    identifiers, groups = list(step.same_within or ()), [step.by]
    numbers = list(targets.numbers)
    if estimate:
        identifiers += estimate.cluster or ()
        groups += [*estimate.proportion, estimate.by, *(estimate.strata or ())]
        numbers += [*estimate.mean, *estimate.total]
        numbers += [estimate.fpc] if isinstance(estimate.fpc, str) else []
    frame = _frame_of(sample, targets.levels, numbers)
    if step.base_weight is not None:
        frame[step.base_weight] = weights_in(sample, step.base_weight)
    for name in filter(None, (*identifiers, *groups)):
        if name not in frame:
            read = sample.levels if name in identifiers else sample.levels_in_any_case
            frame[name] = read(name)
    return weigh_frame(step, frame, targets, progress)


def weigh_frame(
    step: Weigh, frame: Any, targets: Targets, progress: Callable[[int, float], None]
) -> Any:
    options = {
        name: value
        for name, value in attrs.asdict(step, recurse=False).items()
        if name not in _OWN_KEYS and value is not None
    }
    return weighting.weigh(frame, targets.specs, progress=progress, **options)


def read_folder(folder: Path) -> Any:
    """Open a folder of Parquet files as a Dask frame."""
    with needs_extra("dask", "Weighing a folder of Parquet files"):
        import dask.dataframe as dd

    parts = [path for path in folder.rglob("[!._]*.parquet") if path.is_file()]
    if not parts:
        raise InputError(f"The folder {folder} holds no .parquet files.")
    for part in parts:  # a worker would find a damaged one late, and not say which it is
        try:
            pq.read_metadata(part)
        except ValueError as error:
            raise InputError(f"{part} cannot be read as .parquet: {error}") from error
    try:
        return dd.read_parquet(folder.absolute())  # workers have other working folders
    except ValueError as error:
        raise InputError(f"{folder} cannot be read as Parquet files: {error}") from error


def _frame_of(
    sample: FileTable, levels: Mapping[str, list[str]], numbers: Iterable[str]
) -> pd.DataFrame:
    """The columns that a step needs. Numbers can serve as levels, so they win if both are asked."""
    columns: dict[str, Any] = {name: sample.numbers(name) for name in numbers}
    for name, listed in levels.items():
        if name not in columns:
            columns[name] = sample.levels(name, listed)
    return pd.DataFrame(columns)
