"""Hooks of samplers and costs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from wdro_core.hookspecs._markers import hookspec

if TYPE_CHECKING:
    from torch import Tensor


class Sampler(Protocol):
    """The reference distribution ν(ξ) of the points that each row ξ may move to."""

    @hookspec
    def sample(self, n_samples: int) -> tuple[Tensor, Tensor | None]:
        """Return `(zeta, zeta_labels or None)`, each its centre's shape behind `n_samples`."""

    @hookspec
    def reset_mean(self, xi: Tensor, xi_labels: Tensor | None) -> None:
        """Centre later draws on these rows, keeping the random stream and the covariance."""


class OptionalSamplerHooks(Protocol):
    """Hooks that a sampler may add."""


class Cost(Protocol):
    """The price c(ξ, ζ) of moving a row."""

    @hookspec
    def cost(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None, zeta_labels: Tensor | None
    ) -> Tensor:
        """Return one non-negative price for each drawn row, of shape `(n_samples, rows)`."""


class OptionalCostHooks(Protocol):
    """Hooks that a cost may add."""
