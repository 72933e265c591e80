"""Reads and writes the files that people keep samples and targets in."""
