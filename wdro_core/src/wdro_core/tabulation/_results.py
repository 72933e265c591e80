"""The tables as users get them. A withheld figure is not in them, so no writer can leak it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from wdro_core.display import MAX_ROWS, Cells, as_html, as_text, left_out, shown
from wdro_core.extras import needs_extra
from wdro_core.numerics import Vector
from wdro_core.phrases import did_you_mean, listed
from wdro_core.tables import fold
from wdro_core.tabulation._banner import BannerColumn
from wdro_core.tabulation._questions import Stub
from wdro_core.tabulation._withholding import Mask, Withholding

WITHHELD, NO_FIGURE, SMALL_BASE = "*", "–", "†"
_PRINTED_TABLES = 5
_HALF_UP = 1 + 1e-13  # a spreadsheet shows 12.5% as 13%, where Python would show 12%


@attrs.frozen
class TableRules:
    """The arguments of `tabulate` that a reader must be told of."""

    confidence: float
    withholding: Withholding
    min_base: int
    correction: str
    filter: str


@attrs.frozen(eq=False, repr=False, slots=False)
class Crosstab:
    """One question's table. Its arrays are stubs × columns, with NaN where there is no figure.

    Attributes:
        base: Words for the rows that the figures are about.
        values: Shares, from 0 to 1, and means.
        margins: Margins of error: Student's quantile times `se`.
        lower: The confidence interval's lower ends; for a share, from the logit scale.
        counts: The rows that each share counts.
        rows: Each column's unweighted base.
        effective_rows: Its effective base: (Σ weight)² / Σ weight².
        weighted_rows: Its weighted base.
        letters: Those of the columns that each figure is significantly above.
        small: Whether each column's effective base is too small to be tested.
    """

    name: str
    title: str
    base: str
    stubs: tuple[Stub, ...]
    columns: tuple[BannerColumn, ...]
    values: Vector
    se: Vector
    margins: Vector
    lower: Vector
    upper: Vector
    counts: Vector
    rows: Vector
    effective_rows: Vector
    weighted_rows: Vector
    letters: NDArray[np.object_]
    withheld: Mask
    small: Mask
    notes: tuple[str, ...]
    _tests: tuple[Vector, ...]

    @property
    def heading(self) -> str:
        return (
            self.title
            if fold(self.title).startswith(fold(self.name))
            else f"{self.name}. {self.title}"
        )

    @property
    def largest_margins(self) -> Vector:
        """For each column, the largest margin of the shares that it shows; NaN if it has none."""
        shares = [stub.kind != "mean" for stub in self.stubs]
        return np.asarray(np.fmax.reduce(self.margins[shares], axis=0, initial=np.nan))

    @cached_property
    def mean_decimals(self) -> int:
        """The decimals that give a mean three digits, and at least one below 1,000."""
        size = np.fmax.reduce(np.abs(self.values[-1]), initial=0) or 1
        return 0 if size >= 1000 else int(np.clip(2 - np.floor(np.log10(size)), 1, 12))

    def text(self, figures: Vector, stub: int, column: int, decimals: int = 0) -> str:
        """Write one of `values`, `margins` or the like for a reader."""
        figure = figures[stub, column] * _HALF_UP
        if np.isnan(figure):
            return WITHHELD if self.withheld[stub, column] else NO_FIGURE
        if self.stubs[stub].kind == "mean":
            return f"{figure:z,.{self.mean_decimals}f}"
        return f"{figure:z.{decimals}%}"

    def tests(self) -> list[dict[str, Any]]:
        """Return the difference, and its uncorrected p-value, for each pair of shown figures."""
        records, start = [], 1
        for errors, freedom, p_values in self._tests:
            for stub, one, other in np.argwhere(np.triu(~np.isnan(p_values), 1)).tolist():
                first, second = self.columns[start + one], self.columns[start + other]
                values = self.values[stub, start:].tolist()
                records.append(
                    {
                        "question": self.name,
                        "answer": self.stubs[stub].label,
                        "banner": first.variable,
                        "first": first.label,
                        "second": second.label,
                        "difference": values[one] - values[other],
                        "se": float(errors[stub, one, other]),
                        "degrees_of_freedom": float(freedom[stub, one, other]),
                        "p_value": float(p_values[stub, one, other]),
                    }
                )
            start += p_values.shape[1]
        return records

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dictionary for each figure."""
        arrays = {
            "value": self.values,
            "se": self.se,
            "margin": self.margins,
            "lower": self.lower,
            "upper": self.upper,
            "above": self.letters,
            "count": self.counts,
            "base": self.rows,
            "effective_base": self.effective_rows,
            "weighted_base": self.weighted_rows,
            "small_base": self.small,
            "withheld": self.withheld,
        }
        flat = (np.broadcast_to(a, self.values.shape).ravel().tolist() for a in arrays.values())
        places = itertools.product(self.stubs, self.columns)
        return [
            {
                "question": self.name,
                "title": self.title,
                "answer": stub.label,
                "kind": stub.kind,
                "banner": column.variable,
                "column": column.label,
                "letter": column.letter,
                **dict(zip(arrays, figures, strict=True)),
            }
            for (stub, column), *figures in zip(places, *flat, strict=True)
        ]

    def _cells(self) -> Cells:
        places = range(len(self.columns))
        cells = [["", *(f"{c.label} ({c.letter})" if c.letter else c.label for c in self.columns)]]
        for at, stub in enumerate(self.stubs[:MAX_ROWS]):
            texts = (f"{self.letters[at, c]} {self.text(self.values, at, c)}" for c in places)
            cells.append([stub_text(stub), *map(str.strip, texts)])
        cells += left_out(len(self.stubs), len(cells[0]))
        return cells + [[name, *texts] for name, texts in self.base_lines().items()]

    def base_lines(self) -> dict[str, list[str]]:
        """The bases and the largest margins, written for a reader."""

        def written(counts: Vector) -> list[str]:
            return [WITHHELD if np.isnan(each) else shown(round(each)) for each in counts]

        effective = zip(written(self.effective_rows), self.small, strict=True)
        lines = {
            "Unweighted base": written(self.rows),
            "Effective base": [text + SMALL_BASE * bool(small) for text, small in effective],
        }
        if self.stubs[0].kind == "mean":
            margins = [self.text(self.margins, 0, at) for at in range(len(self.columns))]
            return lines | {"Margin of error, ±": margins}
        blanks = np.where(self.withheld.all(axis=0), WITHHELD, NO_FIGURE).tolist()
        pairs = zip(self.largest_margins, blanks, strict=True)
        margins = [blank if np.isnan(margin) else f"{margin:.1%}" for margin, blank in pairs]
        return lines | {"Largest margin of error, ±": margins}

    def _sentences(self) -> list[str]:
        return [self.heading, f"Base: {self.base}.", *self.notes]

    def __repr__(self) -> str:
        return as_text(self._cells(), len(self.columns), self._sentences())

    def _repr_html_(self) -> str:
        return as_html(self._cells(), self._sentences())


