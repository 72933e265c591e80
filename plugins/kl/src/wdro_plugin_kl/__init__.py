"""Kullback-Leibler loss and raking regularizer."""
