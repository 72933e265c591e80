"""Mahalanobis transport cost."""
