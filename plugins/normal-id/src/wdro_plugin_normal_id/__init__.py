"""Normal noise on the inputs, with the labels kept."""

from typing import Any

from torch import Tensor

from wdro_core.robust import NoiseSampler, normal_noise

__all__ = ["ClassificationNormalIdSampler"]


class ClassificationNormalIdSampler(NoiseSampler):
    """Normal inputs, labels kept. The covariance is one of sigma, tril, prec or cov."""

    def __init__(
        self,
        xi: Tensor,
        xi_labels: Tensor | None,
        *,
        sigma: Any = None,
        tril: Any = None,
        prec: Any = None,
        cov: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(xi, xi_labels, normal_noise(xi, sigma, tril, prec, cov), seed=seed)
