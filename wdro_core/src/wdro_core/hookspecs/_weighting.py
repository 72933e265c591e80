"""Hooks of losses and regularizers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from wdro_core.hookspecs._markers import hookspec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Vector = NDArray[np.float64]


class Loss(Protocol):
    """A penalty l on the weighted averages of some columns."""

    @hookspec
    def prox(self, f: Vector, lam: float) -> Vector:
        """Return the argmin over x of l(x) + ‖x − f‖² / (2 lam)."""


class OptionalLossHooks(Protocol):
    """Hooks that a loss may add."""

    @hookspec
    def value(self, f: Vector) -> float:
        """Return l(f), which is infinite outside the loss's domain."""


class Regularizer(Protocol):
    """A penalty r on the weights."""

    @hookspec
    def prox(self, w: Vector, lam: float) -> Vector:
        """Return the argmin over x of r(x) + ‖x − w‖² / (2 lam)."""


class OptionalRegularizerHooks(Protocol):
    """Hooks that a regularizer may add."""

    @hookspec
    def value(self, w: Vector) -> float:
        """Return r(w), which is infinite outside the regularizer's domain."""
