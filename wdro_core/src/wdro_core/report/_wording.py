"""Numbers and labels as a reader of the report expects them."""

import math
from typing import Any

_DIGITS = 4


def number(value: float | None, like: float | None = None) -> str:
    """Write four significant digits, or as many decimals as `like` would have."""
    if value is None or not math.isfinite(value):
        return "–"
    size = abs(like or value)
    if size and not 1e-5 <= size < 1e15:
        return f"{value:.{_DIGITS}g}"
    decimals = max(_DIGITS - 1 - math.floor(math.log10(size)), 0) if size else 0
    text = f"{value:z,.{decimals}f}".replace("-", "−")
    return text.rstrip("0").rstrip(".") if like is None and "." in text else text


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "–"
    return f"{share:z.{2 if 0 < abs(share) < 0.01 else 1}%}".replace("-", "−")


def label(level: Any, joint: str = " × ") -> str:
    if isinstance(level, tuple | list):
        return joint.join(map(label, level))
    return "(no value)" if level is None else str(level)


def shortened(text: str, length: int) -> str:
    """Cut the middle out of a long label: its two ends are what tell it from its neighbours."""
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    if len(text) <= length:
        return text
    return f"{text[: length // 2].rstrip()}…{text[1 - length // 2 :].lstrip()}"
