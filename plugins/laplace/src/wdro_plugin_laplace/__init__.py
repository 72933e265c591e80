"""Laplace sampler for unlabelled rows."""
