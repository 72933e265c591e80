"""Compares names and levels as people type them."""

import difflib
import unicodedata
from collections.abc import Iterable

_SHOWN = 12
_SHOWN_LENGTH = 60


def tidy(text: str) -> str:
    """Drop the differences that nobody can see: outer spaces and the encoding of accents."""
    return unicodedata.normalize("NFC", text).strip()


def fold(text: str) -> str:
    """Drop the differences of case, character width and spacing too."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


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
