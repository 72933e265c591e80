"""Aligned columns for a terminal, and plain data for JSON."""

import math
from collections.abc import Sequence
from typing import Any

import attrs


def printable(text: str) -> str:
    """Spell out control characters, so that a cell cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def columns(rows: Sequence[Sequence[str]], align: str, indent: str = "  ") -> str:
    """Lay rows out in columns; `align` has a `<` or a `>` for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        )
        for row in cells
    )
    return "\n".join((indent + line).rstrip() for line in lines)


def plain(value: Any) -> Any:
    """Turn arrays and attrs objects into what JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
