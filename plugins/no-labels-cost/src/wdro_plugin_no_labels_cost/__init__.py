"""Draws inputs from a cost's own distribution."""

from typing import Any

from torch import Tensor

from wdro_core import make_cost
from wdro_core.robust import ForwardingSampler, own_sampler

__all__ = ["NoLabelsCostSampler"]


class NoLabelsCostSampler(ForwardingSampler):
    """Inputs from the cost's default sampler, or normal ones if it has none, and no labels."""

    def __init__(self, cost: Any, xi: Tensor, sigma: Any, seed: int | None = None) -> None:
        self.cost = make_cost(cost)
        super().__init__(own_sampler(self.cost, xi, None, sigma, seed))

    def reset_mean(self, xi: Tensor, xi_labels: Tensor | None = None) -> None:
        """Centre later draws on these rows. Labels play no part."""
        super().reset_mean(xi, None)
