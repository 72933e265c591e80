"""The Euclidean norm that moving rows adds to a risk, rounded off for Newton's method."""

from itertools import combinations

import numpy as np

from wdro_core.numerics import Vector


class Steepness:
    """Of one set of coefficients, or the largest of the differences between the classes'."""

    def __init__(self, metric: Vector, classes: int) -> None:
        self._metric, own = metric, np.eye(classes)
        self._pairs = np.array([first - second for first, second in combinations(own, 2)] or own)

    def _norms(self, coef: Vector, smoothing: float) -> tuple[Vector, Vector]:
        scaled = self._pairs @ coef[:, : len(self._metric)] * self._metric
        return np.sqrt(np.square(scaled).sum(axis=1) + smoothing**2), scaled

    def value(self, coef: Vector, smoothing: float) -> float:
        """Return an upper bound, which is exact without smoothing."""
        norms = self._norms(coef, smoothing)[0]
        largest = float(norms.max())
        if not smoothing:
            return largest
        return largest + smoothing * float(np.log(np.exp((norms - largest) / smoothing).sum()))

    def derivatives(self, coef: Vector, smoothing: float) -> tuple[Vector, Vector]:
        """Return the gradient and the Hessian, in the flattened coefficients."""
        (norms, scaled), pairs = self._norms(coef, smoothing), self._pairs
        chances = np.exp((norms - norms.max()) / smoothing)
        chances /= chances.sum()
        slopes, squares = np.zeros((len(pairs), coef.shape[1])), np.zeros(coef.shape[1])
        slopes[:, : len(self._metric)] = self._metric * scaled / norms[:, None]
        squares[: len(self._metric)] = self._metric**2
        slopes = (pairs[:, :, None] * slopes[:, None, :]).reshape(len(pairs), -1)
        gradient, curvatures = chances @ slopes, chances / norms
        spread = slopes - gradient
        hessian = (
            np.kron((pairs.T * curvatures) @ pairs, np.diag(squares))
            - (slopes.T * curvatures) @ slopes
        )
        return gradient, hessian + (spread.T * (chances / smoothing)) @ spread
