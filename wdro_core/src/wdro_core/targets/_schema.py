"""Reads the targets that users write."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, TypeGuard

import attrs
import numpy as np

from wdro_core.display import level_text
from wdro_core.errors import InputError, Phrasing
from wdro_core.numerics import Vector
from wdro_core.numerics.limits import MAX_LEVELS, check_limit
from wdro_core.phrases import did_you_mean
from wdro_core.tables import level_key, match_levels
from wdro_core.targets._recoding import read_recodings
from wdro_core.targets._target import Target, default_missing
from wdro_core.targets._uncertainty import uncertainty_of

TARGET_KINDS = ("shares", "totals", "mean", "total", "quantiles")
_ECHOED = ("merge", "free", "per", "collapse")
TARGET_OPTIONS = ("loss", "missing", *_ECHOED)  # the keys that hold whatever the numbers are
TARGET_KEYS = ("column", *TARGET_KINDS, "sd", "se", *TARGET_OPTIONS)

_SUBTOTAL = 1e-3  # a number this near the sum of some others is their rounded subtotal


def parse_targets(specs: object, collapse: int | None = None) -> tuple[Target, ...]:
    """Check a list of target mappings. One with an "sd" gives two targets.

    `collapse` serves the shares and totals that have none of their own.
    """
    if isinstance(specs, str) or not isinstance(specs, Sequence) or not specs:
        raise InputError(
            'targets must be a non-empty list, such as [{"column": "sex", "shares": '
            f'{{"F": 0.51, "M": 0.49}}}}], not {specs!r:.80}.'
        )
    targets = tuple(
        target for number, spec in enumerate(specs, 1) for target in _parse(spec, number, collapse)
    )
    levels = sum(len(target.given) for target in targets)
    remedy = "Weigh separate groups with `by`, or use coarser levels."
    check_limit("The targets have", levels, "levels", MAX_LEVELS, remedy)
    return targets


def _parse(spec: object, number: int, collapse: int | None) -> list[Target]:
    if not isinstance(spec, Mapping):
        raise InputError(f"Target {number} must be a mapping with a column, not {spec!r:.80}.")
    for key in spec:
        if key not in TARGET_KEYS:
            hint = did_you_mean(key, TARGET_KEYS) or f" The keys are {', '.join(TARGET_KEYS)}."
            raise InputError(f"Target {number} has the unknown key {key!r:.60}.{hint}")
    column = spec.get("column")
    columns = tuple(column) if isinstance(column, list | tuple) else (column,)
    if not columns or not all(isinstance(name, str | int) for name in columns):
        raise InputError(f'Target {number} needs a "column": a name, or a list of names.')
    where = f"the target on {' × '.join(map(str, columns))}"
    kinds = [kind for kind in TARGET_KINDS if kind in spec]
    if "sd" in spec and kinds != ["mean"]:
        raise InputError(f'The "sd" of {where} needs the "mean" beside it, and nothing else.')
    if len(kinds) != 1:
        raise InputError(f"Give exactly one of {', '.join(TARGET_KINDS)} in {where}.")
    kind = kinds[0]
    recodings = read_recodings(spec, columns, where)
    has_free = any(each.free for each in recodings)
    missing = spec.get("missing", "ignore" if has_free else default_missing(kind))
    allowed = ("ignore",) if kind in ("shares", "quantiles") else ("ignore", "zero")
    if "missing" in spec and missing not in allowed:
        raise InputError(
            f'"missing" must be {" or ".join(map(repr, allowed))} in {where}, not {missing!r:.60}.'
        )
    levels: tuple[Any, ...] = ()
    cuts: tuple[float, ...] = ()
    if kind in ("shares", "totals"):
        levels, given = _levels(spec[kind], len(columns), f"{kind} of {where}")
    elif len(columns) > 1:
        raise InputError(f"Only shares and totals can span several columns, unlike {where}.")
    elif kind == "quantiles":
        levels, given, cuts = _quantiles(spec[kind], where)
    else:
        given = np.array([_number(spec[kind], f"The {kind} of {where}")])
    target = Target(
        columns,
        kind,
        levels,
        given,
        spec.get("loss"),
        missing,
        cuts,
        recodings=recodings if any(each.merged or each.free for each in recodings) else (),
        per=_unit(spec.get("per"), where),
        collapse=_fewest_rows(spec, kind, collapse, where),
        source=number - 1,
        echoed={key: spec[key] for key in _ECHOED if key in spec},
    )
    if "sd" in spec:
        return _with_deviation(target, spec, where)
    return [_merged(_with_errors(target, spec[kind], spec.get("se"), where), where)]


def _unit(per: Any, where: str) -> Any:
    names = tuple(per) if isinstance(per, list | tuple) else (per,)
    if per is not None and not (names and all(isinstance(name, str | int) for name in names)):
        raise InputError(
            f'"per" in {where} must name the column that identifies each household or other '
            f"unit, not {per!r:.60}."
        )
    return names[0] if len(names) == 1 else names


def _fewest_rows(spec: Mapping[str, Any], kind: str, default: int | None, where: str) -> int:
    if kind not in ("shares", "totals"):
        if key := next((key for key in ("merge", "collapse") if spec.get(key)), None):
            raise InputError(f'Only shares and totals have levels to "{key}", unlike {where}.')
        return 0
    rows = spec.get("collapse", default)
    if rows is None or rows is False:
        return 0
    if isinstance(rows, bool) or not isinstance(rows, Integral) or int(rows) < 0:
        raise InputError(
            f"collapse must be the fewest rows that a level may have, such as 30, but is "
            f"{rows!r:.60} for {where}."
        )
    return int(rows)


def _with_deviation(mean: Target, spec: Mapping[str, Any], where: str) -> list[Target]:
    if (sd := _number(spec["sd"], f"The sd of {where}")) <= 0:
        raise InputError(f"The sd of {where} must be positive, not {sd:g}.")
    errors = spec["se"] if isinstance(spec.get("se"), Mapping) else {"mean": spec.get("se")}
    if errors.keys() - {"mean", "sd"}:
        raise InputError(
            f'The "se" of {where} must be the mean\'s, or map "mean" and "sd" to theirs.'
        )
    spread = attrs.evolve(mean, kind="sd", given=np.array([sd]), centre=float(mean.given[0]))
    return [_with_errors(t, spec[t.kind], errors.get(t.kind), where) for t in (mean, spread)]


def _merged(target: Target, where: str) -> Target:
    """Add up the listed levels that are merged, and check that merged and free ones make sense."""
    if not target.recodings or target.kind not in ("shares", "totals"):
        return target
    cells = target.levels if len(target.columns) > 1 else [(level,) for level in target.levels]
    parts = []
    for recoding, labels in zip(target.recodings, zip(*cells, strict=True), strict=True):
        parts.append(renamed := recoding.renamed(labels))
        for level, at in zip(recoding.free, match_levels(recoding.free, labels), strict=True):
            if at is not None:
                raise InputError(f"{level!r} is free in {where}, so it can have no number there.")
        names = [name for _, name in recoding.merged]
        for name, at in zip(names, match_levels(names, renamed), strict=True):
            if at is None:
                raise InputError(
                    f"{name!r} is made by merging in {where}, but has no number. Give it one, or "
                    f"give each of its members one.{did_you_mean(name, map(str, labels))}"
                )
    position: dict[Any, int] = {}
    pools = np.array(
        [position.setdefault(cell, len(position)) for cell in zip(*parts, strict=True)]
    )
    merged = target.pooled(pools, [cell if len(cell) > 1 else cell[0] for cell in position])
    sizes = np.bincount(pools)
    for level, number, pool in zip(target.levels, target.given, pools, strict=True):
        is_sum = number > 0 and math.isclose(2 * number, merged.given[pool], rel_tol=_SUBTOTAL)
        if is_sum and sizes[pool] > 2 and level == merged.levels[pool]:
            raise InputError(
                f"{level_text(level)} is the sum of its members in {where}, which would be counted "
                "twice. Give its number, or theirs."
            )
    return merged


def _holds_floats(content: object) -> TypeGuard[dict[Any, float]]:
    """Say whether a mapping has plain floats: none is nested, and none carries an error."""
    return type(content) is dict and set(map(type, content.values())) == {float}


def _with_errors(target: Target, content: Any, se: object, where: str) -> Target:
    if se is None and not target.cuts and _holds_floats(content):
        return target
    written = [number for _, number in _leaves(content, (), where)] if target.levels else [content]
    if target.cuts:
        if se is not None or any(map(uncertainty_of, written)):
            raise InputError(
                f"The quantiles of {where} cannot carry standard errors. Give the shares of bands, "
                "with theirs; or ",
                Phrasing(
                    "take the quantiles from the reference sample with targets_from.",
                    "leave out se.",
                ),
            )
        written = sorted(dict(_items(content, where)), key=float)
    if any(uncertainties := tuple(map(uncertainty_of, written))):
        if se is not None:
            raise InputError(f'The numbers of {where} carry their own errors. Leave out "se".')
        return attrs.evolve(target, uncertainties=uncertainties)
    if se is None:
        return target
    if not target.levels:
        errors = np.array([_number(se, f"The se of {where}")])
    else:
        levels, errors = _levels(se, len(target.columns), f"standard errors of {where}")
        found = match_levels(target.levels, levels)
        if None in found or len(levels) != len(found):
            raise InputError(f'The "se" of {where} must have one number for each of its levels.')
        errors = errors[np.array(found)]
    if errors.min() < 0:
        raise InputError(f"The se of {where} is negative.")
    if target.kind == "shares" and errors.max() > target.given.sum() / 2:
        raise InputError(
            f"The shares of {where} sum to {target.given.sum():g}, and have a standard error of "
            f"{errors.max():g}. Give both as fractions, or both in percent."
        )
    return attrs.evolve(target, se=errors)


def _number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{what} must be a finite number, not {value!r:.60}.")
    return number


def _items(content: Any, what: str) -> Iterable[tuple[Any, Any]]:
    """Read a mapping, or anything else with `items`, such as a pandas Series."""
    if not hasattr(content, "items") or not len(content):
        raise InputError(f"The {what} must be a non-empty mapping, not {content!r:.60}.")
    return list(content.items())


def _leaves(content: Any, path: tuple[Any, ...], what: str) -> Iterator[tuple[Any, Any]]:
    for key, value in _items(content, what):
        deeper = path + (key if isinstance(key, tuple) else (key,))
        if hasattr(value, "items"):
            yield from _leaves(value, deeper, what)
        else:
            yield deeper, value


def _levels(content: object, depth: int, what: str) -> tuple[tuple[Any, ...], Vector]:
    if depth == 1 and _holds_floats(content):
        # The usual case, checked all at once. Anything amiss is named below.
        keys, numbers = {*map(level_key, content), None}, np.array([*content.values()])
        is_plain = len(keys) > len(content) and tuple not in map(type, content)
        if is_plain and 0 <= numbers.min() <= numbers.max() < math.inf:
            return tuple(content), numbers
    found: dict[tuple[str | None, ...], Any] = {}
    values = []
    for path, value in _leaves(content, (), what):
        if len(path) != depth:
            raise InputError(
                f"The {what} must be nested {depth} deep, once for each column, but the level "
                f"{level_text(path)} is {len(path)} deep."
            )
        level = path if depth > 1 else path[0]
        key = tuple(map(level_key, path))
        if None in key:
            raise InputError(
                f"The {what} have the blank level {level!r}. To give rows without a value a "
                'target of their own, fill the gaps with a label such as "unknown".'
            )
        if key in found:
            raise InputError(f"The {what} give one level twice: {found[key]!r} and {level!r}.")
        found[key] = level
        values.append(_number(value, f"The level {level!r} in the {what}"))
        if values[-1] < 0:
            raise InputError(f"The level {level!r} in the {what} is negative: {value}.")
    return tuple(found.values()), np.array(values)


def _quantiles(content: object, where: str) -> tuple[tuple[str, ...], Vector, tuple[float, ...]]:
    pairs = sorted(
        (_number(share, f"A probability in {where}"), _number(cut, f"A quantile in {where}"))
        for share, cut in _items(content, f"quantiles of {where}")
    )
    shares, cuts = zip(*pairs, strict=True)
    if shares[0] < 0 or shares[-1] > 1 or any(low >= high for low, high in pairwise(cuts)):
        raise InputError(
            f"The quantiles of {where} must map probabilities from 0 to 1 to values that rise "
            "with them, as in {0.25: 540, 0.5: 630}."
        )
    between = [f"({low:.15g}, {high:.15g}]" for low, high in pairwise(cuts)]
    levels = (f"≤ {cuts[0]:.15g}", *between, f"> {cuts[-1]:.15g}")
    return levels, np.diff([0, *shares, 1]), cuts
