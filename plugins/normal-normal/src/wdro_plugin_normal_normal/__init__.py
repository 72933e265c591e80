"""Sampler of normal inputs and labels."""
