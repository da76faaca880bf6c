"""Backends, which carry calls to workers. Only this package imports Ray and Flower."""
