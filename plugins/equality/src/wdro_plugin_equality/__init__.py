"""Exact targets."""
