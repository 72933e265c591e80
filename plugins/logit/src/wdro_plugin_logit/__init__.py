"""Bounded logit calibration regularizer."""
