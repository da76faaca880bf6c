"""Strategies: controllers of the ensemble of clients, composed from parts."""
