"""Draws inputs and labels from a cost's own distributions."""

from typing import Any

from torch import Tensor

from wdro_core import make_cost
from wdro_core.robust import ForwardingSampler, own_sampler

__all__ = ["LabeledCostSampler"]


class LabeledCostSampler(ForwardingSampler):
    """Inputs and labels from the cost's default sampler; if it has none, normal inputs."""

    def __init__(
        self,
        cost: Any,
        xi: Tensor,
        xi_labels: Tensor | None,
        sigma: Any,
        seed: int | None = None,
        *,
        n_classes: int | None = None,
    ) -> None:
        self.cost = make_cost(cost)
        super().__init__(own_sampler(self.cost, xi, xi_labels, sigma, seed, n_classes))
