"""Compares names as people type them."""

import difflib
from collections.abc import Iterable

from wdro_core.tables import fold, tidy

_SHOWN = 12
_SHOWN_LENGTH = 60


def find_name(name: str, names: Iterable[str]) -> list[int]:
    """The positions of a name: as typed or, failing that, whatever its case and spacing."""
    names = list(names)
    for key in (tidy, fold):
        if found := [position for position, each in enumerate(names) if key(each) == key(name)]:
            return found
    return []


def quoted(text: object) -> str:
    """Quote a user's text for a message, shortened if need be."""
    text = str(text)
    return repr(text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "…")


def choices(given: str, valid: Iterable[str], noun: str) -> str:
    """Name the nearest valid choice, and list the first few."""
    by_fold = {fold(name): name for name in valid if name}
    near = difflib.get_close_matches(fold(given[:100]), by_fold, n=1)
    shown = ", ".join(map(quoted, list(by_fold.values())[:_SHOWN]))
    if len(by_fold) > _SHOWN:
        shown += f" and {len(by_fold) - _SHOWN:,} more"
    hint = f"Did you mean {quoted(by_fold[near[0]])}? " if near else ""
    return f"{hint}The {noun} are {shown}."


def cross_in(text: str) -> str | None:
    """The sign that joins an interaction. The rarer ones come first, for names with a colon."""
    return next((sign for sign in "×*:" if sign in text), None)


def split_columns(text: str, names: Iterable[str]) -> tuple[str, ...]:
    """Split an interaction such as `stype:awards`, unless that is the name of a column."""
    if find_name(text, names) or not (cross := cross_in(text)):
        return (tidy(text),)
    return tuple(map(tidy, text.split(cross)))
