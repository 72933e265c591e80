"""Sampler and cost for continuous and categorical features."""
