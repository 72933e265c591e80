"""Regularizer that prefers no weights to others."""
