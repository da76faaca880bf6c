"""Comparing and tuning strategies, their stability, the privacy audit, and reports."""
