"""Chooses the k rows that minimise the targets' losses (Barratt, Angeris and Boyd 2021).

A local search swaps rows, and HiGHS meets quotas and gives bounds. A loss needs only `prox`, and
its `interval` and `value` are used where it has them.
"""
