"""What each step of a chain did to the weights."""

import attrs

from wdro_core.inference import WeightedSample
from wdro_core.numerics import Vector, effective_size


@attrs.frozen
class WeightSummary:
    """The weights at one point of a chain, among the rows that have one.

    Attributes:
        design_effect: Kish's: the rows, over the effective sample size.
    """

    description: str
    rows: int
    population_size: float
    effective_sample_size: float
    design_effect: float
    weight_range: tuple[float, float]


def weight_summaries(sample: WeightedSample) -> list[WeightSummary]:
    """Describe a sample's design weights, and then its weights after each step."""
    stages = [(step.description, step.weights) for step in sample.steps]
    return [weight_summary(*each) for each in [("design weights", sample.design_weights), *stages]]


def weight_summary(description: str, weights: Vector) -> WeightSummary:
    kept = weights[weights != 0]
    total = float(kept.sum())
    effective = effective_size(kept)
    ends = float(kept.min()), float(kept.max())
    return WeightSummary(description, len(kept), total, effective, len(kept) / effective, ends)
