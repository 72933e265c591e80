"""Norm transport cost with fixed labels."""
