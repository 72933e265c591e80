"""Settles the population size, and turns targets into shares and means."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from wdro_core.errors import Argument, InputError, Message, WdroError
from wdro_core.numerics import Vector, as_positive
from wdro_core.registry import has_hooks, make
from wdro_core.targets._target import Target

ROUNDING = 0.02
"""Sums that differ by up to this fraction are taken to differ through rounding."""

_DIGITS = 11
"""A number given to more digits than this was computed, and not published."""

_COARSEST_COUNT = 1e-3
"""Counts are not rounded to more than this share of their sum: further zeros are just zeros."""

_NO_SPREAD = 1e-6
"""With this part of its sd left, a mean is at its column's extreme, which leaves no sd to ask."""

_DECIMAL_ERROR = 1e-13  # relative: what writing decimals in binary, and dividing them, may lose
_SUM_ERROR = 1e-9  # relative: a rescaling this small is not worth a sentence


@attrs.frozen(eq=False)
class _Interval:
    """A hard loss, carried from the target's own units to shares or a mean."""

    lower: Vector
    upper: Vector

    def prox(self, f: Vector, lam: float) -> Vector:
        return np.clip(f, self.lower, self.upper)

    def interval(self) -> tuple[Vector, Vector]:
        return self.lower, self.upper


@attrs.frozen(eq=False)
class Goal:
    """A target for weights that sum to 1.

    Attributes:
        target: The target as given.
        wanted: Its shares, or its one mean.
        unit: What `wanted` is multiplied by to be in the target's own units.
    """

    target: Target
    wanted: Vector
    unit: float

    @property
    def rounding(self) -> float:
        """How far each of `wanted` may be from the truth, going by the last digit given."""
        given, digit = self.target.given, 0.0
        top = math.ceil(math.log10(np.abs(given).max() or 1))
        for power in range(top, top - _DIGITS, -1):
            steps = given / math.pow(10, power)
            if np.allclose(steps, steps.round(), rtol=_DECIMAL_ERROR, atol=0):
                digit = math.pow(10, power)
                break
        if self.target.is_total:
            digit = min(digit, max(1.0, _COARSEST_COUNT * np.abs(given).sum()))
        rescaled = np.abs(given / self.unit - self.wanted).max()
        return float(digit / 2 / self.unit + rescaled)

    def make_loss(self) -> Any:
        """Make the loss on shares or on the mean. An interval is read in the target's units."""
        spec = self.target.loss_or_default
        try:
            loss = make("losses", spec, offered={"fdes": self.wanted * self.unit})
            if self.unit == 1:
                return loss
            if not has_hooks(loss, "interval"):
                return make("losses", spec, offered={"fdes": self.wanted})
        except WdroError as error:
            raise type(error)(f"In the target on {self.target.name}: {error}") from error
        return _Interval(*(np.asarray(end) / self.unit for end in loss.interval()))


@attrs.frozen(eq=False)
class Resolved:
    """The goals, the sum of the weights, and a sentence on each rescaling."""

    goals: tuple[Goal, ...]
    population_size: float
    adjustments: tuple[str, ...]


def resolve(
    targets: Sequence[Target], population_size: object = None, fallback_size: float = 1.0
) -> Resolved:
    """Reconcile the margins. `fallback_size` serves where nothing gives or implies a size."""
    size = _population_size(targets, population_size) or fallback_size
    units = _common_sum(_sums(each for each in targets if each.counts_units))
    goals, adjustments = [], []
    for target in targets:
        total = math.fsum(target.given)
        unit = size if target.is_total else 1.0
        if target.kind == "shares":
            unit = 100.0 if total > 10 else 1.0
            if abs(total / unit - 1) > ROUNDING + 10 * _DECIMAL_ERROR:
                raise InputError(
                    f"The shares of {target.name} sum to {total:.10g}, but must sum to 1 or to "
                    '100. Give every level its share, or give counts as "totals".'
                )
        if (target.levels and target.ignores_missing) or (target.counts_units and total):
            whole = units if units and target.counts_units else unit
            goals.append(Goal(target, target.given / total * (whole / unit), unit))
            if not math.isclose(total, whole, rel_tol=_SUM_ERROR):
                adjustments.append(
                    f"The {target.kind} of {target.name} summed to {total:.10g} and were rescaled "
                    f"to {whole:.10g}."
                )
        else:
            goals.append(Goal(target, target.given / unit, unit))
    return Resolved(tuple(goals), size, tuple(adjustments))


def _population_size(targets: Sequence[Target], given: object) -> float | None:
    for target in targets:
        if target.implies_size and target.is_zero:
            raise InputError(
                f"The totals of {target.name} are all 0. That is fine only for a group under "
                "`by` in which everything else is 0 too."
            )
    return _common_sum(_sums(each for each in targets if each.implies_size), given)


def _sums(targets: Iterable[Target]) -> list[tuple[float, str]]:
    return [(math.fsum(each.given), f"the totals of {each.name} sum to") for each in targets]


def _common_sum(sums: list[tuple[float, str]], given: object = None) -> float | None:
    if given is not None:
        name = Message(Argument("population_size"))
        size = as_positive(name, given)
        sums.append((size, Message(name, " is")))
    elif sums:
        size = statistics.mode(total for total, _ in sums)
    else:
        return None
    (least, of_least), (most, of_most) = min(sums), max(sums)
    if most > least * (1 + ROUNDING):
        raise InputError(
            "The targets describe populations of different sizes: ",
            of_least,
            f" {least:.10g}, but ",
            of_most,
            f" {most:.10g}. Only differences of up to {ROUNDING:.0%} are rescaled. "
            'Correct one of them, or give it as "shares".',
        )
    return size


def as_published(goals: Sequence[Goal]) -> list[Vector]:
    """Return each goal's shares or mean, and for an "sd" the standard deviation itself."""
    return [
        np.array([goal.target.deviation(goal.wanted[0], goals[at - 1].wanted[0])])
        if goal.target.kind == "sd"
        else goal.wanted
        for at, goal in enumerate(goals)
    ]


def rewritten(specs: Sequence[Any], goals: Sequence[Goal]) -> list[Mapping[str, Any]]:
    """Return the user's targets, with those that these goals came from written anew."""
    specs = list(specs)
    for goal, values in zip(goals, as_published(goals), strict=True):
        target = goal.target
        spec = target.spec(values * goal.unit)
        if target.kind != "sd":
            specs[target.source] = spec
        elif values[0] > _NO_SPREAD * target.given[0]:
            mean = specs[target.source]
            errors = {"se": {"mean": mean.get("se"), "sd": spec["se"]}} if "se" in spec else {}
            specs[target.source] = mean | spec | errors
    return specs
