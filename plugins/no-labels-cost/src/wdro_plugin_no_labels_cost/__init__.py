"""Sampler of unlabelled rows from a cost's own distribution."""
