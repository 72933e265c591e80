"""Negative-entropy loss and regularizer."""
