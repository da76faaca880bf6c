"""Federated learning of Neural ODEs, with aggregation as feedback control."""
