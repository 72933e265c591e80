"""Chooses the targets from a table of the population."""
