"""Matches a column's cells with listed levels, by their labels or by their codes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wdro_core.errors import InputError
from wdro_core.files._names import quoted
from wdro_core.tables import match_levels

if TYPE_CHECKING:
    from wdro_core.files._table import FileTable


def listed_positions(
    table: "FileTable",
    column: str,
    cells: list[Any],
    texts: list[str],
    shown: list[str],
    listed: Sequence[Any],
) -> list[int | None]:
    """Each cell's place in `listed`. A labelled column may be listed by label or by code."""
    by_code = match_levels(texts, listed)
    if texts == shown:
        return by_code
    by_label = match_levels(shown, listed)
    labels = [table.variable(column).value_labels.get(cell) for cell in cells]
    for label, own, at in zip(labels, by_label, match_levels(labels, listed), strict=True):
        if own is None and at is not None and by_code.count(None) >= by_label.count(None):
            raise InputError(
                f"{quoted(label)} stands for several codes of {quoted(column)} in "
                f"{table.file.path}. List their levels by code, or as "
                f"{quoted(shown[labels.index(label)])} and so on."
            )
    first, second = sorted((by_label, by_code), key=lambda found: found.count(None))
    pairs = list(zip(first, second, strict=True))
    if first.count(None) == second.count(None):
        for text, label, (one, other) in zip(texts, shown, pairs, strict=True):
            if None not in (one, other) and one != other:
                raise InputError(
                    f"The code {text} of {quoted(column)} in {table.file.path} has the label "
                    f"{quoted(label)}, and the levels that are listed could be codes or "
                    "labels. Change or remove that variable's labels."
                )
    taken = set(first)
    return [other if one is None and other not in taken else one for one, other in pairs]
