"""The select step, and the steps that change weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import pandas as pd

from wdro_core import weighting
from wdro_core.config._job import Select, Targeted, Weigh, WeightsStep
from wdro_core.config._targets import Targets
from wdro_core.files import FileColumns, FileTable

# Every other key of [weigh] is an argument of `weigh`.
_OWN_KEYS = {
    *attrs.fields_dict(Targeted),
    *attrs.fields_dict(WeightsStep),
    *("base_weight", "population_design", "weight_is", "like", "like_design"),
} - {"population_size"}


def level_reader(
    sample: FileTable, listed: Mapping[str, Sequence[str]]
) -> Callable[[str], pd.Categorical]:
    """Read levels as the targets spell them, if they list any."""
    known: dict[int, list[str]] = {}
    for name, levels in listed.items():
        known.setdefault(sample.position(name), []).extend(levels)

    def read(name: str) -> pd.Categorical:
        levels = known.get(sample.position(name))
        return sample.levels_in_any_case(name) if levels is None else sample.levels(name, levels)

    return read


def run_select(step: Select, sample: FileTable, targets: Targets, seed: int) -> Any:
    table = FileColumns(sample, level_reader(sample, targets.levels))
    return weighting.select(
        table, targets.specs, step.k, seed, population_size=step.population_size
    )


def run_weigh(
    step: Weigh, sample: Any, targets: Targets, progress: Callable[[int, float], None], **more: Any
) -> Any:
    options = {
        name: value
        for name, value in attrs.asdict(step, recurse=False).items()
        if name not in _OWN_KEYS and value is not None
    }
    return weighting.weigh(sample, targets.specs, progress=progress, **options | more)
