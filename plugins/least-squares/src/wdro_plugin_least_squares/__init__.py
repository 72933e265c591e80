"""Soft targets with a squared penalty."""
