"""Keeps part of the weight from an adversary that could put it all on one group.

The exact fit rests on the few groups whose training loss is highest. Those are often small or
noisy, and a model fitted to them alone is worse even for them. So held-out rows decide how much of
the weight stays with the sample's own shares, and how much with equal ones.
"""

import attrs
import numpy as np

from wdro_core.convex import DivergenceBall
from wdro_core.errors import WdroError
from wdro_core.estimators._engine import Ball, Problem, minimax, row_losses
from wdro_core.numerics import Codes, Vector

# The parts of the weight held at the sample's shares and at equal ones. The rest is free.
_CANDIDATES = np.array([[0, 0], [0.5, 0], [1, 0], [0, 0.5], [0, 1]])
_FOLDS = 4
_DRAWS = 1_000
_AMPLE_ROWS = 500  # for each coefficient in every group: noise then adds 0.2% to a squared error


def stratified_folds(strata: list[Codes], rows: int, count: int, seed: int) -> Codes:
    """Deal the rows out at random, so that each fold has its part of every stratum."""
    order = np.lexsort([np.random.default_rng(seed).permutation(rows), *strata])
    return np.asarray(np.argsort(order) % count)


def reserving(shares: DivergenceBall, parts: Vector) -> DivergenceBall:
    """Return the smaller ball in which these parts of the weight are held."""
    held = parts[0] * shares.prior + parts[1] * shares.balanced()
    return attrs.evolve(shares, held=held) if held.any() else shares


def reserved_parts(
    problems: list[Problem], ball: Ball, shares: DivergenceBall, seed: int
) -> Vector:
    """Average the candidates, by each one's chance of having the best held-out worst group."""
    assert shares.codes is not None
    assert shares.within is not None
    sizes = 1 / np.bincount(shares.codes, shares.within**2)
    coefficients = len(problems) * (len(problems[0].metric) + problems[0].starts[-1] + 1)
    if len(sizes) < 2 or sizes.min() > _AMPLE_ROWS * coefficients:
        return np.zeros(2)
    try:
        losses = _out_of_fold(problems, ball, shares, seed)
    except WdroError:  # such as a fold whose classes are separable, where the whole is not
        return np.asarray(_CANDIDATES.mean(axis=0))
    random, worst = np.random.default_rng(seed), np.full((_DRAWS, len(_CANDIDATES)), -np.inf)
    ends = np.bincount(shares.codes).cumsum()
    for rows in np.split(np.argsort(shares.codes, kind="stable"), ends[:-1]):
        means = shares.within[rows] @ losses[rows]
        errors = np.linalg.qr(shares.within[rows, None] * (losses[rows] - means), mode="r")
        worst = np.maximum(worst, means + random.normal(size=(_DRAWS, len(errors))) @ errors)
    return np.asarray(_CANDIDATES[worst.argmin(axis=1)].mean(axis=0))


def _out_of_fold(problems: list[Problem], ball: Ball, shares: DivergenceBall, seed: int) -> Vector:
    assert shares.codes is not None
    labels = [problem.signs.astype(np.intp) for problem in problems]
    folds = stratified_folds([*labels, shares.codes], len(shares.codes), _FOLDS, seed)
    losses = np.empty((len(folds), len(_CANDIDATES)))
    for fold in np.unique(folds):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        fitted, held_out = ([each.on_rows(rows) for each in problems] for rows in (train, test))
        own = shares.divergence.around(fitted[0].weights, shares.codes[train])
        for place, parts in enumerate(_CANDIDATES):
            saddle = minimax(fitted, ball, reserving(own, parts))
            losses[test, place] = row_losses(held_out, saddle.models)
    return losses
