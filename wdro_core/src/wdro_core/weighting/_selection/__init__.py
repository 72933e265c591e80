"""Choosing exactly k rows: a local search, with HiGHS for quotas and bounds."""
