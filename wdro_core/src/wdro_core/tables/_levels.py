"""Categorical columns, and what makes two values the same level."""

import datetime
import decimal
import numbers
import re
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from wdro_core.numerics import Codes

_WHOLE_WITH_POINT = re.compile(r"(-?(?:0|[1-9]\d*))\.0*")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)")


def level_key(value: object) -> str | None:
    """Return the text that identifies a level, or None for a gap.

    `1`, `1.0`, `"1"` and `" 1.0"` share a key. `"01"` and `"1.10"` keep their own, since codes
    that differ in this way can be different things. Blank text is a gap.
    """
    if isinstance(value, str):
        text = value.strip()
        whole = _WHOLE_WITH_POINT.fullmatch(text) if "." in text else None
        return whole[1] if whole else text or None
    if isinstance(value, bool | np.bool_ | numbers.Integral):
        return str(value)
    if isinstance(value, tuple):
        return " × ".join(level_key(part) or "" for part in value)
    if value is None or value != value:
        return None
    if isinstance(value, numbers.Real | decimal.Decimal):
        number = float(value)
        return str(int(number)) if number.is_integer() else repr(number)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def loose_key(key: str) -> object:
    """Return what is left of a `level_key` without case and without padding zeros."""
    text = key.casefold()
    if _NUMBER.fullmatch(text):
        return decimal.Decimal(text)
    return {"true": 1, "false": 0}.get(text, text)


@attrs.frozen(eq=False)
class Categories:
    """A column as integer codes.

    Attributes:
        codes: For each row, the position of its label, or −1 for a gap.
        labels: The distinct levels. Some may have no rows.
    """

    codes: Codes
    labels: tuple[Any, ...]

    @classmethod
    def merged(cls, codes: Codes, labels: Iterable[Any]) -> "Categories":
        """Join the labels that share a `level_key`, and turn blank ones into gaps."""
        labels = tuple(labels)
        keys = [level_key(label) for label in labels]
        first: dict[str, Any] = {}
        for key, label in zip(keys, labels, strict=True):
            if key is not None:
                first.setdefault(key, label)
        if len(first) == len(labels):
            return cls(codes, labels)
        position: dict[str | None, int] = {key: i for i, key in enumerate(first)}
        lookup = np.array([position.get(key, -1) for key in [*keys, None]])
        return cls(lookup[codes], tuple(first.values()))

    def recoded(self, lookup: Codes) -> Codes:
        """Return `lookup[code]` for each row. The last entry of `lookup` serves the gaps."""
        if self.codes.itemsize == lookup.itemsize == 1:
            if (lookup[:-1] == np.arange(len(lookup) - 1)).all() and self.codes.min(initial=0) >= 0:
                return self.codes.view(lookup.dtype)
            # Indexing would first widen every code to 64 bits, at several times the cost.
            table = np.full(256, lookup[-1])
            table[: len(lookup)] = lookup
            return np.frombuffer(self.codes.tobytes().translate(table.tobytes()), lookup.dtype)
        return lookup.take(self.codes)
