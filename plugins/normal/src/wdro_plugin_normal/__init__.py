"""Normal noise on the inputs, for problems with no labels."""

from typing import Any

from torch import Tensor

from wdro_core.robust import NoiseSampler, normal_noise

__all__ = ["NormalSampler"]


class NormalSampler(NoiseSampler):
    """Normal inputs and no labels. The covariance is one of sigma, tril, prec or cov."""

    def __init__(
        self,
        xi: Tensor,
        *,
        sigma: Any = None,
        tril: Any = None,
        prec: Any = None,
        cov: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(xi, None, normal_noise(xi, sigma, tril, prec, cov), seed=seed)

    def reset_mean(self, xi: Tensor, xi_labels: Tensor | None = None) -> None:
        """Centre later draws on these rows. Labels play no part."""
        super().reset_mean(xi, None)
