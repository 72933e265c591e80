"""Interval targets."""
