"""Normal noise on the inputs, with labels that flip."""

from typing import Any

from torch import Tensor

from wdro_core import InputError
from wdro_core.robust import Jump, LabelChanges, NoiseSampler, normal_noise

__all__ = ["ClassificationNormalBernoulliSampler"]


class ClassificationNormalBernoulliSampler(NoiseSampler):
    """Normal inputs, and labels that change with probability p.

    Labels of ±1 change sign. Classes 0, 1, … move to any other of the `n_classes`. The covariance
    is one of sigma, tril, prec or cov.
    """

    def __init__(
        self,
        xi: Tensor,
        xi_labels: Tensor,
        p: float = 0.1,
        *,
        sigma: Any = None,
        tril: Any = None,
        prec: Any = None,
        cov: Any = None,
        seed: int | None = None,
        n_classes: int | None = None,
    ) -> None:
        if xi_labels is None:
            raise InputError('The sampler "normal-bernoulli" needs labels. Without, use "normal".')
        super().__init__(xi, xi_labels, normal_noise(xi, sigma, tril, prec, cov), seed=seed)
        self._changes = LabelChanges(xi_labels, p, n_classes)

    def jumps(self) -> list[Jump]:
        """Return the changes of the labels."""
        return self._changes.jumps(self.xi_labels)
