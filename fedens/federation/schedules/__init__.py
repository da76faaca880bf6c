"""Schedules decide who trains when. Each is written once, for every backend."""
