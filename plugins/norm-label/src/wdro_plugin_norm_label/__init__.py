"""Norm transport cost with a price on labels."""
