"""Sampler and cost for continuous and categorical features."""

from wdro_plugin_mixed._cost import MixedCost
from wdro_plugin_mixed._sampler import MixedFeaturesSampler

__all__ = ["MixedCost", "MixedFeaturesSampler"]
