"""A sampler with heavy tails, with nothing but `sample` and `reset_mean`."""

import torch
from torch import Tensor
from torch.distributions import StudentT

from wdro_core import NoLabelsSampler
from wdro_core.numerics import as_positive

__all__ = ["StudentTSampler"]


class StudentTSampler(NoLabelsSampler):
    """Independent Student-t noise on the inputs. Labels, if any, stay as they are.

    Args:
        xi: The rows.
        sigma: The scale of the noise: one number, or one for each feature.
        df: The degrees of freedom. Fewer give heavier tails.
        seed: Fixes the draws.
    """

    def __init__(
        self, xi: Tensor, sigma: float | Tensor, df: float = 4.0, seed: int | None = None
    ) -> None:
        self.sigma, self.df = sigma, as_positive("df", df)
        super().__init__(self._around(xi), seed)

    def reset_mean(self, xi: Tensor, xi_labels: Tensor | None) -> None:
        self.data_sampler = self._around(xi)

    def _around(self, xi: Tensor) -> StudentT:
        sigma = torch.as_tensor(self.sigma, dtype=xi.dtype, device=xi.device)
        return StudentT(xi.new_full((), self.df), xi, sigma)