def stub_text(stub: Stub) -> str:
    return f"Net: {stub.label}" if stub.kind == "net" else stub.label


class Tabulation(Mapping[str, Crosstab]):
    """Each question's `Crosstab`, under its name and in order.

    Attributes:
        title: The heading of the tables.
        columns: The total, then the banner's.
        rules: How the figures were tested and withheld.
    """

    def __init__(self, title: str, tables: Sequence[Crosstab], rules: TableRules) -> None:
        self.title, self.columns, self.rules = title, tables[0].columns, rules
        self._tables = {table.name: table for table in tables}

    def __getitem__(self, name: str) -> Crosstab:
        if name not in self._tables:
            raise KeyError(f"There is no table {name!r}.{did_you_mean(name, self._tables)}")
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    @property
    def variables(self) -> list[tuple[str, range]]:
        """The title of each banner variable, and its columns' places. The total is first."""
        places = itertools.groupby(range(len(self.columns)), lambda at: self.columns[at].variable)
        return [(title, range((own := list(group))[0], own[-1] + 1)) for title, group in places]

    def panels(self, width: int) -> list[list[tuple[str, range]]]:
        """Deal the banner's variables onto pages of `width` columns, splitting only wider ones."""
        panels: list[list[tuple[str, range]]] = []
        for title, places in self.variables[1:]:
            pieces = -(-len(places) // width)
            step = -(-len(places) // pieces)
            for piece in (places[start : start + step] for start in range(0, len(places), step)):
                if not panels or piece.stop - panels[-1][0][1].start > width:
                    panels.append([])
                panels[-1].append((title, piece))
        return panels

    @property
    def legend(self) -> dict[str, str]:
        """What a reader needs to know of the tables, by topic."""
        rules = self.rules
        level, has_banner = f"{100 * rules.confidence:g}%", len(self.columns) > 1
        allowed = (
            "Holm's correction allows for all the pairs in one line of a variable."
            if rules.correction == "holm"
            else "Each pair is tested on its own, so in many tables some letters are chance."
        )
        legend = {
            "Filter": rules.filter and f"All tables are of the rows where {rules.filter}.",
            "Bases": "Shares and means are weighted, and are of each column's base. The unweighted "
            "base counts its rows. The effective base is how many rows of equal weight they are "
            "worth.",
            "Margins of error": f"They are for {level} confidence, and allow for the design and "
            "the weighting, but not for any bias that the weights leave. A share's is in "
            "percentage points.",
            "Letters": has_banner
            * (
                "A letter at a figure says that it is higher than the figure in that letter's "
                f"column, of the same banner variable, with {level} confidence. {allowed}"
            ),
            f"{SMALL_BASE} Small base": any(table.small.any() for table in self.values())
            * f"The effective base is under {rules.min_base}. Its figures are rough, and untested.",
            f"{WITHHELD} Withheld": any(table.withheld.any() for table in self.values())
            * rules.withholding.explanation,
            f"{NO_FIGURE} No figure": any(
                (np.isnan(table.margins) & ~table.withheld).any() for table in self.values()
            )
            * "The base has no rows or, for a margin, too few sampling units.",
        }
        return {topic: text for topic, text in legend.items() if text}

    @property
    def notes(self) -> list[str]:
        """For the analyst: how much was withheld, and how to lose less."""
        masks = np.vstack([table.withheld for table in self.values()])
        if not masks.any():
            return []
        lost = np.all([np.isnan(table.rows) | (table.rows == 0) for table in self.values()], axis=0)
        notes = [
            f"{masks.sum():,} of {masks.size:,} figures are withheld. To lose fewer, `merge` or "
            '`exclude` rare levels, or set withhold to "bases". For your own eyes, set min_rows '
            "to 0."
        ]
        for title, places in self.variables[1:]:
            if labels := [repr(self.columns[at].label) for at in places if lost[at]]:
                notes.append(
                    f"{title}: no table shows {listed(labels)}, because a level, or the rows with "
                    f"no value, number under {self.rules.withholding.min_rows}. `merge` the level, "
                    "or name a level for those rows in `gaps`."
                )
        return notes

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dictionary for each figure, ready for any data frame's constructor."""
        return [record for table in self.values() for record in table.to_records()]

    def to_frame(self) -> Any:
        """Return a pandas data frame with a row for each figure."""
        with needs_extra("files", "Making a data frame"):
            import pandas as pd
        return pd.DataFrame(self.to_records()).astype({"count": "Int64", "base": "Int64"})

    def _closing(self) -> list[str]:
        more = len(self) - _PRINTED_TABLES
        return [f"And {more:,} more."] * (more > 0) + self.notes

    def __repr__(self) -> str:
        first = itertools.islice(self.values(), _PRINTED_TABLES)
        return "\n\n".join([*map(repr, first), *self._closing()])

    def _repr_html_(self) -> str:
        first = itertools.islice(self.values(), _PRINTED_TABLES)
        closing = as_html([[]], self._closing())
        return "".join([*(table._repr_html_() for table in first), closing])
