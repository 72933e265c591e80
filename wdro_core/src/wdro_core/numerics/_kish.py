"""The effective size of a sample with unequal weights."""

from wdro_core.numerics._checks import Vector


def effective_size(weights: Vector) -> float:
    """Kish's effective sample size, which the weights' scale does not change."""
    shares = weights / weights.sum()
    return 1 / float(shares @ shares)
