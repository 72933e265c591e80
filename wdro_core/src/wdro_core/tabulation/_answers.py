"""A column's levels in the order of its file, as the user asks for them to be regrouped."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from wdro_core.errors import InputError, Phrasing, Row
from wdro_core.inference.steps import Domains
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.limits import check_limit
from wdro_core.phrases import did_you_mean, listed
from wdro_core.tables import Table, banded, level_key, match_levels
from wdro_core.tabulation._withholding import Mask

MAX_ANSWERS = 500  # more than any code frame; a column with more holds ids or free text
_CODE_JUMP = 1.5  # a step this much wider than the least sets codes such as 98 apart from a scale
RECODING_KEYS = ("bands", "merge", "levels", "exclude", "gaps")
_NO_ANSWER = re.compile(r"skipped|not asked|refused|missing|no answer|(in|not )applicable", re.I)


def check_keys(spec: object, keys: Sequence[str], what: str) -> Mapping[str, Any]:
    if not isinstance(spec, Mapping):
        raise InputError(f"A {what} is a column's name or a mapping, not {spec!r:.80}.")
    for key in spec.keys() - set(keys):
        hint = did_you_mean(key, keys) or f" Its keys are {listed(keys, 20)}."
        raise InputError(f"The {what} {dict(spec)!r:.120} cannot have the key {key!r:.40}.{hint}")
    return spec


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def named_lists(given: object, key: str) -> dict[str, list[Any]]:
    if not isinstance(given, Mapping) or not all(map(as_list, given.values())):
        raise InputError(
            f'{key} must map each name to its levels, as in {{"Agree": ["Agree", "Strongly '
            f'agree"]}}, not {given!r:.80}.'
        )
    return {str(name): as_list(levels) for name, levels in given.items()}


def title_of(table: Table, column: Any) -> str:
    return table.title(column) or str(column)


@attrs.frozen(eq=False)
class Answers:
    """The levels of a column, or of several that share them.

    Attributes:
        name: What messages call it.
        codes: Each row's level, or −1; rows × columns if there are several.
        numbers: Each level's code in the file, or its value; NaN if it has none.
        excluded: Whether each row's answer was left out on request, and so is not missing.
    """

    name: str
    codes: Codes
    labels: list[str]
    numbers: Vector
    excluded: Any = False

    @classmethod
    def of_few(cls, table: Table, column: Any) -> Self:
        """Read a column whose every level is to be shown."""
        count, remedy = (
            len(table.categories(column).labels),
            'If it holds numbers, give it "bands".',
        )
        check_limit(f"The column {column!r} has", count, "levels", MAX_ANSWERS, remedy)
        return cls.read(table, column)

    @classmethod
    def read(cls, table: Table, column: Any) -> Self:
        found = table.categories(column)
        texts = [level_key(label) or "" for label in found.labels]
        declared = {label: code for code, label in table.value_labels(column).items()}
        labels = list(dict.fromkeys([*texts, *declared]))
        numbers = np.array([_number(declared.get(label, label)) for label in labels])
        order: Any = range(len(labels))
        if declared or not table.has_level_order(column):
            keys = [_in_order(declared.get(label, label)) for label in labels]
            order = sorted(order, key=keys.__getitem__)
        return cls(str(column), found.codes, labels, numbers).arranged(order)

    @classmethod
    def shared(cls, parts: Sequence["Answers"]) -> Self:
        """Put columns side by side, with one list of levels."""
        numbers = {
            label: number
            for part in sorted(parts, key=lambda part: -len(part.labels))
            for label, number in zip(part.labels, part.numbers, strict=True)
        }
        labels = list(numbers)
        if not np.isnan(list(numbers.values())).any():
            labels.sort(key=numbers.__getitem__)
        codes = [np.array([*map(labels.index, part.labels), -1])[part.codes] for part in parts]
        name = listed([part.name for part in parts], 3)
        return cls(name, np.column_stack(codes), labels, np.array([numbers[x] for x in labels]))

    def places(self, levels: Sequence[Any]) -> list[int | None]:
        """Find levels by their labels or, failing that, by their codes."""
        by_label, by_code = (match_levels(levels, each) for each in (self.labels, self.numbers))
        return [code if at is None else at for at, code in zip(by_label, by_code, strict=True)]

    def find(self, levels: Sequence[Any], key: str) -> list[int]:
        places = self.places(levels)
        if None in places:
            level = levels[places.index(None)]
            hint = did_you_mean(level, self.labels)
            known = listed([f"{label!r:.60}" for label in self.labels], 12)
            raise InputError(
                f"{key} names the level {level!r:.60}, which {self.name} lacks."
                f"{hint or f' It has {known}.'}"
            )
        return [place for place in places if place is not None]

    def arranged(self, order: Sequence[int]) -> Self:
        """Keep these levels, in this order."""
        lookup = np.full(len(self.labels) + 1, -1)
        lookup[list(order)] = np.arange(len(order))
        return attrs.evolve(
            self,
            codes=lookup[self.codes],
            labels=[self.labels[at] for at in order],
            numbers=self.numbers[list(order)],
        )

    def recoded(self, spec: Mapping[str, Any]) -> Self:
        """Apply `exclude`, `merge` and `levels`, in that order."""
        answers = self
        if "exclude" in spec:
            dropped = self.find(as_list(spec["exclude"]), "exclude")
            answers = attrs.evolve(self, excluded=np.isin(self.codes, dropped))
            answers = answers.arranged([at for at in range(len(self.labels)) if at not in dropped])
        if "merge" in spec:
            answers = answers._merged(named_lists(spec["merge"], "merge"))
        if "levels" in spec:
            first = answers.find(as_list(spec["levels"]), "levels")
            answers = answers.arranged(list(dict.fromkeys([*first, *range(len(answers.labels))])))
        return answers

    def without_spare(self, named: Sequence[Any]) -> Self:
        """Drop the codes for no answer that no row has, unless they are `named`.

        A codebook gives every question such codes. A point of a scale that nobody chose stays.
        """
        used = np.bincount(self.codes[self.codes >= 0], minlength=len(self.labels)) > 0
        coded = np.unique(self.numbers[np.isfinite(self.numbers)])
        steps = np.diff(coded)
        runs = np.append(0, (steps > _CODE_JUMP * steps.min(initial=np.inf)).cumsum())
        run_of = dict(zip(coded.tolist(), runs.tolist(), strict=False))
        seen = [run_of[number] for number in self.numbers[used].tolist() if number in run_of]
        kept = set(self.places(named))

        def is_spare(at: int) -> bool:
            run = run_of.get(self.numbers[at])
            is_apart = run is not None and bool(seen) and not min(seen) <= run <= max(seen)
            return is_apart or bool(_NO_ANSWER.fullmatch(self.labels[at]))

        order = [at for at in range(len(used)) if used[at] or at in kept or not is_spare(at)]
        return self.arranged(order)

    def with_missing_level(self, label: object) -> Self:
        """Give the rows that have no value a level, which may be new."""
        (at,) = match_levels([label], self.labels)
        answers = self
        if at is None:
            at, labels = len(self.labels), [*self.labels, str(label)]
            answers = attrs.evolve(self, labels=labels, numbers=np.append(self.numbers, np.nan))
        missing = (self.codes < 0) & ~np.asarray(self.excluded)
        return attrs.evolve(answers, codes=np.where(missing, at, self.codes))

    def _merged(self, groups: Mapping[str, list[Any]]) -> Self:
        names: dict[int, str] = {}
        for name, levels in groups.items():
            for at in self.find(levels, "merge"):
                if names.setdefault(at, name) != name:
                    raise InputError(
                        f"merge puts the level {self.labels[at]!r} of {self.name} into both "
                        f"{names[at]!r} and {name!r}. For groups that overlap, use nets."
                    )
        renamed = [names.get(at, label) for at, label in enumerate(self.labels)]
        labels = list(dict.fromkeys(renamed))
        alone = [renamed.count(label) == 1 for label in labels]
        numbers = np.where(alone, self.numbers[list(map(renamed.index, labels))], np.nan)
        codes = np.array([*map(labels.index, renamed), -1])[self.codes]
        return attrs.evolve(self, codes=codes, labels=labels, numbers=numbers)


def read_answers(table: Table, spec: Mapping[str, Any]) -> Answers:
    """Read the `column` of a question or a banner variable, with its `RECODING_KEYS`."""
    column = spec["column"]
    if "bands" in spec:
        bands = [*as_list(spec["bands"]), *as_list(spec.get("exclude", []))]
        labels = [level_key(band) or "" for band in bands]
        codes = banded(table, column, bands).codes
        answers = Answers(str(column), codes, labels, np.full(len(bands), np.nan))
    else:
        answers = Answers.of_few(table, column)
    answers = answers.recoded(spec)
    return answers.with_missing_level(spec["gaps"]) if "gaps" in spec else answers


def read_numbers(table: Table, spec: Mapping[str, Any]) -> tuple[Vector, Mask]:
    """Return a column's numbers, and the rows in which `exclude` has made them NaN."""
    column = spec["column"]
    numbers, codes = table.numbers(column), table.value_labels(column)
    if np.isinf(numbers).any():
        raise InputError(
            f"The column {column!r} is infinite in ", Row(np.isinf(numbers).argmax()), "."
        )
    given = as_list(spec.get("exclude", []))
    places = match_levels(given, codes.values())
    dropped = [
        _number(each if at is None else list(codes)[at])
        for each, at in zip(given, places, strict=True)
    ]
    if np.isnan(dropped).any():
        raise InputError(
            f"exclude names {given[np.isnan(dropped).argmax()]!r:.60}, which is neither a number "
            f"nor a label of {column!r}."
        )
    excluded = np.isin(numbers, dropped)
    return np.where(excluded, np.nan, numbers), excluded


