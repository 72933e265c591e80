"""Sampler of normal inputs with fixed labels."""
