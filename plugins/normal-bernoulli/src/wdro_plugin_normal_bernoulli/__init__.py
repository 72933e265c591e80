"""Sampler of normal inputs with flipped labels."""