def read_filter(table: Table, weights: Vector, where: Any) -> tuple[Mask, str]:
    """Return the rows with a weight that meet `where`, and words for them."""
    if not isinstance(where, Mapping):
        words = where if isinstance(where, str) else "" if where is None else "selected rows"
        return Domains.read(table, weights, None, where).inside, words
    chosen, phrases = weights != 0, []
    for column, levels in where.items():
        answers = Answers.read(table, column)
        places = answers.find(as_list(levels), "where")
        chosen &= np.isin(answers.codes, places)
        words = " or ".join(answers.labels[at] for at in places)
        is_condition = column not in table.names and words == "yes"  # such as age>=18
        phrases.append(str(column) if is_condition else f"{column} is {words}")
    if not chosen.any():
        raise InputError(
            "No row with a weight meets ",
            Phrasing(f"where={where!r:.100}.", "all the conditions of `where`."),
        )
    return chosen, " and ".join(phrases)


def _number(level: Any) -> float:
    try:
        return float(level)
    except (TypeError, ValueError):
        return np.nan


def _in_order(level: Any) -> tuple[float, list[Any]]:
    """Numbers by value, then text with its digits by value too: 5-9 comes before 10-14."""
    number, parts = _number(level), re.split("([0-9]{1,18})", str(level).casefold())
    pieces = [int(part) if at % 2 else part for at, part in enumerate(parts)]
    return np.inf if np.isnan(number) else number, pieces
