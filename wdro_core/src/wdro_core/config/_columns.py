"""Guards the user's columns against the ones that a job adds."""

from collections.abc import Iterable
from pathlib import Path

from wdro_core.config._job import Predict, Weigh
from wdro_core.errors import InputError
from wdro_core.files import find_name


def check_new_column(name: str, names: Iterable[str], file: Path, step: Weigh | Predict) -> None:
    key = "weight_column" if isinstance(step, Weigh) else "prediction_column"
    if not name.strip():
        raise InputError(f"The new column needs a name, but {key} is empty.")
    if find_name(name, names) and not step.replace_column:
        raise InputError(
            f"{file} already has a column {name!r}. Give the new one another name with "
            f"--{key.replace('_', '-')}, or replace the old one with --replace-column "
            f"(in a job: {key}, replace_column)."
        )
