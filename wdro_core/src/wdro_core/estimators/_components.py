"""Completes the user's sampler and cost with what only the estimator knows: the columns."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from wdro_core.errors import InputError
from wdro_core.estimators._layout import Layout, level_name
from wdro_core.estimators._settings import Settings
from wdro_core.numerics import Codes, Vector
from wdro_core.registry import Spec, accepts, make

_LAYOUT_NAMES = ("n_continuous_features", "groups", "categories")


def completed_sampler(given: Mapping[str, Any], layout: Layout, sizes: Codes) -> Spec:
    """`given` holds the estimator's parameters that differ from their defaults."""
    sampler: Spec = copy.deepcopy(given.get("sampler"))
    if not isinstance(sampler, str | Mapping):
        return sampler
    named = {"name": sampler} if isinstance(sampler, str) else dict(sampler)
    return {
        k: v for k, v in _offered(layout, sizes).items() if accepts("samplers", named, k)
    } | named


def _offered(layout: Layout, sizes: Codes) -> dict[str, Any]:
    # A column of one level cannot change, and one entry would read as a ±1 code.
    categories = {
        column.name: [*map(level_name, column.levels), "(unseen)"][:size]
        for column, size in zip(layout.categorical, sizes, strict=True)
        if size > 1
    }
    groups = [len(levels) for levels in categories.values()]
    return {
        "n_continuous_features": len(layout.numeric),
        "n_discrete_features": sum(groups),
        "groups": groups,
        "categories": categories,
    }


def made_cost(
    given: Mapping[str, Any], settings: Settings, layout: Layout, sizes: Codes, costs: Vector
) -> Any:
    """Make the cost, for categorical columns with these counts of levels and these prices."""
    offered, movable = _offered(layout, sizes), np.flatnonzero(np.isfinite(costs) & (sizes > 1))
    cost, sampler = copy.deepcopy(given.get("cost")), given.get("sampler")
    prices = {name: getattr(settings, name) for name in ("p", "power") if name in given}
    if cost is None:
        cost = "mixed" if offered["groups"] else "norm-label" if settings.label_cost else "norm"
        prices = {"p": settings.p, "power": settings.power}
    if settings.label_cost:
        prices["label_cost"] = settings.label_cost
    if len(movable):
        kind, mover = ("costs", cost) if sampler is None else ("samplers", sampler)
        if not any(accepts(kind, mover, name) or hasattr(mover, name) for name in _LAYOUT_NAMES):
            raise InputError(
                f"The column {layout.categorical[movable[0]].name!r} holds categories, "
                f'which this {kind[:-1]} cannot change. Use cost="mixed" or '
                'sampler="mixed-features", or fix the categories with category_cost=None.'
            )
        if "category_cost" in given:
            each = isinstance(given["category_cost"], Mapping)
            listed = costs[sizes > 1].tolist()
            prices["category_cost"] = listed if each else listed[0]
    return make("costs", cost, (), prices, offered=offered)
