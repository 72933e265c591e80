"""The keys that say how a sample, or a reference sample, was drawn."""

# ruff: noqa: RUF009 (`key` returns an attrs field)

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from wdro_core.config import _schema as schema
from wdro_core.config._file_keys import table_file
from wdro_core.config._schema import Place, key, list_of, one_of, read_section
from wdro_core.files import TableFile

lonely = one_of("fail", "adjust", "average", "certainty")


@attrs.frozen(kw_only=True)
class StageKeys:
    cluster: tuple[str, ...] | None = key(schema.some_names)
    strata: tuple[str, ...] | None = key(schema.some_names)
    fpc: str | float | None = key(schema.text_or_number)


def _coefficients(value: Any, place: Place) -> Any:
    if isinstance(value, str | Mapping):
        return table_file(value, place)
    return (list_of(schema.number) if isinstance(value, list) else schema.number)(value, place)


@attrs.frozen(kw_only=True)
class ReplicateKeys:
    """The `replicates` of `survey`. Its coefficients may be a file, which names the columns too."""

    columns: tuple[str, ...] | None = key(schema.some_names)
    pattern: str | None = key(schema.text)
    method: str | None = key(schema.text)
    fay: float | None = key(schema.number)
    coefficients: TableFile | tuple[float, ...] | float | None = key(_coefficients)
    multipliers: bool | None = key(schema.flag)
    degrees_of_freedom: int | None = key(schema.whole)


def _replicates(value: Any, place: Place) -> ReplicateKeys:
    place = attrs.evolve(place, option="The command").prefixed("replicate")
    given = value if isinstance(value, Mapping) else {"coefficients": schema.text(value, place)}
    keys = read_section(ReplicateKeys, given, place)
    if isinstance(keys.coefficients, TableFile):
        for name in ("columns", "pattern", "method", "fay"):
            if getattr(keys, name) is not None:
                place.at(name).refuse("has no use beside a file of coefficients.")
    elif bool(keys.columns) == bool(keys.pattern):
        place.refuse(
            f"needs either {place.spell('columns')}, or {place.spell('pattern')} with a name such "
            "as PWGTP#, in which # stands for a number."
        )
    elif keys.method is None and keys.coefficients is None:
        place.refuse(f"needs {place.spell('method')} or {place.spell('coefficients')}.")
    elif keys.method == "fay" and keys.fay is None:
        place.refuse(f"needs {place.spell('fay')}, the share of weight that a dropped unit keeps.")
    return keys


@attrs.frozen(kw_only=True)
class DesignSection(StageKeys):
    weight: str | None = key(schema.text)
    lonely: str | None = key(lonely)
    later_stages: tuple[StageKeys, ...] = key(list_of(schema.section(StageKeys)), ())
    replicates: ReplicateKeys | None = key(_replicates)
    fpc_gives_weights: bool = True
    """False where an fpc is given only for the standard errors after a weighing."""

    @property
    def columns(self) -> list[str]:
        names = [self.weight, *(self.cluster or ()), *(self.strata or ()), self.fpc]
        return [name for name in names if isinstance(name, str)]

    def with_households(self, columns: Sequence[str] | None) -> "DesignSection":
        """Rows that share a weight are the clusters of a design that names none."""
        is_open = (self.strata or self.fpc is not None) and not self.cluster
        return attrs.evolve(self, cluster=tuple(columns)) if columns and is_open else self


def read_design(value: Any, place: Place) -> DesignSection:
    file = place.keys[-1].rpartition("_")[0]  # as in like_design
    return read_section(
        DesignSection, value, attrs.evolve(place, option="The command").prefixed(file)
    )
