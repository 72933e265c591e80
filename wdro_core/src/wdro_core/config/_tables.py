"""The keys of [tables]: the arguments of `tabulate`, and where the tables go."""

from pathlib import Path
from typing import Any

import attrs

from wdro_core.config import _schema as schema
from wdro_core.config._arguments import Call, read_call
from wdro_core.config._estimate_keys import conditions
from wdro_core.config._schema import Place, key, keys_of, list_of, read_section
from wdro_core.tabulation import tabulate

# The first three are under [design], and the others at the top, since the report shares them.
_ELSEWHERE = ("cluster", "strata", "fpc", "min_rows", "withhold")


@attrs.frozen(kw_only=True)
class TablesSection:
    call: Call
    where: tuple[str, ...] = key(conditions, ())
    out: tuple[Path, ...] = key(list_of(schema.path_ending(".xlsx", ".csv")), ())
    decimals: int = key(schema.whole, 0)
    place: Place
    """For the mistakes that only the sample reveals."""

    @property
    def columns(self) -> list[str]:
        entries = (x for key in ("questions", "banner") for x in self.call.given.get(key, ()))
        names = (each if isinstance(each, str) else each.get("column") for each in entries)
        return [name for name in names if isinstance(name, str)]


def read_tables(value: Any, place: Place) -> TablesSection:
    given, own = schema.table(value, place), keys_of(TablesSection)
    call, others = read_call("", tabulate, given, place, own, _ELSEWHERE)
    return read_section(TablesSection, others, place, call=call, place=place)
