"""Weighs two groups to look alike, and estimates the effect of belonging to one."""
