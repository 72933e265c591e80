"""Meets a selection's hard quotas with HiGHS, or proves that no k rows can."""

from collections.abc import Sequence

import numpy as np

from wdro_core.errors import ConvergenceError, InfeasibleError
from wdro_core.numerics import Codes, Vector
from wdro_core.phrases import listed
from wdro_core.targets import Goal
from wdro_core.weighting._selection._levels import LevelTerm
from wdro_core.weighting._selection._programs import (
    WORKING_SET,
    Cuts,
    DistinctRows,
    relax,
    solve_in_integers,
)
from wdro_core.weighting._selection._terms import NumberTerm, Term

_SECONDS = 60.0  # an exact mean is a subset-sum problem, which may never be decided
_SECONDS_TO_IMPROVE = 5.0  # rows that meet the quotas are already in hand
_BROKEN = 1e-6  # rows, or spreads of a column


def _infeasible(k: int, goals: Sequence[Goal], detail: str) -> InfeasibleError:
    names = tuple(goal.target.name for goal in goals)
    together = " together" if len(names) > 1 else ""
    return InfeasibleError(
        f"No {k} rows meet the quotas on {listed(names)}{together}: {detail}. Change k or the "
        'targets, allow an interval with the loss "inequality", or drop the loss to get the '
        "closest fit.",
        conflict=names,
    )


def check_alone(goal: Goal, term: Term) -> None:
    """Refuse a target that no selection meets, where counting is enough to show it."""
    k, label = term.k, goal.target.label
    if term.ignored:  # the quotas depend on how many chosen rows have a value
        return
    problems = []
    if isinstance(term, NumberTerm):
        least, most = (term.averages(np.array([end]))[0] * goal.unit for end in term.reach)
        if term.low[0] > term.reach[1] or term.high[0] < term.reach[0]:
            problems = [f"{label(0)} can only lie between {least:.8g} and {most:.8g}"]
        elif term.low[0] > term.high[0]:
            step = goal.unit / k
            nearest = float(round(term.probed.anchor[0] * k) * goal.unit / k)
            problems = [f"{label(0)} moves in steps of {step:.6g}; the nearest is {nearest!r}"]
    elif isinstance(term, LevelTerm):
        for level, (low, high) in enumerate(zip(term.low[:-1], term.high[:-1], strict=True)):
            if low > term.supply[level]:
                problems.append(f"{label(level)} needs {low:.0f} rows but has {term.supply[level]}")
            elif low > high:
                rows = term.probed.anchor[level] * k
                problems.append(f"{label(level)} needs {rows:.8g} rows, not a whole number")
        least, most = term.low.sum(), np.minimum(term.high, term.supply).sum()
        if not problems and not least <= k <= most:
            limit = f"at least {least:.0f}" if least > k else f"at most {most:.0f}"
            problems = [f"its levels take {limit} rows between them"]
    if problems:
        raise _infeasible(k, [goal], listed(problems, 4))


def meet_quotas(
    goals: Sequence[Goal], terms: Sequence[Term], chosen: Codes, random: np.random.Generator
) -> Codes:
    """Return rows, like the chosen ones, that meet every quota, or name a minimal conflict."""
    conflict = [number for number, term in enumerate(terms) if term.has_quotas]
    bound = [terms[number] for number in conflict]
    if (rows := _feasible_rows(bound, chosen, random)) is not None:
        return _with_usual_missing(bound, rows, random)
    # The targets that the search left unmet are the likeliest culprits, so they are tried last.
    for number in sorted(conflict, key=lambda number: terms[number].violation(terms[number].sums)):
        rest = [other for other in conflict if other != number]
        if rest and _feasible_rows([terms[other] for other in rest], chosen, random) is None:
            conflict = rest
    closest = [part for number in conflict for part in _misses(goals[number], terms[number])]
    detail = f"the closest selection found has {listed(closest, 6)}" if closest else "they conflict"
    for number in conflict:
        if terms[number].ignored:
            detail += f"; at most {terms[number].most_missing} may lack {goals[number].target.name}"
    raise _infeasible(len(chosen), [goals[number] for number in conflict], detail)


def _with_usual_missing(terms: Sequence[Term], rows: Codes, random: np.random.Generator) -> Codes:
    """Bring the rows without a value as near to their usual numbers as the quotas allow."""
    off = [abs(term.sums_of(rows)[-1] - term.usual_missing) for term in terms if term.ignored]
    leeway = 0
    while leeway < max(off, default=0):
        try:
            nearer = _feasible_rows(terms, rows, random, leeway, _SECONDS_TO_IMPROVE)
        except ConvergenceError:
            break
        if nearer is not None:
            return nearer
        leeway = max(2 * leeway, 1)
    return rows


def _misses(goal: Goal, term: Term) -> list[str]:
    values = term.averages(term.sums) * goal.unit
    missed = np.flatnonzero((term.sums < term.low)[:-1] | (term.sums > term.high)[:-1])
    return [f"{goal.target.label(entry)} at {values[entry]:.6g}" for entry in missed.tolist()]


def _feasible_rows(
    terms: Sequence[Term],
    chosen: Codes,
    random: np.random.Generator,
    leeway: float = np.inf,
    seconds: float = _SECONDS,
) -> Codes | None:
    """Return rows that meet these quotas, or None if it is proved that none do."""
    cells = DistinctRows.of([term.features for term in terms])
    quotas = Cuts.side_by_side([term.quotas(leeway) for term in terms])
    counts = cells.counts(chosen)
    attempts: list[tuple[Vector, Codes]] = [(counts, np.arange(len(cells)))]
    if len(cells) > WORKING_SET:
        elastic = quotas.elastic()
        relaxed = relax(cells, lambda sums: elastic, counts, _BROKEN, random)
        if relaxed.bound >= _BROKEN:
            return None
        near = cells.working_set(relaxed.counts, relaxed.prices, WORKING_SET, random)
        attempts.insert(0, (relaxed.counts, near))
    for start, working in attempts:
        found, bound = solve_in_integers(cells, quotas, start, working, time_limit=seconds)
        if found is not None:
            return cells.rows(found, chosen, random)
    if bound == np.inf:
        return None
    raise undecided(len(chosen))


def undecided(k: int) -> ConvergenceError:
    return ConvergenceError(
        f"No {k} rows were found that meet the hard targets, but it could not be proved that "
        'there are none. Exact means are the usual cause: give them the loss "inequality", with '
        "a small interval."
    )
