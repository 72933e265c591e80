"""A table as its file gave it, and its columns as numbers or levels."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import attrs
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wdro_core.errors import InputError
from wdro_core.files._levels import LevelMatcher, categorical, cell_text, without_point
from wdro_core.files._names import choices, fold, quoted, tidy
from wdro_core.files._numbers import MISSING_WORDS, Numerals
from wdro_core.files._source import TableFile

_ROWS_THAT_SHOW_THE_MARK = 1000


@attrs.frozen
class TextStyle:
    """How a text file was written, so that its copy opens in the same program."""

    separator: str
    encoding: str
    byte_order_mark: bool


@attrs.frozen
class Codebook:
    """What an SPSS or Stata file says about its columns, by name."""

    value_labels: Mapping[str, Mapping[Any, str]] = attrs.Factory(dict)
    column_labels: Mapping[str, str | None] = attrs.Factory(dict)
    missing_ranges: Mapping[str, list[dict[str, Any]]] = attrs.Factory(dict)
    missing_letters: Mapping[str, list[str]] = attrs.Factory(dict)

    def declares_missing(self, column: str, cell: Any) -> bool:
        if isinstance(cell, str) and cell in self.missing_letters.get(column, ()):
            return True
        return any(each["lo"] <= cell <= each["hi"] for each in self.missing_ranges.get(column, ()))


def find_name(name: str, names: Iterable[str]) -> list[int]:
    """The positions of a name: as typed or, failing that, whatever its case and spacing."""
    names = list(names)
    for key in (tidy, fold):
        if found := [position for position, each in enumerate(names) if key(each) == key(name)]:
            return found
    return []


@attrs.frozen(eq=False, slots=False)
class FileTable:
    """The rows of a file. Its cells stay as given; `numbers` and `levels` interpret a column.

    Attributes:
        file: Where it came from.
        names: The header, as given.
        cells: A pandas frame whose columns are numbered in the order of `names`.
        notes: Sentences about cells that `levels` has read as missing.
    """

    file: TableFile
    names: tuple[str, ...]
    cells: pd.DataFrame
    style: TextStyle | None = None
    codebook: Codebook = Codebook()
    notes: list[str] = attrs.Factory(list)

    def __len__(self) -> int:
        return len(self.cells)

    def has(self, column: str) -> bool:
        """Say whether there is such a column, whatever its case."""
        return bool(find_name(column, self.names))

    def position(self, column: str) -> int:
        """Find a column, or say which ones there are."""
        found = find_name(column, self.names)
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{self.file.path} has {len(found)} columns called {quoted(column)}. Rename one."
            )
        hint = choices(column, map(tidy, self.names), "columns")
        if self.style and (len(self.names) == 1 or any(";" in name for name in self.names)):
            hint += f" Look for an unclosed quote, or give {self.file.option('separator', ';')}."
        raise InputError(f"{self.file.path} has no column {quoted(column)}. {hint}")

    def place(self, row: int, column: str) -> str:
        """Name a cell for a message."""
        return f"{self.file.path}, data row {self.cells.index[row] + 1}, column {quoted(column)}"

    def text(self, column: str) -> list[str]:
        """Each cell as tidied text, and an empty one as the empty string."""
        codes, cells = self._distinct(column)
        texts = [*map(cell_text, cells), ""]
        return [texts[code] for code in codes]

    def levels(self, column: str, listed: Iterable[str] | None = None) -> pd.Categorical:
        """Read a column as categories.

        Args:
            column: Its name.
            listed: The levels that the targets list. Cells take their spelling, and words such as
                `NA` are missing unless listed. Without a list those words are levels, except
                among numbers.
        """
        codes, cells = self._distinct(column)
        name = self.names[self.position(column)]
        labels = self.codebook.value_labels.get(name, {})
        matcher = LevelMatcher(() if listed is None else listed)
        texts = [cell_text(cell) for cell in cells]
        words_are_missing = listed is not None or _all_numbers(texts)
        counts = np.bincount(codes[codes >= 0], minlength=len(cells))
        levels: list[str | None] = []
        for cell, text, count in zip(cells, texts, counts, strict=True):
            shown = tidy(labels[cell]) if labels and cell in labels else without_point(text)
            level = matcher.find(shown if labels else text) or matcher.find(text)
            if not text or not self._always_missing.isdisjoint((text, shown)):
                level = None
            elif level is None and not self.codebook.declares_missing(name, cell):
                if words_are_missing and shown.casefold() in MISSING_WORDS:
                    self._note_missing(column, shown, count)
                else:
                    level = shown
            levels.append(level)
        return categorical(levels, codes)

    def levels_in_any_case(self, column: str) -> pd.Categorical:
        """Read a column as categories, where `male` and `Male` take the commoner spelling."""
        levels = self.levels(column)
        usual: dict[str, str] = {}
        for level in levels.value_counts().sort_values(ascending=False, kind="stable").index:
            usual.setdefault(fold(level), level)
        spellings = [usual[fold(level)] for level in levels.categories]
        return categorical(spellings, levels.codes)

    def count_distinct(self, column: str) -> int:
        """Count a column's different cells, far more cheaply than `levels` would."""
        return len(self._distinct(column)[1])

    def is_numeric(self, column: str) -> bool:
        """Say whether a column holds quantities. Labelled or zero-padded codes are categories."""
        codes, cells = self._distinct(column)
        labels = self.codebook.value_labels.get(self.names[self.position(column)], {})
        if labels and all(cell in labels for cell in cells):
            return False
        numerals = Numerals.of(pd.Series(cells, dtype=object))
        if numerals.text.str.fullmatch("0[0-9]+").any():
            return False
        filled = codes[codes >= 0]
        # A few stray words do not make categories of a column of numbers: `numbers` names them.
        return bool(numerals.numeric[filled].sum() > (~numerals.blank[filled]).sum() / 2)

    def numbers(
        self, column: str, *, percent: bool = False, counts: bool = False
    ) -> NDArray[np.float64]:
        """Read a column as numbers, with NaN where a value is missing.

        Args:
            column: Its name.
            percent: Accept `51%`, as 0.51.
            counts: The column counts people, so that `4,421` is likelier whole than a fraction.
        """
        position = self.position(column)
        cells = self.cells[position]
        if pd.api.types.is_numeric_dtype(cells) or pd.api.types.is_bool_dtype(cells):
            values = np.array(cells.to_numpy(dtype=float, na_value=np.nan))
        else:
            values = self._parsed(column, cells, percent, counts)
        for each in self.codebook.missing_ranges.get(self.names[position], ()):
            if not isinstance(each["lo"], str):
                values[(each["lo"] <= values) & (values <= each["hi"])] = np.nan
        codes = Numerals.of(pd.Series(self.file.missing, dtype=object)).values(".")
        values[np.isin(values, codes)] = np.nan
        if (infinite := np.flatnonzero(np.isinf(values))).size:
            raise InputError(f"{self.place(int(infinite[0]), column)}: the number is infinite.")
        return values

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark that was given, or else that all the file's numbers agree on."""
        if self.file.decimal or len(self._proven_marks) != 1:
            return self.file.decimal
        (mark,) = self._proven_marks
        # Between commas, a quoted "1,3" may be a list of answers and not a number.
        return None if self.style and self.style.separator == mark else mark

    @cached_property
    def _proven_marks(self) -> set[str]:
        proven: set[str] = set()
        for _, cells in self.cells.head(_ROWS_THAT_SHOW_THE_MARK).items():
            texts = [cell.strip().removesuffix("%") for cell in cells if isinstance(cell, str)]
            numerals = Numerals.of(pd.Series(texts, dtype=object))
            if (numerals.numeric | numerals.blank).all():
                proven |= numerals.proven_marks
        return proven

    @cached_property
    def _always_missing(self) -> frozenset[str]:
        return frozenset(map(tidy, self.file.missing))

    def _distinct(self, column: str) -> tuple[NDArray[np.intp], list[Any]]:
        try:
            codes, cells = pd.factorize(self.cells[self.position(column)])
        except (NotImplementedError, TypeError) as error:
            raise InputError(
                f"The column {quoted(column)} of {self.file.path} holds lists or records, "
                "which are neither numbers nor levels."
            ) from error
        return codes, cells.tolist()

    def _note_missing(self, column: str, word: str, count: int) -> None:
        note = (
            f"{quoted(word)} in {quoted(column)} was read as a missing value "
            f"({count:,} of the rows of {self.file.path.name})."
        )
        if note not in self.notes:
            self.notes.append(note)

    def _parsed(
        self, column: str, cells: pd.Series, percent: bool, counts: bool
    ) -> NDArray[np.float64]:
        # A spreadsheet mixes real numbers, which have no decimal mark to doubt, with text.
        real = np.zeros(len(cells), dtype=bool)
        if cells.dtype == object:
            real = np.array([isinstance(cell, int | float) for cell in cells], dtype=bool)
        text = cells.mask(real).astype("string[pyarrow]").str.strip()
        letters = self.codebook.missing_letters.get(self.names[self.position(column)], ())
        text = text.mask(text.isin([*self._always_missing, *letters]))
        numerals = Numerals.of(text.str.removesuffix("%") if percent else text)
        decimal = self._decimal_of(column, numerals, counts)
        if (wrong := np.flatnonzero(~numerals.fits[decimal] & ~numerals.blank)).size:
            row = int(wrong[0])
            if numerals.numeric[row]:
                cause = f"does not fit the column's decimal mark, '{decimal}'. Correct it."
            else:
                option = self.file.option("missing", quoted(text.iloc[row])[1:-1])
                cause = f"is not a number. Correct it or, if it means no value, give {option}."
            raise InputError(f"{self.place(row, column)}: {quoted(text.iloc[row])} {cause}")
        values = numerals.values(decimal)
        values[text.str.endswith("%").to_numpy(dtype=bool, na_value=False)] /= 100
        values[real] = cells[real].to_numpy(dtype=float)
        return values

    def _decimal_of(self, column: str, numerals: Numerals, counts: bool) -> str:
        if self.file.decimal:
            return self.file.decimal
        if numerals.proven_marks:
            return max(".,", key=lambda mark: int(numerals.fits[mark].sum()))
        point, comma = numerals.first_with("."), numerals.first_with(",")
        if point is None and comma is None:
            return "."
        if self.decimal and not (counts and self.decimal == "." and point is not None):
            return self.decimal
        # What is left looks like 4,421 or 4.421. Semicolons are a sign of the decimal comma.
        separator = self.style.separator if self.style else None
        if separator == ";" or "," in self._proven_marks or not (separator or counts):
            doubtful = [point, comma]
        elif counts:
            doubtful = [point]
        else:
            doubtful = [] if separator == "," else [comma]
        for row in doubtful:
            if row is not None:
                raise InputError(
                    f"{self.place(row, column)}: {quoted(numerals.text.iloc[row])} can be read "
                    "with a decimal mark or with a thousands separator. Say which is the file's "
                    f"decimal mark, '.' or ',', with {self.file.option('decimal', ',')}."
                )
        return "."


def _all_numbers(texts: list[str]) -> bool:
    numerals = Numerals.of(pd.Series(texts, dtype=object))
    return bool(numerals.numeric.any() and (numerals.numeric | numerals.blank).all())
