"""Regularizer that keeps exactly k rows."""
