"""Weighs a sample to look like a population."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from wdro_core.tables import Columns
from wdro_core.weighting._estimation._start import starting_sample
from wdro_core.weighting._population import targets_from
from wdro_core.weighting._result import Weighting


@attrs.frozen(eq=False)
class LikeRequest:
    """The arguments of `weigh` that bear on the choice of targets."""

    population: Any
    counts: object
    columns: Sequence[Any] | None
    exclude: Columns | None
    targets: Any
    population_size: object
    same_within: Columns | None
    by: Columns | None
    lam: float


def weigh_like(
    given: object, base_weight: object, request: LikeRequest, calibrate: Callable[..., Weighting]
) -> Weighting:
    """`calibrate` takes a sample, its targets, its base weight and the population size."""
    names = request.columns or starting_sample(given, base_weight)[0].table.names
    targets = targets_from(request.population, names, by=request.by)
    return calibrate(given, targets, base_weight, request.population_size)
