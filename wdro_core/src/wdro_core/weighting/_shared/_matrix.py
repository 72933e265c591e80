"""Shared columns as the columns of a regression."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np

from wdro_core.display import level_text
from wdro_core.numerics import Codes, Vector
from wdro_core.numerics.limits import check_terms
from wdro_core.weighting._shared._covariate import Covariate


@attrs.frozen(eq=False)
class CovariateMatrix:
    """An intercept, standardised amounts and an indicator for each level, as rows × columns.

    A missing value has its own side's mean or shares.

    Attributes:
        terms: The name of each column.
        owners: The covariate of each column, and −1 for the intercept.
    """

    sample: Vector
    population: Vector
    terms: list[str]
    owners: Codes

    @classmethod
    def of(cls, covariates: Sequence[Covariate], ours: Vector, theirs: Vector) -> Self:
        terms, owners = ["intercept"], [-1]
        for owner, each in enumerate(covariates):
            levels = [f"{each.name} {level_text(label)}" for label in each.labels or ()]
            terms += levels or [str(each.name)]
            owners += [owner] * (len(terms) - len(owners))
        check_terms("The columns make", len(terms), max(len(ours), len(theirs)))
        first, second = [np.ones((len(ours), 1))], [np.ones((len(theirs), 1))]
        for each in covariates:
            own, other = _filled(each, each.sample, ours), _filled(each, each.population, theirs)
            if each.labels is None:
                centre, scale = own.mean(), own.std() if np.ptp(own) else 1.0
                own, other = (own - centre) / scale, (other - centre) / scale
            first.append(own)
            second.append(other)
        return cls(np.hstack(first), np.hstack(second), terms, np.array(owners))


def _filled(covariate: Covariate, values: Any, weights: Vector) -> Vector:
    means, column = covariate.means(values, weights), values[:, None]
    known = column if covariate.labels is None else column == np.arange(len(means))
    return np.where(covariate.present(column), known, means)
