"""Lays numbers and tables out as plain text and as HTML."""

from collections.abc import Sequence
from html import escape

MAX_ROWS = 30  # about a screen
EXACT_WHOLE = 1e15  # a float holds every whole number below this
Cells = list[list[str]]


def shown(number: float, digits: int = 6) -> str:
    whole = 10 ** (digits - 1) <= abs(number) < EXACT_WHOLE
    return f"{number:,.0f}" if whole else f"{number:,.{digits}g}"


def level_text(level: object) -> str:
    """Write a level, or the tuple of levels of an interaction, for people."""
    return " × ".join(map(str, level)) if isinstance(level, tuple) else str(level)


def left_out(count: int, columns: int) -> Cells:
    """The line, if any, that ends a table which shows only `MAX_ROWS` of `count` rows."""
    return [[f"and {count - MAX_ROWS:,} more", *[""] * (columns - 1)]] * (count > MAX_ROWS)


def aligned(cells: Sequence[Sequence[str]], numbers: int = 0) -> list[str]:
    """Lay rows out in columns, of which the last `numbers` go to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust] * (len(widths) - numbers) + [str.rjust] * numbers
    return [
        "  ".join(pad(row[at], widths[at]) for at, pad in enumerate(pads)).rstrip() for row in cells
    ]


def as_text(cells: Cells, numbers: int, sentences: Sequence[str] = ()) -> str:
    """Align a table under some sentences."""
    return "\n".join([*sentences, *[""] * bool(sentences), *aligned(cells, numbers)])


def as_html(cells: Cells, sentences: Sequence[str] = ()) -> str:
    header, *body = cells
    rows = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    rows += ["".join(f"<td>{escape(cell)}</td>" for cell in line) for line in body]
    text = f"<p>{'<br>'.join(map(escape, sentences))}</p>" if sentences else ""
    return f"{text}<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"
