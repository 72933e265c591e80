"""Finds out whether a cost plugin poses a problem that the exact solver knows."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from wdro_core.errors import InputError
from wdro_core.estimators._components import made_cost
from wdro_core.estimators._engine import RowLoss
from wdro_core.estimators._layout import Layout
from wdro_core.estimators._settings import Settings, category_costs, check_exact
from wdro_core.extras import needs_extra
from wdro_core.hookspecs import NormPrices
from wdro_core.numerics import Vector
from wdro_core.registry import has_hooks

_PROBED_LENGTHS = 0.01, 1.0, 30.0
_PROBED_TARGET = 0.3  # neither 0 nor ±1, which a cost may read as a class
_SAME_PRICE = 1e-9  # relative: torch and NumPy round differently


def with_named_cost(
    given: Mapping[str, Any], settings: Settings, layout: Layout, loss: RowLoss, target: str | None
) -> Settings:
    """Return the exact problem's settings if the cost has them, or else the settings unchanged.

    `target` is "classes", "numeric" or None.
    """
    if "sampler" in given or settings.epsilon or settings.sigma:
        return settings
    own = category_costs(settings.category_cost, layout, settings)
    sizes = np.diff(layout.starts)
    cost = made_cost(given, settings, layout, sizes, own)
    if not has_hooks(cost, "norm_prices") or (stated := cost.norm_prices()) is None:
        return settings
    listed = np.ravel(math.inf if stated.category_cost is None else stated.category_cost)
    if len(listed) not in (1, np.count_nonzero(sizes > 1)):
        return settings
    prices = np.full(len(sizes), math.inf)
    prices[sizes > 1] = listed
    prices[np.isinf(own)] = math.inf
    exact = attrs.evolve(
        settings,
        p=float(stated.p),
        power=int(stated.power),
        label_cost=stated.label_cost if target else None,
        sampled=False,
        category_cost=dict(zip((c.name for c in layout.categorical), prices.tolist(), strict=True)),
    )
    try:
        check_exact(exact, loss, numeric_target=target == "numeric")
    except InputError:
        return settings
    known = stated.p in (1, 2, math.inf) and stated.power in (1, 2)
    return exact if known and _charges(cost, stated, prices, layout, target) else settings


def _charges(
    cost: Any, stated: NormPrices, prices: Vector, layout: Layout, target: str | None
) -> bool:
    """Try some moves. A subclass may inherit the hook and change the price."""
    with needs_extra("torch", "An estimator with a cost"):
        import torch

    sizes, width = np.diff(layout.starts), len(layout.numeric)
    sizes, prices, random = sizes[sizes > 1], prices[sizes > 1], np.random.default_rng(0)
    firsts = width + np.cumsum(sizes) - sizes
    row = np.r_[random.normal(size=width), np.zeros(sizes.sum())]
    row[firsts] = 1
    label = _PROBED_TARGET if target == "numeric" else 1.0
    moves = []  # the new row, the new label and the price
    for length in _PROBED_LENGTHS:
        step = length * random.normal(size=width)
        price = float(np.linalg.norm(np.append(step, 0), stated.p)) ** stated.power
        moves.append((row + np.pad(step, (0, sizes.sum())), label, price))
    moved, _, price = moves[1]
    for first, each in zip(firsts[prices < math.inf], prices[prices < math.inf], strict=True):
        changed = moved.copy()
        changed[first : first + 2] = 0, 1
        moves.append((changed, label, price + each))
    if target:
        other, units = (label + 0.5, 0.5) if target == "numeric" else (-label, 1.0)
        moves.append((moved, other, price + units * (stated.label_cost or math.inf)))
    points, labels, expected = (torch.tensor(np.array(part)) for part in zip(*moves, strict=True))
    pair = (labels[:1, None], labels[:, None, None]) if target else (None, None)
    charged = cost.cost(torch.tensor(row)[None], points[:, None], *pair)
    return bool(torch.allclose(charged[:, 0], expected, rtol=_SAME_PRICE, atol=0))
