"""Means, totals and proportions from weights, with standard errors and replicates."""
