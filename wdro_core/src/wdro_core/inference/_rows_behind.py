"""How many rows a statistic's figures rest on, for those who must not publish a few rows' own."""

import itertools
from collections.abc import Iterator
from typing import Any, Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.inference._design import filled
from wdro_core.inference._statistic import Statistic
from wdro_core.inference._statistics._quantile import Quantile
from wdro_core.inference._statistics._regression import GlmCoefficients
from wdro_core.inference._statistics._total import Total
from wdro_core.numerics import Vector


@attrs.frozen(eq=False)
class RowsBehind:
    """Counts of rows, with an entry for each domain along their last axis.

    Attributes:
        bases: The rows of each domain.
        splits: Ways in which those fall into parts. Each has the rows of each part, and parts ×
            figures of numbers that differ between two parts if a figure tells them apart.
        fewest: The rows that decide each figure, where some decide it alone.
    """

    bases: Vector
    splits: list[tuple[Vector, Any]]
    fewest: Vector | None = None

    @classmethod
    def of(cls, statistic: Statistic) -> Self:
        bases = statistic.domains.rows.astype(float)
        if isinstance(statistic, Quantile):
            return cls(bases, [], _tails(statistic))
        if isinstance(statistic, GlmCoefficients):
            return cls(bases, list(_predictors(statistic)))
        # Rows of 0 add nothing to a total. On Dask, only whole cells of rows are at hand.
        if isinstance(statistic, Total) and not hasattr(statistic.domains, "cells"):
            return cls(bases, [], filled(abs(statistic.influence().own))[None].astype(float))
        return cls(bases, [_levels(statistic)] if statistic.limits == (0, 1) else [])


def _levels(statistic: Statistic) -> tuple[Vector, Any]:
    domains = statistic.domains
    cells = getattr(domains, "cells", None)
    rows = domains.inside * (1.0 if cells is None else cells.tally.counts)
    shares = np.nan_to_num(statistic.replicated(rows[:, None])).reshape(len(domains), -1).T
    counts = np.round(shares * domains.rows)
    scores = sparse.eye_array(len(counts) + 1, len(counts), format="csr")
    return np.vstack([counts, domains.rows - counts.sum(axis=0)]), scores


def _tails(statistic: Quantile) -> Vector:
    """A quantile is one row's value, hidden among those at or beyond it on its nearer side."""
    found = statistic.values.reshape(len(statistic.domains), -1)
    return np.column_stack(
        [
            np.minimum(ordered.searchsorted(own, "right"), len(ordered) - ordered.searchsorted(own))
            for own, (ordered, _) in zip(found, statistic._distributions, strict=True)
        ]
    )


def _predictors(statistic: GlmCoefficients) -> Iterator[tuple[Vector, Any]]:
    """Split the rows by each predictor of levels. Its reference level shows in all its terms."""
    matrix, domains = statistic._matrix, statistic.domains
    names = [str(term).partition("[")[0] for term in matrix.terms]
    for _, group in itertools.groupby(range(1, len(names)), names.__getitem__):
        terms = list(group)
        values = matrix.values[terms][:, domains.inside]
        highest = values == values.max(axis=1, keepdims=True)
        if (highest | (values == values.min(axis=1, keepdims=True))).all():
            codes = domains.codes[domains.inside]
            counts = np.array([np.bincount(codes, each, len(domains)) for each in highest])
            scores = np.eye(len(names))[[*terms, 0]]
            scores[-1, terms] = -1
            yield np.vstack([counts, (domains.rows - counts.sum(axis=0)).clip(0)]), scores
