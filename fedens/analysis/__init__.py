"""Comparing, tuning, linearising and reporting runs."""
