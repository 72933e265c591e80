"""A cost with a price for each pair of levels of a categorical column."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from wdro_core import InputError
from wdro_core.numerics import as_positive

__all__ = ["LevelPricesCost"]

Prices = Mapping[str, Mapping[str, float]]


class LevelPricesCost:
    """‖x − x′‖² on the continuous features, plus a price for each change of level.

    Labels are fixed. Use it with the sampler `mixed-features`, which takes its layout from here.
    An estimator supplies all but `prices` and `category_cost`.

    Args:
        n_continuous_features: The number of continuous features, which lead each row.
        categories: The levels of each categorical column, in the order of its one-hot entries.
        prices: `{column: {from_level: {to_level: price}}}`. A price holds in that direction only,
            and infinity forbids the change.
        category_cost: The price of each change that is not listed.
    """

    examples = (
        {
            "n_continuous_features": 2,
            "categories": {"size": ["small", "large"]},
            "prices": {"size": {"small": {"large": 3.0}}},
        },
    )
    power = 2

    def __init__(
        self,
        n_continuous_features: int,
        categories: Mapping[str, Sequence[str]],
        prices: Mapping[str, Prices],
        category_cost: float = 1.0,
    ) -> None:
        if unknown := prices.keys() - categories.keys():
            raise InputError(
                f"prices names {sorted(unknown)}, but the categorical columns are "
                f"{list(categories)}."
            )
        default = as_positive("category_cost", category_cost)
        self.n_continuous_features = n_continuous_features
        self.groups = [len(levels) for levels in categories.values()]
        self._tables = [
            _table(column, list(levels), prices.get(column, {}), default)
            for column, levels in categories.items()
        ]

    def cost(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None, zeta_labels: Tensor | None
    ) -> Tensor:
        widths = [self.n_continuous_features, *self.groups]
        if xi.shape[1:] != (sum(widths),):
            raise InputError(
                f"A row should hold {widths[0]} continuous and {sum(self.groups)} one-hot "
                f"features, but has the shape {tuple(xi.shape[1:])}."
            )
        before, after = xi.split(widths, -1), zeta.split(widths, -1)  # type: ignore[no-untyped-call]
        price: Tensor = (after[0] - before[0]).square().sum(-1)
        for table, old, new in zip(self._tables, before[1:], after[1:], strict=True):
            price = price + table.to(price)[old.argmax(-1), new.argmax(-1)]
        if xi_labels is None or zeta_labels is None:
            return price
        relabelled = (zeta_labels != xi_labels).reshape(*price.shape, -1).any(-1)
        return torch.where(relabelled, math.inf, price)


def _table(column: str, levels: list[str], prices: Prices, default: float) -> Tensor:
    table = default * (1 - torch.eye(len(levels), dtype=torch.float64))
    for old, row in prices.items():
        for new, price in row.items():
            if old == new or not {old, new} <= set(levels):
                raise InputError(
                    f"{old!r} to {new!r} is not a change of {column}, whose levels are {levels}."
                )
            if price != math.inf:
                as_positive(f"The price of {column} from {old!r} to {new!r}", price)
            table[levels.index(old), levels.index(new)] = price
    return table
