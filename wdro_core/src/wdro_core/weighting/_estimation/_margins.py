"""Says which target each column of a calibration belongs to, and how far short of it it fell."""

from collections.abc import Sequence

import numpy as np

from wdro_core.display import level_text
from wdro_core.inference.steps import Margins
from wdro_core.weighting._estimation._calibration import Calibration


def margins_of(calibrations: Sequence[Calibration], groups: Sequence[object], rows: int) -> Margins:
    """Describe the columns of each population in turn. `groups` holds their labels under `by`."""
    names: list[str] = []
    targets, populations, shortfalls = [], [], []
    population_of_row = np.zeros(rows, dtype=np.intp)
    for population, (calibration, group) in enumerate(zip(calibrations, groups, strict=True)):
        owners, own_shortfalls = calibration.shortfalls()
        targets.append(np.where(owners < 0, -1, owners + len(names)))
        populations.append(np.full(len(owners), population))
        shortfalls.append(own_shortfalls)
        suffix = "" if group is None else f" in {level_text(group)}"
        own = (goal.target for goal in calibration.goals)
        names += [target.name + " sd" * (target.kind == "sd") + suffix for target in own]
        population_of_row[calibration.rows] = population
    of_columns = np.concatenate(targets), np.concatenate(populations)
    return Margins(names, *of_columns, population_of_row, np.concatenate(shortfalls))
