"""Aligned columns for the terminal."""

from collections.abc import Sequence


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
