"""Sampler of labelled rows from a cost's own distributions."""
