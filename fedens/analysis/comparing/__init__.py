"""Comparing strategies on paired seeds, after equal tuning."""
